"""The fused steps of GRUs and LSTMs that GPUs run, as ops that have rules.

A step's workspace is read only by its own backward op, so these keep in it what they need.
"""

from __future__ import annotations

from typing import Any

import torch

from shardlang.rules.table import implements

Tensor = torch.Tensor


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@implements("_thnn_fused_gru_cell.default")
def gru_step(op: Any, of_input: Tensor, of_state: Tensor, state: Tensor, bias: Any = None, own_bias: Any = None) -> Any:
    x, h = _biased(of_input, bias).chunk(3, 1), _biased(of_state, own_bias).chunk(3, 1)
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    new = (x[2] + reset * h[2]).tanh()
    return new + keep * (state - new), torch.cat([reset, keep, new, state, h[2]], 1)


@implements("_thnn_fused_gru_cell_backward.default")
def gru_step_backward(op: Any, grad: Tensor, workspace: Tensor, has_bias: bool) -> Any:
    reset, keep, new, state, recalled = workspace.chunk(5, 1)
    of_new = grad * (1 - keep) * (1 - new * new)
    gates = [of_new * recalled * reset * (1 - reset), grad * (state - new) * keep * (1 - keep)]
    of_input, of_state = torch.cat([*gates, of_new], 1), torch.cat([*gates, of_new * reset], 1)
    biases = (of_input.sum(0), of_state.sum(0)) if has_bias else (None, None)
    return of_input, of_state, grad * keep, *biases


@implements("_thnn_fused_lstm_cell.default")
def lstm_step(op: Any, of_input: Tensor, of_state: Tensor, cell: Tensor, bias: Any = None, own_bias: Any = None) -> Any:
    write, keep, new, show = (_biased(of_input, bias) + _biased(of_state, own_bias)).chunk(4, 1)
    write, keep, new, show = write.sigmoid(), keep.sigmoid(), new.tanh(), show.sigmoid()
    cell = keep * cell + write * new
    return show * cell.tanh(), cell, torch.cat([write, keep, new, show], 1)


@implements("_thnn_fused_lstm_cell_backward_impl.default")
def lstm_step_backward(
    op: Any, of_state: Any, of_cell: Any, before: Tensor, after: Tensor, workspace: Tensor, has_bias: bool
) -> Any:
    write, keep, new, show = workspace.chunk(4, 1)
    shown = after.tanh()
    of_state = torch.zeros_like(after) if of_state is None else of_state
    of_cell = _biased(of_state * show * (1 - shown * shown), of_cell)
    gates = [
        of_cell * new * write * (1 - write),
        of_cell * before * keep * (1 - keep),
        of_cell * write * (1 - new * new),
        of_state * shown * show * (1 - show),
    ]
    of_gates = torch.cat(gates, 1)
    return of_gates, of_cell * keep, of_gates.sum(0) if has_bias else None
