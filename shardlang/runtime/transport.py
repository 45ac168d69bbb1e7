"""What the interpreter asks of a transport, and the two that need no network.

The simulated transport is the definition of each collective, over a list of tensors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import torch

from shardlang.core.mesh import Mesh
from shardlang.runtime.reductions import combine

T = TypeVar("T")
Shards: TypeAlias = list[torch.Tensor]  # one per mesh position that this process owns
Wait: TypeAlias = Callable[[], Any]


class Message(NamedTuple):
    sender: int
    receiver: int
    data: torch.Tensor  # contiguous


class Swap(NamedTuple):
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

    def begin(self, meshes: tuple[Mesh, ...], key: Hashable, describe: Callable[[], str]) -> Any:
        """Number a step that all ranks of `meshes` take. The result goes to `start`."""

    def start(self, step: Any, request: Swap | Collective) -> Wait:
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
        """The random key that all ranks use, given this one's. `steady` draws recur at every step."""
        return key


class Simulated(Transport):
    """Every rank in this process."""

    def __init__(self, collectives: bool = False) -> None:
        self.collectives = collectives

    def positions(self, mesh: Mesh) -> Sequence[int]:
        return range(mesh.size)

    def prefers_collectives(self, mesh: Mesh, device: torch.device) -> bool:
        return self.collectives

    def start(self, step: Any, request: Swap | Collective) -> Wait:
        if isinstance(request, Swap):
            sent = {(sender, receiver): data for sender, receiver, data in request.sends}
            for sender, receiver, data in request.receives:
                data.copy_(sent.pop((sender, receiver)).view(data.shape))
            assert not sent, "a message has no receiver"
            return lambda: None
        results: dict[int, torch.Tensor] = {}
        for position in range(request.mesh.size):
            if position not in results:
                group = request.mesh.group(position, request.axes)
                outputs = _define(request.kind, [request.data[p] for p in group], request.reduction)
                results.update(zip(group, outputs, strict=True))
        return lambda: [results[position] for position in range(request.mesh.size)]


def _define(kind: str, inputs: Shards, reduction: str) -> Shards:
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
