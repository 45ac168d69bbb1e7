"""`shard_module`: shard a module's parameters and buffers by patterns of their names."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Iterator, Mapping
from typing import TypeVar

import torch
from torch import nn

from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.spec import Spec
from shardlang.rules.traits import NO_TRAITS, Traits
from shardlang.tensor import checks
from shardlang.tensor.held import Form
from shardlang.tensor.placing import form_for, relay
from shardlang.tensor.roles import Axes, role_of
from shardlang.tensor.sharded import ShardedTensor, own_attributes

M = TypeVar("M", bound=nn.Module)


def shard_module(
    module: M,
    specs: Mapping[str, Spec | str],
    mesh: Mesh,
    *,
    source: int | None = None,
    fully_sharded: Axes | None = None,
) -> M:
    """Shard `module`'s parameters and buffers in place, and return it. Make optimizers afterwards.

    `specs` maps `fnmatch` patterns of names to specs. The first match wins, and the rest is replicated.
    Tied parameters stay one parameter. With `source`, that rank's weights are sent to the others.

    `fully_sharded` names the mesh axes that only store weights: over those a weight is gathered for each use, and
    over the rest it stays. By default they are the axes that split only first dimensions, or every norm's weight.
    """
    forms = _forms(module, specs, mesh, source)
    traits = traits_of(module, {name: form.layout for name, form in forms.items()}, mesh, fully_sharded)
    forms = {name: form.with_traits(traits[name]) for name, form in forms.items()}
    tensors = dict(named_tensors(module))
    plain = {
        name: (tensors[name], form.layout)
        for name, form in forms.items()
        if not isinstance(tensors[name], ShardedTensor)
    }
    if plain and source is None:
        checks.same_data(plain, checks.transport(mesh), once=False)
    del plain
    for name, aliases in tied_names(module).items():
        old = tensors[name]
        new: torch.Tensor = relay(old.detach(), forms[name], None if isinstance(old, ShardedTensor) else source)
        new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
        new.__dict__.update(own_attributes(old), _shardlang_name=name)
        if isinstance(old, nn.Parameter) and old.grad is not None:
            new.grad = old.grad
        for alias in aliases:
            path, _, attribute = alias.rpartition(".")
            setattr(module.get_submodule(path), attribute, new)
            del tensors[alias]  # so that only one whole weight at a time outlives its shards
    return module


def traits_of(
    module: nn.Module, layouts: Mapping[str, Layout], mesh: Mesh, fully_sharded: Axes | None
) -> dict[str, Traits]:
    """For each tensor, under its first name. A buffer counts as a weight if it is split."""
    parameters = {name: layouts[name] for name, _ in module.named_parameters() if name in layouts}
    role, names = role_of(parameters, mesh, fully_sharded), tied_names(module)
    return {
        name: Traits(role._replace(tied=len(names[name]) > 1)) if name in parameters or layout.split_axes else NO_TRAITS
        for name, layout in layouts.items()
    }


def named_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Every parameter and buffer, under each of its names."""
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


def tied_names(module: nn.Module) -> dict[str, list[str]]:
    """All the names of each tensor, under the first of them."""
    names: dict[int, list[str]] = {}
    for name, tensor in named_tensors(module):
        names.setdefault(id(tensor), []).append(name)
    return {aliases[0]: aliases for aliases in names.values()}


def first_matches(module: nn.Module, specs: Mapping[str, Spec | str]) -> dict[str, Spec | str]:
    """The spec of each of `module`'s tensors that a pattern matches, under its first name."""
    if not isinstance(module, nn.Module) or not isinstance(specs, Mapping):
        raise TypeError('shard_module takes a module, a dict such as {"*.weight": "S0R"}, and a mesh')
    tensors = dict(named_tensors(module))
    matches = {p: {p} if p in tensors else {n for n in tensors if fnmatch.fnmatchcase(n, p)} for p in specs}
    for pattern, names in matches.items():
        if not names:
            close = difflib.get_close_matches(pattern, tensors, n=3, cutoff=0) or ["none: it has no tensors"]
            raise ShardingError(
                f'pattern "{pattern}" matches no parameter or buffer of {type(module).__name__}.\n'
                f'  A pattern covers the whole name, and "*" any part of it. The closest names: {", ".join(close)}.'
            )
    found = {
        name: next((specs[pattern] for pattern, names in matches.items() if not names.isdisjoint(aliases)), None)
        for name, aliases in tied_names(module).items()
    }
    return {name: spec for name, spec in found.items() if spec is not None}


def _forms(module: nn.Module, specs: Mapping[str, Spec | str], mesh: Mesh, source: int | None) -> dict[str, Form]:
    chosen, tensors, forms = first_matches(module, specs), dict(named_tensors(module)), {}
    for name in tied_names(module):
        try:
            tensor = tensors[name]
            forms[name] = form_for(
                tensor, chosen.get(name, "..."), mesh, None if isinstance(tensor, ShardedTensor) else source
            )
        except ShardingError as error:
            raise ShardingError(f"{name}: {error}") from None
    return forms
