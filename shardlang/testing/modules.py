"""`check_module`: a sharded module against its plain twin, down to the first op that differs."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardlang import _torch
from shardlang.graph.program import Scope
from shardlang.graph.recording import Scopes
from shardlang.nn.modules import named_tensors
from shardlang.tensor.sharded import ShardedTensor
from shardlang.testing.closeness import Reference, difference, weights_for, whole


def check_module(
    sharded: nn.Module, plain: nn.Module, /, *args: Any, tolerance: float | None = None, **kwargs: Any
) -> None:
    """Raise an `AssertionError` unless both modules give these inputs the same outputs and gradients.

    The error names the first op that differs, its module and your line. Inputs may be sharded; the twin
    gets them whole. Neither module is changed. Turn dropout off: the two draw different masks.
    """
    if not any(isinstance(t, ShardedTensor) for _, t in named_tensors(sharded)):
        sharded, plain = plain, sharded
    ours, theirs = dict(named_tensors(sharded)), dict(named_tensors(plain))
    for name in [*theirs, *ours.keys() - theirs.keys()]:
        if problem := difference(ours.get(name), theirs.get(name), tolerance):
            raise AssertionError(f"{name} differs before anything runs: {problem}")
    plain_args, plain_kwargs = _torch.tree_map_only(ShardedTensor, whole, (args, kwargs))
    reference = Reference(lambda: _run(plain, plain_args, plain_kwargs, None), tolerance)
    if problem := reference.first_difference(_run(sharded, args, kwargs, None)):
        twin = functools.partial(_steps, plain, plain_args, plain_kwargs)
        raise AssertionError("\n  ".join([*_first_fault(_steps(sharded, args, kwargs), twin, tolerance), problem]))


@attrs.define(eq=False)
class _Step:
    name: str
    scope: Scope
    specs: list[str]
    values: list[torch.Tensor]
    grads: dict[int, torch.Tensor] = attrs.Factory(dict)  # what its backward gave, by operand


class _Trace(TorchFunctionMode):
    """Keeps the results of each torch function and sharded op, and the gradients of its operands."""

    def __init__(self) -> None:
        super().__init__()
        self.scopes = Scopes()
        self.steps: list[_Step] = []

    def __torch_function__(self, fn: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = fn(*args, **kwargs or {})
        outputs = [leaf for leaf in _torch.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        name = getattr(fn, "__name__", str(fn))
        if outputs and "empty" not in name and name != "__get__":
            operands = [leaf for leaf in _torch.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            specs = [str(getattr(t, "spec", "plain")) for t in operands]
            step = _Step(name, self.scopes.here(), specs, [whole(t).detach().clone() for t in outputs])
            self.steps.append(step)
            for i, operand in enumerate(operands):
                if operand.requires_grad and not any(operand is output for output in outputs):
                    operand.register_hook(lambda grad, i=i: step.grads.update({i: whole(grad)}))
        return result


def _run(module: nn.Module, args: tuple, kwargs: dict, trace: _Trace | None) -> dict[str, Any]:
    """Run on stand-ins for the module's tensors, so that its gradients and statistics stay as they are."""
    state = {name: p.detach().requires_grad_(p.requires_grad) for name, p in module.named_parameters()}
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    if trace is None:
        returned = torch.func.functional_call(module, (state, buffers), args, kwargs)
    else:
        with trace.scopes.following(), trace:
            returned = torch.func.functional_call(module, (state, buffers), args, kwargs)
    outputs = [leaf for leaf in _torch.tree_leaves(returned) if isinstance(leaf, torch.Tensor)]
    live = [output for output in outputs if output.requires_grad]
    trained = [tensor for tensor in state.values() if tensor.requires_grad]
    if live and trained:
        torch.autograd.backward(live, [weights_for(output, i) for i, output in enumerate(live)], inputs=trained)
    found = {f"output {i}": output for i, output in enumerate(outputs)}
    found |= {f"buffer {name}": buffer for name, buffer in buffers.items()}
    return found | {f"the gradient of {name}": tensor.grad for name, tensor in reversed(state.items())}


def _steps(module: nn.Module, args: tuple, kwargs: dict) -> list[_Step]:
    trace = _Trace()
    _run(module, args, kwargs, trace)
    return trace.steps


def _first_fault(ours: list[_Step], twin: Callable[[], list[_Step]], tolerance: float | None) -> Iterator[str]:
    first, second = ([(step.name, step.scope.module) for step in steps] for steps in (ours, twin()))
    blocks = difflib.SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()
    matching = {b + i: a + i for a, b, size in blocks for i in range(size)}
    found, reference = _values(ours), Reference(lambda: _values(twin()), tolerance)
    for what, place, i in reference.values:
        if place not in matching:
            continue
        if problem := reference.difference((what, place, i), found.get((what, matching[place], i))):
            step = ours[matching[place]]
            where = f"in {step.scope.module or 'the outermost module'} at {step.scope.line}"
            yield f"the first op that differs is {what}{step.name} {where}, on {' x '.join(step.specs)}: {problem}"
            return


def _values(steps: list[_Step]) -> dict[tuple[str, int, int], torch.Tensor]:
    """The ops' results and then their operands' gradients, in the order in which they were computed."""
    numbered = list(enumerate(steps))
    forward = {("", n, i): value for n, step in numbered for i, value in enumerate(step.values)}
    return forward | {("the gradient of ", n, i): grad for n, step in numbered[::-1] for i, grad in step.grads.items()}
