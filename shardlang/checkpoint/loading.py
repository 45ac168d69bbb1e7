"""`load`: first find and check all that the state needs, on every rank, and only then change it."""

from __future__ import annotations

import collections
import difflib
import os
import warnings
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardlang.checkpoint import state_dict
from shardlang.checkpoint.coordinator import coordinator_for
from shardlang.checkpoint.dcp_folder import FolderReader
from shardlang.checkpoint.safetensors_files import SafetensorsReader, files_in
from shardlang.checkpoint.saving import BACKGROUND_SAVES
from shardlang.checkpoint.state_dict import KeyPath, alias_key, boxed_layout, local_boxes, parameters_of
from shardlang.checkpoint.storage import Progress, Reader
from shardlang.core.errors import ShardingError
from shardlang.nn.modules import named_tensors
from shardlang.runtime.job import device
from shardlang.tensor.factories import empty
from shardlang.tensor.padding import carry, pad_like, unpad
from shardlang.tensor.sharded import ShardedTensor
from shardlang.tensor.write_through import record_write


def load(state: Any, path: str | os.PathLike[str]) -> None:
    """Fill `state` in place from a checkpoint folder, a `.safetensors` file or a Hugging Face folder.

    Every rank calls it, on any mesh. If anything is missing, damaged or of another shape, nothing is changed.
    """
    path = Path(path).expanduser()
    BACKGROUND_SAVES.wait()
    with torch.no_grad():
        loader = _Loader(state, path)
        coordinator = coordinator_for(loader.values.values(), f"load {len(loader.values)} entries from {path.name}")
        coordinator.run(lambda: loader.check(coordinator.is_first), _same_checkpoint)
        loader.fill(coordinator.is_first)
        loader.commit(state, ())


def _same_checkpoint(same: bool) -> None:
    if not same:
        raise ShardingError("the ranks see different checkpoints at this path: load from a shared file system")


class _Loader:
    """One load, in three phases: `check` changes nothing, `fill` writes tensors, and `commit` sets the rest."""

    def __init__(self, state: Any, path: Path) -> None:
        self.state, self.path = state, path
        self.stateful: dict[KeyPath, tuple[Any, Any]] = {}  # each stateful object, and its contents
        self.values, self.paths = state_dict.flatten(state, self._open)
        self.new: dict[KeyPath, Any] = {}  # the values to put in the state
        self.reads: list[tuple[str, torch.Tensor, torch.Tensor]] = []  # key, target, and the buffer to read into
        self.reader: Reader

    def _open(self, value: Any, path: KeyPath) -> Any:
        self.stateful[path] = value, state_dict.state_dict_of(value)
        return self.stateful[path][1]

    def check(self, is_first: bool) -> str:
        is_dcp = self.path.suffix.lower() != ".safetensors" and (self.path / ".metadata").exists()
        files = [] if is_dcp else files_in(self.path)
        self.reader = SafetensorsReader(files) if files else FolderReader(self.path, check_all=is_first)
        self._add_optimizer_state()
        tied = collections.defaultdict(list)
        for key, value in self.values.items():
            if isinstance(value, torch.Tensor):
                tied[alias_key(value)].append(key)
                continue
            name = self._saved_key([key])
            if self.reader.entries[name] is not None:
                raise ShardingError(
                    f'"{key}" is a tensor in {self.path}, and a {type(value).__name__} in the state: put a tensor there'
                )
            self.new[self.paths[key]] = self.reader.value(name)
        for keys in tied.values():
            self._add_read(keys)
        return self.reader.identity

    def _saved_key(self, keys: list[str]) -> str:
        """The checkpoint's name for one of these keys. A Hugging Face file may lack the base model's prefix."""
        prefix = f"{getattr(self.state, 'base_model_prefix', '')}."
        names = [*keys, *(key.removeprefix(prefix) for key in keys), *(prefix + key for key in keys)]
        if found := [name for name in names if name in self.reader.entries]:
            return found[0]
        close = difflib.get_close_matches(keys[0], self.reader.entries, 3, 0)
        raise ShardingError(f'{self.path} has no "{keys[0]}". Its closest keys: {", ".join(close) or "none"}.')

    def _add_read(self, keys: list[str]) -> None:
        """Check the data of one tensor, which the state holds under all these `keys`."""
        name, target = self._saved_key(keys), self.values[keys[0]]
        stored = self.reader.entries[name]
        if stored is None or stored.shape != target.shape:
            saved = f"has shape {stored.shape}" if stored else "is not a tensor"
            raise ShardingError(f'"{name}" {saved} in {self.path}, and has shape {tuple(target.shape)} in the state')
        if target.is_meta:
            target = _empty_like(target, target.dtype)
            self.new |= {self.paths[key]: target for key in keys}
        buffer = target
        if isinstance(target, ShardedTensor) and (layout := boxed_layout(target.sharding)) != target.sharding:
            buffer = empty(target.shape, layout.spec, target.mesh, dtype=target.dtype, device=target.device)
        for offsets, data in local_boxes(buffer):
            self.reader.verify(name, offsets, tuple(data.shape))
        self.reads.append((name, target, buffer))

    def _add_optimizer_state(self) -> None:
        """A fresh optimizer has no state yet, so its entries are made, each in its parameter's layout."""
        roots = {path[: path.index("param_groups")] for path in self.paths.values() if "param_groups" in path}
        by_shape: dict[Any, dict[Any, torch.Tensor]] = collections.defaultdict(dict)
        for value in self.values.values():
            if isinstance(value, torch.Tensor):
                by_shape[value.shape].setdefault(alias_key(value), value)
        counts: collections.Counter[Any] = collections.Counter()
        for key, saved_path in self.reader.paths.items():
            path, stored = tuple(saved_path), self.reader.entries[key]
            root = next((root for root in roots if path[: len(root) + 1] == (*root, "state")), None)
            if root is None or key in self.values:
                continue
            self.paths[key], self.values[key] = path, None
            if stored is None:
                continue
            # A state dict does not say whose state this is, but tensors of one shape come in the same order.
            candidates, kind = list(by_shape[stored.shape].values()), (path[len(root) + 2 :], stored.shape)
            like = candidates[counts[kind] % len(candidates)] if candidates else None
            counts[kind] += 1
            optimizer, _ = self.stateful.get(root, (None, None))
            if isinstance(optimizer, torch.optim.Optimizer):
                owner = dict(enumerate(parameters_of(optimizer))).get(_index(path[len(root) + 1]))
                if owner is None:
                    raise ShardingError(f'"{key}" in {self.path} is the state of a parameter that this optimizer lacks')
                like = unpad(owner)
                if like.shape != stored.shape:
                    like = torch.empty(stored.shape, device=owner.device)
            if not stored.shape:
                like = torch.empty((), device="cpu")
            if like is None:
                advice = "put the optimizer itself in the state"
                raise ShardingError(f'nothing in the state gives "{key}" a layout: {advice}')
            self.values[key] = self.new[path] = _empty_like(like, stored.dtype)

    def fill(self, show_progress: bool) -> None:
        total = sum(getattr(buffer, "sharding", buffer).nbytes for _, _, buffer in self.reads)
        progress = Progress(f"loading {self.path}", total, show_progress)
        for name, target, buffer in self.reads:
            for box in local_boxes(buffer):
                self.reader.read(name, box)
            progress.advance(getattr(buffer, "sharding", buffer).nbytes)
            if buffer is not target:
                target.copy_(buffer)
            elif isinstance(target, ShardedTensor):
                record_write(target._local)
                torch.autograd.graph.increment_version(target)

    def commit(self, value: Any, path: KeyPath) -> Any:
        """`value`, with what was loaded and is not already in its tensors."""
        if path in self.stateful and self.stateful[path][0] is value:
            self._commit_object(value, self._commit_parts(self.stateful[path][1], path))
            return value
        return self._commit_parts(value, path)

    def _commit_parts(self, value: Any, path: KeyPath) -> Any:
        if path in self.new:
            return self.new[path]
        if isinstance(value, MutableMapping):
            for key in list(value):
                value[key] = self.commit(value[key], (*path, str(key)))
            if "param_groups" in value and isinstance(value.get("state"), MutableMapping):
                depth = len(path) + 1
                for new_path, item in self.new.items():
                    if new_path[:depth] == (*path, "state"):
                        _set_nested(value["state"], (_index(new_path[depth]), *new_path[depth + 1 :]), item)
        elif isinstance(value, list | tuple):
            items = [self.commit(item, (*path, i)) for i, item in enumerate(value)]
            if isinstance(value, list):
                value[:] = items
            elif any(a is not b for a, b in zip(items, value, strict=True)):
                return tuple(items)
        return value

    def _commit_object(self, value: Any, contents: Any) -> None:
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

    def _commit_module(self, module: nn.Module, contents: Mapping[str, Any]) -> None:
        tensors = dict(named_tensors(module))
        for name, old in tensors.items():
            if old.is_meta and name in contents:
                fresh = carry(old, pad_like(contents[name], old).detach())
                fresh = nn.Parameter(fresh, old.requires_grad) if isinstance(old, nn.Parameter) else fresh
                torch.utils.swap_tensors(old, fresh)
        if left := [name for name, tensor in tensors.items() if tensor.is_meta]:
            warnings.warn(
                f"no checkpoint holds {', '.join(left[:4])}: give them values, as they are still on the meta device",
                stacklevel=5,
            )
        in_place = (
            name in tensors and isinstance(x, torch.Tensor) and alias_key(x) == alias_key(tensors[name])
            for name, x in contents.items()
        )
        if not all(in_place):
            module.load_state_dict(contents)


def _empty_like(like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """As `torch.empty_like`, but never on the meta device, and with no pending reduction."""
    if isinstance(like, ShardedTensor):
        place = device(like.mesh) if like.is_meta else like.device
        return empty(like.shape, like.sharding.reduced().spec, like.mesh, dtype=dtype, device=place)
    return torch.empty(like.shape, dtype=dtype, device="cpu" if like.is_meta else like.device)


def _index(name: Any) -> Any:
    """An optimizer numbers its parameters, and a checkpoint's paths spell the numbers."""
    return int(name) if str(name).isdecimal() else name


def _set_nested(container: Any, path: tuple, value: Any) -> None:
    """Set the item at `path`, making the lists and dicts on the way that are missing."""
    key, *rest = path
    if isinstance(container, list):
        container += [None] * (key + 1 - len(container))
    if not rest:
        container[key] = value
        return
    if (container[key] if isinstance(container, list) else container.get(key)) is None:
        container[key] = [] if isinstance(rest[0], int) else {}
    _set_nested(container[key], tuple(rest), value)
