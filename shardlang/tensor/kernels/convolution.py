"""The gradient of a convolution whose input channels are split."""

from __future__ import annotations

from typing import Any

import torch

from shardlang.rules.placement import Site
from shardlang.tensor.registry import kernel


@kernel("convolution_backward")
def _convolution_backward(site: Site, grad: torch.Tensor, x: Any, weight: Any, bias_sizes: Any, *options: Any) -> Any:
    """The bias's gradient does not depend on the input channels, so only the rank with the first one counts it."""
    of_x, of_weight, of_bias = site.call.op(grad, x, weight, bias_sizes and [grad.shape[1]], *options)
    counts = of_bias is None or "in" not in site.placement.split or site.holding("in").below(1)
    return of_x, of_weight, of_bias if counts else of_bias.zero_()
