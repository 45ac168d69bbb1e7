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

from shardlang.checkpoint import states
from shardlang.checkpoint.folder_reader import Folder
from shardlang.checkpoint.pieces import Source, boxes, in_boxes, memory_of
from shardlang.checkpoint.progress import Progress
from shardlang.checkpoint.saving import finish_saves
from shardlang.checkpoint.team import team_for
from shardlang.checkpoint.tensor_files import TensorFiles, files_in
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
    finish_saves()
    with torch.no_grad():
        loading = _Loading(state, path)
        team = team_for(loading.values.values(), f"load {len(loading.values)} entries from {path.name}")
        team.together(lambda: loading.check(team.leads), _same_checkpoint)
        loading.fill(team.leads)
        loading.commit(state, ())


def _same_checkpoint(same: bool) -> None:
    if not same:
        raise ShardingError("the ranks see different checkpoints at this path: load from a shared file system")


class _Loading:
    def __init__(self, state: Any, path: Path) -> None:
        self.state, self.path = state, path
        self.opened: dict[states.Path, tuple[Any, Any]] = {}  # each stateful object, and its contents
        self.values, self.paths = states.flatten(state, self._open)
        self.made: dict[Any, torch.Tensor] = {}  # by memory, the tensors that take the place of those without data
        self.new: dict[states.Path, Any] = {}  # the values to put in the state
        self.reads: dict[Any, tuple[str, torch.Tensor, torch.Tensor]] = {}  # by memory: key, target, and buffer
        self.source: Source

    def _open(self, value: Any, path: states.Path) -> Any:
        self.opened[path] = value, states.contents(value)
        return self.opened[path][1]

    def check(self, leads: bool) -> str:
        ours = self.path.suffix.lower() != ".safetensors" and (self.path / ".metadata").exists()
        files = [] if ours else files_in(self.path)
        self.source = TensorFiles(files) if files else Folder(self.path, check_all=leads)
        self._add_absent()
        tied = collections.defaultdict(list)
        for key, value in self.values.items():
            if isinstance(value, torch.Tensor):
                tied[memory_of(value)].append(key)
            elif self.source.entries[name := self._found([key])] is None:
                self.new[self.paths[key]] = self.source.value(name)
            else:
                raise ShardingError(
                    f'"{key}" is a tensor in {self.path}, and a {type(value).__name__} in the state: put a tensor there'
                )
        for memory, keys in tied.items():
            self._add_read(memory, keys)
        return self.source.identity

    def _found(self, keys: list[str]) -> str:
        """The checkpoint's name for one of these keys. A Hugging Face file may lack the base model's prefix."""
        prefix = f"{getattr(self.state, 'base_model_prefix', '')}."
        names = [*keys, *(key.removeprefix(prefix) for key in keys), *(prefix + key for key in keys)]
        if found := [name for name in names if name in self.source.entries]:
            return found[0]
        close = difflib.get_close_matches(keys[0], self.source.entries, 3, 0)
        raise ShardingError(f'{self.path} has no "{keys[0]}". Its closest keys: {", ".join(close) or "none"}.')

    def _add_read(self, memory: Any, keys: list[str]) -> None:
        name, target = self._found(keys), self.values[keys[0]]
        stored = self.source.entries[name]
        if stored is None or stored.shape != target.shape:
            saved = f"has shape {stored.shape}" if stored else "is not a tensor"
            raise ShardingError(f'"{name}" {saved} in {self.path}, and has shape {tuple(target.shape)} in the state')
        if target.is_meta:
            target = self.made[memory] = _blank(target, target.dtype)
            self.new |= {self.paths[key]: target for key in keys}
        buffer = target
        if isinstance(target, ShardedTensor) and (layout := in_boxes(target.sharding)) != target.sharding:
            buffer = empty(target.shape, layout.spec, target.mesh, dtype=target.dtype, device=target.device)
        for offsets, data in boxes(buffer):
            self.source.verify(name, offsets, tuple(data.shape))
        self.reads[memory] = name, target, buffer

    def _add_absent(self) -> None:
        """A fresh optimizer has no state yet, so its entries are made, each in its parameter's layout."""
        groups = {path[: path.index("param_groups")] for path in self.paths.values() if "param_groups" in path}
        alike: dict[Any, dict[Any, torch.Tensor]] = collections.defaultdict(dict)
        for value in self.values.values():
            if isinstance(value, torch.Tensor):
                alike[value.shape].setdefault(memory_of(value), value)
        counts: collections.Counter[Any] = collections.Counter()
        for key, path in self.source.paths.items():
            at = next((len(root) for root in groups if tuple(path[: len(root) + 1]) == (*root, "state")), None)
            if at is None or key in self.values:
                continue
            stored, optimizer = self.source.entries[key], self.opened.get(tuple(path[:at]), [None])[0]
            self.paths[key], self.values[key] = tuple(path), None
            if stored is None:
                continue
            # A state dict does not say whose state this is, but tensors of one shape come in the same order.
            models = list(alike[stored.shape].values())
            models = models[counts[path[at + 2 :], stored.shape] % max(len(models), 1) :]
            counts[path[at + 2 :], stored.shape] += 1
            if isinstance(optimizer, torch.optim.Optimizer):
                owners = dict(enumerate(states.parameters_of(optimizer)))
                if (owner := owners.get(_index(path[at + 1]))) is None:
                    raise ShardingError(f'"{key}" in {self.path} is the state of a parameter that this optimizer lacks')
                models = [
                    unpad(owner)
                    if unpad(owner).shape == stored.shape
                    else torch.empty(stored.shape, device=owner.device)
                ]
            if stored.shape and not models:
                raise ShardingError(
                    f'nothing in the state gives "{key}" a layout: put the optimizer itself in the state'
                )
            blank = (
                _blank(models[0], stored.dtype) if stored.shape else torch.empty((), dtype=stored.dtype, device="cpu")
            )
            self.values[key] = self.new[tuple(path)] = blank

    def fill(self, shown: bool) -> None:
        total = sum(getattr(buffer, "sharding", buffer).nbytes for _, _, buffer in self.reads.values())
        progress = Progress(f"loading {self.path}", total, shown)
        for name, target, buffer in self.reads.values():
            for box in boxes(buffer):
                self.source.read(name, box)
            progress.advance(getattr(buffer, "sharding", buffer).nbytes)
            if buffer is not target:
                target.copy_(buffer)
            elif isinstance(target, ShardedTensor):
                record_write(target._local)
                torch.autograd.graph.increment_version(target)

    def commit(self, value: Any, path: states.Path) -> Any:
        """`value`, with what was loaded and is not already in its tensors."""
        if path in self.opened and self.opened[path][0] is value:
            self._commit_object(value, self._commit_parts(self.opened[path][1], path))
            return value
        return self._commit_parts(value, path)

    def _commit_parts(self, value: Any, path: states.Path) -> Any:
        if path in self.new:
            return self.new[path]
        if isinstance(value, MutableMapping):
            for key in list(value):
                value[key] = self.commit(value[key], (*path, str(key)))
            if "param_groups" in value and isinstance(value.get("state"), MutableMapping):
                for place in [place for place in self.new if place[: len(path) + 1] == (*path, "state")]:
                    _put(value["state"], (_index(place[len(path) + 1]), *place[len(path) + 2 :]), self.new[place])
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
            for i, owner in enumerate(states.parameters_of(value)) if isinstance(value, torch.optim.Optimizer) else ():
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
            name in tensors and isinstance(x, torch.Tensor) and memory_of(x) == memory_of(tensors[name])
            for name, x in contents.items()
        )
        if not all(in_place):
            module.load_state_dict(contents)


def _blank(like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(like, ShardedTensor):
        return empty(
            like.shape,
            like.sharding.reduced().spec,
            like.mesh,
            dtype=dtype,
            device=device(like.mesh) if like.is_meta else like.device,
        )
    return torch.empty(like.shape, dtype=dtype, device="cpu" if like.is_meta else like.device)


def _index(name: Any) -> Any:
    """An optimizer numbers its parameters, and a checkpoint's paths spell the numbers."""
    return int(name) if str(name).isdecimal() else name


def _put(home: Any, path: tuple, value: Any) -> None:
    for step, following in zip(path, (*path[1:], None), strict=True):
        if isinstance(home, list):
            home += [None] * (step + 1 - len(home))
        if following is None or (home[step] if isinstance(home, list) else home.get(step)) is None:
            home[step] = value if following is None else [] if isinstance(following, int) else {}
        home = home[step]
