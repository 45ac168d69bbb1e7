"""`flex_attention` on sharded tensors, against one device."""

import pytest
import torch
from helpers import same
from torch.nn.attention import flex_attention as module
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import shardlang as sl

MESH, SPLIT, LENGTH = sl.Mesh((2, 2)), "S0S1RR", 6
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def operands(batch, heads, groups, key_batch=None):
    """The query, the key, the value, and two tensors that `attend` captures."""
    query = torch.randn(batch, LENGTH, heads, 16).transpose(1, 2)
    key, value = torch.randn(2, key_batch or batch, groups, LENGTH, 16)
    return [query, key, value, torch.randn(heads), torch.randn(batch, heads, LENGTH)]


def block_mask(batch, heads):
    documents = torch.randint(2, (batch, LENGTH))

    def visible(b, h, m, n):
        return (documents[b, m] == documents[b, n]) & (n <= m + h + b)

    return create_block_mask(visible, batch, heads, LENGTH, LENGTH, "cpu", BLOCK_SIZE=2)


def attend(query, key, value, slopes, bias, mask):
    def score_mod(score, b, h, m, n):
        return score + slopes[h] * (m - n) + bias[b, h, n] + (b - h) * n / 10

    out, aux = flex_attention(query, key, value, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
    return out, aux.lse


def placed(tensors, specs):
    return [sl.shard(t, spec, MESH) if spec else t.clone() for t, spec in zip(tensors, specs, strict=True)]


@pytest.mark.parametrize(
    "sizes, specs",
    [
        pytest.param((3, 3, 3), [SPLIT] * 3 + ["S1", "S0S1R"], id="uneven"),
        pytest.param((1, 1, 1), [SPLIT] * 3 + [None, None], id="empty shards"),
        pytest.param((3, 4, 2), [SPLIT] * 3 + [None, "S0S1R"], id="grouped queries"),
        pytest.param((3, 4, 1, 1), [SPLIT, None, "RRRR", "S1", None], id="one key for all rows and heads"),
    ],
)
def test_split_rows_and_heads_send_nothing(sizes, specs):
    tensors, mask = operands(*sizes), block_mask(*sizes[:2])
    sharded, expected = placed(tensors, specs), attend(*tensors, mask)
    with sl.record() as graph:
        found = attend(*sharded, mask)
    same(found, expected)
    assert graph.received == (0, 0, 0, 0)
    assert found[0].spec == sharded[0].spec
    assert found[0].transpose(1, 2).is_contiguous()  # as on one device, so that the heads can be merged by a view


@pytest.mark.parametrize("specs", [["RRS0S1", "RRS0R", "S1RRR", "S0", "RRS1"], [None, None, None, "S0", None]])
def test_other_splits_are_moved_first(specs):
    tensors, mask = operands(3, 4, 2), block_mask(3, 4)
    same(attend(*placed(tensors, specs), mask), attend(*tensors, mask))


def test_a_tensor_read_at_other_heads_is_gathered():
    def neighbours(q, slopes):
        return flex_attention(q, q, q, lambda score, b, h, m, n: score + (slopes[h] - slopes[3 - h]) * n)

    q, slopes = torch.randn(2, 4, LENGTH, 16), torch.randn(4)
    sharded = placed([q, slopes], [SPLIT, "S1"])
    with sl.record() as graph:
        found = neighbours(*sharded)
    same(found, neighbours(q, slopes))
    assert graph.received == (2 * 4,) * 4


def test_gradients(monkeypatch):
    monkeypatch.setattr(module, "_validate_device", lambda *tensors: None)  # it bars the CPU's unfused backward
    tensors, mask = operands(1, 4, 2), block_mask(1, 4)
    sharded = placed(tensors, [SPLIT] * 3 + [None, "RS1R"])
    for given in (tensors, sharded):
        out, lse = attend(*(tensor.requires_grad_() for tensor in given), mask)
        (out.square().sum() + lse.sin().sum()).backward()
    same([tensor.grad for tensor in sharded], [tensor.grad for tensor in tensors], rtol=1e-4, atol=1e-4)


def test_the_backend_compiles_each_ranks_kernel_with_its_own_blocks():
    blocks_seen = []

    def backend(graph, inputs):
        assert "flex_attention" in graph.code
        blocks_seen.extend(tuple(t.shape) for t in inputs if t.dtype == torch.int32 and t.ndim == 4)
        return graph.forward

    tensors, mask = operands(3, 4, 2), block_mask(3, 4)
    compiled = torch.compile(attend, backend=backend, fullgraph=True)
    same(compiled(*placed(tensors, [SPLIT] * 3 + ["S1", None]), mask), attend(*tensors, mask))
    assert set(blocks_seen) == {(2, 2, 3, 3), (1, 2, 3, 3)}


def test_jit_runs_it_op_by_op():
    q = torch.randn(2, 2, LENGTH, 16)
    with pytest.warns(sl.FallbackWarning, match="it calls flex_attention"):
        found = sl.jit(lambda q: flex_attention(q, q, q))(sl.shard(q, SPLIT, MESH))
    same(found, flex_attention(q, q, q))
