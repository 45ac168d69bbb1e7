"""`load`: first find and check all that the state needs, on every rank, and only then change it."""

from __future__ import annotations

import collections
import copy
import difflib
import functools
import itertools
import os
import warnings
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import torch
from torch import nn

from shardlang.checkpoint import conversions, outline, quantized, sources
from shardlang.checkpoint.coordinator import coordinator_for
from shardlang.checkpoint.saving import BACKGROUND_SAVES
from shardlang.checkpoint.state_dict import (
    EXTRA_STATE,
    FlatState,
    KeyPath,
    alias_key,
    boxed_layout,
    flatten,
    is_branch,
    is_free_form,
    key_of,
    local_boxes,
    parameters_of,
)
from shardlang.checkpoint.storage import Box, Progress, Reader, TensorInfo
from shardlang.core.errors import ShardingError
from shardlang.core.text import some_of
from shardlang.nn.modules import named_tensors
from shardlang.runtime.buckets import as_bytes
from shardlang.runtime.job import device
from shardlang.tensor.abstract import abstract_tensor
from shardlang.tensor.factories import empty
from shardlang.tensor.gradients import gradient_meta
from shardlang.tensor.local_shards import LocalShards
from shardlang.tensor.padding import carry, pad_like, unpad
from shardlang.tensor.sharded import ShardedTensor, own_attributes, wrap
from shardlang.tensor.write_through import record_write

MAX_ATTEMPTS = 200
_REPLACED = ""  # in place of a checkpoint's identity; it sorts first, so every rank hears of it
_BUILD_AS_SAVED = "build the optimizer as it was built for the save"
Commit = Callable[[], Any]  # puts what was loaded in a part of the state, and returns that part
NewTensor = Callable[[KeyPath, TensorInfo], torch.Tensor]  # makes the target for a tensor that the state lacks


class UnmatchedKeys(NamedTuple):
    missing_keys: list[str]  # of the state, which the checkpoint lacks
    unexpected_keys: list[str]  # of the checkpoint, which were not loaded


def load(state: Any, path: str | os.PathLike[str], *, strict: bool = True) -> UnmatchedKeys:
    """Fill `state` in place from a checkpoint folder, a `.safetensors` file or a Hugging Face folder.

    Every rank calls it, on any mesh. If anything is missing, damaged or of another shape, nothing is changed.
    With `strict=False`, what the checkpoint lacks keeps its value, and is named in a warning and in the result.
    """
    path = Path(path).expanduser()
    BACKGROUND_SAVES.wait()

    def open_reader(is_first: bool) -> Reader:
        return conversions.for_state(sources.open_checkpoint(path, check_all=is_first), state, path)

    return load_from(state, path, open_reader, strict=strict)


def load_from(
    state: Any,
    path: Path,
    open_reader: Callable[[bool], Reader],
    *,
    strict: bool = True,
    progress: type[Progress] = Progress,
) -> UnmatchedKeys:
    """As `load`. `open_reader` is told whether this is the first rank."""
    with torch.no_grad():
        flat = flatten(state)
        coordinator = coordinator_for(flat.values.values(), f"load {len(flat.values)} entries from {path.name}")
        previous = None
        for attempt in range(MAX_ATTEMPTS):  # a save may commit while the ranks open the files
            loader, ranks = (
                _Loader(state, flat, path, strict),
                attrs.evolve(coordinator, run_id=f"{coordinator.run_id}.{attempt}"),
            )
            try:
                seen = ranks.run(functools.partial(loader.check, open_reader, ranks.is_first), lambda _: None)
                if len(seen) == 1 and _REPLACED not in seen:
                    for note in loader.notes:
                        warnings.warn(note, stacklevel=3)
                    loader.fill(progress, ranks.is_first)
                    loader.commit()
                    return UnmatchedKeys(loader.missing, loader.unused)
            finally:
                loader.reader.close()
            if seen == previous and _REPLACED not in seen:
                raise ShardingError(f"the ranks see different checkpoints at {path}: load from a shared file system")
            previous = seen
    raise ShardingError(f"a save replaced {path} each of the {MAX_ATTEMPTS} times that it was opened: load a copy")


class _Loader:
    """One load, in three phases: `check` changes nothing, `fill` writes tensors, and `commit` sets the rest.

    The state says which entries to load, except inside an optimizer or an object, where the checkpoint does.
    The `_plan` methods are given a `NewTensor` there.
    """

    def __init__(self, state: Any, flat: FlatState, path: Path, strict: bool) -> None:
        self.state, self.flat, self.path, self.strict = state, flat, path, strict
        self.reader = Reader()
        self.targets: dict[str, torch.Tensor] = {}
        self.reads: list[tuple[str, torch.Tensor, torch.Tensor]] = []  # key, target, and the buffer to read into
        self.from_meta: dict[str, torch.Tensor] = {}  # what takes the place of each tensor on the meta device
        self.used = {outline.KEY}  # the checkpoint's keys that have a place
        self.missing: list[str] = []
        self.unused: list[str] = []
        self.notes: list[str] = []
        self.named: dict[str | int, list[torch.Tensor]] = collections.defaultdict(list)  # by the end of their paths
        for key, value in flat.values.items():
            if isinstance(value, torch.Tensor):
                self.named[flat.paths[key][-1]].append(value)
        self.saved: outline.Outline
        self.commit: Commit

    def check(self, open_reader: Callable[[bool], Reader], is_first: bool) -> str:
        """Returns the checkpoint's identity."""
        before = sources.signature(self.path)
        try:
            self.reader = open_reader(is_first)
            self.saved = outline.Outline(self.reader)
            self.commit = self._plan(self.state, (), None)
            tied = collections.defaultdict(list)
            for key, target in self.targets.items():
                tied[alias_key(target)].append(key)
            for keys in tied.values():
                self._add_read(keys)
            self._check_unused()
        except ShardingError:
            if sources.signature(self.path) != before:
                return _REPLACED
            raise
        return self.reader.identity

    def _plan(self, value: Any, path: KeyPath, new: NewTensor | None) -> Commit:
        owner, contents = self.flat.stateful.get(path, (None, None))
        if owner is None or owner is not value:
            return self._plan_part(value, path, new)
        if not isinstance(value, nn.Module) and self._is_left_out(path):
            return lambda: value
        if isinstance(value, torch.optim.Optimizer):
            part = self._plan_optimizer(contents, path, value)
        elif is_free_form(value):
            part = self._plan_part(contents, path, self._like_namesake, keep=True)
        else:
            part = self._plan_part(contents, path, None)
        return lambda: self._commit_object(value, part())

    def _is_left_out(self, path: KeyPath) -> bool:
        """Whether a load that is not strict passes over this object, because the checkpoint has nothing of it."""
        if self.strict or not path or any(f"{key}.".startswith(f"{key_of(path)}.") for key in self.reader.entries):
            return False
        self.missing.append(key_of(path))
        return True

    def _plan_part(self, value: Any, path: KeyPath, new: NewTensor | None, keep: bool = False) -> Commit:
        """With `keep`, the checkpoint must have all the entries of a dict."""
        if isinstance(value, Mapping) and hasattr(value, "_metadata"):  # a module's state dict
            new = None
        if _is_optimizer_state_dict(value):
            return (lambda: value) if self._is_left_out(path) else self._plan_optimizer(value, path, None)
        children = self.saved.children(path) if new else None
        if new and path in self.saved.leaves and not (keep and isinstance(value, Mapping)):
            stored = self.reader.entries[self.saved.leaves[path]]
            if stored is None:
                value = None
            elif not isinstance(value, torch.Tensor):
                value = new(path, stored)
            elif not value.numel() and not isinstance(value, ShardedTensor):
                value = value.new_empty(stored.shape, dtype=stored.dtype)
        elif children and isinstance(children[0], int):
            items = list(value) if isinstance(value, list | tuple) else []
            length = max(map(int, children)) + 1
            # An item that left no trace in the checkpoint was an empty dict.
            items = items[:length] + [{} for _ in range(len(items), length)]
            as_tuple = isinstance(value, tuple) or self.saved.is_tuple(path)
            return self._plan_items(getattr(value, "_make", tuple)(items) if as_tuple else items, path, new)
        elif children is not None:
            value = self._with_saved_keys(value if isinstance(value, Mapping) else {}, path, new, keep)
        if isinstance(value, Mapping):
            parts = {
                key: self._plan(item, (*path, str(key)), self._like_namesake if str(key).endswith(EXTRA_STATE) else new)
                for key, item in value.items()
            }
            return lambda: _updated(value, parts)
        return self._plan_items(value, path, new) if is_branch(value) else self._plan_leaf(value, key_of(path))

    def _with_saved_keys(self, value: Mapping, path: KeyPath, new: NewTensor | None, keep: bool) -> Mapping:
        """A copy with the checkpoint's keys. The keys that stay although it lacks them are refused later."""
        result = copy.copy(value) if isinstance(value, dict) else {}  # a Counter or a defaultdict stays one
        result.clear()
        for key in self.saved.keys(path, {str(key): key for key in value}):
            result[key] = value.get(key)
        for key, item in value.items():
            is_weight = isinstance(item, ShardedTensor) and new == self._like_namesake
            may_be_saved = isinstance(item, Mapping) and not item and not self.saved.is_exact
            if keep or is_weight or may_be_saved or (*path, str(key)) in self.flat.stateful:
                result[key] = item
        return result

    def _plan_items(self, value: list | tuple, path: KeyPath, new: NewTensor | None) -> Commit:
        parts = [self._plan(item, (*path, i), new) for i, item in enumerate(value)]

        def commit() -> Any:
            items = [part() for part in parts]
            if isinstance(value, list):
                value[:] = items
            elif any(a is not b for a, b in zip(items, value, strict=True)):
                return getattr(value, "_make", tuple)(items)
            return value

        return commit

    def _plan_leaf(self, value: Any, key: str, required: bool = False) -> Commit:
        if isinstance(value, torch.Tensor):
            self.targets[key] = self.flat.saveable.get(id(value), value)
            return lambda: self.from_meta.get(key, value)
        names = self._saved_keys([key], required)
        if not names:
            return lambda: value
        name = names[0]
        if self.reader.entries[name] is not None:
            raise ShardingError(
                f'"{key}" is a tensor in {self.path}, and a {type(value).__name__} in the state: put a tensor there'
            )
        loaded = self.reader.value(name)
        return lambda: loaded

    def _plan_optimizer(self, contents: Any, path: KeyPath, optimizer: torch.optim.Optimizer | None) -> Commit:
        """For an optimizer, or with none, for just its state dict. It ends with the saved state and no other."""
        groups, groups_path = contents["param_groups"], (*path, "param_groups")
        ids = [self._plan_leaf(None, key_of((*groups_path, i, "params")), required=True)() for i in range(len(groups))]
        sizes, count = [len(group["params"]) for group in groups], len(self.saved.children(groups_path) or ids)
        if count != len(groups) or (optimizer and sizes != list(map(len, ids))):
            raise ShardingError(
                f'"{key_of(groups_path)}" has {count} groups in {self.path}, the first with {list(map(len, ids))} '
                f"parameters, and has {sizes} in the state: {_BUILD_AS_SAVED}"
            )
        parts = {
            key: self._plan(item, (*path, str(key)), self._like_namesake)
            for key, item in self._with_saved_keys(contents, path, None, keep=True).items()
            if key not in ("state", "param_groups")
        }
        parts["state"] = self._plan_optimizer_state(contents["state"], (*path, "state"), ids, optimizer)
        group_parts = [self._plan_group(group, (*groups_path, i), optimizer) for i, group in enumerate(groups)]
        parts["param_groups"] = lambda: [part() for part in group_parts]
        return lambda: _updated(contents, parts)

    def _plan_optimizer_state(
        self, state: Mapping, path: KeyPath, ids: list[list], optimizer: torch.optim.Optimizer | None
    ) -> Commit:
        """`ids` are the numbers or names under which each group's parameters were saved."""
        if optimizer is None:
            keys, new = {str(name): name for own in ids for name in own}, self._like_any_parameter(len(path))
        else:
            ordered = (self._in_order(own, group) for own, group in zip(ids, optimizer.param_groups, strict=True))
            keys = {str(name): i for i, name in enumerate(itertools.chain.from_iterable(ordered))}
            owners = parameters_of(optimizer)
        parts = {}
        for name in map(str, self.saved.children(path) or ()):
            if optimizer is not None:
                if name not in keys:
                    raise ShardingError(
                        f'"{key_of((*path, name))}" in {self.path} is the state of a parameter that this optimizer '
                        f"lacks: {_BUILD_AS_SAVED}"
                    )
                new = functools.partial(_like_parameter, owners[keys[name]])
            key = keys.get(name, name)
            parts[key] = self._plan_part(state.get(key, {}), (*path, name), new)
        return lambda: _updated({}, parts)

    def _plan_group(self, group: Mapping, path: KeyPath, optimizer: torch.optim.Optimizer | None) -> Commit:
        """The checkpoint must have the optimizer's own settings, but not those that a scheduler has added."""
        settings = optimizer.defaults if optimizer else group.keys() - {"initial_lr", "param_names"}
        entries = dict(self._with_saved_keys(group, path, None, keep=False))
        entries |= {key: item for key, item in group.items() if key in settings}
        part = self._plan_part(entries, path, self._like_namesake, keep=True)

        def commit() -> dict:
            loaded = part()
            if optimizer is None:
                return loaded
            if any(isinstance(name, str) for name in loaded["params"]):  # they may have been in another order
                loaded.pop("param_names", None)
            return loaded | {"params": group["params"]}

        return commit

    def _in_order(self, ids: list, group: Mapping[str, Any]) -> list:
        """The saved id of each of a group's parameters: by name where both sides have names, or else by position."""
        if not all(isinstance(name, str) for name in ids):
            return ids
        modules = [value for value, _ in self.flat.stateful.values() if isinstance(value, nn.Module)]
        pairs = itertools.chain(
            zip(group.get("param_names", ()), group["params"], strict=False),
            *map(named_tensors, modules),
            ((name, tensor) for name in ids for tensor in self.named.get(name, ())),
        )
        saved = set(ids)
        names = {alias_key(unpad(tensor)): name for name, tensor in pairs if name in saved}
        found = [names.get(alias_key(unpad(parameter))) for parameter in group["params"]]
        if names and set(found) != saved:
            raise ShardingError(
                f'the optimizer in {self.path} has "{min(saved - set(found))}" in a group where that of the state '
                f"does not: {_BUILD_AS_SAVED}"
            )
        return found if names else ids

    def _like_namesake(self, path: KeyPath, stored: TensorInfo) -> torch.Tensor:
        """Laid out as the tensor of that name and shape, as an average of weights should be; or else plain."""
        namesakes = self.named.get(path[-1], ()) if isinstance(path[-1], str) else ()
        like = next((tensor for tensor in namesakes if tensor.shape == stored.shape), None)
        return torch.empty(stored.shape, dtype=stored.dtype) if like is None else _empty_like(like, stored.dtype)

    def _like_any_parameter(self, depth: int) -> NewTensor:
        """A state dict need not say whose state a tensor is, but tensors of one shape come in the same order."""
        by_shape: dict[Any, dict[Any, torch.Tensor]] = collections.defaultdict(dict)
        for value in self.flat.values.values():
            if isinstance(value, torch.Tensor):
                by_shape[value.shape].setdefault(alias_key(value), value)
        counts: collections.Counter[Any] = collections.Counter()

        def new(path: KeyPath, stored: TensorInfo) -> torch.Tensor:
            if not stored.shape:
                return torch.empty((), dtype=stored.dtype, device="cpu")
            candidates, kind = list(by_shape[stored.shape].values()), (path[depth + 1 :], stored.shape)
            if not candidates:
                advice = "put the optimizer itself in the state"
                raise ShardingError(f'nothing in the state gives "{key_of(path)}" a layout: {advice}')
            counts[kind] += 1
            return _empty_like(candidates[(counts[kind] - 1) % len(candidates)], stored.dtype)

        return new

    def _saved_keys(self, keys: list[str], required: bool = False) -> list[str]:
        """The checkpoint's names for these keys. A Hugging Face file may lack the base model's prefix."""
        prefix = f"{getattr(self.state, 'base_model_prefix', '')}."
        for names in (keys, [key.removeprefix(prefix) for key in keys], [prefix + key for key in keys]):
            if found := [name for name in names if name in self.reader.entries]:
                self.used.update(found)
                return found
        if not (self.strict or required):
            self.missing += keys
            return []
        close = difflib.get_close_matches(keys[0], self.reader.entries, 3, 0)
        problem = f'{self.path} has no "{keys[0]}". Its closest keys: {", ".join(close) or "none"}.'
        if isinstance(self.state, Mapping) and (self.path / "config.json").exists():
            problem += "\n  To convert the keys of transformers' folder, give the model itself as the state."
        raise ShardingError(problem)

    def _add_read(self, keys: list[str]) -> None:
        """Check the data of one tensor, which the state holds under all these `keys`."""
        names, target = self._saved_keys(keys), self.targets[keys[0]]
        if not names:
            return
        for name in names:
            stored = self.reader.entries[name]
            if stored is None or stored.shape != target.shape:
                saved = f"has shape {stored.shape}" if stored else "is not a tensor"
                raise ShardingError(
                    f'"{name}" {saved} in {self.path}, and has shape {tuple(target.shape)} in the state'
                )
        if target.is_meta:
            target = _with_memory(target)
            self.from_meta |= dict.fromkeys(keys, target)
        buffer = target
        if isinstance(target, ShardedTensor) and (layout := boxed_layout(target.sharding)) != target.sharding:
            buffer = empty(target.shape, layout.spec, target.mesh, dtype=target.dtype, device=target.device)
        for box in local_boxes(buffer):
            for name in names:
                self.reader.verify(name, box.offsets, tuple(box.data.shape))
            for name in names[1:]:
                if not torch.equal(self._bytes_for(names[0], box), self._bytes_for(name, box)):
                    raise ShardingError(
                        f'"{names[0]}" and "{name}" differ in {self.path}, and are one tensor in the state: untie them'
                    )
        self.reads.append((names[0], target, buffer))

    def _bytes_for(self, name: str, box: Box) -> torch.Tensor:
        data = torch.empty(box.data.shape, dtype=box.data.dtype, device="cpu")
        self.reader.read(name, Box(box.offsets, data))
        return as_bytes(data)

    def _check_unused(self) -> None:
        """The state may leave out whole entries of the checkpoint. Leaving out a part of one is not silent."""
        unused = self.unused = [key for key in self.reader.entries if key not in self.used]
        dtypes = {name: target.dtype for name, target, _ in self.reads}
        quantized.check_scales(self.path, self.reader.entries, dtypes, unused)

        def under(paths: list[KeyPath]) -> list[str]:
            prefixes = tuple(f"{key_of(path)}." if path else "" for path in paths)
            return [key for key in unused if key.startswith(prefixes)]

        objects = [path for path, (value, _) in self.flat.stateful.items() if is_free_form(value)]
        if not self.reader.paths and (lost := under(objects)):
            raise ShardingError(
                f'{self.path} does not say where "{lost[0]}" belongs in its object, which lacks it: '
                "add that entry before loading, or save to a folder"
            )
        if left := under([*self.flat.stateful, *(path for path in self.flat.containers if len(path) == 1)]):
            self.notes.append(f"the state has no place for {some_of(left)} in {self.path}: not loaded")
        if self.missing:
            self.notes.append(f"{self.path} is missing {some_of(self.missing)}: left unchanged")
        if self.saved.guessed:
            self.notes.append(
                f'{self.path} does not say whether keys like the last of "{self.saved.guessed[0]}" were strings, and '
                "they are taken not to be: if they were, add them to the state before loading"
            )

    def fill(self, kind: type[Progress], show_progress: bool) -> None:
        total = sum(getattr(buffer, "sharding", buffer).nbytes for _, _, buffer in self.reads)
        progress = kind(f"loading {self.path}", total, show_progress)
        for name, target, buffer in self.reads:
            for box in local_boxes(buffer):
                self.reader.read(name, box)
            progress.advance(getattr(buffer, "sharding", buffer).nbytes)
            if buffer is not target:
                target.copy_(buffer)
            elif isinstance(target, ShardedTensor):
                record_write(target._local)
                torch.autograd.graph.increment_version(target)
        progress.close()

    def _commit_object(self, value: Any, contents: Any) -> Any:
        if isinstance(value, torch.Generator):
            value.set_state(contents)
        elif isinstance(value, nn.Module):
            self._commit_module(value, contents)
        else:
            owners = parameters_of(value) if isinstance(value, torch.optim.Optimizer) else []
            for i, owner in enumerate(owners):
                own = contents["state"].get(i, {})
                own |= {name: pad_like(x, owner) for name, x in own.items() if isinstance(x, torch.Tensor)}
            value.load_state_dict(contents)
        return value

    def _commit_module(self, module: nn.Module, contents: Mapping[str, Any]) -> None:
        tensors = dict(named_tensors(module))
        for name, old in tensors.items():
            if old.is_meta and name in contents and not contents[name].is_meta:
                _swap_in(old, pad_like(contents[name], old))
        if left := [name for name, tensor in tensors.items() if tensor.is_meta]:
            warnings.warn(
                f"no checkpoint holds {', '.join(left[:4])}: give them values, as they are still on the meta device",
                stacklevel=6,
            )
        in_place = (
            name in tensors and isinstance(x, torch.Tensor) and alias_key(x) == alias_key(tensors[name])
            for name, x in contents.items()
        )
        if not all(in_place):
            module.load_state_dict(contents)


def materialize(module: nn.Module) -> None:
    """Give memory to `module`'s tensors on the meta device. Their layouts, roles and ties stay."""
    for _, tensor in named_tensors(module):
        if tensor.is_meta:
            _swap_in(tensor, _with_memory(tensor))


def _with_memory(like: torch.Tensor) -> torch.Tensor:
    made = _empty_like(like, like.dtype)
    if isinstance(like, ShardedTensor) and isinstance(made, ShardedTensor):
        meta = made._local.meta.with_traits(like._local.meta.traits)
        return wrap(LocalShards(meta, made._local.shards).with_past_of(made._local))
    return made


def _swap_in(old: torch.Tensor, value: torch.Tensor) -> None:
    """`old` stays the object that ties and optimizers refer to."""
    fresh = carry(old, value.detach())
    if isinstance(old, nn.Parameter):
        fresh = nn.Parameter(fresh, old.requires_grad)
        if old.grad_dtype != old.dtype:
            fresh.grad_dtype = old.grad_dtype
    fresh.__dict__.update(own_attributes(old))
    torch.utils.swap_tensors(old, fresh)


def _empty_like(like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """As `torch.empty_like`, but never on the meta device, and with no pending reduction."""
    if isinstance(like, ShardedTensor):
        place = device(like.mesh) if like.is_meta else like.device
        return empty(like.shape, like.sharding.reduced().spec, like.mesh, dtype=dtype, device=place)
    return torch.empty(like.shape, dtype=dtype, device="cpu" if like.is_meta else like.device)


def _is_optimizer_state_dict(value: Any) -> bool:
    if not isinstance(value, MutableMapping) or not isinstance(value.get("state"), Mapping):
        return False
    groups = value.get("param_groups")
    return isinstance(groups, list) and all(isinstance(group, Mapping) and "params" in group for group in groups)


def _like_parameter(parameter: torch.Tensor, _: KeyPath, stored: TensorInfo) -> torch.Tensor:
    """A tensor of an optimizer's state, in the layout of its parameter's gradient if it has that shape."""
    if stored.shape and (like := unpad(parameter)).shape == stored.shape:
        if isinstance(parameter, ShardedTensor) and parameter.shape == stored.shape:
            like = abstract_tensor(gradient_meta(parameter, parameter.dtype))
        return _empty_like(like, stored.dtype)
    on_cpu = parameter.is_meta or not stored.shape
    return torch.empty(stored.shape, dtype=stored.dtype, device="cpu" if on_cpu else parameter.device)


def _updated(mapping: Mapping, parts: Mapping[Any, Commit]) -> Mapping:
    items = {key: part() for key, part in parts.items()}
    if not isinstance(mapping, MutableMapping):
        return mapping if all(item is mapping[key] for key, item in items.items()) else items
    for key, item in items.items():
        mapping[key] = item
    return mapping
