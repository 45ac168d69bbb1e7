"""A module as a row of layers, which are what a stage has whole, and the best way to share them out."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import nn

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
TABLES = (nn.Embedding, nn.EmbeddingBag)


class Cost(NamedTuple):
    """That of consecutive parts of a module, in forward and backward."""

    seconds: float = 0
    nbytes: float = 0
    receiving: float = 0  # the time of the messages, if a stage starts with them
    sending: float = 0  # and if it ends with them

    def plus(self, later: Cost) -> Cost:
        return Cost(self.seconds + later.seconds, self.nbytes + later.nbytes, self.receiving, later.sending)

    def share_of(self, total: Cost) -> float:
        """A stage's, of the time or of the memory, whichever is larger."""
        seconds = self.receiving + self.seconds + self.sending
        return round(max(seconds / (total.seconds or 1), self.nbytes / (total.nbytes or 1)), 9)


def total_cost(names: Sequence[str], costs: Mapping[str, Cost]) -> Cost:
    return functools.reduce(Cost.plus, [costs[name] for name in names] or [Cost()])


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _children(module: nn.Module, path: str) -> list[tuple[str, nn.Module]]:
    """In the order in which they most likely run. A module that is there under two names counts twice."""
    found = [(f"{path}.{name}".lstrip("."), child) for name, child in module._modules.items() if child is not None]
    return found if isinstance(module, _CONTAINERS) else sorted(found, key=lambda pair: not isinstance(pair[1], TABLES))


def walk(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield path, module
    for name, child in _children(module, path):
        yield from walk(child, name)


def parts_of(module: nn.Module, stages: int, large: Collection[str] = ()) -> dict[str, nn.Module]:
    """The modules with parameters inside `module`, down to its repeated blocks.

    Such a block stays whole, unless it is named in `large` or has more than a stage's share of the weights.
    """
    return dict(_parts(module, "", _size(module) / stages, large)) or {"": module}


def _parts(module: nn.Module, path: str, share: float, large: Collection[str]) -> list[tuple[str, nn.Module]]:
    children = [(name, child) for name, child in _children(module, path) if has_parameters(child)]
    found = []
    for name, child in children:
        if isinstance(module, _CONTAINERS):
            opens = len(children) == 1 or _size(child) > share or name in large
            opens = opens and any(map(_repeats_blocks, child.modules()))
        else:
            is_wrapper = len(children) == 1 and next(module.parameters(recurse=False), None) is None
            opens = is_wrapper or any(map(_has_layers, child.modules())) or isinstance(child, nn.ModuleList)
        found += (opens and _parts(child, name, share, large)) or [(name, child)]
    return found


def _has_layers(module: nn.Module) -> bool:
    return isinstance(module, _CONTAINERS) and sum(map(has_parameters, module.children())) > 1


def _repeats_blocks(module: nn.Module) -> bool:
    kinds = [type(child) for child in module.children() if has_parameters(child)]
    return isinstance(module, _CONTAINERS) and len(kinds) > len(set(kinds))


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def layers_of(module: nn.Module, names: Sequence[str]) -> list[list[str]]:
    """The parts `names`, in order. A norm goes with the layer after it, and tables that follow each other together."""
    has_matrices = any(parameter.ndim > 1 for child in module.children() for parameter in child.parameters())
    layers: list[list[str]] = []
    waiting, after_table = [], False
    for name in names:
        part = module.get_submodule(name)
        waiting.append(name)
        if has_matrices and all(parameter.ndim < 2 for parameter in part.parameters()):
            continue
        if not (after_table and isinstance(part, TABLES)):
            layers.append([])
        layers[-1] += waiting
        waiting, after_table = [], isinstance(part, TABLES)
    if not layers:
        return [waiting]
    return [*layers[:-1], layers[-1] + waiting]


def shared_out(layers: Sequence[Sequence[str]], costs: Mapping[str, Cost], count: int) -> list[list[str]]:
    """`count` runs of layers, so that the largest share that one has, of the time or of the memory, is least."""
    own, total = [total_cost(layer, costs) for layer in layers], total_cost(list(costs), costs)
    # For the first i layers in so many stages: the largest share, the sum of squares, and where the stages end.
    best: dict[int, tuple[float, float, tuple[int, ...]]] = {0: (0.0, 0.0, (0,))}
    shares = [[cost.share_of(total) for cost in itertools.accumulate(own[i:], Cost.plus)] for i in range(len(own) + 1)]
    for _ in range(count):
        further: dict[int, tuple[float, float, tuple[int, ...]]] = {}
        for start, (largest, squares, ends) in best.items():
            for end, share in enumerate(shares[start], start + 1):
                option = (max(largest, share), round(squares + share**2, 9), (*ends, end))
                further[end] = min(further.get(end, option), option)
        best = further
    ends = best[len(layers)][2]
    return [[name for layer in layers[a:b] for name in layer] for a, b in itertools.pairwise(ends)]
