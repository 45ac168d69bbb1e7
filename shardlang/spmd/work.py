"""What a per-shard op does: the layouts that it needs, the function that each rank runs, and its results' layouts.

A `Body` is the user's own function, placed by specs (`shard_map`) or by a signature (`sharded_op`). `derived.py` makes
its gradient, its tangent and its batched form, each of which is a `Work` again, so they compose to any order.
"""

from __future__ import annotations

import contextlib
import dis
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import torch
from torch.overrides import TorchFunctionMode

from shardlang import _torch
from shardlang.core import cuts as cutting
from shardlang.core.cuts import Cut
from shardlang.core.errors import ShardingError, user_line
from shardlang.core.layout import Layout
from shardlang.rules.call import Operand, leaves_of
from shardlang.rules.strategy import Strategy
from shardlang.rules.traits import Phase
from shardlang.spmd.ranks import Rank

Cuts: TypeAlias = tuple[tuple[str, Cut], ...]  # how each index that an op is free to split is split


class Hints(NamedTuple):
    wants: tuple[Any, ...] = ()  # layouts that the results will be needed in
    phase: Phase = Phase.FORWARD
    cuts: Cuts | None = None  # those of the forward call, which a derivative must repeat


@attrs.frozen(eq=False)
class Placed:
    """The layouts in which a work runs."""

    inputs: tuple[Layout, ...]
    axes: frozenset[int]  # along which the ranks hold different data
    cuts: Cuts = ()
    inner: Placed | None = None  # of the work that this one is derived from
    strategy: Strategy | None = None  # if a rule chose it

    @property
    def of_body(self) -> Placed:
        return self if self.inner is None else self.inner.of_body


class Work:
    name: str
    body: Body
    has_tape = False  # whether its last operand is the tape of the call that it differentiates
    reuses: Work | None = None  # the work whose autograd graphs it can take from that tape
    unread = 0  # how many of its first operands it then has no need of
    takes_tangents = False
    returns_results = True  # whether its first results are the body's

    def __init__(self) -> None:
        self.traces: dict[Hashable, Any] = {}  # its runs without data
        self.example: Any = None  # if it cannot run so, what `jit` assumes of its results instead

    def place(self, operands: Sequence[Operand], hints: Hints) -> Placed:
        raise NotImplementedError

    def on(self, rank: Rank, placed: Placed, shards: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """One rank's results. They are the shards of `results`."""
        raise NotImplementedError

    def results(self, placed: Placed) -> Sequence[Layout]:
        """After it has run. The dtypes, and the sizes of whole dimensions, may be placeholders: see `fitted`."""
        raise NotImplementedError

    def active(self, placed: Placed) -> frozenset[int]:
        """The axes along which the ranks do different work. Along the others they repeat each other."""
        return placed.axes


class Body(Work):
    """One call of the user's function. It keeps the caller's modes, because it may run again later."""

    agrees = True  # whether the ranks compare at its start and its end
    is_mapped = False  # whether specs place it. Then its results have any shape, and may depend on any mesh axis.
    is_users = True  # if not, its collectives are moves that nobody asked for, and its results are trusted
    needs_data = False  # whether its run without data only estimates what it sends
    lent_from: int | None = None  # its graph does not keep the operands from this one on: backward places them again
    written: Sequence[int] = ()  # the operands whose shards it writes to
    latest: tuple[Cuts, int | None] | None = None  # the cuts and the random key of its run with data

    def __init__(self, name: str, fn: Callable[..., Any], device: str) -> None:
        super().__init__()
        self.name, self.fn, self.grad_enabled = name, fn, torch.is_grad_enabled()
        self._closure = [(cell, _contents(cell)) for cell in getattr(fn, "__closure__", None) or ()]
        self.is_transformed = _torch.in_transform() or _torch.in_forward_mode()
        casting = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        self.autocast = (device, torch.get_autocast_dtype(device)) if casting else None

    @property
    def body(self) -> Body:  # type: ignore[override]
        return self

    @contextlib.contextmanager
    def callers_modes(self) -> Iterator[None]:
        casting = torch.autocast(*self.autocast) if self.autocast else contextlib.nullcontext()
        guard = _NoCapturedDerivatives(self.name) if self.is_transformed else contextlib.nullcontext()
        with casting, guard, torch.set_grad_enabled(self.grad_enabled or torch.is_grad_enabled()):
            yield

    def rebound_variable(self) -> str | None:
        """A variable of the function's closure that something else has changed since the call, such as a loop's."""
        if not self._closure:
            return None
        code = self.fn.__code__
        own = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"}
        for name, (cell, before) in zip(code.co_freevars, self._closure, strict=True):
            if name not in own and _contents(cell) is not before:
                return name
        return None

    def primitive(self) -> Any:
        """The op under which observers see it."""
        raise NotImplementedError

    def resolve(self, placed: Placed, axis: Any) -> tuple[int, ...]:
        """The mesh axes that a collective's `axis` names."""
        raise NotImplementedError

    def expect_meetings(self) -> None:
        """It was seen to communicate or to draw, so from now on it `agrees`."""

    def learned(self) -> Any:
        """What running it has shown of its results, for `assume`."""

    def assume(self, learned: Any) -> None:
        """Take its results to be like those of another call."""

    def describe_result(self, index: int) -> str:
        return f"result {index}"


def _contents(cell: Any) -> Any:
    """None for a tensor, which `jit` swaps while it traces, and for a variable that has no value yet."""
    try:
        return None if isinstance(cell.cell_contents, torch.Tensor) else cell.cell_contents
    except ValueError:
        return None


def hidden_parameter_error(name: str) -> ShardingError:
    return ShardingError(
        f"{name} reads a tensor that needs a gradient: make that an operand.\n"
        "  Pass a module's parameters as an argument, for torch.func.functional_call. If the function made that "
        "tensor itself, detach what it returns."
    )


class _NoCapturedDerivatives(TorchFunctionMode):
    """The function runs below the transforms around it, which would not see it use a tensor that it closes over."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def __torch_function__(self, fn: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if any(map(_torch.is_of_outer_transform, leaves_of((args, kwargs), torch.Tensor))):
            raise ShardingError(
                f"{self.name} closes over a tensor that needs a gradient, has a tangent or is mapped by vmap, at "
                f"{user_line()}: pass it as an argument."
            )
        return fn(*args, **kwargs or {})


def fitted(model: Layout, shape: Sequence[int], dtype: torch.dtype) -> Layout:
    """`model`, with its whole dimensions as long as they are in `shape`, which may be a shard's."""
    if model.ndim != len(shape):
        model = model.with_cuts(map(cutting.whole, shape))
    pairs = zip(model.cuts, shape, strict=True)
    return model.with_cuts(cut if cutting.axes_of(cut) else cutting.whole(size) for cut, size in pairs).with_dtype(
        dtype
    )
