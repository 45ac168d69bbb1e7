"""One call of an op, with its tensors described and not held."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from shardlang import _torch
from shardlang.core.layout import Layout
from shardlang.rules.traits import NO_TRAITS, Phase, Traits


@attrs.frozen(eq=False)
class Operand:
    """A tensor argument: its layout, and the strides and device that it has on one device."""

    layout: Layout
    stride: tuple[int, ...]
    device: torch.device
    traits: Traits = attrs.field(default=NO_TRAITS, kw_only=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def ndim(self) -> int:
        return self.layout.ndim

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype


class Result(NamedTuple):
    """A tensor that the op returns on one device."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    offset: int = 0  # in bytes, from the start of the operand that it is a view of

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @staticmethod
    def of(tensor: torch.Tensor) -> Result:
        if tensor.layout != torch.strided:
            raise NotImplementedError("only the data gives a sparse tensor's size")
        offset = int(tensor.storage_offset()) * tensor.dtype.itemsize
        device = torch.device("cpu") if tensor.device.type == "cpu" else tensor.device  # a fake one keeps "cpu:0"
        return Result(tuple(tensor.shape), tensor.stride(), tensor.dtype, device, offset)


def leaves(value: Any) -> Iterator[Any]:
    """The items of nested lists, tuples and dicts, which is all the nesting that ops have."""
    found: list[Any] = []
    _add_leaves((value,), found)
    return iter(found)


def _add_leaves(values: Iterable[Any], found: list[Any]) -> None:
    for value in values:
        if type(value) in (list, tuple):
            _add_leaves(value, found)
        elif isinstance(value, dict):
            _add_leaves(value.values(), found)
        else:
            found.append(value)


def leaves_of(value: Any, kind: Any) -> list[Any]:
    """The leaves of type `kind`."""
    return [leaf for leaf in leaves(value) if isinstance(leaf, kind)]


def substitute(value: Any, kind: Any, replace: Callable[[Any], Any]) -> Any:
    """`value`, with each leaf of type `kind` replaced, in the order of `leaves`."""
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, dict):
        return {key: substitute(item, kind, replace) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([substitute(item, kind, replace) for item in value])
    return value


@attrs.frozen(eq=False)
class Call:
    """`op(*args, **kwargs)`, with an `Operand` for each tensor. `call["dim"]` reads an argument."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    phase: Phase = Phase.FORWARD
    infers: bool = True  # if not, its results are unknown until it has run

    @functools.cached_property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(leaves_of((self.args, self.kwargs), Operand))

    @functools.cached_property
    def named(self) -> dict[str, Any]:
        """All arguments by their names in the op's schema, defaults included."""
        formal = _torch.schema(self.op).arguments
        given = {**dict(zip((a.name for a in formal), self.args, strict=False)), **self.kwargs}
        return {a.name: given.get(a.name, a.default_value) for a in formal}

    @property
    def on_gpu(self) -> bool:
        return any(operand.device.type not in ("cpu", "meta") for operand in self.operands)

    def __getitem__(self, name: str) -> Any:
        return self.named[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.named.get(name, default) if isinstance(self.op, _torch.OpOverload) else default

    def dim(self, name: str = "dim", ndim: int | None = None) -> int:
        """A dimension argument, counted from the left of the first operand."""
        return self[name] % max(self.operands[0].ndim if ndim is None else ndim, 1)

    @functools.cached_property
    def optional_operands(self) -> tuple[Operand | None, ...]:
        """Each tensor that the schema has room for; None where it is absent or a number."""
        if not isinstance(self.op, _torch.OpOverload):
            return self.operands
        formal = [a for a in _torch.schema(self.op).arguments if "Tensor" in str(a.type)]
        return tuple(v if isinstance(v, Operand) else None for a in formal for v in leaves(self[a.name]))

    @functools.cached_property
    def returned(self) -> Any:
        """What one device returns, with a `Result` for each tensor; `NotImplemented` if only data can tell.

        Raises what one device would raise for these shapes and dtypes.
        """
        if not self.infers:
            return NotImplemented
        if not isinstance(self.op, _torch.OpOverload):
            return self.op.infer(self)
        try:
            returned = fake_run(self.op, self.args, self.kwargs)
        except (*_torch.NEEDS_DATA, NotImplementedError):
            return NotImplemented if _torch.schema(self.op).returns else None
        mask = self.get("output_mask")
        if mask and len(mask) == len(returned):  # backends differ on the gradients that nobody asked for
            return tuple(result if wanted else None for result, wanted in zip(returned, mask, strict=True))
        return returned

    @functools.cached_property
    def results(self) -> tuple[Result, ...]:
        return tuple(leaves_of(self.returned, Result))


def fake_run(fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """What `fn` returns on one device. Layouts play no part in that, so calls that differ in them share it."""
    described = substitute((args, kwargs), Operand, lambda o: Result(o.shape, o.stride, o.dtype, o.device))
    try:
        return _pointwise_run(fn, described) or _cached_run(fn, described)
    except ZeroDivisionError:  # some shape functions divide by the size of an empty operand, and their kernels do not
        with _torch.bare_kernels():
            args, kwargs = substitute(described, Result, lambda like: _empty(like, like.device).zero_())
            return substitute(fn(*args, **kwargs), torch.Tensor, Result.of)


def _cached_run(fn: Callable[..., Any], described: Any) -> Any:
    return _fake_run(fn, _ByText(repr(described), described), torch.get_default_dtype())


def _pointwise_run(fn: Callable[..., Any], described: Any) -> Result | None:
    """The result of a pointwise op on contiguous operands; None for any other call.

    It follows from a run with 2 in the place of each larger size, and that run serves every sequence length.
    """
    if not isinstance(fn, _torch.OpOverload) or torch.Tag.pointwise not in fn.tags:
        return None
    operands = leaves_of(described, Result)
    if not operands or any(0 in x.shape or x.stride != dense_stride(x.shape) for x in operands):
        return None
    columns = itertools.zip_longest(*(reversed(x.shape) for x in operands), fillvalue=1)
    sizes = [set(column) - {1} for column in columns]
    if any(len(choices) > 1 for choices in sizes):
        return None  # they do not broadcast, and the error must have the real sizes

    def shrunk(like: Result) -> Result:
        small = tuple([min(size, 2) for size in like.shape])
        return Result(small, dense_stride(small), like.dtype, like.device)

    shape = tuple([max(choices, default=1) for choices in reversed(sizes)])
    try:
        found = _cached_run(fn, substitute(described, Result, shrunk))
    except Exception:
        return None
    if not isinstance(found, Result):
        return None
    result = Result(shape, dense_stride(shape), found.dtype, found.device)
    return result if shrunk(result) == found else None


@attrs.frozen
class _ByText:
    text: str
    value: Any = attrs.field(eq=False)


@functools.lru_cache(maxsize=4096)
def _fake_run(fn: Callable[..., Any], arguments: _ByText, default: torch.dtype) -> Any:
    devices = {like.device for like in leaves_of(arguments.value, Result)}
    if len(devices) == 1 and _torch.is_alike_on_every_device(fn) and not leaves_of(arguments.value, torch.device):
        return _meta_run(fn, arguments.value, devices.pop())
    with _torch.faking():
        args, kwargs = substitute(arguments.value, Result, lambda like: _empty(like, like.device))
        return substitute(_torch.corrected(fn, args, fn(*args, **kwargs)), torch.Tensor, Result.of)


def _meta_run(fn: Callable[..., Any], arguments: Any, device: torch.device) -> Any:
    """Meta tensors are many times cheaper than fake ones, but their kernels cannot know the device."""
    with _torch.bare_kernels():
        args, kwargs = substitute(arguments, Result, lambda like: _empty(like, "meta"))
        return substitute(fn(*args, **kwargs), torch.Tensor, lambda result: Result.of(result)._replace(device=device))


def _empty(like: Result, device: torch.device | str) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride, dtype=like.dtype, device=device)


@functools.lru_cache(maxsize=1 << 14)
def dense_stride(shape: tuple[int, ...], like: tuple[int, ...] | None = None) -> tuple[int, ...]:
    """Strides that leave no gap, with the dimensions in the order of the strides `like`."""
    order = list(range(len(shape)))
    if like is not None:
        placed = [d for d in order if like[d]]  # an expanded dimension stays where it is
        for place, dim in zip(placed, sorted(placed, key=lambda d: (-like[d], shape[d] == 1)), strict=True):
            order[place] = dim
    stride, step = [0] * len(shape), 1
    for dim in reversed(order):
        stride[dim], step = step, step * max(shape[dim], 1)
    return tuple(stride)


def same_strides(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether both address a tensor of `shape` alike. The stride of a dimension of size 0 or 1 is never used."""
    return all(a == b or n <= 1 for a, b, n in zip(first, second, shape, strict=True))
