"""A program as a Python function of this process's shards."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from shardlang import _torch
from shardlang.graph.program import (
    Apply,
    Compute,
    Draw,
    Emit,
    Instruction,
    Program,
    Reshard,
    StartBucket,
    Unwrap,
    Value,
    WaitBucket,
)
from shardlang.jit.call_history import Ancestry, CallHistory, ProgramHistory
from shardlang.jit.compiler import Compiler
from shardlang.jit.regions import Region, local_part, only_slices, with_regions
from shardlang.rules.call import leaves
from shardlang.runtime.interpreter import InFlightMoves, Move
from shardlang.runtime.transport import NO_DATA, Shards
from shardlang.tensor import checks, history
from shardlang.tensor.actions import Argument, LocalCall, with_strides
from shardlang.tensor.local_shards import TensorMeta, in_order, meta_of
from shardlang.tensor.random_keys import draw_key, key_tensor
from shardlang.tensor.sharded import require_shards


def real(meta: TensorMeta) -> TensorMeta:
    """The meta of a traced tensor when the program runs."""
    return meta.on(checks.transport(meta.layout.mesh))


def generate(program: Program, compiler: Compiler | None) -> Callable[..., list[Any]]:
    """`run(inputs, emit, call)`: from a flat list of shards, which it empties, to another. `call` is a `CallHistory`.

    A `compiler` is given a function for each region of local compute.
    """
    writer = _Writer(program, compiler)
    if compiler is not None:
        program = with_regions(program, compiler.takes, writer.history.lines)
    lines = [f"call.program = {writer.constant(writer.history)}", *writer.body(program, noting=True)]
    return writer.function("inputs, emit, call", lines)


@attrs.frozen
class _Bucket:
    transfers: Sequence[Reshard]
    metas: list[TensorMeta]
    ancestry: Ancestry

    def start(self, call: CallHistory, *shards: Shards, into: Shards | None = None) -> InFlightMoves:
        plan, compared = self.transfers[0].plan, 0
        if plan.communicates:  # as do all that share a bucket
            past = call.past(self.ancestry, plan.src.mesh)
            history.compare_plain([past])
            compared = 0 if history.effect_of(plan).new_ranks else past.history
        rows = zip(self.transfers, shards, self.metas, strict=True)
        return InFlightMoves(
            self.metas[0].transport, [Move(t.plan, s, meta.device, into, t.borrow, compared) for t, s, meta in rows]
        )

    def wait(self, in_flight: InFlightMoves) -> Shards:
        rows = zip(self.transfers, in_flight.wait(), self.metas, strict=True)
        return [shard for transfer, shards, meta in rows for shard in with_strides(shards, meta, transfer.borrow)]


class _Writer:
    def __init__(self, program: Program, compiler: Compiler | None) -> None:
        self.numbers, self.compiler = program.numbers(), compiler
        self.constants: dict[str, Any] = {"in_order": in_order, "leaves": leaves}
        self.history = ProgramHistory(program)
        self._unnoted = set(self.history.lines)

    def names(self, value: Value, count: int = 1) -> list[str]:
        """A variable for each shard. A plain tensor stands for `count` of them."""
        if isinstance(value.meta, TensorMeta):
            return [f"v{self.numbers[value]}_{position}" for position in real(value.meta).positions]
        return [f"v{self.numbers[value]}"] * count

    def listed(self, values: Sequence[Value], count: int = 1) -> str:
        return ", ".join(name for value in values for name in self.names(value, count))

    def constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def function(self, parameters: str, lines: list[str]) -> Any:
        exec(compile("\n    ".join([f"def run({parameters}):", *lines]), "<shardlang program>", "exec"), self.constants)
        return self.constants["run"]

    def body(self, program: Program, noting: bool) -> Iterator[str]:
        """Its lines. If `noting`, they also note each plain value that the ranks must compare."""
        yield f"[{self.listed(program.inputs)}] = inputs"
        yield "inputs.clear()"
        for step, dead in zip(program.body, program.last_uses(), strict=True):
            if noting and not isinstance(step, Apply):
                yield from self._notes(step.reads)
            if isinstance(step, Region):
                yield from self._region(step, dead)
            else:
                yield from self._lines(step)
                yield from self._freeing(dead)
        yield f"return [{self.listed(program.outputs)}]"

    def _freeing(self, values: Sequence[Value]) -> Iterator[str]:
        if names := self.listed(values):
            yield f"del {names}"

    def _notes(self, values: Sequence[Value]) -> Iterator[str]:
        for value in values:
            if value in self._unnoted:
                self._unnoted.remove(value)
                yield f"call.note({self.constant(value)}, {self.listed([value])})"

    def _region(self, step: Region, dead: Sequence[Value]) -> Iterator[str]:
        """A region takes a random key as a tensor, so that neither a compiler nor a CUDA graph freezes it.

        It is left with the only reference to each `dead` operand, and so can free it.
        """
        assert self.compiler is not None
        function = self.function("inputs", list(self.body(step.program, noting=False)))
        arguments, written = list[str](), list[int]()
        for value in step.reads:
            for name in self.names(value):
                if value.meta is None:
                    reader = step.program.readers[value][0]
                    name = f"{self.constant(functools.partial(key_tensor, device=reader.reads[0].meta.device))}({name})"
                elif value.memory in step.written:
                    written.append(len(arguments))
                arguments.append(name)
        compiled = self.constant(self.compiler.compiled(function, written, step.worth_compiling))
        yield f"operands = [{', '.join(arguments)}]"
        yield from self._freeing([value for value in dead if value not in step.makes])
        yield f"[{self.listed(step.makes)}] = {compiled}(operands)"
        yield "del operands"
        yield from self._notes(step.makes)
        yield from self._freeing([value for value in dead if value in step.makes])

    def _lines(self, step: Instruction) -> Iterator[str]:
        made = self.listed(step.makes)
        match step:
            case Compute() if step.task.joint is not None:
                yield from self._joint(step)
            case Compute():
                yield from self._compute(step)
            case Apply():
                arguments, names = ([self.listed([v]) for v in values] for values in (step.reads, step.makes))
                yield from self._call(step.call, arguments, names, step.picks)
            case StartBucket():
                yield f"{made} = {self._bucket(step.transfers)}.start(call, {self._sources(step.transfers)})"
            case WaitBucket():
                yield f"[{made}] = {self._bucket(step.transfers)}.wait({self.listed(step.reads[:1])})"
            case Reshard() if step.writes:
                into = self.listed(
                    step.reads[1:], len(checks.transport(step.plan.dst.mesh).positions(step.plan.dst.mesh))
                )
                yield f"{self._bucket([step])}.start(call, {self._sources([step])}, into=[{into}]).wait()"
            case Reshard() if step.borrow and not step.plan.steps and step.reads[0].meta is step.makes[0].meta:
                yield f"[{made}] = [{self.listed(step.reads)}]"
            case Reshard() if only_slices(step):
                yield from self._slices(step)
            case Reshard():
                bucket = self._bucket([step])
                yield f"[{made}] = {bucket}.wait({bucket}.start(call, {self._sources([step])}))"
            case Unwrap():
                require_shards(real(step.reads[0].meta), "full()")
                yield f"{made} = {self.names(step.reads[0])[0]}"
            case Draw():
                draw = LocalCall(draw_key, (real(step.meta), step.generator, step.steady))
                yield f"{made} = {draw.source((), self.constants)}"
            case Emit():
                yield f"emit({step.index}, [{self.listed(step.reads)}], {step.group})"

    def _slices(self, step: Reshard) -> Iterator[str]:
        meta = real(step.makes[0].meta)
        sources = self.names(step.reads[0], len(meta.positions))
        rows = zip(self.names(step.makes[0]), sources, meta.positions, meta.local_strides, strict=True)
        for name, source, position, stride in rows:
            part = f"{self.constant(local_part(step.plan, position))}({source})"
            yield f"{name} = in_order({part if step.borrow else f'{part}.clone()'}, {stride})"

    def _joint(self, step: Compute) -> Iterator[str]:
        count = len(real(next(value.meta for value in step.reads if value.is_sharded)).positions)
        operands = ", ".join(f"[{self.listed([value], count)}]" for value in step.reads if value.meta is not None)
        key = self.listed([value for value in step.reads if value.meta is None])
        results = ", ".join(f"[{self.listed([value])}]" for value in step.makes)
        if count:
            yield f"[{results}] = {self.constant(step.task.joint)}([{operands}], {key})"

    def _compute(self, step: Compute) -> Iterator[str]:
        task, metas = step.task, [v.meta for v in step.makes + step.reads if isinstance(v.meta, TensorMeta)]
        positions = real(metas[0]).positions
        reads = [self.names(value, len(positions)) for value in step.reads]
        operands = sum(value.meta is not None for value in step.reads)
        for i, position in enumerate(positions):
            scalars = [reads[s.number][i] if isinstance(s, Argument) else self.constant(s) for s in step.scalars]
            names = [self.names(value)[i] for value in step.makes]
            arguments = [column[i] for column in reads[:operands]] + scalars
            yield from self._call(task.call_at(position), arguments, names, task.picks)
            for n, (name, meta) in enumerate(zip(names, task.metas, strict=True)):
                stride = real(meta).local_strides[i]
                if task.offsets is None and n not in task.unchecked and stride and 0 not in meta.shape:
                    yield f"if {name}.stride() != {stride}: {name} = in_order({name}, {stride})"

    def _call(
        self, call: LocalCall, arguments: list[str], names: list[str], picks: tuple[int, ...] | None
    ) -> Iterator[str]:
        source = call.source(arguments, self.constants)
        if not picks:
            yield f"{names[0]} = {source}" if picks is None else source
            return
        returns = _torch.schema(call.fn).returns if isinstance(call.fn, _torch.OpOverload) else ()
        flat = len(returns) == 1 or (returns and not any("List" in str(result.type) for result in returns))
        yield f"r = {source}" if flat else f"r = list(leaves({source}))"
        yield "; ".join([*(f"{name} = r[{pick}]" for name, pick in zip(names, picks, strict=True)), "del r"])

    def _bucket(self, transfers: Sequence[Reshard]) -> str:
        ends: list[Any] = [(t.makes or t.reads[1:])[0].meta for t in transfers]
        pairs = zip(transfers, ends, strict=True)
        metas = [real(meta_of(t.plan.dst, e.stride, e.device, NO_DATA)) for t, e in pairs]
        return self.constant(_Bucket(transfers, metas, self.history.of_moves(transfers)))

    def _sources(self, transfers: Sequence[Reshard]) -> str:
        counts = [len(checks.transport(t.plan.src.mesh).positions(t.plan.src.mesh)) for t in transfers]
        return ", ".join(f"[{self.listed(t.reads[:1], count)}]" for t, count in zip(transfers, counts, strict=True))
