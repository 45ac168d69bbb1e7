"""`pipeline`: put a module's stages on the slices of a mesh, and give the callable that runs a step through them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import nn

from shardlang.auto.step import as_arguments, named_inputs
from shardlang.core.errors import EagerOnlyError, ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.spec import Spec, resolve
from shardlang.core.text import aligned, format_bytes, read_bytes
from shardlang.graph.program import Value
from shardlang.jit import trees
from shardlang.jit.compiler import compiler_for
from shardlang.jit.jitted import MAX_CACHED, current_modes
from shardlang.jit.running import guard_of
from shardlang.nn.modules import Axes, first_matches, named_tensors, shard_module, tied_names
from shardlang.nn.precision import precision_from
from shardlang.pipelines import losses
from shardlang.pipelines.costs import Example
from shardlang.pipelines.examples import Sharding, on_images
from shardlang.pipelines.microbatches import Rows
from shardlang.pipelines.partition import Partition, StageNames, partition, rebalanced
from shardlang.pipelines.planning import Setup, StepPlan, plan_step, tracing_errors
from shardlang.pipelines.running import Run
from shardlang.pipelines.schedules import Schedule
from shardlang.pipelines.slices import Slices
from shardlang.runtime import job
from shardlang.tensor import checks, observers
from shardlang.tensor.resharding import unshard
from shardlang.tensor.sharded import ShardedTensor


def pipeline(
    module: nn.Module,
    specs: Mapping[str, Spec | str] | None,
    mesh: Mesh,
    *,
    axis: Axes,
    microbatches: int,
    schedule: str = "1f1b",
    stages: StageNames = None,
    loss_fn: Callable[..., torch.Tensor] | None = None,
    weights: Callable[..., Any] | str | None = None,
    example: Any = None,
    source: int | None = None,
    fully_sharded: Axes | None = None,
    compute_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    compile: bool | str = False,
    cuda_graph: bool = False,
    memory: float | str | None = None,
) -> Pipeline:
    """Shard `module` in place, with a stage on each slice along `axis`. Make optimizers afterwards.

    The result takes the module's arguments, runs forward and backward in `microbatches` parts, adds to `.grad`, and
    returns the whole batch's loss on every rank. `specs` name the other axes; a tensor that is sharded already, and
    that no pattern matches, keeps its spec. `schedule` is "gpipe", "1f1b", "interleaved" or "zero-bubble".

    `stages` names the module at which each stage after the first starts, or gives a list of modules for each stage.
    By default they are balanced, and a number says how many there are. With `example`, which is a call's arguments as
    a tuple or a dict, they are balanced by what that batch costs, as in `price`. It needs no data.

    `loss_fn` takes the module's result, and then any of the call's arguments. For a loss that is no mean or sum over
    rows or labels, `weights` is "rows", or a function from a micro-batch's arguments to its weight. The other options
    are those of `shard_module` and `jit`.
    """
    if not isinstance(module, nn.Module) or not isinstance(mesh, Mesh):
        raise TypeError('pipeline takes a module, a dict of specs such as {"*.weight": "S{tp}R"}, and a mesh')
    if not (loss_fn is None or callable(loss_fn)):
        raise TypeError(f"loss_fn is a function of the module's result, not {type(loss_fn).__name__}")
    if not (weights is None or callable(weights) or weights == "rows"):
        raise ShardingError(f'weights={weights!r} must be "rows", or a function of a micro-batch\'s arguments')
    slices = Slices.of(mesh, axis, checks.transport(mesh))
    chosen = default_partition(module, slices, microbatches, schedule, stages)
    budget = None if memory is None else read_bytes(memory)
    specs = stage_specs(module, specs or {}, slices)
    fully_sharded = _storage_axes(module) if fully_sharded is None else fully_sharded
    if example is not None and chosen.is_balanced:
        sharding = Sharding(module, slices, specs, {}, fully_sharded, precision_from(compute_dtype, reduce_dtype))
        chosen = rebalanced(module, chosen, _first_microbatch(sharding, example, loss_fn, microbatches))
    slices.transport.all_equal(mesh, f"pipeline {chosen.schedule} of {chosen.modules}", lambda: None)
    _compute_unsaved_buffers(module, job.device(mesh))
    shard_module(
        module,
        specs,
        mesh,
        source=source,
        fully_sharded=fully_sharded,
        compute_dtype=compute_dtype,
        reduce_dtype=reduce_dtype,
        mesh_of=lambda name: slices.spanning(chosen.ranks_of(name)),
    )
    compiler = compiler_for(compile, cuda_graph)
    return Pipeline(Setup(module, loss_fn, slices, chosen, weights is not None, compiler, budget), weights)


def default_partition(
    module: nn.Module, slices: Slices, microbatches: int, schedule: str, stages: StageNames
) -> Partition:
    """The stages before any batch is known."""
    chosen = partition(module, len(slices.meshes), microbatches, schedule, stages)
    guess = on_images(module, slices) if chosen.is_balanced else None
    return chosen if guess is None else rebalanced(module, chosen, guess, seconds=0)


def _first_microbatch(sharding: Sharding, example: Any, loss_fn: Any, microbatches: int) -> Example:
    given = ((), dict(example)) if isinstance(example, Mapping) else (as_arguments(example), {})
    args, kwargs = losses.divided(sharding.module, loss_fn, *given)[0]
    specs = {name: x.spec for name, x in named_inputs(args, kwargs).items() if isinstance(x, ShardedTensor)}
    sharding = attrs.evolve(sharding, inputs=specs)
    with tracing_errors():
        return sharding.microbatches(args, kwargs, microbatches)[0].example


def stage_specs(module: nn.Module, specs: Mapping[str, Spec | str], slices: Slices) -> dict[str, Spec | str]:
    """A spec for each tensor that has one, checked against the pipeline's axis."""
    tensors = dict(named_tensors(module))
    kept = {name: x.spec for name in tied_names(module) if isinstance(x := tensors[name], ShardedTensor)}
    found = kept | first_matches(module, specs)
    for name, spec in found.items():
        if set(slices.axes).intersection(resolve(spec, slices.mesh).axes):
            raise ShardingError(
                f'the spec "{spec}" of {name} splits it over mesh axis {slices.label}, which holds the stages: '
                "name only the other axes"
            )
    return found


def _compute_unsaved_buffers(module: nn.Module, device: torch.device) -> None:
    """No checkpoint would give a transformers model on the meta device its `inv_freq`, but the model can compute it."""
    saved = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
    models = [inner for inner in module.modules() if hasattr(inner, "_init_weights") and hasattr(inner, "base_model")]
    nearest = {inner: model for model in models for inner in model.modules()}
    for inner, model in nearest.items():
        unsaved = {name: x for name, x in inner.named_buffers(recurse=False) if x.is_meta and id(x) not in saved}
        if unsaved and all(parameter.is_meta for parameter in inner.parameters()):
            for name, x in unsaved.items():
                setattr(inner, name, torch.zeros(x.shape, dtype=x.dtype, device="cpu"))
            with torch.no_grad(), torch.device("cpu"):
                model._init_weights(inner)  # type: ignore[operator]
            for name in unsaved:
                setattr(inner, name, getattr(inner, name).to(device))


def _storage_axes(module: nn.Module) -> list[int] | None:
    """Those that an earlier `shard_module` gave it, unless the specs are to say."""
    roles = [x._local.meta.traits.role for x in module.parameters() if isinstance(x, ShardedTensor)]
    return next((sorted(role.storage) for role in roles if role and role.storage), None)


class Pipeline:
    """What `pipeline` returns. Under `torch.no_grad()`, a call runs forward only."""

    def __init__(self, setup: Setup, weights: Callable[..., Any] | str | None) -> None:
        self._setup, self._weights = setup, weights
        self._plans: list[tuple[Any, StepPlan]] = []  # each with its key, the latest first
        self.traces = 0  # how many kinds of batch it has planned

    @property
    def module(self) -> nn.Module:
        return self._setup.module

    @property
    def schedule(self) -> Schedule:
        return self._setup.partition.schedule

    @property
    def stages(self) -> list[list[str]]:
        """The modules of each stage, in a form that `stages=` takes."""
        return [list(names) for names in self._setup.partition.modules]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(args, kwargs, wants_outputs=False)

    def outputs(self, *args: Any, **kwargs: Any) -> Any:
        """What the module returns for the whole batch, on every rank and without gradients."""
        with torch.no_grad():
            return self._step(args, kwargs, wants_outputs=True)

    def _step(self, args: tuple, kwargs: dict, wants_outputs: bool) -> Any:
        if observers.tracing():
            raise EagerOnlyError("it calls a pipeline, which compiles its own stages")
        setup = self._setup
        divided = losses.divided(setup.module, None if wants_outputs else setup.loss_fn, args, kwargs)
        given, skeleton = trees.flatten(divided)
        batch = list({id(tensor): tensor for tensor in given}.values())
        places = tuple([*map(id, batch)].index(id(tensor)) for tensor in given)
        self._check_same_batch(batch, wants_outputs)
        key = (skeleton, places, [(guard_of(x), x.requires_grad) for x in batch], current_modes(), wants_outputs)
        found = next(filter(None, (_inputs(plan, batch) for own, plan in self._plans if own == key)), None)
        if found is None:
            plan = plan_step(setup, (skeleton, places), batch, wants_outputs)
            self._remember(key, plan)
            found = _inputs(plan, batch)
        assert found is not None
        plan, inputs = found
        shares = self._shares(args, kwargs, batch, plan.rows)
        with torch.no_grad():
            return plan.whole.result(Run(setup.slices, plan, inputs, shares).run())

    def _check_same_batch(self, batch: Sequence[torch.Tensor], wants_outputs: bool) -> None:
        """The first stage reads its own copy of the inputs, and the last its own of the labels."""
        mesh, transport = self._setup.slices.mesh, self._setup.slices.transport
        kind = "training" if torch.is_grad_enabled() else "outputs" if wants_outputs else "evaluation"
        shapes = ", ".join(f"{tuple(x.shape)} {x.dtype} {getattr(x, 'spec', '')}".strip() for x in batch)
        transport.all_equal(mesh, f"a pipeline's step for {kind} on {shapes}", lambda: None, once=True)
        plain = {
            f"the pipeline's tensor argument {i}": (x, Layout.whole(x.shape, mesh, x.dtype))
            for i, x in enumerate(batch)
            if not isinstance(x, ShardedTensor)
        }
        if plain:
            checks.same_data(plain, transport, once=True)

    def _shares(self, args: tuple, kwargs: dict, batch: Sequence[torch.Tensor], rows: Rows) -> Any:
        """Each micro-batch's part in the mean."""
        count = len(rows.parts)
        if self._weights is None:
            return [1 / count] * count
        weights: list[Any] = list(rows.sizes)
        if callable(self._weights):
            tensors, skeleton = trees.flatten((args, kwargs))
            with torch.no_grad():
                parts = [dict(zip(map(id, batch), own, strict=True)) for own in rows.cut(batch)]
                calls = [trees.unflatten(skeleton, [part.get(id(x), x) for x in tensors]) for part in parts]
                weights = [self._weights(*own_args, **own_kwargs) for own_args, own_kwargs in calls]
        numbers = [float(unshard(w) if isinstance(w, torch.Tensor) else w) for w in weights]
        if not all(0 <= number < float("inf") for number in numbers):
            raise ShardingError(f"weights= gave {numbers}: each micro-batch's weight is a number, 0 or more")
        shares = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        return shares / shares.sum()

    def _remember(self, key: Any, plan: StepPlan) -> None:
        self._plans = [(key, plan), *self._plans][:MAX_CACHED]
        self.traces += 1
        if self.traces == MAX_CACHED:
            advice = "Pad batches to a few shapes, and pass numbers that change as tensors."
            warnings.warn(f"this pipeline has planned {MAX_CACHED} kinds of batch. {advice}", stacklevel=4)

    def __repr__(self) -> str:
        setup, schedule = self._setup, self.schedule
        rows = [("stage", "slice", "parameters a rank", "modules")]
        for stage, names in enumerate(self.stages):
            own = [x for name, x in self.module.named_parameters() if stage in setup.partition.stages_of.get(name, ())]
            size = format_bytes(sum(getattr(x, "sharding", x).nbytes for x in own))
            shown = ", ".join(names if len(names) < 4 else [names[0], "...", names[-1]])
            rows.append((str(stage), str(stage % schedule.ranks), size, shown))
        title = f'pipeline({type(self.module).__name__}) over axis {setup.slices.label}: "{schedule.name}"'
        return f"{title}, {schedule.microbatches} micro-batches\n{aligned(rows)}"


def _inputs(plan: StepPlan, batch: Sequence[torch.Tensor]) -> tuple[StepPlan, list[dict[Value, torch.Tensor]]] | None:
    """The plan and the inputs of each micro-batch's trace, unless the plan no longer holds."""
    shared, parts = {}, plan.rows.cut(batch)
    for size, own in plan.by_size.items():
        tensors = own.call.tensors(parts[plan.rows.sizes.index(size)])
        whole = plan.whole.tensors(batch) if own.totals else {}
        if tensors is None or whole is None:
            return None
        with torch.no_grad():
            shared[size] = tensors | {total.value: total.compute(whole) for total in own.totals}
    rows = zip(plan.rows.sizes, parts, strict=True)
    return plan, [shared[size] | dict(zip(plan.by_size[size].call.inputs, own, strict=False)) for size, own in rows]
