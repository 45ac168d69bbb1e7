"""What one rank runs for a custom op: the user's function, or its gradient."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.core.stripes import Holding
from shardlang.rules.call import substitute
from shardlang.rules.placement import Site
from shardlang.tensor.task import Opaque

Tensor = torch.Tensor


@attrs.frozen
class Where:
    """Where the shards that a function is given lie in the whole tensors, by index of its signature."""

    _sizes: dict[str, int]
    _held: dict[str, Holding]

    def size(self, index: str) -> int:
        """The global size of `index`."""
        if index not in self._sizes:
            raise ShardingError(f'the signature\'s operands have no index "{index}": use one of {list(self._sizes)}')
        return self._sizes[index]

    def offset(self, index: str) -> int:
        """The global position of this shard's first element along `index`."""
        return self._held.get(index, Holding(self.size(index), ())).first


class Arguments(Opaque):
    """A call of the user's function, less its tensors."""

    def __init__(self, fn: Callable[..., Any], bound: inspect.BoundArguments, takes_site: bool, device: str) -> None:
        self.fn, self.signature, self.takes_site = fn, bound.signature, takes_site
        self.values = substitute(dict(bound.arguments), Tensor, lambda _: _TENSOR)
        casting = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        self.autocast = (device, torch.get_autocast_dtype(device)) if casting else None

    def call(self, where: Where, tensors: Sequence[Tensor]) -> Any:
        given = iter(tensors)
        values = substitute(self.values, _Placeholder, lambda _: next(given))
        bound = inspect.BoundArguments(self.signature, {**values, **({"site": where} if self.takes_site else {})})
        with torch.autocast(*self.autocast) if self.autocast else contextlib.nullcontext():
            return self.fn(*bound.args, **bound.kwargs)

    def on(self, site: Site, shards: Sequence[Tensor]) -> Sequence[Tensor]:
        placement = site.placement
        sizes = {index: size for index, size in placement.binding.sizes.items() if index in placement.binding.read}
        result = self.call(Where(sizes, {index: site.holding(index) for index in placement.cuts}), shards)
        return result if isinstance(result, list | tuple) else (result,)


class _Placeholder:
    """Where a tensor goes in `Arguments`."""


_TENSOR = _Placeholder()


@attrs.define(eq=False)
class Taped(Opaque):
    """A call that keeps each rank's autograd graph, so that backward need not run it again."""

    inner: Any
    needs: Sequence[bool]
    tapes: dict[int, tuple[Site, list[Tensor], Sequence[Tensor]]] = attrs.Factory(dict)

    def on(self, site: Site, shards: Sequence[Tensor]) -> Sequence[Tensor]:
        inputs = [shard.detach().requires_grad_(need) for shard, need in zip(shards, self.needs, strict=True)]
        self.tapes[site.position] = site, inputs, ()
        with torch.enable_grad():
            outputs = self.inner.on(site, inputs)
        self.tapes[site.position] = site, inputs, outputs
        return outputs


@attrs.define(eq=False)
class Gradient(Opaque):
    """The gradient of a call. After its operands come, for each result, a gradient and, for a max or a
    min, that result's final value. With `ties`, it gives which ranks attain that value."""

    inner: Any
    needs: Sequence[bool]
    results: int
    tapes: dict[int, tuple[Site, list[Tensor], Sequence[Tensor]]]
    ties: bool = False

    def on(self, site: Site, shards: Sequence[Tensor]) -> Sequence[Tensor]:
        count = len(self.needs)
        given, cotangents, best = shards[:count], shards[count:][: self.results], shards[count + self.results :]
        wanted = [shard for shard, need in zip(given, self.needs, strict=True) if need]
        if site.idle:
            return [torch.zeros_like(shard) for shard in (cotangents if self.ties else wanted)]
        nested = any(shard.requires_grad for shard in shards) and torch.is_grad_enabled()
        tape = self.tapes.get(site.position)
        with _torch.with_autograd():
            if tape and tape[0].placement.cuts == site.placement.cuts:
                _, inputs, outputs = tape
            else:
                pairs = zip(given, self.needs, strict=True)
                inputs = [s if nested and s.requires_grad else s.detach().requires_grad_(need) for s, need in pairs]
                outputs = self.inner.on(site, inputs)
            if best:
                hits = [(out == top).to(g.dtype) for out, top, g in zip(outputs, best, cotangents, strict=True)]
                if self.ties:
                    return hits
                cotangents = [g * hit for g, hit in zip(cotangents, hits, strict=True)]
            live = [(out, g) for out, g in zip(outputs, cotangents, strict=True) if out.requires_grad]
            if not live:
                return [torch.zeros_like(shard) for shard in wanted]
            leaves = [x for x, need in zip(inputs, self.needs, strict=True) if need]
            return torch.autograd.grad(
                [out for out, _ in live], leaves, [g for _, g in live], True, nested, materialize_grads=True
            )
