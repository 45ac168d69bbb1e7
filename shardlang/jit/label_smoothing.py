"""Taking label smoothing out of a traced cross-entropy, so that the chunks of `chunked_loss.py` can add it themselves.

PyTorch computes `b * nll + a * spread`, where a row's spread is minus the sum of its log-probabilities, and both terms
are reduced alike. That is `b * (nll + a / b * spread)`: one loss, whose gradient is one number.
"""

from __future__ import annotations

import attrs
import torch

from shardlang.graph.program import Apply, Program, Value
from shardlang.jit.traces import Trace
from shardlang.ops.losses import MEAN
from shardlang.tensor.actions import Argument, LocalCall

aten = torch.ops.aten
_SPREAD = (aten.sum.dim_IntList, aten.neg.default, aten.masked_fill_.Scalar, aten.sum.default)


def without_smoothing(trace: Trace, loss: Apply) -> tuple[Trace, float]:
    """The trace without the spread that goes with `loss`, and `a / b`. If there is none, `trace` and 0."""
    expected = [*_SPREAD, *([aten.div.Tensor] if loss.call.args[3] == MEAN else [])]
    expected += [aten.mul.Scalar, aten.mul.Scalar, aten.add.Tensor]
    steps = _made_from_scores(loss, trace.forward)[: len(expected)]
    # Python's operators give `mul.Tensor`, so these come from one call of `cross_entropy`, with no hook among them.
    if [step.op for step in steps] != expected or any(step.scope.line != loss.scope.line for step in steps):
        return trace, 0.0
    *spread, weighted, total = steps
    if (weighted.reads, total.reads) != (loss.makes[:1], (weighted.result, spread[-1].result)):
        return trace, 0.0
    of_spread = {step.autograd_node for step in spread} - {-1}
    backward = [step for step in trace.backward.body if step.autograd_node in of_spread]
    dropped = {*spread, *(step for step in backward if step.op is not aten.add.Tensor)}
    gone = {value for step in dropped for value in step.makes}
    readers = [step for step in trace.joint.body if step not in dropped and not gone.isdisjoint(step.reads)]
    a, b = spread[-1].call.args[1], weighted.call.args[1]
    if not b or not gone.isdisjoint(trace.joint.outputs) or any(step.op is not aten.add.Tensor for step in readers):
        return trace, 0.0

    def without_spread(program: Program) -> Program:
        body = (_other_term(step, gone) if step in readers else step for step in program.body if step not in dropped)
        return attrs.evolve(program, body=tuple(body))

    return attrs.evolve(trace, forward=without_spread(trace.forward), backward=without_spread(trace.backward)), a / b


def _made_from_scores(loss: Apply, forward: Program) -> list[Apply]:
    """The ops after the loss that depend on its scores."""
    reached, found = {loss.reads[0].memory, loss.makes[0]}, []
    for step in forward.body[forward.body.index(loss) + 1 :]:
        if any(value.memory in reached for value in step.reads):
            reached.update(value.memory for value in step.makes)
            found.append(step)
    return found


def _other_term(step: Apply, gone: set[Value]) -> Apply:
    """A copy of the one term of a sum that is left."""
    reads = tuple(value for value in step.reads if value not in gone)
    return attrs.evolve(step, reads=reads, call=LocalCall(aten.clone.default, (Argument(0),)), differentiates=())
