"""An operand that a forward op moved, kept so that its backward op need not move it again.

The copy belongs to the operand's `Memory`, so whatever frees the operand, such as a checkpoint, frees it too. A jitted
program saves the copy in the operand's place.
"""

from __future__ import annotations

from shardlang.tensor.local_shards import LocalShards


def keep_copy(local: LocalShards, copy: LocalShards) -> None:
    memory = local.memory
    memory.kept = (memory.kept or {}) | {(local.meta, local.offset): (memory.writes(), copy)}


def kept_copy(local: LocalShards) -> LocalShards:
    """The copy, if there is one and nothing has written to the tensor since; or else `local` itself."""
    writes, copy = (local.memory.kept or {}).get((local.meta, local.offset), (None, local))
    return copy if writes == local.memory.writes() else local


def forget_copy(local: LocalShards) -> None:
    (local.memory.kept or {}).pop((local.meta, local.offset), None)
