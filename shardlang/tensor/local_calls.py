"""The call that one rank makes for an op under a strategy."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from shardlang.rules.call import Call, Operand, Result, leaves, substitute
from shardlang.rules.determinism import is_users
from shardlang.rules.placement import Site
from shardlang.rules.strategy import Strategy
from shardlang.runtime.reductions import identity
from shardlang.tensor.keys import seeded
from shardlang.tensor.primitive import Primitive
from shardlang.tensor.registry import KERNELS
from shardlang.tensor.replicas import deterministically, must_be_deterministic
from shardlang.tensor.task import LocalCall, Opaque, Slot


def local_call(call: Call, strategy: Strategy, blind: bool, random: bool, position: int) -> LocalCall:
    """With `blind`, the call's numbers are slots too. A `random` call takes a key as its last slot."""
    shards, scalars = itertools.count(), itertools.count(len(call.operands))
    kinds = Operand | Opaque | int | float | complex if blind else Operand
    args, kwargs = substitute(
        (list(call.args), call.kwargs),
        kinds,
        lambda v: Slot(next(shards if isinstance(v, Operand) else scalars)),
    )
    fn, placement = call.op, strategy.placement
    site = placement and Site(call, placement, position)
    if isinstance(fn, Primitive):
        fn, args = fn.local, [site, *args]
    if site and site.idle and call.returned is not NotImplemented:
        return LocalCall(_nothing, (site,))
    if site and placement:
        rule = placement.binding.rule
        for name, value in (rule.local(site) if rule.local else {}).items():
            place = list(call.named).index(name)
            if place < len(args):
                args[place] = value
            else:
                kwargs[name] = value
        if rule.kernel and (placement.split or rule.always_kernel):
            fn, args = KERNELS[rule.kernel], [site, *args]
    if must_be_deterministic(call, strategy):
        fn, args = deterministically, [is_users(call), fn, *args]
    if random:
        mesh, axes = call.operands[0].layout.mesh, placement.axes if placement else ()
        shard_number = mesh.position([c * (a in axes) for a, c in enumerate(mesh.coords(position))])
        args, kwargs = substitute((args, kwargs), torch.Generator, lambda _: None)
        fn, args = seeded, [Slot(next(scalars)), shard_number, call.operands[0].device, fn, *args]
    return LocalCall(fn, args, kwargs)


def _nothing(site: Site) -> Any:
    """The results of a rank that holds nothing of some index: empty, or a reduction's identity."""
    layouts = iter(site.placement.outputs)

    def blank(result: Result) -> torch.Tensor:
        layout = next(layouts)
        value = identity(layout.reduction, result.dtype)
        return torch.full(layout.local_shape(site.position), value, dtype=result.dtype, device=result.device)

    made = [blank(leaf) if isinstance(leaf, Result) else leaf for leaf in leaves(site.call.returned)]
    return made[0] if isinstance(site.call.returned, Result) else made
