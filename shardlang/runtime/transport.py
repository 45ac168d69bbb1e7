"""What the interpreter asks of a transport, and the two that need no network.

The simulated transport is the definition of each collective, over a list of tensors. Sum, max and min are defined
here once, so that every transport and every replica gives the same bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import torch

from shardlang.core.mesh import Mesh

T = TypeVar("T")
Shards: TypeAlias = list[torch.Tensor]  # one per mesh position that this process owns
WaitFn: TypeAlias = Callable[[], T]  # waits for communication that has started, and gives its result

_COMBINE: dict[str, Callable[..., torch.Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}
_STORAGE_ONLY = {  # dtypes with no arithmetic of their own, and where to do it
    torch.uint16: torch.int64,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
    torch.complex32: torch.complex64,
}


class Message(NamedTuple):
    sender: int
    receiver: int
    data: torch.Tensor  # contiguous


class SendRecv(NamedTuple):
    """Messages between ranks, at most one for each ordered pair. Receiving fills `data`.

    With `within`, it is an all-to-all of any sizes in each group along some axes of a mesh: every rank of the
    mesh makes the request, even with no message, and no message leaves its group. The device is that of the data.
    """

    sends: list[Message]
    receives: list[Message]
    within: tuple[Mesh, tuple[int, ...], torch.device] | None = None


class Collective(NamedTuple):
    """A collective in each group of k ranks along `axes`. Rows are in order of rank.

    all_reduce: (n,) to (n,).  reduce_scatter: (k, n) to (n,).
    all_gather: (n,) to (k, n).  all_to_all: (k, n) to (k, n).
    """

    kind: Literal["all_reduce", "reduce_scatter", "all_gather", "all_to_all"]
    mesh: Mesh
    axes: tuple[int, ...]
    reduction: str
    data: Shards


def identity(reduction: str, dtype: torch.dtype) -> float | int | bool:
    """The value that leaves any other unchanged under `reduction`."""
    if reduction == "sum":
        return -0.0 if dtype.is_floating_point else 0
    if dtype == torch.bool:
        return reduction == "min"
    if dtype.is_floating_point and dtype.itemsize > 1:
        return float("inf" if reduction == "min" else "-inf")
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.max if reduction == "min" else limits.min


def combine(parts: Sequence[torch.Tensor], reduction: str) -> torch.Tensor:
    """The tensors reduced in order, into a new one. Short floats add up in float32, and are rounded once."""
    if len(parts) == 1:
        return parts[0].clone()
    dtype = parts[0].dtype
    short = dtype.is_floating_point and dtype.itemsize < (4 if len(parts) > 2 else 2)
    wide = torch.float32 if short else _STORAGE_ONLY.get(dtype)
    op = _COMBINE[reduction]
    if wide is None:
        return functools.reduce(lambda total, part: op(total, part, out=total), parts[2:], op(*parts[:2]))
    if dtype == torch.uint64 and reduction != "sum":  # flipping the top bit makes signed order agree
        top = torch.iinfo(torch.int64).min
        return (combine([part.view(wide) ^ top for part in parts], reduction) ^ top).view(dtype)
    if reduction == "sum" and dtype in (torch.bfloat16, torch.float16):  # they widen as they are added, with no copy
        return functools.reduce(torch.Tensor.add_, parts[1:], parts[0].to(wide)).to(dtype)
    return functools.reduce(op, (part.to(wide) for part in parts)).to(dtype)


class Transport:
    """A transport that owns no rank. Programs on it are planned in full, and compute nothing."""

    @functools.cached_property
    def _owned(self) -> dict[Hashable, Any]:
        return {}

    def owned(self, make: Callable[..., T], *args: Hashable) -> T:
        """The job's one `make(*args)`. State that outlives an op, such as the gradient reducer, lives here."""
        return self._owned.get((make, args)) or self._owned.setdefault((make, args), make(*args))

    def positions(self, mesh: Mesh) -> Sequence[int]:
        """The positions of `mesh` whose shards this process holds."""
        return ()

    def device(self, mesh: Mesh) -> torch.device | None:
        """Where this process keeps shards; None if wherever the data is."""
        return mesh.device

    def prefers_collectives(self, mesh: Mesh, device: torch.device) -> bool:
        """Whether an all-gather or an all-to-all beats the same blocks sent as messages."""
        return False

    def begin(self, meshes: tuple[Mesh, ...], key: Hashable, describe: Callable[[], str], history: int = 0) -> Any:
        """The id, for `start`, of a collective among the ranks of `meshes`. They compare it if `key` is new.

        `history` tells apart the collectives of one `key` that carry different tensors.
        """

    def check_next(self, mesh: Mesh) -> None:
        """The next collective on `mesh` gives the user a value, so it must not be paired with another."""

    def start(self, collective_id: Any, request: SendRecv | Collective) -> WaitFn:
        """Start `request`. Calling the result waits, and gives a collective's outputs."""
        return lambda: []

    # The next four pass JSON values between the processes of a mesh, off the data path.

    def all_equal(self, mesh: Mesh, what: str, value: Callable[[], Any], once: bool = False) -> bool:
        """Whether all have the same `value()`. With `once`, only the first time for this `what`; later it is true."""
        return True

    def broadcast(self, mesh: Mesh, what: str, value: Any) -> Any:
        """The lowest rank's value."""
        return value

    def reduce(self, mesh: Mesh, what: str, value: Any, merge: Callable[[Any, Any], Any]) -> Any:
        """All values, merged two at a time in no given order."""
        return value

    def share(self, mesh: Mesh, what: str, value: Callable[[], Any]) -> list[Any]:
        """Each real rank's `value()`, in order. Unlike the three above, it costs a rank more in a larger job."""
        return []

    def forget(self, mesh: Mesh, what: str) -> None:
        """Let `what` be compared once more, because the ranks found its values wrong."""

    def draw(self, mesh: Mesh, key: int, steady: bool) -> int:
        """The random key that all ranks use, given this one's. `steady` draws recur in every training step."""
        return key


class Simulated(Transport):
    """Every rank in this process."""

    def __init__(self, collectives: bool = False) -> None:
        self.collectives = collectives

    def positions(self, mesh: Mesh) -> Sequence[int]:
        return range(mesh.size)

    def prefers_collectives(self, mesh: Mesh, device: torch.device) -> bool:
        return self.collectives

    def start(self, collective_id: Any, request: SendRecv | Collective) -> WaitFn:
        if isinstance(request, SendRecv):
            sent = {(sender, receiver): data for sender, receiver, data in request.sends}
            for sender, receiver, data in request.receives:
                data.copy_(sent.pop((sender, receiver)).view(data.shape))
            assert not sent, "a message has no receiver"
            return lambda: None
        results: dict[int, torch.Tensor] = {}
        for position in range(request.mesh.size):
            if position not in results:
                group = request.mesh.group(position, request.axes)
                outputs = _simulate(request.kind, [request.data[p] for p in group], request.reduction)
                results.update(zip(group, outputs, strict=True))
        return lambda: [results[position] for position in range(request.mesh.size)]


def _simulate(kind: str, inputs: Shards, reduction: str) -> Shards:
    ranks = range(len(inputs))
    if kind == "all_reduce":
        total = combine(inputs, reduction)
        return [total, *(total.clone() for _ in ranks[1:])]
    if kind == "reduce_scatter":
        return [combine([rows[r] for rows in inputs], reduction) for r in ranks]
    if kind == "all_gather":
        return [torch.stack(inputs) for _ in ranks]
    return [torch.stack([rows[r] for rows in inputs]) for r in ranks]


NO_DATA = Transport()
SIMULATED = Simulated()
