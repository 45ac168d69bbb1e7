"""`save`: find what each rank writes, and write it now or on a background thread."""

from __future__ import annotations

import functools
import os
import threading
import warnings
import zlib
from collections.abc import Callable, Mapping
from concurrent import futures
from pathlib import Path
from typing import Any

import torch

from shardlang.checkpoint import dcp_folder, outline, safetensors_files
from shardlang.checkpoint.coordinator import Coordinator, coordinator_for
from shardlang.checkpoint.dcp_metadata import Manifest
from shardlang.checkpoint.state_dict import EXTRA_STATE, alias_key, boxed_layout, flatten, is_free_form, local_boxes
from shardlang.checkpoint.storage import Box, TensorInfo
from shardlang.core.cuts import Factor, whole
from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.runtime.distributed import Distributed
from shardlang.tensor.sharded import ShardedTensor

SHARED_BYTES = 1 << 20  # the ranks take turns to write plain tensors above this size


class _BackgroundSaves:
    """The thread on which this process's background saves run, one after another."""

    def __init__(self) -> None:
        self._executor = futures.ThreadPoolExecutor(1, "shardlang-save")
        self._lock = threading.Lock()
        self._latest: futures.Future | None = None

    def submit(self, write: Callable[[], None]) -> futures.Future:
        with self._lock:
            future = self._latest = self._executor.submit(write)
        future.add_done_callback(_warn_of_failure)
        return future

    def wait(self) -> None:
        with self._lock:
            if self._latest is not None:
                futures.wait([self._latest])
                self._latest = None


BACKGROUND_SAVES = _BackgroundSaves()


def save(state: Any, path: str | os.PathLike[str], *, background: bool = False) -> futures.Future | None:
    """Write a nested dict of tensors, values, modules, optimizers and generators. Every rank calls it.

    `path` is a folder, or a `.safetensors` file. What was there stays whole until the save is complete.
    With `background`, the values are copied to the CPU, and a future of the rest is returned.
    """
    path = Path(path).expanduser().absolute()
    BACKGROUND_SAVES.wait()
    with torch.no_grad():
        write = _prepare(state, path, copy=background)
        return BACKGROUND_SAVES.submit(write) if background else write()


def _prepare(state: Any, path: Path, copy: bool) -> Callable[[], None]:
    """A function that writes this rank's share. With `copy`, it no longer depends on the state."""
    values, paths, stateful, containers, _ = flatten(state)
    is_safetensors = path.suffix.lower() == ".safetensors"
    if outline.KEY in values:
        raise ShardingError(f'a checkpoint has its own use for the key "{outline.KEY}": rename that entry')
    has_extra_state = any(str(at[-1]).endswith(EXTRA_STATE) for at in containers if at)
    if not is_safetensors and (has_extra_state or any(is_free_form(value) for value, _ in stateful.values())):
        values[outline.KEY], paths[outline.KEY] = outline.describe(containers), (outline.KEY,)
    tensors = {key: value for key, value in values.items() if isinstance(value, torch.Tensor)}
    entries = dict.fromkeys(values) | {key: TensorInfo(tuple(x.shape), x.dtype) for key, x in tensors.items()}
    require_values(tensors)
    layouts = [(key, entries[key], str(getattr(value, "spec", ""))) for key, value in values.items()]
    what = f"save {len(values)} entries, digest {zlib.crc32(repr(layouts).encode()):x}, to {path.name}"
    coordinator = coordinator_for(values.values(), what)
    if is_safetensors:
        safetensors_files.check_entries(entries)
        rows = ((key, own_rows(key, tensor, coordinator, copy)) for key, tensor in tensors.items())
        write = functools.partial(safetensors_files.write, path, coordinator, list(rows) if copy else rows, entries)
    else:
        encoded = {key: dcp_folder.encode(key, value) for key, value in values.items() if key not in tensors}
        parts: dict[str, Any] = (
            encoded if coordinator.is_first else {}
        )  # every rank encodes them, so that all refuse alike
        first_keys: dict[Any, str] = {}
        ties = {}
        for key, tensor in tensors.items():
            first_key = first_keys.setdefault(alias_key(tensor), key)
            if first_key != key:
                ties[key] = first_key
        parts |= {key: _own_boxes(key, tensors[key], coordinator, boxed_layout, copy) for key in first_keys.values()}
        write = functools.partial(dcp_folder.write, path, coordinator, Manifest(entries, paths, ties), parts)
    return write if coordinator.rank in coordinator.ranks else lambda: None


def require_values(tensors: Mapping[str, torch.Tensor]) -> None:
    if empty := [key for key, tensor in tensors.items() if tensor.is_meta]:
        raise ShardingError(f'"{empty[0]}" is on the meta device, so it has no values to save: initialise it first')


def own_rows(key: str, tensor: torch.Tensor, coordinator: Coordinator, copy: bool = False) -> list[Box]:
    """The rows that this rank writes to a safetensors file."""
    return _own_boxes(key, tensor, coordinator, _row_layout, copy)


def _own_boxes(key: str, tensor: torch.Tensor, coordinator: Coordinator, arrange: Callable, copy: bool) -> list[Box]:
    """The boxes that this rank writes, once the tensor is in the layout that `arrange` makes of its own."""
    on_every_rank = not (isinstance(tensor, ShardedTensor) and isinstance(tensor._local.meta.transport, Distributed))
    turn = zlib.crc32(key.encode()) if tensor.numel() * tensor.itemsize > SHARED_BYTES else 0
    if on_every_rank and coordinator.rank != coordinator.ranks[turn % len(coordinator.ranks)]:
        return []
    if isinstance(tensor, ShardedTensor) and (layout := arrange(tensor.sharding)) != tensor.sharding:
        tensor = tensor.reshard(layout.spec)
    boxes = local_boxes(tensor, dedup_key=key)
    return [Box(offsets, data.to("cpu", copy=True)) for offsets, data in boxes] if copy else list(boxes)


def _row_layout(layout: Layout) -> Layout:
    """A layout in which each shard is one stretch of the whole tensor's bytes."""
    cuts = [(Factor(size, layout.split_axes),) if dim == 0 else whole(size) for dim, size in enumerate(layout.shape)]
    return layout.reduced().with_cuts(cuts)


def _warn_of_failure(future: futures.Future) -> None:
    if future.exception():
        warnings.warn(f"a background save failed: {future.exception()}", stacklevel=1)
