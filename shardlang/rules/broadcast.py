"""An operand's own spec under broadcasting."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType

from shardlang.core.errors import ShardingError
from shardlang.core.notation import Part
from shardlang.core.spec import Spec

_WHOLE = (Part(None, ()),)


def recover_broadcast(spec: Spec | str, logical_shape: Sequence[int], physical_shape: Sequence[int]) -> Spec:
    """The spec of an operand of `physical_shape` whose broadcast to `logical_shape` has `spec`.

    A dimension that the operand lacks, or stretches from size 1, is not split.
    """
    spec, logical, physical = Spec.parse(spec), tuple(logical_shape), tuple(physical_shape)
    fill = len(logical) - len(spec.dims) + 1
    entries = [e for entry in spec.dims for e in ([_WHOLE] * fill if isinstance(entry, EllipsisType) else [entry])]
    if len(entries) != len(logical):
        raise ShardingError(f'spec "{spec}" does not have one entry for each dimension of shape {logical}')
    lacking = len(logical) - len(physical)
    if lacking < 0 or any(own not in (1, size) for own, size in zip(physical, logical[lacking:], strict=True)):
        raise ShardingError(
            f"shape {physical} does not broadcast to {logical}: from the right, each size must match or be 1"
        )
    rows = zip(entries[lacking:], physical, logical[lacking:], strict=True)
    return Spec(tuple(entry if own == size else _WHOLE for entry, own, size in rows), spec.pending, spec.reduction)
