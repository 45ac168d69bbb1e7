"""Running one step: this process's part of the schedule, action by action."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any

import torch

from shardlang import _torch
from shardlang.core.layout import Layout
from shardlang.graph.program import Value
from shardlang.jit.call_history import CallHistory
from shardlang.pipelines import messages
from shardlang.pipelines.gradients import Gradients, add_to
from shardlang.pipelines.messages import Crossing, Wait
from shardlang.pipelines.planning import MicrobatchPlan, StepPlan
from shardlang.pipelines.programs import dense
from shardlang.pipelines.schedules import Action, Message, Pass
from shardlang.pipelines.slices import Slices
from shardlang.runtime.transport import Shards
from shardlang.tensor.abstract import AbstractValue
from shardlang.tensor.local_shards import LocalShards, dense_meta
from shardlang.tensor.placing import redistribute
from shardlang.tensor.random_keys import SEEDED_ALIKE, draw_key, seeded
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.write_through import record_write


class Run:
    """`inputs` has the tensor for each input of each micro-batch's trace, and `shares` its part in the loss's mean."""

    def __init__(
        self, slices: Slices, plan: StepPlan, inputs: Sequence[dict[Value, torch.Tensor]], shares: Sequence[Any]
    ) -> None:
        self.slices, self.plan, self.inputs, self.shares = slices, plan, inputs, shares
        self.plans: list[MicrobatchPlan] = [plan.by_size[size] for size in plan.rows.sizes]
        self.copies: dict[tuple[int, int], torch.Tensor] = {}  # by tensor and slice, of what that slice does not hold
        self.written: dict[torch.Tensor, int] = {}  # the tensors that outlive the step, and the slice that writes
        givers: dict[torch.Tensor, set[int]] = collections.defaultdict(set)
        for size, own in plan.by_size.items():
            tensors = inputs[plan.rows.sizes.index(size)]
            for value, index in own.terms:
                givers[tensors[value]].add(index)
            self.written |= {tensors[value]: index for value, index in own.written}
            self._bring(tensors, own.uses)
        for tensors, own in zip(inputs, self.plans, strict=True):
            for value, index in own.batch_terms:
                givers[tensors[value]].add(index)
            self._bring(tensors, own.batch_uses)
        self.gradients = Gradients(slices, givers)
        # By plan and stage: what all of a step's micro-batches share, and where their gradients are added up.
        self.shared: dict[tuple[MicrobatchPlan, int], list[Shards]] = {}
        self.sums: dict[tuple[MicrobatchPlan, int], dict[int, Shards]] = collections.defaultdict(dict)
        self.results: dict[tuple[int, int], LocalShards] = {}  # by output and micro-batch
        self.made: dict[Value, LocalShards] = {}  # by the latest action, for the messages that follow it
        self.arriving: dict[Action, list[tuple[list[Crossing], Wait]]] = collections.defaultdict(list)
        self.sending: list[tuple[Action, Wait]] = []
        self.kept: dict[tuple[int, int], tuple[Shards, CallHistory]] = {}  # by stage and micro-batch, for its next pass

    def run(self) -> list[torch.Tensor]:
        """The outputs of the whole batch, on the whole mesh."""
        key = self._key() if self.plan.draws else None
        for item in self.plan.order:
            if isinstance(item, Message):
                self._pass_on(item)
            elif key is None:
                self._compute(item)
            else:
                self._with_random_numbers(key, item)
        self._wait_for_sends(None)
        for tensor, index in self.written.items():
            self._write_back(tensor, index)
        self.gradients.finish()
        return [self._output(i, value) for i, value in enumerate(self.plan.whole.trace.forward.outputs)]

    def _bring(self, tensors: dict[Value, torch.Tensor], uses: Sequence[tuple[Value, int]]) -> None:
        """A stage that reads another's weight gets a copy for the length of the step."""
        for value, index in uses:
            tensor = tensors[value]
            if not self.slices.holds(tensor, index) and (id(tensor), index) not in self.copies:
                meta = self.slices.meta_on(self.slices.describe(tensor), index)
                target = dense_meta(meta.layout, meta.device, meta.transport, meta.stride)
                self.copies[id(tensor), index] = redistribute(tensor.detach(), target)

    def _write_back(self, tensor: torch.Tensor, index: int) -> None:
        slices, source = self.slices, self.copies.get((id(tensor), index), tensor)
        if isinstance(tensor, ShardedTensor) and tensor.mesh == slices.meshes[index] and source is tensor:
            record_write(tensor._local)
            torch.autograd.graph.increment_version(tensor)
        else:
            shards = slices.shards_of(source, index) if index in slices.here else []
            tensor.copy_(wrap(slices.local(slices.describe(tensor), index, [shard.clone() for shard in shards])))

    @functools.cached_property
    def _device(self) -> torch.device:
        return self.plan.whole.trace.forward.outputs[0].meta.device

    def _key(self) -> int:
        layout = Layout.whole((), self.slices.mesh, torch.int64)
        return draw_key(dense_meta(layout, self._device, self.slices.transport), steady=True)

    def _with_random_numbers(self, key: int, action: Action) -> None:
        """Each action has a stream of its own, so the ranks' generators stay in step, whatever their stages draw."""
        number = (action.microbatch * self.plan.schedule.stages + action.stage) * len(Pass) + [*Pass].index(action.kind)
        with _torch.in_thread_cell(SEEDED_ALIKE, True):
            seeded(key, number, self._device, self._compute, action)

    def _compute(self, action: Action) -> None:
        kind, stage, microbatch = action
        self.made = {}
        if (kind, stage) not in self.plans[microbatch].programs:
            return
        if kind is Pass.FORWARD:
            return self._forward(action)
        own, (shards, earlier) = self.plans[microbatch], self.kept.pop((stage, microbatch))
        if kind is Pass.BACKWARD:
            shards += self._tangents(action)
        call = CallHistory((), earlier)
        emit = functools.partial(self._emit, action, self.sums[own, stage])
        carried = own.programs[kind, stage](shards, call, emit)
        if kind is Pass.BACKWARD and (Pass.WEIGHTS, stage) in own.programs:
            self.kept[stage, microbatch] = carried, call

    def _forward(self, action: Action) -> None:
        own, index = self.plans[action.microbatch], self.slices.of_stage(action.stage)
        stage, program, call = own.cut.stages[action.stage], own.programs[action[:2]], CallHistory(())
        trains = (Pass.BACKWARD, action.stage) in own.programs
        with torch.set_grad_enabled(trains):  # some kernels keep what their backward needs only then
            shards = program(self._inputs_of(action), call)
        at = 0
        for value, lowered in zip(stage.outputs, program.program.outputs, strict=False):
            end = at + self._count(lowered)
            if value is not None:
                self.made[value] = self.slices.local(lowered.meta, index, shards[at:end])
            at = end
        for i, value in enumerate(own.cut.whole.forward.outputs):
            if own.cut.result_stages[i] == action.stage:
                self.results[i, action.microbatch] = self.made[value]
        if trains:
            self.kept[action.stage, action.microbatch] = shards[at:], call

    def _inputs_of(self, action: Action) -> list[Any]:
        own, tensors, received = self.plans[action.microbatch], self.inputs[action.microbatch], self._received(action)
        stage, index = own.cut.stages[action.stage], self.slices.of_stage(action.stage)
        if (own, action.stage) not in self.shared:
            self.shared[own, action.stage] = self._shared_inputs(own, action.stage, tensors)
        shards: list[Any] = []
        for value, shared in zip(stage.inputs, self.shared[own, action.stage], strict=True):
            if shared or value is None:
                shards += shared
            elif value in received:
                shards += received[value]
            else:
                held = self._shards_of(tensors[value], index)
                shards += map(torch.clone, held) if value in stage.written else held  # other stages read its memory
        return shards

    def _shared_inputs(self, own: MicrobatchPlan, stage: int, tensors: dict[Value, torch.Tensor]) -> list[Any]:
        """The shards for each of a stage's inputs; none for those that are a micro-batch's own."""
        found, index, cut = list[Any](), self.slices.of_stage(stage), own.cut
        for value, traced in zip(cut.stages[stage].inputs, cut.stages[stage].trace.forward.inputs, strict=True):
            if value is None:
                found.append([None] * self._count(traced))
            elif value in tensors and value not in cut.batch:
                found.append(self._shards_of(tensors[value], index))
            else:
                found.append([])
        return found

    def _shards_of(self, tensor: torch.Tensor, index: int) -> Shards:
        return self.slices.shards_of(self.copies.get((id(tensor), index), tensor), index)

    def _tangents(self, action: Action) -> Shards:
        """The gradients that later stages have sent; and that of the loss, which is the micro-batch's share."""
        received, share, shards = self._received(action), self.shares[action.microbatch], []
        for value in self.plans[action.microbatch].cut.stages[action.stage].tangents:
            if value in received:
                shards += received[value]
            else:
                options = {"dtype": value.meta.dtype, "device": value.meta.device}
                shards += [torch.ones((), **options).mul_(share) for _ in range(self._count(value))]
        return shards

    def _emit(self, action: Action, sums: dict[int, Shards], place: int, shards: Shards, group: int | None) -> None:
        if place in sums:
            return add_to(sums[place], shards)
        own, index = self.plans[action.microbatch], self.slices.of_stage(action.stage)
        stage, meta = own.cut.stages[action.stage], own.programs[action[:2]].emitted[place]
        if place in stage.terms:
            value = stage.terms[place]
            total = self.gradients.add(self.inputs[action.microbatch][value], index, meta or dense(value), shards)
            if value not in own.cut.batch:
                sums[place] = total
        else:
            value = stage.sent_back[place]
            self.made[value] = self.slices.local(meta or dense(value), index, shards)

    def _count(self, value: Value) -> int:
        return len(self.slices.transport.positions(self.slices.traced_on)) if value.is_sharded else 1

    def _pass_on(self, message: Message) -> None:
        """Start to send it, to receive it, or both. The slices on its two ends make the same calls."""
        slices, (kind, stage, microbatch) = self.slices, message.source
        source, target = slices.of_stage(stage), slices.of_stage(message.target)
        is_sender = source in slices.here
        if is_sender:
            self._wait_for_sends(message.source)
        for bucket in self.plans[microbatch].messages.get((stage, message.target), ()):
            wait = messages.send(bucket, self.made) if is_sender else messages.receive(bucket)
            if target in slices.here:
                self.arriving[Action(kind, message.target, microbatch)].append((bucket, wait))
            else:
                self.sending.append((message.source, wait))

    def _wait_for_sends(self, but: Action | None) -> None:
        """That frees their memory. They come earlier in the schedule's one order, so this cannot block for good."""
        while self.sending and self.sending[0][0] != but:
            self.sending.pop(0)[1]()

    def _received(self, action: Action) -> dict[Value, Shards]:
        found = {}
        for bucket, wait in self.arriving.pop(action, ()):
            for (value, *_), local in zip(bucket, wait(), strict=True):
                found[value] = local.shards if value.is_sharded else local.shards[:1]
        return found

    def _output(self, place: int, whole: Value) -> torch.Tensor:
        """Those with rows are joined, and the others are averaged, on the slice that has made them."""
        slices, form = self.slices, dense(whole)
        index = slices.of_stage(self.plans[0].cut.result_stages[place])
        meta, shards = slices.meta_on(form, index), []
        if index in slices.here:
            parts = [wrap(self.results[place, i]) for i in range(len(self.plans))]
            shards = redistribute(self._joined(parts, form), meta)._local.shards
        everywhere = dense_meta(meta.layout.on(slices.mesh), meta.device, meta.transport, meta.stride)
        return redistribute(wrap(LocalShards(meta, shards)), everywhere)

    def _joined(self, parts: Sequence[torch.Tensor], whole: AbstractValue) -> torch.Tensor:
        dim = next((d for d, size in enumerate(whole.shape) if size != parts[0].shape[d]), None)
        if dim is not None:
            return self.plan.rows.join(parts, dim)
        if len(parts) == 1 or not whole.dtype.is_floating_point:
            return parts[0]
        stacked = torch.stack(list(parts), -1).to(torch.promote_types(whole.dtype, torch.float32))
        if not isinstance(self.shares, torch.Tensor):
            return stacked.mean(-1).to(whole.dtype)
        # A micro-batch with no weight may have no loss either, as a mean over no labels has not.
        shares = self.shares.to(stacked.device, stacked.dtype)
        return (stacked * shares).masked_fill(shares == 0, 0).sum(-1).to(whole.dtype)
