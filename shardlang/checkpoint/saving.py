"""`save`."""

from __future__ import annotations

import concurrent.futures
import functools
import os
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from shardlang.checkpoint import folder_format, folder_writer, states, tensor_files
from shardlang.checkpoint.pieces import Box, Stored, boxes, in_boxes, memory_of
from shardlang.checkpoint.team import Team, team_for
from shardlang.core.cuts import Factor, whole
from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.runtime.distributed import Distributed
from shardlang.tensor.sharded import ShardedTensor

SHARED_BYTES = 1 << 20  # the ranks take turns to write plain tensors above this size
_background = concurrent.futures.ThreadPoolExecutor(1, "shardlang-save")
_unfinished: list[concurrent.futures.Future] = []


def save(state: Any, path: str | os.PathLike[str], *, background: bool = False) -> concurrent.futures.Future | None:
    """Write a nested dict of tensors, values, modules, optimizers and generators. Every rank calls it.

    `path` is a folder, or a `.safetensors` file. What was there stays whole until the save is complete.
    With `background`, the values are copied to the CPU, and a future of the rest is returned.
    """
    path = Path(path).expanduser().absolute()
    finish_saves()
    with torch.no_grad():
        values, paths = states.flatten(state, lambda value, _: states.contents(value))
        entries = {
            key: Stored(tuple(v.shape), v.dtype) if isinstance(v, torch.Tensor) else None for key, v in values.items()
        }
        if empty := [key for key, value in values.items() if getattr(value, "is_meta", False)]:
            raise ShardingError(f'"{empty[0]}" is on the meta device, so it has no values to save: initialise it first')
        layouts = [(key, entries[key], str(getattr(value, "spec", ""))) for key, value in values.items()]
        team = team_for(
            values.values(),
            f"save {len(values)} entries, digest {zlib.crc32(repr(layouts).encode()):x}, to {path.name}",
        )
        if path.suffix.lower() == ".safetensors":
            tensor_files.header(entries)
            rows = ((key, _own(key, value, team, _in_rows, background)) for key, value in values.items())
            write = functools.partial(tensor_files.write, path, team, list(rows) if background else rows, entries)
        else:
            firsts: dict[Any, str] = {}
            ties = {key: firsts.setdefault(memory_of(v), key) for key, v in values.items() if entries[key]}
            ties = {alias: key for alias, key in ties.items() if alias != key}
            parts: dict[str, Any] = {key: folder_format.encode(key, v) for key, v in values.items() if not entries[key]}
            parts = parts if team.leads else {}
            parts |= {key: _own(key, values[key], team, in_boxes, background) for key in firsts.values()}
            write = functools.partial(folder_writer.write, path, team, parts, entries, paths, ties)
        job = write if team.rank in team.ranks else lambda: None
        if not background:
            return job()
    future = _background.submit(job)
    _unfinished.append(future)
    future.add_done_callback(_report)
    return future


def finish_saves() -> None:
    """Wait for a background save, if one is running."""
    concurrent.futures.wait(_unfinished)
    _unfinished.clear()


def _own(key: str, tensor: torch.Tensor, team: Team, arrange: Any, copy: bool) -> list[Box]:
    """The boxes that this rank writes."""
    everywhere = not (isinstance(tensor, ShardedTensor) and isinstance(tensor._local.meta.transport, Distributed))
    turn = zlib.crc32(key.encode()) * (tensor.numel() * tensor.itemsize > SHARED_BYTES)
    if everywhere and team.rank != team.ranks[turn % len(team.ranks)]:
        return []
    if isinstance(tensor, ShardedTensor) and (layout := arrange(tensor.sharding)) != tensor.sharding:
        tensor = tensor.reshard(layout.spec)
    found: Iterator[Box] = boxes(tensor, once=key)
    return [Box(offsets, data.to("cpu", copy=True)) for offsets, data in found] if copy else list(found)


def _in_rows(layout: Layout) -> Layout:
    """A layout in which each shard is one stretch of the whole tensor's bytes."""
    cuts = [(Factor(size, layout.split_axes),) if dim == 0 else whole(size) for dim, size in enumerate(layout.shape)]
    return layout.reduced().with_cuts(cuts)


def _report(future: concurrent.futures.Future) -> None:
    if future.exception():
        warnings.warn(f"a background save failed: {future.exception()}", stacklevel=1)
