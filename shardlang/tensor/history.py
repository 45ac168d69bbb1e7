"""What the ranks compare of a tensor's past, when they next communicate it.

A tensor's *history* is a hash of the ops behind it. A step's identity includes it, so that two steps with one plan
are not taken for each other. Only numbers go into it, because their hashes are the same in every process. Copies
and moves keep the history, so it does not matter which rank made a copy, or when.

A plain operand must be equal on all ranks, but its op may be one that only this rank runs. So the op only leaves a
`PlainUse` on its results, and the ranks compare those at the next move or parameter update that depends on them.
Only those comparisons are counted, and all ranks make them together, so all agree on which uses are due.
"""

from __future__ import annotations

import collections
import functools
import itertools
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from shardlang import _torch
from shardlang.core.errors import ShardingError, user_line
from shardlang.core.mesh import Mesh
from shardlang.plans.steps import Exchange, Plan
from shardlang.rules.call import Operand, leaves
from shardlang.runtime.agreement import CheckedTransport
from shardlang.runtime.buckets import as_bytes
from shardlang.runtime.collective_log import format_by_rank
from shardlang.runtime.transport import Transport
from shardlang.tensor.local_shards import LocalShards, Memory, TensorMeta

COMPARISONS = 3  # of each plain operand
MAX_CHECKSUMS = 8  # of one plain operand between two comparisons, so that one that is never compared stops costing
SAME_VALUE = 0  # the seed of a task that only copies or aliases its operand
PLAIN = 1  # the history of an op's plain operand. Plain data with none is noted when it is moved.
_NUMBERS = (int, float, complex)
OWN_DATA = (
    "Every rank must hold the same values for it. "
    "Use shard_batch for a batch of each rank's own rows, and from_local for other data of its own."
)
_ORDER = itertools.count()


def seed_of(name: object, arguments: Any = ()) -> int:
    """What an op adds to a history: its name, its operands' shapes, and the numbers and dtypes among its arguments."""
    kept = [
        tuple(leaf.shape) if isinstance(leaf, Operand) else leaf
        for leaf in leaves(arguments)
        if isinstance(leaf, (Operand, torch.dtype, *_NUMBERS))
    ]
    return zlib.crc32(f"{name}{kept}".encode()) + 1


def mix_scalars(history: int, scalars: Iterable[Any]) -> int:
    for scalar in scalars:
        if isinstance(scalar, _NUMBERS) and scalar == scalar:  # a NaN hashes by its address
            history = hash((history, scalar))
    return history


def derive(memory: Memory, seed: int, operands: Sequence[LocalShards], scalars: Sequence[Any] = ()) -> None:
    """Give `memory` the past of a task's result."""
    history = seed
    for local in operands:
        source = local.memory
        history = hash((history, source.history + local.view))
        if source.plain_uses:
            memory.plain_uses |= due(source)
    if scalars:
        history = mix_scalars(history, scalars)
    memory.history = history if seed else operands[0].history


def view_of(base: LocalShards, meta: TensorMeta, shards: list[torch.Tensor], offset: int, seed: int) -> LocalShards:
    view = hash((seed, base.view)) if seed else base.view
    return LocalShards(meta, shards, base.memory, base.write_through, base.offset + offset, view)


def computed(
    seed: int,
    operands: Sequence[LocalShards],
    scalars: Sequence[Any],
    results: Sequence[LocalShards],
    writes: Sequence[int],
) -> None:
    """Pass the past of a task's operands on to its new results, and to the operands that it wrote to."""
    past = Memory()
    derive(past, seed, operands, scalars)
    if writes:
        written = [operands[i] for i in writes]
        if past.plain_uses and any(local.memory.trained for local in written):
            compare_plain([past])  # a replicated model may never send anything
        results = [*results, *written]
    for i, local in enumerate(results):
        local.memory.history, local.memory.plain_uses = past.history + i, past.plain_uses


def of_new_data(meta: TensorMeta) -> int:
    """The history of data that all ranks bring in together: how often they have done so in this layout.

    A gradient has none, as one rank may take it alone.
    """
    if not isinstance(meta.transport, CheckedTransport) or _torch.backward_id() >= 0:
        return 0
    counts: collections.Counter = meta.transport.owned(collections.Counter)
    counts[meta.layout] += 1
    return seed_of(f"{meta.layout.spec} {counts[meta.layout]}")


class Effect(NamedTuple):
    """What a plan does to a history."""

    seed: int  # `SAME_VALUE`, unless it shifts or flips the data
    fills_target: bool
    same_ranks: bool
    new_ranks: bool  # whether some ranks only receive. Those may have any stand-in for the source.


@functools.lru_cache(maxsize=1 << 13)
def effect_of(plan: Plan) -> Effect:
    windows = [s for s in plan.steps if isinstance(s, Exchange) and (any(s.shift) or s.mirrored)]
    seed = seed_of("window", [(s.shift, s.mirrored) for s in windows]) if windows else SAME_VALUE
    rows = itertools.zip_longest(windows[0].shift if windows else (), plan.src.shape, plan.dst.shape, fillvalue=0)
    senders, receivers = set(plan.src.mesh.ranks), set(plan.dst.mesh.ranks)
    fills = all(0 <= shift <= have - need for shift, have, need in rows)
    return Effect(seed, fills, senders == receivers, not receivers <= senders)


def moving(source: LocalShards, plan: Plan, target: LocalShards) -> int:
    """Pass the past of `source` on to `target`. Returns the history that the ranks of the move compare."""
    effect, memory = effect_of(plan), target.memory
    if source.plain is not None and not source.memory.history:
        meta = source.meta
        if operand := plain_operand(meta, seed_of("copy", meta), "the plain tensor that is copied to shards"):
            operand.note(source.memory, source.plain)
    history = hash((effect.seed, source.history)) if effect.seed else source.history
    compared = history
    if effect.new_ranks:
        compared, history = 0, of_new_data(target.meta)
    uses = due(source.memory) if effect.same_ranks and source.memory.plain_uses else frozenset()
    if effect.fills_target and not target.view:
        memory.history, memory.plain_uses = history, uses
    else:
        memory.history, memory.plain_uses = hash((target.history, history)), memory.plain_uses | uses
    return compared


@attrs.define(eq=False)
class PlainOperand:
    """One operand of one kind of call, on one mesh of real ranks."""

    transport: Transport
    mesh: Mesh
    seed: int
    what: str = ""
    comparisons: int = 0
    checksums: int = 0  # that this rank has taken since the last comparison
    order: int = attrs.Factory(_ORDER.__next__)

    def note(self, memory: Memory, tensor: torch.Tensor, line: str = "") -> None:
        """Leave a use of `tensor` on `memory`, if this operand is still to be compared."""
        # On a GPU, plain backward kernels add in no fixed order, so equal work gives gradients with other bits.
        if self.comparisons >= COMPARISONS or (_torch.backward_id() >= 0 and not tensor.is_cpu):
            return
        use = PlainUse(self, self.comparisons)
        if self.checksums < MAX_CHECKSUMS and not _torch.is_faking():
            self.checksums += 1
            with _torch.without_modes():
                use = use._replace(number=self.checksums, checksum=checksum(tensor), line=line or user_line())
        memory.plain_uses |= {use}


class PlainUse(NamedTuple):
    operand: PlainOperand
    comparisons: int  # of the operand, before this use. The next one settles it.
    number: int = 0  # among those with a checksum since then
    checksum: str = ""
    line: str = ""


def plain_operand(meta: TensorMeta, seed: int, what: str) -> PlainOperand | None:
    """The job's record of an operand with this replicated `meta`; None if this rank has no one to compare it with."""
    mesh, transport = meta.layout.mesh, meta.transport
    if (
        not isinstance(transport, CheckedTransport)
        or not meta.positions
        or mesh.size == 1
        or meta.device.type == "meta"
    ):
        return None
    operand = transport.owned(PlainOperand, transport, mesh, seed)
    operand.what = operand.what or f"{what}, of shape {tuple(meta.shape)},"
    return operand


def checksum(tensor: torch.Tensor) -> str:
    if tensor.is_meta:
        return "no data"
    data = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    return f"checksum {zlib.crc32(as_bytes(data).numpy().data):08x}"


def due(memory: Memory) -> frozenset[PlainUse]:
    """The uses behind `memory` that are yet to be compared. It forgets the others."""
    if any(use.comparisons != use.operand.comparisons for use in memory.plain_uses):
        memory.plain_uses = frozenset(use for use in memory.plain_uses if use.comparisons == use.operand.comparisons)
    return memory.plain_uses


def compare_plain(memories: Iterable[Memory]) -> None:
    """Raise on every rank if a plain operand behind `memories` differed between ranks. All must call it."""
    uses = [use for memory in memories if memory.plain_uses for use in due(memory)]
    if not uses:
        return
    uses.sort(key=lambda use: (use.operand.order, use.number))
    transport, mesh = uses[0].operand.transport, uses[0].operand.mesh
    own: dict[str, list[str]] = {}
    for use in filter(lambda use: use.checksum, uses):
        own.setdefault(str(use.operand.seed), []).append(use.checksum)
    merged = transport.reduce(mesh, "a comparison of plain operands", own, _merge_checksums)
    differing = next((int(seed) for seed, checksums in merged.items() if checksums is None), None)
    for operand in {use.operand for use in uses}:
        operand.checksums, operand.comparisons = 0, operand.comparisons + (differing is None)
    if differing is None:
        return
    found = [[f"{u.operand.what} at {u.line}", u.checksum] for u in uses if u.operand.seed == differing and u.checksum]
    rows = dict(zip(sorted(mesh.ranks), transport.share(mesh, "one plain operand", lambda: found), strict=True))
    every = [use for row in rows.values() for use in row]
    counts = collections.Counter(checksum for _, checksum in every)
    what = min(every, key=lambda use: counts[use[1]])[0]
    by_rank = {rank: ", ".join(dict.fromkeys(own for _, own in row)) or "not taken" for rank, row in rows.items()}
    raise ShardingError(f"{what} differs between ranks\n{format_by_rank(by_rank)}\n  {OWN_DATA}")


def _merge_checksums(left: dict[str, Any], right: dict[str, Any]) -> dict[str, Any]:
    """None for an operand that differs. A rank that has spent `MAX_CHECKSUMS` on ops of its own has only some."""
    merged = left | right
    for seed in left.keys() & right.keys():
        first, second = left[seed], right[seed]
        nested = first and second and (set(first) <= set(second) or set(second) <= set(first))
        merged[seed] = sorted({*first, *second}) if nested else None
    return merged
