"""Which parameters make up each stage: the modules that the user names, or a balance of the layers' costs."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import attrs
from torch import nn

from shardlang.core.errors import ShardingError
from shardlang.core.mesh import BETWEEN_HOSTS
from shardlang.nn.modules import tied_names
from shardlang.pipelines.costs import Example, traced_costs, weight_costs
from shardlang.pipelines.layers import has_parameters, layers_of, parts_of, shared_out, total_cost, walk
from shardlang.pipelines.schedules import Schedule, read_name

StageNames: TypeAlias = int | str | Sequence[str | Sequence[str]] | None


@attrs.frozen
class Partition:
    """The stages of a module, and the schedule that runs them."""

    schedule: Schedule
    modules: tuple[tuple[str, ...], ...]  # by stage
    stages_of: Mapping[str, frozenset[int]]  # by a tensor's first name. Tied ones may have several.
    pinned: frozenset[str] = frozenset()  # the tensors of the modules that the user named

    @property
    def is_balanced(self) -> bool:
        """Whether there are several stages, and the user has left them open."""
        return not self.pinned and self.schedule.stages > 1

    def ranks_of(self, name: str) -> list[int]:
        return sorted({stage % self.schedule.ranks for stage in self.stages_of[name]})


def partition(module: nn.Module, ranks: int, microbatches: int, schedule: str, stages: StageNames) -> Partition:
    """`stages` is a number of stages to balance by their weights, or names: see `pipeline`."""
    name = read_name(schedule)
    if stages is None or isinstance(stages, int):
        chosen = _schedule_for(name, ranks, microbatches, stages)
        costs = weight_costs(parts_of(module, chosen.stages))
        layers = layers_of(module, list(costs))
        _check_enough(module, layers, chosen.stages)
        return _of_groups(module, chosen, shared_out(layers, costs, chosen.stages), [])
    groups = _named(module, ranks, name, stages.split(",") if isinstance(stages, str) else list(stages))
    found = _of_groups(
        module, _schedule_for(name, ranks, microbatches, len(groups)), groups, list(itertools.chain(*groups))
    )
    filled = {stage for name, _ in module.named_parameters() for stage in found.stages_of[name]}
    if empty := set(range(len(groups))) - filled:
        raise ShardingError(
            f"stages={stages!r} leaves stage {min(empty)} with no parameter.\n"
            f"  Name the module at which each of the {len(groups) - 1} later stages starts."
        )
    return found


def rebalanced(
    module: nn.Module, chosen: Partition, example: Example, gain: float = 0.02, seconds: float = BETWEEN_HOSTS.latency
) -> Partition:
    """The stages that are best on `example`, or else `chosen` itself.

    That stays if its stages run in order, unless others lower the largest share of a stage by `gain` of it, and by
    as much as `seconds` are of the time. So nothing changes for less than a message takes.
    """
    schedule = chosen.schedule
    costs = traced_costs(module, example, schedule)
    layers, total = layers_of(module, list(costs)), total_cost(list(costs), costs)
    if len(layers) < schedule.stages:
        return chosen
    stage_at, best = _stage_of_each_module(module, chosen.modules), shared_out(layers, costs, schedule.stages)
    present = [[name for name in costs if stage_at[name] == stage] for stage in range(schedule.stages)]
    before, after = (max(total_cost(names, costs).share_of(total) for names in own) for own in (present, best))
    order = [stage_at[name] for name, cost in costs.items() if cost.seconds]
    is_worth_it = before - after > gain * before and (before - after) * total.seconds > seconds
    return _of_groups(module, schedule, best, []) if is_worth_it or order != sorted(order) else chosen


def _of_groups(module: nn.Module, schedule: Schedule, groups: Sequence[Sequence[str]], pinned: list[str]) -> Partition:
    stage_at, count = _stage_of_each_module(module, groups), schedule.stages
    stages_of, own = {}, set()
    for first, aliases in tied_names(module).items():
        owners = [alias.rpartition(".")[0] for alias in aliases]
        stages_of[first] = frozenset(stage_at[owner] for owner in owners)
        if any(f"{owner}.".startswith(f"{named}.") for owner in owners for named in pinned):
            own.add(first)
    stages_of |= dict.fromkeys(_free_buffers(module), frozenset(range(count)))
    if pinned:  # list the layers that go with the named ones too
        opened = {name[:dot] for name in pinned for dot, letter in enumerate(name) if letter == "."}
        others = [name for name in parts_of(module, count, opened) if name not in opened and name not in pinned]
        groups = [[*group, *(name for name in others if stage_at[name] == i)] for i, group in enumerate(groups)]
    return Partition(schedule, tuple(map(tuple, groups)), stages_of, frozenset(own))


def _check_enough(module: nn.Module, layers: Sequence[Sequence[str]], count: int) -> None:
    if len(layers) < count:
        names = ", ".join(layer[-1] or type(module).__name__ for layer in layers)
        raise ShardingError(
            f"{type(module).__name__} has too few layers for {count} stages: it has {len(layers)} ({names}).\n"
            "  Use a shorter pipeline axis or fewer stages a rank, or name smaller modules in stages=."
        )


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
    return [name for name, owner in owners.items() if not has_parameters(owner) and "running_mean" not in dir(owner)]


def _stage_of_each_module(module: nn.Module, groups: Sequence[Sequence[str]]) -> dict[str, int]:
    """One that no group names goes with the module before it."""
    named, stage, found = {name: i for i, group in enumerate(groups) for name in group}, 0, {}
    for path, _ in walk(module):
        stage = found[path] = named.get(path, stage)
    return found


def _named(module: nn.Module, ranks: int, schedule: str, stages: list) -> list[list[str]]:
    places = {path: place for place, (path, _) in enumerate(walk(module)) if path}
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
