"""`embedding_bag` on a split table, and the gathers and scatters that move only the rows that they use."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardlang as sl
from shardlang import testing
from shardlang.ops import used_rows
from shardlang.plans.collectives import CalledCollective
from shardlang.tensor.dispatch import DECISIONS

LINE, GRID = sl.Mesh(4, simulate=True), sl.Mesh((2, 2), simulate=True)
UNEVEN = sl.Mesh((2, 3), simulate=True)
ROWS, WIDTH = 1024, 16
ROW_BYTES = 4 * WIDTH


def step(fn, tensors):
    """The result, and the gradients of the floating operands. The result's gradient is split as the result is."""
    result = fn(*tensors)
    if isinstance(result, sl.ShardedTensor):
        result = result.reshard(result.sharding.reduced().spec)
    return result, *torch.autograd.grad(result, [x for x in tensors if x.requires_grad], result.detach().sin())


def compare(fn, tensors, specs, mesh, wrap=lambda fn: fn):
    """Checks values and gradients against plain PyTorch's, and gives the graph."""
    plain = [x.clone().requires_grad_(x.is_floating_point()) for x in tensors]
    placed = [sl.shard(x, s, mesh).requires_grad_(x.is_floating_point()) for x, s in zip(tensors, specs, strict=True)]
    with sl.record() as graph:
        found = step(wrap(fn), placed)
        trained = [x for x in placed if x.requires_grad]
        found = [found[0], *(grad.reshard(x.sharding.spec) for grad, x in zip(found[1:], trained, strict=True))]
    torch.testing.assert_close([x.full() for x in found], list(step(fn, plain)), equal_nan=True)
    return graph


def exchanges(graph):
    """How many ops sent messages from a per-shard function."""
    return sum(any(isinstance(s, CalledCollective) for plan in node.plans for s in plan.steps) for node in graph.nodes)


def bag(table, ids, offsets=None, weights=None, **options):
    return F.embedding_bag(ids, table, offsets, per_sample_weights=weights, **options)


def ragged_bags():
    """Five bags, of which two are empty, and one spans several ranks' ids."""
    return [torch.randn(200, 3), torch.randint(200, (13,)).index_fill(0, torch.tensor([2, 9]), 1)], [0, 0, 9, 10, 13]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("specs", [("S0R", "S1"), ("S1S0", "S1"), ("(2*S10)R", "R"), ("RS1", "S10")], ids=str)
def test_bags_by_offsets(mode, specs):
    tensors, offsets = ragged_bags()
    last = specs[1] == "S1"
    tensors += [torch.tensor(offsets + [13] * last), *[torch.randn(13)] * (mode == "sum")]
    fn = functools.partial(bag, mode=mode, padding_idx=1, include_last_offset=last)
    graph = compare(fn, tensors, [*specs, "S0", "S1"][: len(tensors)], UNEVEN)
    assert not any(node.fallback for node in graph.nodes)


def test_the_first_of_equal_maxima_wins_and_so_does_only_a_first_nan():
    table, ids = torch.ones(400, 2), torch.tensor([[390, 0, 150], [150, 250, 0], [250, 390, 0]])
    table[250, 0] = torch.nan
    compare(lambda *given: bag(*given, mode="max").nan_to_num(7.0), [table, ids], ["S0R", "S0R"], LINE)
    found = bag(sl.shard(table, "S0R", LINE), ids, mode="max")
    torch.testing.assert_close(found.full(), bag(table, ids, mode="max"), equal_nan=True)


def test_a_gradient_that_is_scaled_by_frequency_is_right_after_a_split_forward_pass():
    tensors, offsets = ragged_bags()
    fn = functools.partial(bag, mode="mean", scale_grad_by_freq=True)
    with pytest.warns(sl.FallbackWarning, match="_embedding_bag_backward"):
        compare(fn, [*tensors, torch.tensor(offsets)], ["S0R", "S1", "R"], GRID)


@pytest.mark.parametrize("ids, offsets", [([0, 400], [0]), ([0, -1], [0]), ([0, 1 << 32], [0]), ([0, 1], [1])])
def test_bags_refuse_bad_ids_and_offsets(ids, offsets):
    with pytest.raises((RuntimeError, IndexError)):
        bag(sl.ones((400, 2), "S0R", LINE), sl.shard(torch.tensor(ids), "S0", LINE), torch.tensor(offsets))


@pytest.mark.parametrize("wrap", [lambda fn: fn, sl.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "mesh, specs, by_hand",
    [
        # The ids are gathered once. The bags are reduce-scattered, and their gradient is gathered.
        (LINE, ("S0R", "S0R"), (64 * 8 * 8 + 2 * 64 * ROW_BYTES) * 3 // 4),
        (LINE, ("RS0", "RR"), 0),
        # Half of the bags are all-reduced over two ranks, and so is the gradient of half of the table.
        (GRID, ("S1R", "S0R"), (32 + ROWS // 2) * ROW_BYTES),
    ],
)
def test_the_bytes_of_bags(mesh, specs, by_hand, wrap):
    graph = compare(bag, [torch.randn(ROWS, WIDTH), torch.randint(ROWS, (64, 8))], specs, mesh, wrap)
    assert max(graph.received, default=0) <= by_hand


def test_a_sharded_module_of_bags_keeps_its_table():
    module = sl.shard_module(nn.EmbeddingBag(ROWS, WIDTH), {"weight": "S0R"}, LINE)
    ids = sl.shard(torch.randint(ROWS, (64, 8)), "S0R", LINE)
    with sl.record() as graph:
        module(ids).square().sum().backward()
    assert max(graph.received) <= (64 * 8 * 8 + 2 * 64 * ROW_BYTES) * 3 // 4


def along(ids):
    return ids.unsqueeze(1).expand(-1, WIDTH)


READS = {
    "index_select": lambda x, ids: x.index_select(0, ids),
    "index": lambda x, ids: x[ids - len(x)],
    "embedding": lambda x, ids: F.embedding(ids, x, padding_idx=3),
    "gather": lambda x, ids: x.gather(0, along(ids)),
}
WRITES = {
    "index_add": lambda x, ids, rows: x.clone().index_add_(0, ids, rows, alpha=2),
    "index_put": lambda x, ids, rows: x.index_put((ids,), rows, accumulate=True),
    "scatter_add": lambda x, ids, rows: x.scatter_add(0, along(ids), rows),
    "scatter": lambda x, ids, rows: x.scatter(0, along(ids), rows),
    "assignment": lambda x, ids, rows: x.index_put((ids,), rows),
    "scatter_reduce": lambda x, ids, rows: x.scatter_reduce(0, along(ids), rows, "amax"),
}


def remote_rows(ids):
    """By owner and by reader, how many distinct rows one rank has and another uses."""
    owners = [part.unique() // (ROWS // 4) for part in ids.chunk(4)]
    return torch.stack([owner.bincount(minlength=4) for owner in owners], 1).fill_diagonal_(0)


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(used_rows, "_is_cheaper", lambda *args, **kwargs: True)
    DECISIONS.clear()
    yield
    DECISIONS.clear()


@pytest.mark.parametrize("name", [*READS, *WRITES])
def test_rows_on_uneven_and_empty_shards(name, at_any_size):
    specs = [("S10R", "S1"), ("S0R", "S10"), ("S1S0", "(2*S1)")][[*READS, *WRITES].index(name) % 3]
    tensors = [torch.randn(5, WIDTH), torch.tensor([4, 0, 3, 3, 4, 0, 0, 2]), torch.randn(8, WIDTH)]
    count = 2 if name in READS else 3
    assert exchanges(compare((READS | WRITES)[name], tensors[:count], [*specs, "S1R"][:count], UNEVEN))


@pytest.mark.parametrize("name", [name for name in READS | WRITES if name != "scatter_reduce"])
def test_the_bytes_of_rows(name):
    """Forward, an id and a row travel for each remote row. Backward sends the rows the other way."""
    tensors = [torch.randn(ROWS, WIDTH), torch.randperm(ROWS)[:128], torch.randn(128, WIDTH)]
    count, pairs = 2 if name in READS else 3, remote_rows(tensors[1])
    graph = compare((READS | WRITES)[name], tensors[:count], ["S0R", "S0", "S0R"][:count], LINE)
    by_hand = (pairs.sum(0) + pairs.sum(1)) * ROW_BYTES + pairs.sum(1) * 8
    assert max(graph.received) <= 1.25 * by_hand.max()


def pass_messages(x, source, target):
    return torch.zeros_like(x).index_add_(0, target, x[source].tanh())


def edges(reach):
    """Eight edges into each node, from nodes at most `reach` away."""
    target = torch.arange(ROWS).repeat_interleave(8)
    return (target + torch.randint(-reach, reach + 1, target.shape)) % ROWS, target


@pytest.mark.parametrize("wrap", [lambda fn: fn, sl.jit], ids=["eager", "jit"])
def test_message_passing_sends_the_boundary(wrap):
    source, target = edges(8)
    graph = compare(pass_messages, [torch.randn(ROWS, WIDTH), source, target], ["S0R", "S0", "S0"], LINE, wrap)
    pairs = remote_rows(source)
    assert max(graph.received) <= 1.25 * (pairs.sum(0) + pairs.sum(1)).max() * ROW_BYTES


def test_a_graph_without_locality_costs_a_gather_of_the_table_and_no_more():
    x, source = sl.ones((ROWS, WIDTH), "S0R", LINE), sl.shard(edges(ROWS)[0].repeat(4), "S0", LINE)
    with sl.record() as graph:
        x[source]
    assert max(graph.received) == ROWS * ROW_BYTES * 3 // 4


def test_a_permutation_of_elements_and_its_gradient():
    x, order = torch.randn(4096), torch.randperm(4096)
    graph = compare(lambda x, order: x.new_zeros(4096).scatter(0, order, x), [x, order], ["S0", "S0"], LINE)
    assert max(graph.received) <= 1.25 * 2 * (1024 * 3 // 4) * (4 + 4)
    columns = torch.rand(512, 2).argsort(0)
    assert exchanges(compare(lambda x, i: x.gather(0, i), [torch.randn(8192, 2), columns], ["S0R", "S0R"], LINE))


def test_a_constant_is_written_by_sending_only_ids():
    ids = torch.randperm(8192)[:2048]
    graph = compare(lambda x, ids: x.index_fill(0, ids, 2.0), [torch.randn(8192, WIDTH), ids], ["S0R", "S0"], LINE)
    assert max(graph.received) <= 1.25 * 2 * (512 * 3 // 4) * 4


@pytest.mark.parametrize("bad", [ROWS, -1])
def test_an_index_out_of_bounds_is_refused(bad):
    ids = sl.shard(torch.arange(128).index_fill(0, torch.tensor([70]), bad), "S0", LINE)
    with pytest.raises(IndexError, match="out of bounds"):
        sl.ones((ROWS, WIDTH), "S0R", LINE).index_select(0, ids)


class Lookups(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(ROWS, WIDTH)

    def forward(self, ids):
        return (self.table(ids) * self.table.weight[ids]).sum()


def test_a_weight_and_a_small_table_read_nothing_on_the_host():
    module, ids = sl.shard_module(Lookups(), {"table.weight": "S0R"}, LINE), torch.randint(ROWS, (128,))
    with sl.record() as graph:
        module(sl.shard(ids, "S0", LINE)).backward()
        sl.ones((8, 4), "S0R", LINE)[sl.shard(ids % 8, "S0", LINE)]
    assert not exchanges(graph)


class Convolution(nn.Linear):
    def forward(self, x, source, target):
        return pass_messages(super().forward(x), source, target).sum()


def test_price_assumes_random_indices():
    module, given = Convolution(WIDTH, WIDTH), (torch.randn(ROWS, WIDTH), *torch.randint(ROWS, (2, 1024)))
    specs = {"0": "S0R", "1": "S0", "2": "S0"}
    priced = sl.price(module, given, LINE, {}, inputs=specs).graph
    with sl.record() as graph:
        sl.shard_module(module, {}, LINE)(*map(sl.shard, given, specs.values(), [LINE] * 3)).backward()
    assert max(priced.received) == pytest.approx(max(graph.received), rel=0.1)


def test_second_derivatives_tangents_and_batches():
    x, ids = torch.randn(ROWS, WIDTH), torch.randint(ROWS, (128,))

    def derived(x, ids):
        def loss(x):
            return x[ids].pow(3).sum()

        second = torch.func.grad(lambda x: torch.func.grad(loss)(x).square().sum())(x)
        return second, torch.func.jvp(loss, (x,), (x,))[1], torch.vmap(loss)(torch.stack([x, -x]))

    found = derived(sl.shard(x, "S0R", LINE), sl.shard(ids, "S0", LINE))
    torch.testing.assert_close([y.full() for y in found], list(derived(x, ids)), rtol=1e-4, atol=1e-3)


def test_check_op_passes_on_bags():
    tensors = [torch.randn(20, 4), torch.randint(20, (7,)), torch.tensor([0, 2, 2, 6]), torch.randn(7)]
    testing.check_op(bag, *tensors, mode="sum", meshes=[sl.Mesh(3, simulate=True)])


def test_check_op_passes_on_rows(at_any_size):
    ids = torch.randint(5, (7,))
    testing.check_op(pass_messages, torch.randn(5, 4), ids, ids.flip(0), meshes=[sl.Mesh(3, simulate=True)])


def on_real_ranks():
    torch.manual_seed(0)
    line, grid = sl.Mesh(4), sl.Mesh((2, 2))
    for wrap in (lambda fn: fn, sl.jit):
        assert exchanges(compare(pass_messages, [torch.randn(ROWS, WIDTH), *edges(8)], ["S0R", "S0", "S0"], line, wrap))
    rows = [torch.randn(ROWS, WIDTH), torch.randint(ROWS // 3, (301,)), torch.randn(301, WIDTH)]
    assert exchanges(compare(WRITES["scatter"], rows, ["S1S0", "S1", "S1S0"], grid))
    with pytest.raises(IndexError, match="out of bounds"):
        sl.shard(rows[0], "S0R", line)[sl.shard(rows[1].index_fill(0, torch.tensor([0]), ROWS), "S0", line)]
    tensors, offsets = ragged_bags()
    tensors.append(torch.tensor(offsets))
    compare(functools.partial(bag, mode="max"), tensors, ["S0R", "S1", "R"], grid)
    compare(functools.partial(bag, mode="sum"), [*tensors, torch.randn(13)], ["S0R", "S01", "R", "S1"], grid)
