"""How gradients reach `.grad`.

A leaf's gradient may arrive pending, or in any layout. It is kept in the leaf's `Account`, not in
PyTorch's own slot, and is brought into the leaf's layout in buckets that travel while backward goes
on. All are settled when backward ends, or when one is read.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch

import shardlang
from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.plans.planner import plan
from shardlang.tensor import watch
from shardlang.tensor.actions import move, start
from shardlang.tensor.held import Form, Held
from shardlang.tensor.mirrors import current
from shardlang.tensor.primitive import primitive
from shardlang.tensor.sharded import ShardedTensor, held_of, wrap

BUCKET_BYTES = 16 << 20  # a bucket leaves when it holds this much
ALONE_BYTES = 2 << 20  # a gradient this large is not worth copying into one
FLIGHT_BYTES = 32 << 20  # unreduced gradients under way take at most this much, unless there is only one bucket
_slot: Any = torch.Tensor.grad


@attrs.define(eq=False)
class Account:
    """A leaf's gradient: `total`, plus what is `owed` in other layouts, plus what is under way."""

    form: Form
    total: torch.Tensor | None = None
    owed: list[ShardedTensor] = attrs.Factory(list)
    busy: bool = False


@attrs.define
class _Ledger:
    waiting: dict[Any, list[Account]] = attrs.Factory(lambda: defaultdict(list))
    waiting_bytes: int = 0
    flights: list[tuple[list[Account], Callable[[], list[Held]], int]] = attrs.Factory(list)
    backward: int = -1
    deferring: int = 0


_ledger = _Ledger()


@contextlib.contextmanager
def defer_gradients() -> Iterator[None]:
    """Backward passes in this block send no gradient of a parameter: they add up on each rank.

    The next backward pass outside it reduces the sum. So does reading `.grad`.
    """
    _ledger.deferring += 1
    try:
        yield
    finally:
        _ledger.deferring -= 1


def open_account(leaf: ShardedTensor) -> None:
    if leaf._account is None and leaf.requires_grad and leaf.is_leaf:
        leaf._account = Account(leaf._held.form, _slot.__get__(leaf))
        _slot.__set__(leaf, None)
        leaf.register_post_accumulate_grad_hook(_collect)


def read(tensor: ShardedTensor) -> torch.Tensor | None:
    account = tensor._account
    if watch.tracing():
        raise ShardingError(".grad needs data: a traced function cannot read it")
    if account is None:
        grad = _slot.__get__(tensor)
        if grad is not None and getattr(grad, "sharding", None) != tensor.sharding.reduced():
            grad = _in_layout(tensor, grad)
            _slot.__set__(tensor, grad)
        return grad
    if account.busy or account.owed:
        if not account.busy:
            _queue(account)
        settle()
    return account.total


def write(tensor: ShardedTensor, grad: torch.Tensor | None) -> None:
    if grad is not None:
        _slot.__set__(tensor, grad)  # PyTorch checks its shape, dtype and device
        if getattr(grad, "sharding", None) != tensor.sharding.reduced():
            grad = _in_layout(tensor, grad)
    account = tensor._account
    if account is None or grad is not None:
        _slot.__set__(tensor, grad if account is None else None)
    if account is not None and (account.busy or account.owed):
        tensor._account = Account(tensor._held.form, grad)  # whatever is under way ends in the old one
    elif account is not None:
        account.total = grad


def _collect(leaf: Any) -> None:
    grad = _slot.__get__(leaf)
    if grad is None:
        return
    _slot.__set__(leaf, None)
    if grad.layout != torch.strided:
        grad = grad.to_dense()
    if grad.requires_grad:  # backward(create_graph=True): stay differentiable
        grad, before = _in_layout(leaf, grad), read(leaf)
        leaf._account.total = grad if before is None else before + grad
    else:
        held, account = current(held_of(grad, leaf._held.form)), leaf._account
        final = _alike(held.form, leaf._held.form) and not held.form.layout.pending
        if final and account.total is None and held is getattr(grad, "_held", None) and held.mirror is None:
            account.total = grad  # what `deposit` would do, without making another tensor
        else:
            deposit(leaf, held)


def deposit(leaf: ShardedTensor, grad: Held) -> None:
    """Add `grad` to the leaf's gradient, during backward. Its shards become the account's."""
    account, form = leaf._account, leaf._held.form
    form = account.form = form.with_layout(form.layout.reduced()) if form.layout.pending else form
    if _alike(grad.form, form) and grad.plain is None:
        return _credit(account, grad.alias(form))
    route = plan(grad.form.layout, form.layout)
    if not route.communicates:
        return _credit(account, move(grad, route, form))
    owed = wrap(Held(grad.form, grad.shards))
    if twin := [old for old in account.owed if old.sharding == owed.sharding]:
        twin[0].add_(owed)
    else:
        account.owed.append(owed)
    if not _ledger.deferring:
        _queue(account)
        if _ledger.backward != _torch.backward_id():
            _ledger.backward = _torch.backward_id()
            _torch.after_backward(settle)


def settle() -> None:
    """Finish every reduction that is queued or under way."""
    _ledger.backward = -1
    _send_waiting()
    while _ledger.flights:
        _land()


def _queue(account: Account) -> None:
    account.busy = True
    size = account.owed[-1].sharding.nbytes
    if size >= ALONE_BYTES:
        return _send([account])
    _ledger.waiting[account.form.layout.mesh, account.form.device].append(account)
    _ledger.waiting_bytes += size
    if _ledger.waiting_bytes >= BUCKET_BYTES:
        _send_waiting()


def _send_waiting() -> None:
    _ledger.waiting_bytes = 0
    while _ledger.waiting:
        _send(_ledger.waiting.popitem()[1])


def _send(accounts: list[Account]) -> None:
    debts = []
    for account in accounts:
        debts += [(account, grad) for grad in account.owed]
        account.owed = []
    if debts:
        size = sum(grad.sharding.nbytes for _, grad in debts)
        while _ledger.flights and size + sum(flight[2] for flight in _ledger.flights) > FLIGHT_BYTES:
            _land()
        for account, _ in debts:
            account.busy = True
        wait = _reduce_gradients([grad for _, grad in debts], [account.form for account, _ in debts])
        _ledger.flights.append(([account for account, _ in debts], wait, size))


@primitive
def _reduce_gradients(grads: list[ShardedTensor], forms: list[Form]) -> Callable[[], list[Held]]:
    return start([(g._held, plan(g.sharding, form.layout), form) for g, form in zip(grads, forms, strict=True)])


def _land() -> None:
    accounts, wait, _ = _ledger.flights.pop(0)
    for account, grad in zip(accounts, wait(), strict=True):
        _credit(account, grad)
        account.busy = bool(account.owed) or any(account in others for others, *_ in _ledger.flights)


def _credit(account: Account, grad: Held) -> None:
    tensor = wrap(Held(grad.form, grad.shards))
    if account.total is None:
        account.total = tensor
    else:
        with torch.no_grad():
            account.total.add_(tensor)


def _alike(first: Form, second: Form) -> bool:
    return first is second or first.with_traits(second.traits) is second


def _in_layout(tensor: ShardedTensor, grad: torch.Tensor) -> torch.Tensor:
    return shardlang.tensor.placing.relay(grad, tensor._held.form.with_layout(tensor.sharding.reduced()))
