"""Matrix optimizers: inside a sharded optimizer's `step`, each matrix is multiplied or factored on one rank.

A product of split matrices would gather its operands again and again. So such an op is deferred, and so is every
later op that touches its operands or its results. Ops that touch the same matrices form a *chain*. When the step ends,
or needs a value, each chain gets an *owner*: a rank that receives its matrices whole and runs its ops. What the chain
writes to the optimizer's tensors returns to their layout. All chains move together, so their owners work at once.

Nothing here knows an optimizer, and every rank takes the same decisions.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Generator, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import attrs
import torch

from shardlang import _torch
from shardlang.core.cuts import Factor, axes_of, whole
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.plans.planner import plan
from shardlang.rules.call import leaves_of, substitute
from shardlang.rules.costs import USUAL_HARDWARE
from shardlang.rules.schemas import functional_twin, is_view, out_names, written_leaves, written_names
from shardlang.rules.table import TABLE
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor import dispatch, observers
from shardlang.tensor.actions import start
from shardlang.tensor.gradients import split_layout
from shardlang.tensor.local_shards import LocalShards, Memory, TensorMeta, dense_meta, meta_of
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.write_through import current, refreshed

aten = torch.ops.aten
Tensor = torch.Tensor
_Move: TypeAlias = tuple[ShardedTensor, TensorMeta]
_Moving: TypeAlias = Generator[list[_Move], list[ShardedTensor], Any]  # yields moves, and is sent their results


class Deferred(ShardedTensor):
    """The result of a deferred op. Asking for its `_local` makes it an ordinary sharded tensor."""

    _chain: _Chain
    _abstract: ShardedTensor  # the same tensor without data
    _view_op: _Op | None  # if it is a view, the op that takes it
    _place: int  # among its op's results
    _value: ShardedTensor | None = None  # on the chain's owner, once its op has run

    def __getattr__(self, name: str) -> Any:
        if name != "_local":
            return super().__getattr__(name)
        bring_back([self])
        return self._local


class _Op(NamedTuple):
    op: Any
    args: tuple
    kwargs: dict
    results: list[Deferred | None]  # None for an argument that it returns


@attrs.define(eq=False)
class _Chain:
    updates: MatrixUpdates
    home: TensorMeta  # its first operand's, for the mesh, the transport and the axes that split it
    ops: collections.deque[_Op] = attrs.Factory(collections.deque)
    seconds: float = 0.0  # of those ops, on one rank
    owner: Mesh | None = None
    joined_to: _Chain | None = None  # which has taken over its ops
    layouts: dict[tuple[int, ...], Layout] = attrs.Factory(dict)  # by shape, those of its operands on the mesh
    copies: dict[Hashable, ShardedTensor] = attrs.Factory(dict)  # on the owner, of tensors on the mesh

    def run(self) -> _Moving:
        while self.ops:
            op, args, kwargs, results = self.ops.popleft()
            values = list(map(_value, leaves_of((args, kwargs), ShardedTensor)))
            target = next(map(_value, written_leaves(op, args, kwargs)), None)
            on_owner = self._runs_on_owner(op, values, target)
            placed = yield from (self._on_owner if on_owner else self._on_mesh)(values)
            returned = dispatch.dispatch(op, *_with_operands((args, kwargs), placed))
            for result, value in zip(results, leaves_of(returned, ShardedTensor), strict=True):
                if result is not None and on_owner:
                    result._value = value
                elif result is not None:
                    _become(result, value)
            if on_owner and target is not None and target.mesh != self.owner:  # such as `state.addmm_(...)`
                written = next(copy for copy, value in zip(placed, values, strict=True) if value is target)
                (back,) = yield [(written, _dense(target.sharding.reduced(), written))]
                dispatch.dispatch(aten.copy_.default, (target, back), {})
        self.copies.clear()

    def _runs_on_owner(self, op: Any, values: list[ShardedTensor], target: ShardedTensor | None) -> bool:
        """Between products, work stays with the owner. After the last, it goes to the optimizer's tensors."""
        owned = [value.mesh == self.owner for value in values]
        if _is_matrix_op(op):
            return any(owned) or _has_split_matrices(values)
        if target is not None or is_view(op):
            return (values[0] if target is None else target).mesh == self.owner
        elsewhere = [value for value in values if value.ndim and value.mesh != self.owner]
        if not any(_is_matrix_op(later.op) for later in self.ops):
            return any(owned) and not elsewhere
        return any(owned) or all(_data_key(value) in self.copies for value in elsewhere)

    def _on_owner(self, values: list[ShardedTensor]) -> _Moving:
        """The operands, whole on the owner. A matrix moves once, and serves as its transpose too."""
        assert self.owner is not None
        moves = {}
        for value in values:
            if value.mesh != self.owner and _data_key(value) not in self.copies:
                source = _transposed(value) if _is_transposed(value) else value
                moves[_data_key(value)] = source, _dense(Layout.whole(source.shape, self.owner, source.dtype), source)
        if moves:
            self.copies |= zip(moves, (yield list(moves.values())), strict=True)
        placed = []
        for value in values:
            copy = value if value.mesh == self.owner else self.copies[_data_key(value)]
            placed.append(_transposed(copy) if copy is not value and _is_transposed(value) else copy)
        return placed

    def _on_mesh(self, values: list[ShardedTensor]) -> _Moving:
        beside = {value.shape: value.sharding for value in values if value.mesh != self.owner}
        owned = {id(value): value for value in values if value.mesh == self.owner}
        if owned:
            moved = yield [(value, _dense(self.layout_for(value, beside), value)) for value in owned.values()]
            owned = dict(zip(owned, moved, strict=True))
        return [owned.get(id(value), value) for value in values]

    def layout_for(self, value: Tensor, beside: dict[Any, Layout]) -> Layout:
        """On the mesh, a tensor is laid out as another of its shape is. Failing that, only a matrix is split."""
        home = self.home.layout
        if like := beside.get(value.shape) or self.layouts.get(value.shape):
            return like.reduced().with_dtype(value.dtype)
        return split_layout(
            Layout.whole(value.shape, home.mesh, value.dtype), home.split_axes if value.ndim > 1 else ()
        )


class MatrixUpdates(observers.Observer):
    """The deferred ops of one step."""

    def __init__(self) -> None:
        self._chains: dict[_Chain, None] = {}  # those that have ops to run
        self._claims: dict[Memory, _Chain] = {}  # the memory that those ops read or write
        self._loads: collections.Counter[int] = collections.Counter()  # by rank, the seconds that it has been given
        self._is_busy = False

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        with observers.observing(self):
            try:
                yield
            finally:
                self.flush()

    def call(self, op: Any, args: tuple, kwargs: dict, proceed: observers.Proceed) -> Any:
        if self._is_busy or not (self._loads or self._chains or _is_matrix_op(op)):
            return proceed(op, args, kwargs)
        with self.working():
            tensors = leaves_of((args, kwargs), ShardedTensor)
            chains = list(dict.fromkeys(filter(None, map(self._chain_of, tensors))))
            chain = self._joined(chains, op)
            if chain and (abstract := _without_data(op, args, kwargs, chain)):
                return self._defer(chain, op, args, kwargs, *abstract)
            if chains:
                self.flush()
                bring_back(tensors)
            if _is_matrix_op(op) and _has_split_matrices(tensors):
                if stacks := _split_by_batch(op, tensors):
                    return proceed(op, *_with_operands((args, kwargs), stacks))
                chain = _Chain(self, _first_split(tensors))
                if abstract := _without_data(op, args, kwargs, chain):
                    return self._defer(chain, op, args, kwargs, *abstract)
            return proceed(op, args, kwargs)

    def _joined(self, chains: list[_Chain], op: Any) -> _Chain | None:
        """The one chain that an op on these belongs to. Only a product joins several, as a sum may be over all."""
        if len(chains) == 1:
            return chains[0]
        owners = {chain.owner for chain in chains} - {None}
        if not _is_matrix_op(op) or len(owners) > 1 or len({chain.home.layout.mesh for chain in chains}) != 1:
            return None
        first, *others = chains
        for other in others:
            first.ops += other.ops
            first.seconds += other.seconds
            first.layouts |= other.layouts
            first.owner = first.owner or other.owner
            other.joined_to = first
            self._chains.pop(other, None)
        self._chains[first] = None
        return first

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Ops in the block run at once."""
        before, self._is_busy = self._is_busy, True
        try:
            with _torch.without_autocast():
                yield
        finally:
            self._is_busy = before

    def _chain_of(self, tensor: ShardedTensor) -> _Chain | None:
        if isinstance(tensor, Deferred) and tensor._value is not None:
            has_left_owner = not isinstance(_base(tensor), Deferred)  # and its views must follow
            if has_left_owner or tensor._chain.updates is not self:
                bring_back([tensor])
        chain = tensor._chain if isinstance(tensor, Deferred) else self._claims.get(_memory(tensor))
        while chain and chain.joined_to:
            chain = chain.joined_to
        return chain

    def _defer(self, chain: _Chain, op: Any, args: tuple, kwargs: dict, operands: list[Tensor], returned: Any) -> Any:
        aliased = args[:1] if is_view(op) else written_leaves(op, args, kwargs)

        def kept(tensor: Tensor) -> Tensor:
            """A small operand is copied, since a scalar that every matrix is scaled by must not join their chains."""
            if isinstance(tensor, Deferred):
                return tensor
            if not isinstance(tensor, ShardedTensor):
                return tensor.detach().clone()
            if tensor.ndim < 2 and _memory(tensor) not in self._claims and not any(tensor is x for x in aliased):
                return dispatch.dispatch(aten.clone.default, (tensor,), {})
            self._claims[_memory(tensor)] = chain
            if tensor.shape not in chain.layouts or not _is_transposed(tensor):
                chain.layouts[tensor.shape] = tensor.sharding
            return wrap(tensor._local)  # it may be given other `.data` before the op runs

        record = _Op(op, substitute(args, Tensor, kept), substitute(kwargs, Tensor, kept), [])
        given = dict(zip(map(id, operands), leaves_of((args, kwargs), Tensor), strict=True))

        def result(abstract: ShardedTensor) -> Tensor:
            if id(abstract) in given:
                record.results.append(None)
                return given[id(abstract)]
            tensor: Any = wrap(abstract._local, Deferred)
            del tensor._local
            tensor._chain, tensor._abstract = chain, abstract
            tensor._view_op = record._replace(results=[]) if is_view(op) else None
            tensor._place = len(record.results)
            record.results.append(tensor)
            return tensor

        if _is_matrix_op(op):
            layouts = [Layout.whole(x.shape, _mesh_of(0), x.dtype) for x in leaves_of((operands, returned), Tensor)]
            chain.seconds += USUAL_HARDWARE.seconds(TABLE.lookup(op).work(layouts))
        chain.ops.append(record)
        self._chains[chain] = None
        return substitute(returned, ShardedTensor, result)

    def flush(self) -> None:
        """Run all deferred ops. The longest chain is given out first, and each goes to the rank with the least work."""
        chains, self._chains, self._claims = list(self._chains), {}, {}
        for chain in sorted(chains, key=lambda chain: -chain.seconds):
            ranks = (chain.owner or chain.home.layout.mesh).ranks
            rank = min(ranks, key=self._loads.__getitem__)
            self._loads[rank] += chain.seconds  # type: ignore[assignment]
            chain.owner, chain.seconds = _mesh_of(rank), 0.0
        with self.working():
            _run_together([chain.run() for chain in chains])


def bring_back(tensors: Iterable[Tensor]) -> None:
    """Make each deferred tensor among these an ordinary one, on the mesh. Views stay views of their bases."""
    tensors = [tensor for tensor in tensors if isinstance(tensor, Deferred)]
    if not tensors:
        return
    updates = tensors[0]._chain.updates
    if any(tensor._value is None for tensor in tensors):
        updates.flush()
    with updates.working():
        bases = [x for x in {id(x): x for x in map(_base, tensors)}.values() if isinstance(x, Deferred)]
        moves = [(_value(x), _dense(x._chain.layout_for(x, {}), _value(x))) for x in bases]
        for base, value in zip(bases, _moved(moves), strict=True):
            _become(base, value)
        for tensor in tensors:
            _take_view_again(tensor)


def _take_view_again(tensor: Tensor) -> None:
    if isinstance(tensor, Deferred) and tensor._view_op:
        op, args, kwargs, _ = tensor._view_op
        _take_view_again(args[0])
        _become(tensor, leaves_of(dispatch.dispatch(op, args, kwargs), ShardedTensor)[tensor._place])


def _become(tensor: Deferred, value: ShardedTensor) -> None:
    for name in ("_chain", "_abstract", "_view_op", "_value", "_place"):
        vars(tensor).pop(name, None)
    tensor._local, tensor.__class__ = value._local, ShardedTensor  # type: ignore[assignment]


def _base(tensor: Tensor) -> Tensor:
    while isinstance(tensor, Deferred) and tensor._view_op:
        tensor = tensor._view_op.args[0]
    return tensor


def _value(tensor: ShardedTensor) -> Any:
    return tensor._value if isinstance(tensor, Deferred) else tensor


def _memory(tensor: ShardedTensor) -> Memory:
    """A view that had to move data counts as its source."""
    local = tensor._local
    while local.write_through is not None:
        local = local.write_through.source
    return local.memory


def _data_key(tensor: ShardedTensor) -> Hashable:
    """Equal for a tensor, its aliases and its transpose, until they are written to."""
    local = refreshed(tensor._local)
    dims = list(zip(local.meta.shape, local.meta.stride, strict=True))
    if _is_transposed(tensor):
        dims[-2:] = dims[-1], dims[-2]
    return local.memory, local.memory.version, local.offset, local.meta.dtype, *dims


def _with_operands(arguments: Any, operands: list[ShardedTensor]) -> Any:
    given = iter(operands)
    return substitute(arguments, ShardedTensor, lambda _: next(given))


def _split_by_batch(op: Any, tensors: list[ShardedTensor]) -> list[ShardedTensor] | None:
    """Stacks of matrices need no owner if they have one for each rank: they can be split between the matrices."""
    first = _first_split(tensors).layout
    sizes = {tensor.shape[0] if tensor.ndim > 2 and tensor.mesh == first.mesh else 0 for tensor in tensors}
    if written_names(op) or len(sizes) > 1 or min(sizes) < first.mesh.count(first.split_axes):
        return None
    batch = (Factor(min(sizes), first.split_axes),)
    layouts = [tensor.sharding.gathered().with_cuts([batch, *map(whole, tensor.shape[1:])]) for tensor in tensors]
    return _moved([(tensor, _dense(layout, tensor)) for tensor, layout in zip(tensors, layouts, strict=True)])


def _run_together(chains: list[_Moving]) -> None:
    """Run each chain up to its next move, make all those moves as one, and repeat."""
    answers: dict[_Moving, Any] = dict.fromkeys(chains)
    while answers:
        requests = {}
        for chain, answer in answers.items():
            with contextlib.suppress(StopIteration):
                requests[chain] = chain.send(answer)
        results = iter(_moved([move for moves in requests.values() for move in moves]))
        answers = {chain: [next(results) for _ in moves] for chain, moves in requests.items()}


def _moved(moves: list[_Move]) -> list[ShardedTensor]:
    """A bucket's moves are among the same ranks, and on one device."""
    buckets: dict[Any, list[int]] = collections.defaultdict(list)
    for i, (tensor, meta) in enumerate(moves):
        buckets[frozenset((*tensor.mesh.ranks, *meta.layout.mesh.ranks)), meta.device].append(i)
    results: dict[int, ShardedTensor] = {}
    for places in buckets.values():
        results |= zip(
            places, _move_matrices([moves[i][0] for i in places], [moves[i][1] for i in places]), strict=True
        )
    return [results[i] for i in range(len(moves))]


@dispatch.primitive
def _move_matrices(tensors: list[ShardedTensor], metas: list[TensorMeta]) -> list[ShardedTensor]:
    sources = [current(tensor._local) for tensor in tensors]
    jobs = [(local, plan(local.meta.layout, meta.layout), meta) for local, meta in zip(sources, metas, strict=True)]
    return list(map(wrap, start(jobs, explicit=True)()))


def _without_data(op: Any, args: tuple, kwargs: dict, chain: _Chain) -> tuple[list[Tensor], Any] | None:
    """The op's operands and what it returns, without data; None if it cannot wait."""
    if not _may_wait(op, args, kwargs, chain.home.layout.mesh):
        return None

    def abstract(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Deferred):
            return tensor._abstract
        layout = Layout.whole(tensor.shape, chain.home.layout.mesh, tensor.dtype)
        return wrap(LocalShards(meta_of(layout, tensor.stride(), tensor.device, NO_DATA), []))

    args, kwargs = substitute((args, kwargs), ShardedTensor, abstract)
    try:
        with observers.observing(alone=True):
            if names := out_names(op):  # it would resize one of another shape
                inputs = {name: value for name, value in kwargs.items() if name not in names}
                shapes = [x.shape for x in leaves_of(dispatch.execute(functional_twin(op), args, inputs), Tensor)]
                if shapes != [kwargs[name].shape for name in names]:
                    return None
            returned = dispatch.execute(op, args, kwargs)
    except Exception:  # it needs the data; or the call is wrong, which running it will say
        return None
    results = leaves_of(returned, Tensor)
    if not all(isinstance(x, ShardedTensor) for x in results) or not (results or written_leaves(op, args, kwargs)):
        return None
    return leaves_of((args, kwargs), Tensor), returned


def _may_wait(op: Any, args: tuple, kwargs: dict, mesh: Mesh) -> bool:
    """A random op must draw in its turn. What reads a plain tensor is out of sight, so a write to one cannot wait."""
    if not isinstance(op, _torch.OpOverload) or torch.is_inference_mode_enabled():
        return False
    if torch.Tag.nondeterministic_seeded in op.tags or torch.Tag.inplace_view in op.tags:
        return False
    tensors, written = leaves_of((args, kwargs), Tensor), written_leaves(op, args, kwargs)
    if any(x.requires_grad for x in tensors) and torch.is_grad_enabled():
        return False
    on_mesh = all(x.mesh == mesh for x in tensors if isinstance(x, ShardedTensor) and not isinstance(x, Deferred))
    return on_mesh and len(written) <= 1 and all(isinstance(x, ShardedTensor) for x in written)


@functools.lru_cache(maxsize=1024)
def _is_matrix_op(op: Any) -> bool:
    """A product of matrices, or a factorization."""
    name = _torch.aten_name(op)
    is_linalg = any(word in name for word in ("linalg_", "cholesky", "triangular_solve", "geqrf", "ormqr"))
    return bool(name) and (TABLE.lookup(op).is_product or (is_linalg and "norm" not in name))


def _has_split_matrices(tensors: list[ShardedTensor]) -> bool:
    """Whether some matrix is split across its rows or columns. An outer product, as Adafactor's, has no matrix."""
    layouts = [tensor.sharding for tensor in tensors if tensor.ndim > 1 and min(tensor.shape[-2:]) > 1]
    return any(layout.mesh.count(axes_of(sum(layout.cuts[-2:], ()))) > 1 for layout in layouts)


def _first_split(tensors: list[ShardedTensor]) -> TensorMeta:
    return next(tensor._local.meta for tensor in tensors if _has_split_matrices([tensor]))


def _is_transposed(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and tensor.stride(-2) < tensor.stride(-1)


def _transposed(tensor: ShardedTensor) -> ShardedTensor:
    return dispatch.dispatch(aten.transpose.int, (tensor, -2, -1), {})


def _dense(layout: Layout, like: ShardedTensor) -> TensorMeta:
    return dense_meta(layout, like.device, like._local.meta.transport, like.stride())


@functools.lru_cache(maxsize=4096)
def _mesh_of(rank: int) -> Mesh:
    return Mesh(1, ranks=[rank])
