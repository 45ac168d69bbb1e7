"""Tracing attention without its mask, where the mask provably is causal or a sliding window, or hides nothing.

A library that looks at data to find this out cannot do so under a trace, and passes the whole mask. The call is
rewritten above autograd, so that PyTorch chooses the kernel and what to save as it would for `is_causal=True`.
A window, and a long causal mask with padding, become `window_attention`.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from shardlang import _torch
from shardlang.graph.program import Apply, Value
from shardlang.jit import patterns
from shardlang.jit.patterns import IrregularError, Pattern
from shardlang.ops.attention_schedule import CAUSAL, EVERYTHING, UNBOUNDED, Band
from shardlang.ops.attention_window import window_attention
from shardlang.rules.schemas import functional_twin, out_names, overloads
from shardlang.spmd.sharded_op import OVERRIDES

aten = torch.ops.aten
# With fewer keys, one call with the whole mask is taken to be faster than several without it.
MIN_WINDOWED_KEYS, MIN_PADDED_KEYS = 16, 4096
_AND = (aten.bitwise_and.Tensor, aten.logical_and.default)
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
# How `repeat_interleave` and its hand-written forms repeat heads, from the last op back to the first.
_REPEAT = (
    (aten.view.default, aten._unsafe_view.default),
    (aten.clone.default,),
    (aten.expand.default,),
    (aten.unsqueeze.default,),
)
# Uninitialised memory may hold anything, and so it may hold zeros.
_ZEROS = set(overloads("zeros.default zeros_like.default new_zeros.default empty.memory_format empty_like.default"))
_ONES = set(overloads("ones.default ones_like.default new_ones.default"))
_FULL = set(overloads("full.default full_like.default new_full.default scalar_tensor.default"))


class DropMasks(TorchFunctionMode):
    """`traced` is the tracer's table: by a tensor's id, the tensor and its latest value."""

    def __init__(self, body: Sequence[Apply], traced: dict[int, tuple[torch.Tensor, Value]]) -> None:
        super().__init__()
        self.dropped = False  # whether it has rewritten any call
        self._body, self._traced, self._constants = body, traced, Constants(body)
        self._bypassed: set[Value] = set()

    def __torch_function__(self, fn: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if fn is not scaled_dot_product_attention or fn in OVERRIDES:
            return fn(*args, **kwargs)
        named = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
        mask, query, key = named.get("attn_mask"), named["query"], named["key"]
        if id(mask) not in self._traced or named.get("is_causal") or not _is_valid(mask, query, key):
            return fn(*args, **kwargs)
        regular, shown = self._apart_from_padding(self._traced[id(mask)][1], key.shape[-2])
        band = self._band(regular, query.shape[-2], key.shape[-2])
        if shown is None and band in (CAUSAL, EVERYTHING):
            self.dropped = True
            named.update(self._grouped(named), attn_mask=None, is_causal=band == CAUSAL)
            return fn(**named)
        out = None if band is None or band == EVERYTHING else self._in_a_window(named, band, shown)
        return fn(*args, **kwargs) if out is None else out

    def restart(self) -> None:
        """The tracer has emptied its body, for another program."""
        self._constants = Constants(self._body)

    def without_repeats(self, outputs: Iterable[Value], body: Sequence[Apply]) -> list[Apply]:
        """The finished program's ops, less those that repeat keys and values which nothing reads."""
        needed, kept = set(outputs), []
        for step in reversed(body):
            if step.result in needed or step.result not in self._bypassed:
                kept.append(step)
                needed.update(step.reads)
        return kept[::-1]

    def _apart_from_padding(self, mask: Value, keys: int) -> tuple[Value, torch.Tensor | None]:
        """If the mask is a known one `&` a row that all queries share: those two. Otherwise itself, and None."""
        constants, value = self._constants, mask
        if mask.meta.dtype != torch.bool or constants.pattern(mask) is not None:
            return mask, None
        while (step := constants.maker(value)) and step.op is aten.expand.default and constants.is_unchanged(value):
            value = step.reads[0]
        if step is None or step.op not in _AND or not all(map(constants.is_unchanged, (value, *step.reads))):
            return mask, None
        for regular, row in (step.reads, step.reads[::-1]):
            are_masks = regular.meta.dtype == row.meta.dtype == torch.bool
            if are_masks and tuple(row.meta.shape[-2:]) in ((keys,), (1, keys)) and constants.pattern(regular):
                shown = self._tensor_of(row)
                return (mask, None) if shown is None else (regular, shown)
        return mask, None

    def _band(self, mask: Value, rows: int, keys: int) -> Band | None:
        """The diagonals that the mask shows; None if it is not known to be just that."""
        found = self._constants.pattern(mask)
        if found is None:
            return None
        with _torch.without_modes():
            visible = found.values
            if visible.dtype != torch.bool:
                visible = found.values == 0
                if not (visible | found.values.isneginf()).all():
                    return None
            if visible.all():
                return EVERYTHING
            by_diagonal = patterns.lower_triangle(rows, keys)
            if found.steps != by_diagonal.steps_in(found.shape) or len(visible) != len(by_diagonal.values):
                return None
            shown = visible.nonzero().flatten()  # counted from the last query's first key
            if not len(shown) or shown[-1] - shown[0] >= len(shown):
                return None
            first, last = int(shown[0]), int(shown[-1])
        return Band(first - (rows - 1) if first else -UNBOUNDED, last - (rows - 1))

    def _in_a_window(self, named: dict[str, Any], band: Band, shown: torch.Tensor | None) -> torch.Tensor | None:
        """The call's result, if it is worth running without its mask, and can be."""
        query, key = named["query"], named["key"]
        if key.shape[-2] < (MIN_PADDED_KEYS if band.low == -UNBOUNDED else MIN_WINDOWED_KEYS):
            return None
        if named.get("dropout_p") or (query.shape[:-2] != key.shape[:-2] and not named.get("enable_gqa")):
            return None
        named = named | self._grouped(named)
        out = window_attention(query, named["key"], named["value"], shown, band, named.get("scale"))
        self.dropped |= out is not None
        return out

    def _grouped(self, named: dict[str, Any]) -> dict[str, Any]:
        """The arguments that leave repeating the heads of the keys and values to the kernel, if it can do that."""
        query, key, value = named["query"], named["key"], named["value"]
        if query.ndim != 4 or key.shape != value.shape or key.shape[:2] != query.shape[:2] or not _fuses_groups(query):
            return {}
        keys, values = self._repeat_chain(key), self._repeat_chain(value)
        if not keys or not values or keys[-1][0].shape != values[-1][0].shape:
            return {}
        self._bypassed.update(repeat for chain in (keys, values) for _, repeat in chain[:-1])
        return {"key": keys[-1][0], "value": values[-1][0], "enable_gqa": True}

    def _repeat_chain(self, repeated: torch.Tensor) -> list[tuple[torch.Tensor, Value]]:
        """If `repeated` has each head of another tensor several times in a row: the tensors back to that one."""
        if id(repeated) not in self._traced:
            return []
        values = [self._traced[id(repeated)][1]]
        for ops in _REPEAT:
            step = self._constants.maker(values[-1])
            if step is None or step.op not in ops:
                return []
            values.append(step.reads[0])
        _, copy, _, unsqueezed, source = values
        batch, heads, *rest = repeated.shape
        groups = source.meta.shape[1:2]
        shapes = [tuple(value.meta.shape) for value in (source, unsqueezed, copy)]
        if not groups or not groups[0]:
            return []
        if shapes != [(batch, *groups, *copies, *rest) for copies in ((), (1,), (heads // groups[0],))]:
            return []
        if not (self._constants.is_unchanged(copy) and self._constants.is_unchanged(source, since=copy)):
            return []
        chain = [self._tensor_of(value) for value in values]
        if any(tensor is None for tensor in chain) or not _passes_gradients_on(chain):
            return []
        return list(zip(chain, values, strict=True))

    def _tensor_of(self, value: Value) -> Any:
        return next((tensor for tensor, own in reversed(self._traced.values()) if own is value), None)


def _is_valid(mask: Any, query: torch.Tensor, key: torch.Tensor) -> bool:
    """Whether PyTorch takes this mask, and wants no gradient for it. Any other call is left to raise its error."""
    if mask.requires_grad or mask.device != query.device or min(mask.ndim, query.ndim, key.ndim) < 2:
        return False
    scores = (*query.shape[:-1], key.shape[-2])
    if mask.ndim > len(scores) or 0 in scores:
        return False
    cast = mask.is_floating_point() and mask.dtype != torch.float64 and torch.is_autocast_enabled(mask.device.type)
    fits = all(own in (1, size) for own, size in zip(reversed(mask.shape), reversed(scores), strict=False))
    return fits and (cast or mask.dtype in (torch.bool, torch.float32, query.dtype))


def _fuses_groups(query: torch.Tensor) -> bool:
    """On a GPU, only the 16-bit kernels take groups. Any other call with groups would make all the scores."""
    kind, backends = query.device.type, torch.backends.cuda
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype
    return kind == "cpu" or (dtype.itemsize == 2 and query.shape[-1] <= 256 and backends.flash_sdp_enabled())


def _passes_gradients_on(chain: list[torch.Tensor]) -> bool:
    """Whether autograd sees these tensors, each made from the next, as just that: no hook, cut or custom function."""
    if not chain[0].requires_grad:
        return not (chain[-1].requires_grad and torch.is_grad_enabled())
    for tensor, source in pairwise(chain):
        made_by: Any = tensor.grad_fn
        if made_by is None or isinstance(made_by, torch.autograd.function.BackwardCFunction):
            return False
        if _torch.count_hooks(tensor) or made_by.next_functions[0][0] is None:
            return False
        if not source.is_leaf and made_by.next_functions[0][0] is not source.grad_fn:
            return False
    return True


def fill_value(step: Apply) -> Any:
    """The number that a factory fills its result with; None for any other op."""
    if step.op in _FULL:
        return step.call.args[-1]
    return 0 if step.op in _ZEROS else 1 if step.op in _ONES else None


class Constants:
    """The values of a growing program that follow from shapes alone.

    A value is a tensor as its op left it. After a write to its memory, through any view, it is unknown.
    """

    def __init__(self, body: Sequence[Apply]) -> None:
        self._body = body
        self._makers: dict[Value, Apply] = {}
        self._places: dict[Apply, int] = {}
        self._writes: dict[Value, list[int]] = collections.defaultdict(list)  # by memory, the places of its writes
        self._known: dict[Value, Pattern | None] = {}

    def pattern(self, value: Value) -> Pattern | None:
        """What the value's tensor holds now, if that is known."""
        if not self.is_unchanged(value):
            return None
        waiting = [value]
        while waiting:
            missing = [source for source in self._sources(waiting[-1]) if source not in self._known]
            if missing:
                waiting += missing
            elif (ready := waiting.pop()) not in self._known:
                self._known[ready] = self._evaluate(ready)
        return self._known[value]

    def maker(self, value: Value) -> Apply | None:
        for step in self._body[len(self._places) :]:
            self._add(step)
        return self._makers.get(value)

    def is_unchanged(self, value: Value, since: Value | None = None, until: Apply | None = None) -> bool:
        """Whether nothing wrote to the value's memory `since` one was made, by default itself, `until` an op."""
        maker, places = self.maker(since or value), self._writes[value.memory]
        start = -1 if maker is None else self._places[maker]
        end = len(self._places) if until is None else self._places[until]
        return bisect.bisect_right(places, start) == bisect.bisect_left(places, end)

    def _add(self, step: Apply) -> None:
        self._places[step] = place = len(self._places)
        self._makers.update(dict.fromkeys(step.makes, step))
        targets = set(step.written)
        if torch.Tag.inplace_view in getattr(step.op, "tags", ()):  # `set_` makes its operands share memory
            targets |= {value.memory for value in step.reads}
        for target in targets:
            self._writes[target].append(place)

    def _sources(self, value: Value) -> tuple[Value, ...]:
        """The values that are needed to work out this one."""
        step = self._makers.get(value)
        return step.reads if step and patterns.can_evaluate(_functional(step.op)) else ()

    def _evaluate(self, value: Value) -> Pattern | None:
        step, meta = self._makers.get(value), value.meta
        if step is None or step.result is None or meta.dtype.is_complex:
            return None
        op, fill = _functional(step.op), fill_value(step)
        with _torch.without_modes(), _torch.without_autocast(), contextlib.suppress(IrregularError):
            if fill is not None:
                return patterns.constant(meta.shape, fill, meta.dtype)
            if patterns.can_evaluate(op) and all(self._is_known(source, step) for source in step.reads):
                return patterns.evaluate(op, *step.arguments([self._known[source] for source in step.reads]), meta)
        return None

    def _is_known(self, source: Value, reader: Apply) -> bool:
        return self._known[source] is not None and self.is_unchanged(source, until=reader)


def _functional(op: Any) -> Any:
    """An in-place op leaves in its operand what its functional twin returns."""
    twin = functional_twin(op)
    return twin if twin and not out_names(op) and torch.Tag.inplace_view not in op.tags else op
