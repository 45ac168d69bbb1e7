"""Modules: `shard_module`, the roles that it gives to mesh axes, and state dicts with sharded attributes."""

from __future__ import annotations

import difflib
import fnmatch
import importlib
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import nn

from shardlang import _torch
from shardlang.core.cuts import axes_of
from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.spec import Spec
from shardlang.nn.adapters import BaseTensor, base_tensors
from shardlang.nn.ddp import refuse_data_parallel_wrappers
from shardlang.nn.experts import take_over_experts
from shardlang.nn.precision import compute_in, precision_from
from shardlang.rules.traits import FULL_PRECISION, NO_TRAITS, Precision, Role, Traits
from shardlang.tensor import checks
from shardlang.tensor.gradients import gradient_meta
from shardlang.tensor.local_shards import TensorMeta
from shardlang.tensor.padding import pad_like, unpad
from shardlang.tensor.placing import meta_for, redistribute
from shardlang.tensor.sharded import ShardedTensor, own_attributes

M = TypeVar("M", bound=nn.Module)
Axes: TypeAlias = int | str | Sequence[int | str]


class OptionalPattern(str):
    """A pattern for tensors that only some classes of a model have, so it may match nothing."""

    __slots__ = ()


def shard_module(
    module: M,
    specs: Mapping[str, Spec | str],
    mesh: Mesh,
    *,
    source: int | None = None,
    fully_sharded: Axes | None = None,
    compute_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    mesh_of: Callable[[str], Mesh] | None = None,
) -> M:
    """Shard `module`'s parameters and buffers in place, and return it. Make optimizers afterwards.

    `specs` maps `fnmatch` patterns of names to specs. The first match wins, and the rest is replicated.
    Tied parameters stay one parameter. With `source`, that rank's weights are sent to the others.

    `fully_sharded` names the mesh axes that only store weights: over those a weight is gathered for each use, and
    over the rest it stays. By default they are the axes that split only first dimensions, or every norm's weight.
    The experts of a transformers model stay on the ranks that their first dimension gives them, whatever the axis.

    With `compute_dtype`, the module computes as if its float parameters were cast, and they are cast before they
    travel. Parameters, buffers and gradients keep their dtypes. Gradients are summed over ranks in the parameter's
    dtype, or in `reduce_dtype`. An option that is not given stays as an earlier call set it.

    `mesh_of(name)` gives the slice of `mesh` that a tensor goes to, as `pipeline` does for its stages.
    """
    precision = precision_from(compute_dtype, reduce_dtype)
    metas = _metas(module, specs, mesh, source)
    traits = traits_of(module, {name: meta.layout for name, meta in metas.items()}, mesh, fully_sharded, precision)
    metas = {name: meta.with_traits(traits[name]) for name, meta in metas.items()}
    tensors = dict(named_tensors(module))
    plain = {
        name: (tensors[name], meta.layout)
        for name, meta in metas.items()
        if not isinstance(tensors[name], ShardedTensor)
    }
    if plain and source is None:
        checks.same_data(plain, checks.transport(mesh), once=False)
    del plain, tensors
    if mesh_of is not None:
        metas = {name: meta.with_layout(meta.layout.on(mesh_of(name))) for name, meta in metas.items()}
    replace_tensors(module, metas, source)
    _make_lookups_dense(module)
    take_over_experts(module)
    compute_in(module, precision.compute_dtype)
    refuse_data_parallel_wrappers()
    if "transformers.modeling_utils" in sys.modules:  # a later layer, which only its users have to load
        importlib.import_module("shardlang.hf.methods").adapt(module)
    return module


def replace_tensors(module: nn.Module, metas: Mapping[str, TensorMeta], source: int | None = None) -> None:
    """Put a sharded copy in the place of each tensor whose first name is in `metas`."""
    tensors = dict(named_tensors(module))
    for name, aliases in tied_names(module).items():
        if name not in metas:
            continue
        old = tensors[name]
        new: torch.Tensor = redistribute(old.detach(), metas[name], None if isinstance(old, ShardedTensor) else source)
        new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
        new.__dict__.update(own_attributes(old), _shardlang_name=name)
        if isinstance(old, nn.Parameter):
            _carry_gradient(old, new)
        for alias in aliases:
            path, _, attribute = alias.rpartition(".")
            setattr(module.get_submodule(path), attribute, new)
            del tensors[alias]  # so that only one whole weight at a time outlives its shards


def _make_lookups_dense(module: nn.Module) -> None:
    """A sharded table's gradient is dense. Making a sparse one first would gather it, and could not be traced."""
    for inner in module.modules():
        if isinstance(inner, nn.Embedding | nn.EmbeddingBag):
            inner.sparse = False


def _carry_gradient(old: nn.Parameter, new: Any) -> None:
    """Give a new parameter the old one's hooks, `grad_dtype` and gradient."""
    _torch.copy_hooks(old, new)
    if old.grad_dtype != old.dtype:
        new.grad_dtype = old.grad_dtype
    if old.grad is not None:
        new.grad = redistribute(old.grad, gradient_meta(new, old.grad.dtype))


def traits_of(
    module: nn.Module,
    layouts: Mapping[str, Layout],
    mesh: Mesh,
    fully_sharded: Axes | None,
    precision: Precision = FULL_PRECISION,
) -> dict[str, Traits]:
    """For each tensor, under its first name. A buffer counts as a weight if it is split."""
    parameters = {name: layouts[name] for name, _ in module.named_parameters() if name in layouts}
    role, names = role_of(parameters, mesh, fully_sharded), tied_names(module)
    tensors, traits = dict(named_tensors(module)), dict.fromkeys(layouts, NO_TRAITS)
    for name, layout in layouts.items():
        if name in parameters or layout.split_axes:
            own = precision.over(_precision_of(tensors[name])) if name in parameters else FULL_PRECISION
            traits[name] = Traits(role._replace(tied=len(names[name]) > 1, precision=own))
    return traits


def _precision_of(tensor: torch.Tensor) -> Precision:
    role = tensor._local.meta.traits.role if isinstance(tensor, ShardedTensor) else None
    return role.precision if role else FULL_PRECISION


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
    bases = base_tensors(module, tensors)
    matches = {pattern: _matches(pattern, spec, tensors, bases) for pattern, spec in specs.items()}
    for pattern, names in matches.items():
        if not names and not isinstance(pattern, OptionalPattern):
            close = difflib.get_close_matches(pattern, tensors, n=3, cutoff=0) or ["none: it has no tensors"]
            raise ShardingError(
                f'pattern "{pattern}" matches no parameter or buffer of {type(module).__name__}.\n'
                f'  A pattern covers the whole name, and "*" any part of it. The closest names: {", ".join(close)}.'
            )
    found = {
        name: next((names[alias] for names in matches.values() for alias in aliases if alias in names), None)
        for name, aliases in tied_names(module).items()
    }
    return {name: spec for name, spec in found.items() if spec is not None}


def _matches(
    pattern: str, spec: Spec | str, names: Collection[str], bases: Mapping[str, BaseTensor]
) -> dict[str, Spec | str]:
    """The tensors that `pattern` matches, by their own names or by those that they follow, and the spec of each."""
    if pattern in names:
        return {pattern: spec}
    followers = {name: base.follow(spec) for name, base in bases.items() if fnmatch.fnmatchcase(base.name, pattern)}
    return followers | {name: spec for name in names if fnmatch.fnmatchcase(name, pattern)}


def _metas(module: nn.Module, specs: Mapping[str, Spec | str], mesh: Mesh, source: int | None) -> dict[str, TensorMeta]:
    chosen, tensors, metas = first_matches(module, specs), dict(named_tensors(module)), {}
    for name in tied_names(module):
        try:
            tensor = tensors[name]
            metas[name] = meta_for(
                tensor, chosen.get(name, "..."), mesh, None if isinstance(tensor, ShardedTensor) else source
            )
        except ShardingError as error:
            raise ShardingError(f"{name}: {error}") from None
    return metas


def role_of(parameters: Mapping[str, Layout], mesh: Mesh, fully_sharded: Axes | None) -> Role:
    """The role of a module whose parameters have these names and layouts."""
    splitting = {axis for layout in parameters.values() for axis in layout.split_axes}
    if fully_sharded is None:
        storage = {axis for axis in splitting if _only_stores(axis, parameters)}
    else:
        storage = set(axis_numbers(fully_sharded, mesh))
    return Role(frozenset(storage), frozenset(splitting - storage))


def _only_stores(axis: int, parameters: Mapping[str, Layout]) -> bool:
    """Tensor parallelism splits some weight's second dimension, and leaves some norm's weight whole."""
    norms = [layout for name, layout in parameters.items() if layout.ndim == 1 and name.split(".")[-1] == "weight"]
    if norms and all(axis in layout.split_axes for layout in norms):
        return True
    return not any(axis in axes_of(cut) for layout in parameters.values() for cut in layout.cuts[1:])


def axis_numbers(axes: Axes, mesh: Mesh, option: str = "fully_sharded") -> tuple[int, ...]:
    known: dict[int | str, int] = {axis: axis for axis in range(mesh.ndim)}
    known |= {name: axis for axis, name in enumerate(mesh.names or ())}
    given = list(axes) if isinstance(axes, Collection) and not isinstance(axes, str) else [axes]
    for axis in given:
        if isinstance(axis, bool) or not isinstance(axis, int | str):
            raise TypeError(f'{option} takes mesh axes, such as 0, "dp" or ("dp", "cp"), not {axis!r}')
        if axis not in known:
            raise ShardingError(f"{option}={axis!r} is no axis of {mesh}: use one of {list(known)}")
    return tuple(sorted({known[axis] for axis in given}))


def register_state_dict_hooks(module: M) -> M:
    """Make `state_dict` and `load_state_dict` cover sharded tensors that are neither parameters nor buffers."""
    for inner in module.modules():
        if not inner.__dict__.get("_shardlang_saves_attributes"):
            inner.__dict__["_shardlang_saves_attributes"] = True
            inner.register_state_dict_post_hook(_save)
            inner.register_load_state_dict_pre_hook(_load)
    return module


def _attributes(module: nn.Module, prefix: str) -> dict[str, ShardedTensor]:
    return {prefix + name: value for name, value in vars(module).items() if isinstance(value, ShardedTensor)}


def _save(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    state.update({key: unpad(tensor.detach()) for key, tensor in _attributes(module, prefix).items()})


def _load(module: nn.Module, state: dict[str, Any], prefix: str, *report: Any) -> None:
    _, _, missing, _, errors = report
    for key, tensor in _attributes(module, prefix).items():
        if key not in state:
            missing.append(key)
        elif (value := pad_like(state.pop(key), tensor)).shape != tensor.shape:
            errors.append(
                f"size mismatch for {key}: it is {tuple(tensor.shape)}, and the state has {tuple(value.shape)}"
            )
        else:
            with torch.no_grad():
                tensor.copy_(value)
