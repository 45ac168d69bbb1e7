"""Which parameters make up each stage. It is decided from the module alone, before there is any batch to trace."""

from __future__ import annotations

import difflib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import attrs
import torch
from torch import nn

from shardlang.core.errors import ShardingError
from shardlang.nn.modules import named_tensors, tied_names
from shardlang.pipelines.schedules import Schedule, read_name
from shardlang.rules.costs import USUAL_HARDWARE

StageNames: TypeAlias = int | str | Sequence[str | Sequence[str]] | None
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_TABLES = (nn.Embedding, nn.EmbeddingBag)


@attrs.frozen
class Partition:
    """The stages of a module, and the schedule that runs them."""

    schedule: Schedule
    modules: tuple[tuple[str, ...], ...]  # by stage
    stages_of: Mapping[str, frozenset[int]]  # by a tensor's first name. Tied ones may have several.
    pinned: frozenset[str] = frozenset()  # the tensors of the modules that the user named

    def ranks_of(self, name: str) -> list[int]:
        return sorted({stage % self.schedule.ranks for stage in self.stages_of[name]})


def partition(module: nn.Module, ranks: int, microbatches: int, schedule: str, stages: StageNames) -> Partition:
    """`stages` is a number of stages to balance, or names: see `pipeline`."""
    name = read_name(schedule)
    if stages is None or isinstance(stages, int):
        chosen = _schedule_for(name, ranks, microbatches, stages)
        groups, pinned = _balanced(module, chosen.stages), []
    else:
        groups = _named(module, ranks, name, stages.split(",") if isinstance(stages, str) else list(stages))
        chosen, pinned = _schedule_for(name, ranks, microbatches, len(groups)), [n for group in groups for n in group]
    stage_at = _stage_of_each_module(module, groups)
    stages_of, own = {}, set()
    for first, aliases in tied_names(module).items():
        owners = [alias.rpartition(".")[0] for alias in aliases]
        stages_of[first] = frozenset(stage_at[owner] for owner in owners)
        if any(f"{owner}.".startswith(f"{named}.") for owner in owners for named in pinned):
            own.add(first)
    filled = {stage for name, _ in module.named_parameters() for stage in stages_of[name]}
    if empty := set(range(chosen.stages)) - filled:
        raise ShardingError(
            f"stages={stages!r} leaves stage {min(empty)} with no parameter.\n"
            f"  Name the module at which each of the {chosen.stages - 1} later stages starts."
        )
    stages_of |= dict.fromkeys(_free_buffers(module), frozenset(range(chosen.stages)))
    listed = {*pinned, *(name for layer in _layers(module, chosen.stages) for name in layer.names)}
    modules = [tuple(n for n, at in stage_at.items() if at == stage and n in listed) for stage in range(chosen.stages)]
    return Partition(chosen, tuple(modules), stages_of, frozenset(own))


def _schedule_for(name: str, ranks: int, microbatches: int, count: int | None) -> Schedule:
    if count is None:
        return Schedule(name, ranks, microbatches)
    if count < ranks or count % ranks or (count > ranks and name != "interleaved"):
        allowed = f"a multiple of {ranks}" if name == "interleaved" else f'{ranks}, or use schedule="interleaved"'
        raise ShardingError(
            f'stages= makes {count} stages, and "{name}" runs on a pipeline axis of {ranks} ranks: make {allowed}'
        )
    return Schedule(name, ranks, microbatches, count // ranks)


def _free_buffers(module: nn.Module) -> list[str]:
    """Those of modules without parameters, such as a table of rotations. Any stage may need them, so all have them."""
    names = [name for name, _ in module.named_buffers()]
    owners = {name: module.get_submodule(name.rpartition(".")[0]) for name in names}
    return [name for name, owner in owners.items() if not _has_parameters(owner) and "running_mean" not in dir(owner)]


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _children(module: nn.Module, path: str) -> list[tuple[str, nn.Module]]:
    """In the order in which they most likely run. A module that is there under two names counts twice."""
    found = [(f"{path}.{name}".lstrip("."), child) for name, child in module._modules.items() if child is not None]
    return (
        found if isinstance(module, _CONTAINERS) else sorted(found, key=lambda pair: not isinstance(pair[1], _TABLES))
    )


def _walk(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield path, module
    for name, child in _children(module, path):
        yield from _walk(child, name)


def _stage_of_each_module(module: nn.Module, groups: Sequence[Sequence[str]]) -> dict[str, int]:
    """One that no group names goes with the module before it."""
    named, stage, found = {name: i for i, group in enumerate(groups) for name in group}, 0, {}
    for path, _ in _walk(module):
        stage = found[path] = named.get(path, stage)
    return found


def _named(module: nn.Module, ranks: int, schedule: str, stages: list) -> list[list[str]]:
    places = {path: place for place, (path, _) in enumerate(_walk(module)) if path}
    groups = [[entry] if isinstance(entry, str) or not isinstance(entry, Sequence) else list(entry) for entry in stages]
    groups = [[_known(name, places, module) for name in group] for group in groups]
    names = [name for group in groups for name in group]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ShardingError(f'stages= names "{twice[0]}" twice: a module belongs to one stage')
    if not all(isinstance(entry, str) for entry in stages):
        return groups
    if names != sorted(names, key=places.__getitem__):
        raise ShardingError(
            f"stages={stages!r} is not in the order in which {type(module).__name__} declares those modules.\n"
            "  Put them in that order. If they run in another, give a list of modules for each stage."
        )
    starts_with_the_first = len(groups) == ranks or (schedule == "interleaved" and (len(groups) + 1) % ranks)
    return groups if starts_with_the_first else [[], *groups]


def _known(name: object, places: Mapping[str, int], module: nn.Module) -> str:
    if not isinstance(name, str):
        raise TypeError(f'stages= takes the names of modules, such as ["layers.4"], not {name!r}')
    if name.strip() not in places:
        close = difflib.get_close_matches(name, places, n=3, cutoff=0) or ["none: it has no modules"]
        raise ShardingError(
            f'stages= names "{name}", which is no module of {type(module).__name__}. '
            f"The closest names: {', '.join(close)}."
        )
    return name.strip()


class _Layer(NamedTuple):
    """Modules that stay on one stage."""

    names: tuple[str, ...]
    flops: float  # for one token, forward and backward
    nbytes: float  # with gradients and the optimizer's state

    def joined(self, other: _Layer) -> _Layer:
        return _Layer(self.names + other.names, self.flops + other.flops, self.nbytes + other.nbytes)


def _balanced(module: nn.Module, count: int) -> list[list[str]]:
    """Consecutive layers, so that the largest share that a stage has, of the time or of the memory, is least."""
    layers = _layers(module, count)
    if len(layers) < count:
        names = ", ".join(layer.names[-1] or type(module).__name__ for layer in layers)
        raise ShardingError(
            f"{type(module).__name__} has too few layers for {count} stages: it has {len(layers)} ({names}).\n"
            "  Use a shorter pipeline axis or fewer stages a rank, or name smaller modules in stages=."
        )
    totals = functools.reduce(_Layer.joined, layers)
    # For the first i layers in so many stages: the largest share, the sum of squares, and where the stages end.
    best: dict[int, tuple[float, float, tuple[int, ...]]] = {0: (0.0, 0.0, (0,))}
    for _ in range(count):
        further: dict[int, tuple[float, float, tuple[int, ...]]] = {}
        for start, (largest, squares, ends) in best.items():
            flops = nbytes = 0.0
            for end in range(start + 1, len(layers) + 1):
                flops, nbytes = flops + layers[end - 1].flops, nbytes + layers[end - 1].nbytes
                share = round(max(flops / (totals.flops or 1), nbytes / (totals.nbytes or 1)), 9)
                option = (max(largest, share), round(squares + share**2, 9), (*ends, end))
                further[end] = min(further.get(end, option), option)
        best = further
    ends = best[len(layers)][2]
    return [[name for layer in layers[a:b] for name in layer.names] for a, b in itertools.pairwise(ends)]


def _layers(module: nn.Module, count: int) -> list[_Layer]:
    """A norm goes with the layer after it, and tables that follow each other go together."""
    share = _size(module) / count
    layers: list[_Layer] = []
    waiting, after_table = None, False
    for name, part in _parts(module, "", share) or [("", module)]:
        layer = _cost(name, part)
        layer, waiting = waiting.joined(layer) if waiting else layer, None
        if all(parameter.ndim < 2 for parameter in part.parameters()) and not _only_vectors(module):
            waiting = layer
        elif after_table and isinstance(part, _TABLES):
            layers[-1] = layers[-1].joined(layer)
        else:
            layers.append(layer)
            after_table = isinstance(part, _TABLES)
    if waiting:
        layers.append(layers.pop().joined(waiting) if layers else waiting)
    return layers


def _only_vectors(module: nn.Module) -> bool:
    return all(parameter.ndim < 2 for child in module.children() for parameter in child.parameters())


def _parts(module: nn.Module, path: str, share: float) -> list[tuple[str, nn.Module]]:
    """The modules with parameters inside `module`, down to its repeated blocks, which stay whole."""
    children = [(name, child) for name, child in _children(module, path) if _has_parameters(child)]
    found = []
    for name, child in children:
        if isinstance(module, _CONTAINERS):
            opens = len(children) == 1 or _size(child) > share
            opens = opens and any(map(_repeats_blocks, child.modules()))
        else:
            is_wrapper = len(children) == 1 and next(module.parameters(recurse=False), None) is None
            opens = is_wrapper or any(map(_has_layers, child.modules())) or isinstance(child, nn.ModuleList)
        found += (opens and _parts(child, name, share)) or [(name, child)]
    return found


def _has_layers(module: nn.Module) -> bool:
    return isinstance(module, _CONTAINERS) and sum(map(_has_parameters, module.children())) > 1


def _repeats_blocks(module: nn.Module) -> bool:
    kinds = [type(child) for child in module.children() if _has_parameters(child)]
    return isinstance(module, _CONTAINERS) and len(kinds) > len(set(kinds))


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _cost(name: str, module: nn.Module) -> _Layer:
    """A weight is multiplied once in forward, once for the input's gradient, and once for its own. A table is not."""
    flops = 0
    for inner in module.modules():
        for parameter in inner.parameters(recurse=False) if not isinstance(inner, _TABLES) else ():
            flops += 2 * parameter.numel() * (2 + parameter.requires_grad)
    tensors: dict[int, torch.Tensor] = {id(tensor): tensor for _, tensor in named_tensors(module)}
    copies = 2 + USUAL_HARDWARE.optimizer_states
    return _Layer((name,), flops, sum(x.nbytes * (copies if x.requires_grad else 1) for x in tensors.values()))
