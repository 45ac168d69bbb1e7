"""Any region of a deferred tensor is that region of the same ops on plain tensors."""

import pytest
import torch
from helpers import exact

from shardlang.checkpoint import deferred

X, Y = torch.arange(72.0).view(12, 6), -torch.arange(72.0).view(12, 6)
# With each, the most elements that one element of the result may be read from.
CASES = {
    "experts": (lambda x, y: torch.cat([torch.stack(x.chunk(3)), torch.stack(y.unbind(1)).view(3, 4, 6)], 1), 24),
    "split": (lambda x, y: torch.split(torch.cat([x, y], -1), [5, 4, 3], 1)[1].t().contiguous(), 1),
    "rope": (lambda x, y: x.view(2, 3, 2, 6).transpose(1, 2).reshape(12, 6), 6),
    "convolution": (lambda x, y: x.reshape(12, 1, 2, 3).permute(3, 0, 1, 2).squeeze(2).flatten(1), 6),
    "steps": (lambda x, y: x[1::3, 2:].double()[None, :, -1], 1),
    "other ops": (lambda x, y: torch.cat([x[:, [0, 3]] * 2, y.new_zeros(1, 2)]), 72),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_region_is_read_from_the_regions_that_it_needs(name, mode):
    convert, most = CASES[name]
    counts, expected = [], convert(X, Y)

    def read(key, region):
        data = deferred.part({"x": X, "y": Y}[key], region)
        counts.append(data.numel())
        return data

    with mode():
        result = convert(deferred.source("x", X.shape, X.dtype), deferred.source("y", Y.shape, Y.dtype))
    assert not counts and result.dtype == expected.dtype
    exact(result.fetch(deferred.whole(result.shape), read), expected)
    for _ in range(20):
        ends = [sorted(torch.randperm(size + 1)[:2].tolist()) for size in expected.shape]
        exact(result.fetch([range(*pair) for pair in ends], read), expected[tuple(slice(*pair) for pair in ends)])
        counts.clear()
        result.fetch([range(start, start + 1) for start, _ in ends], read)
        assert sum(counts) <= most
