"""How a caller steers the layouts of a traced graph's ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from torch import fx

from shardlang.core.layout import Layout
from shardlang.rules.call import Call


class OpLayouts(NamedTuple):
    """The layouts for an op's tensor operands and results. None leaves one to propagation."""

    inputs: tuple[Layout | None, ...] = ()
    outputs: tuple[Layout | None, ...] = ()


Policy: TypeAlias = Callable[[fx.Node, Call], OpLayouts]


def propagating(node: fx.Node, call: Call) -> OpLayouts:
    return OpLayouts()
