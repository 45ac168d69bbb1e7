"""The `shardlang` command. It needs no GPU and no process group."""

from __future__ import annotations

import argparse
import gc
import json
import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn

import attrs
import torch

from shardlang import recipes
from shardlang.auto.comparison import compare_recipes
from shardlang.auto.files import read_axes
from shardlang.auto.search import auto_shard
from shardlang.auto.solution import Solution
from shardlang.auto.step import TracedStep
from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.spec import Spec, resolve
from shardlang.core.text import aligned, read_bytes, read_mesh, read_shape
from shardlang.display import pictures, reports, summary, tables
from shardlang.interop.hub_models import meta_batch, meta_model
from shardlang.nn.modules import axis_numbers
from shardlang.nn.precision import read_dtype
from shardlang.pipelines.pricing import price
from shardlang.pipelines.schedules import NAMES
from shardlang.plans.planner import plan_reshard
from shardlang.rules.costs import Hardware
from shardlang.rules.traits import Precision

MAX_ROWS = 12  # of each table in the terminal
MAX_JSON_RANKS = 4096  # whose indices or senders are listed
DEFAULT_FILE = "specs.txt"
_DATA_AXES = ("dp", "data", "fsdp", "batch", "replica")
_TENSOR_AXES = ("tp", "tensor", "model")
_PIPELINE_AXES = ("pp", "pipeline", "stage")
MAX_MICROBATCHES = 1 << 14
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp64": "float64"}


def command() -> int:
    """The process's entry point. Looking for cycles among a plan's objects, also at exit, would take seconds."""
    gc.disable()
    try:
        return main()
    finally:
        gc.freeze()


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = _parser().parse_args(arguments)
        options.run(options)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ShardingError, ImportError, OSError) as error:
        lines = [
            line.strip().rstrip(".") for line in str(error).splitlines() if line.strip() and not line.startswith("    ")
        ]
        print(f"shardlang: {'. '.join(lines)}.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ShardingError(f"{message}\nSee {self.prog} --help")


def _parser() -> _Parser:
    parser = _Parser(prog="shardlang", description="See what specs mean and what they cost.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    made = {}
    for run in (_show, _plan, _explain, _auto):
        command = made[run] = commands.add_parser(run.__name__[1:], help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        command.add_argument("--mesh", required=run is not _explain, help="such as 2x4 or dp=2,tp=4")
        command.add_argument("--dtype", help="such as float32 or bf16")
        command.add_argument("--json", action="store_true", help="print the data as JSON")
    for command in (made[_show], made[_plan]):
        command.add_argument("--shape", required=True, help="the tensor's, such as 10,7")
    made[_show].add_argument("spec", nargs="+", help="such as S0S1")
    made[_plan].add_argument("source", help="the spec that the tensor has")
    made[_plan].add_argument("target", help="the spec that it is to have")
    for command in (made[_explain], made[_auto]):
        command.add_argument("model", help="a Hugging Face model's name or folder")
        command.add_argument("--batch", type=int, help="rows in the whole batch (default: one a rank and micro-batch)")
        command.add_argument("--length", type=int, help="tokens in a row (default: 2048, or the model's most)")
        command.add_argument("--inputs", help="the batch's spec, such as S0R")
        command.add_argument("--memory", help="of one device, such as 80GB or 80GiB")
        command.add_argument("--compute-dtype", help="that the weights are cast to for use, such as bf16")
        command.add_argument("--reduce-dtype", help="that gradients are summed in (default: the weights')")
        command.add_argument("--report", help="also write a report to this .html, .dot or .json file")
    made[_explain].add_argument("--specs", help="a file of `pattern = spec` lines (default: recipes.specs_for)")
    made[_explain].add_argument("--fully-sharded", help="the mesh axes that only store weights, such as dp or 0,1")
    made[_explain].add_argument("--experts", help="the mesh axes over which a mixture's experts are dealt out")
    made[_explain].add_argument("--no-recipes", action="store_true", help="do not compare the standard recipes")
    made[_explain].add_argument("--pipeline", help="the mesh axis of the stages (default: one that is named pp)")
    made[_explain].add_argument("--microbatches", type=int, help="of a pipeline (default: 4 for each of its ranks)")
    made[_explain].add_argument("--schedule", help=f"of a pipeline: {', '.join(NAMES)} (default: 1f1b)")
    made[_explain].add_argument("--stages", help="how many there are, or the modules that they start at")
    made[_auto].add_argument(
        "--specs", "--output", "-o", help=f"the file to write (default: {DEFAULT_FILE}, if it is new)"
    )
    made[_auto].add_argument("--time-limit", type=float, default=60, help="seconds for each search (default: 60)")
    return parser


def _show(options: argparse.Namespace) -> None:
    """Draw which rank holds which part of a tensor."""
    layout = Layout(
        read_shape(options.shape), " ".join(options.spec), read_mesh(options.mesh), _dtype(options) or torch.float32
    )
    print(json.dumps(pictures.layout_data(layout, MAX_JSON_RANKS))) if options.json else pictures.show(layout)


def _plan(options: argparse.Namespace) -> None:
    """Give the steps and the bytes of a reshard."""
    shape, mesh = read_shape(options.shape), read_mesh(options.mesh)
    plan = plan_reshard(shape, options.source, options.target, mesh, _dtype(options) or torch.float32)
    print(json.dumps(pictures.plan_data(plan, MAX_JSON_RANKS))) if options.json else pictures.show(plan)


def _explain(options: argparse.Namespace) -> None:
    """Give the cost of a model's training step under some specs, and under each standard recipe."""
    mesh = read_mesh(options.mesh) if options.mesh else None
    given = Solution.load(options.specs, mesh) if options.specs else None
    if given is None and mesh is None:
        raise ShardingError("explain needs --mesh, or --specs with a file that names its mesh")
    mesh = mesh or given.mesh  # type: ignore[union-attr]
    changes = _precision(options)
    if options.memory:
        changes["memory"] = read_bytes(options.memory)
    storage = None if options.fully_sharded is None else read_axes(options.fully_sharded, mesh)
    pipeline = _pipeline(options, mesh, storage or ())
    stages = {pipeline["axis"]} if pipeline else set()
    model, batch = _step(options, pipeline.get("microbatches", 1) * mesh.size // mesh.count(stages))
    experts = () if options.experts is None else read_axes(options.experts, mesh)
    if given is None:
        last = [axis for axis in range(mesh.ndim) if axis not in stages][-1:]
        tensor = {axis for axis in last if not (stages and mesh.label(axis).lower() in _DATA_AXES)}
        tensor = tensor.difference(storage or (), experts)
        roles = (tuple(sorted(axes)) or None for axes in (tensor, storage or (), experts))
        given = Solution(mesh, recipes.specs_for(model.config, *roles))
    elif experts:
        raise ShardingError("--specs already places the experts: drop --experts")
    if storage is not None:
        changes["fully_sharded"] = storage
    given = attrs.evolve(given, **changes)
    inputs = _inputs(batch, options.inputs or (None if given.inputs else _rows_spec(given, experts, stages)))
    priced = price(model, (), mesh, given, kwargs=batch, inputs=inputs, **pipeline)
    compares = not (options.no_recipes or pipeline)  # no standard recipe has stages
    _print(priced, batch, options, {"recipes": _recipes(model, batch, mesh, given)} if compares else {})


def _recipes(model: Any, batch: dict[str, Any], mesh: Mesh, given: Solution) -> list[dict[str, Any]]:
    """With the dtypes and the budget of `given`. Axes named for data are outermost, and for tensors innermost."""
    labels = [mesh.label(axis).lower() for axis in range(mesh.ndim)]
    outer_first = sorted(
        range(mesh.ndim), key=lambda axis: (labels[axis] in _TENSOR_AXES, labels[axis] not in _DATA_AXES)
    )
    precision = Precision(given.compute_dtype, given.reduce_dtype)
    step = TracedStep(model, (), batch, mesh, True, given.hardware or Hardware(), precision)
    return summary.recipes_data(compare_recipes(step, outer_first, given.memory), given.memory)


def _pipeline(options: argparse.Namespace, mesh: Mesh, storage: Collection[int]) -> dict[str, Any]:
    """The options of `price` that make it a pipeline's; none if the command asks for no pipeline."""
    asked = any(value is not None for value in (options.microbatches, options.schedule, options.stages))
    axes = [a for a in range(mesh.ndim) if mesh.label(a).lower() in _PIPELINE_AXES and a not in storage]
    if options.pipeline is not None:
        word = options.pipeline.strip()
        axes = [mesh.axis_number(int(word) if word.isdecimal() and len(word) < 9 else word)]
    if not axes:
        if asked:
            raise ShardingError("a pipeline needs a mesh axis: name one pp, or pass --pipeline")
        return {}
    stages, count = (options.stages or "").strip() or None, options.microbatches
    if count is not None and not 0 < count <= MAX_MICROBATCHES:
        raise ShardingError(f"--microbatches is from 1 to {MAX_MICROBATCHES:,}")
    return {
        "axis": axes[0],
        "microbatches": count or 4 * mesh.shape[axes[0]],
        "schedule": options.schedule,
        "stages": int(stages) if stages and stages.isdecimal() and len(stages) < 9 else stages,
    }


def _auto(options: argparse.Namespace) -> None:
    """Find the specs for a model, and write them to a file."""
    mesh, path = read_mesh(options.mesh), Path(options.specs or DEFAULT_FILE)
    memory = read_bytes(options.memory) if options.memory else None
    if options.specs is None and path.exists():
        raise ShardingError(f"{path} is already there: pass --specs {path} to replace it, or name another file")
    _check_folder(path)
    precision = _precision(options)
    model, batch = _step(options, mesh.size)
    inputs = _inputs(batch, options.inputs)
    solution = auto_shard(
        model, (), mesh, kwargs=batch, memory=memory, inputs=inputs, time_limit=options.time_limit, **precision
    )
    path.write_text(solution.text(), "utf-8")
    _print(solution, batch, options, {})
    print(f"Wrote {path}", file=sys.stderr)


def _dtype(options: argparse.Namespace) -> torch.dtype | None:
    name = (options.dtype or "").strip().lower().removeprefix("torch.")
    dtype = vars(torch).get(_DTYPES.get(name, name))
    if name and not isinstance(dtype, torch.dtype):
        raise ShardingError(f'there is no dtype "{options.dtype}": try float32, bfloat16 or int64')
    return dtype


def _precision(options: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(options, name) for name in Precision._fields}
    return {name: read_dtype(text, f"--{name.replace('_', '-')}") for name, text in given.items() if text}


def _check_folder(path: Path) -> None:
    if not path.parent.is_dir() or path.is_dir():
        raise ShardingError(f"cannot write {path}: name a file in a folder that exists")


def _step(options: argparse.Namespace, usual_rows: int) -> tuple[Any, dict[str, Any]]:
    if not all(size is None or 0 < size <= 1 << 24 for size in (options.batch, options.length)):
        raise ShardingError(f"--batch and --length are from 1 to {1 << 24:,}")
    if (dtype := _dtype(options)) and not dtype.is_floating_point:
        raise ShardingError(f"a model cannot be trained in {dtype}: try float32 or bfloat16")
    if options.report:
        _check_folder(Path(options.report))
        reports.writer_for(options.report, {})
    model = meta_model(options.model, dtype)
    return model, meta_batch(model, options.batch or usual_rows, options.length)


def _rows_spec(solution: Solution, experts: Collection[int], stages: Collection[int]) -> str:
    """Split the batch over the axes named for data, or else those that no weight uses, and over the fully sharded ones.

    The `experts` axes split it too. If there are none at all, it is split over the first of several axes.
    """
    mesh = solution.mesh
    specs = [resolve(spec, mesh).dims for spec in solution.specs.values()]
    used = {axis for dims in specs for entry in dims if entry is not ... for part in entry for axis in part.axes}
    axes = [axis for axis in range(mesh.ndim) if mesh.label(axis).lower() in _DATA_AXES]
    axes = axes or [axis for axis in range(mesh.ndim) if axis not in used and axis not in stages]
    axes = sorted({*axes, *experts, *axis_numbers(solution.fully_sharded or (), mesh)})
    others = [axis for axis in range(mesh.ndim) if axis not in stages]
    if not axes and others[1:]:
        axes = others[:1]
    return f"S{{{','.join(map(str, axes))}}}..." if axes else "..."


def _inputs(batch: dict[str, Any], spec: str | None) -> dict[str, Any]:
    """`spec` is that of the main input. Labels of fewer dimensions take its first entry."""
    tensors = {name: x for name, x in batch.items() if isinstance(x, torch.Tensor) and spec}
    return {name: spec if x.ndim > 1 else Spec(Spec.parse(spec or "").dims[:1]) for name, x in tensors.items()}


def _print(solution: Solution, batch: dict[str, Any], options: argparse.Namespace, more: dict[str, Any]) -> None:
    shapes = {name: list(x.shape) for name, x in batch.items() if isinstance(x, torch.Tensor)}
    data = summary.summarise(solution) | {"batch": shapes} | more
    if options.report:
        reports.save(solution, options.report, more)
    if options.json:
        print(json.dumps(data))
        return
    print(f"{options.model} on {solution.mesh}, with a batch of {next(iter(shapes.values()))}")
    print(aligned([["", value, name] for name, value in tables.headlines(data).items()]))
    for title, _, header, rows in (section for section in tables.sections(data) if section.rows):
        shown = rows if title in ("Specs", "Stages", "Standard recipes") else rows[:MAX_ROWS]
        print(f"\n{title}" if shown == rows else f"\n{title}, the first {len(shown)} of {len(rows)}")
        print(aligned([["", *row] for row in (header, *shown)]))
