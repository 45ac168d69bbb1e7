"""`compute_dtype` and `reduce_dtype`. The reference is a plain model that is called on casts of its parameters.

Most tests compute in float64 on float32 weights: a weight that is not cast then raises, and tolerances are tight.
"""

import copy
import gc
import inspect
import pickle
import weakref

import models
import pytest
import torch
from conftest import LONG
from helpers import exact, gradients, same
from placement import DEVICE
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import shardlang as sl

MESH = sl.Mesh((2, 2), names=("dp", "tp"))
LINE = sl.Mesh(4)
BF16, F64 = torch.bfloat16, torch.float64
FULLY_SHARDED = {"*": "S0..."}


def on_casts(plain, dtype, *args, **kwargs):
    casts = {name: p.to(dtype) for name, p in plain.named_parameters()}
    return functional_call(plain, casts, args, kwargs)


def sharded(plain, specs=FULLY_SHARDED, mesh=MESH, compute_dtype=F64, **options):
    return sl.shard_module(copy.deepcopy(plain), specs, mesh, compute_dtype=compute_dtype, **options)


def mlp(width=8, depth=3):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(depth)))


class Odd(nn.Module):
    """Reads its children's weights itself, ties two, freezes one, and has layers that keep lists of their weights."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(7, 6), nn.Linear(6, 7)
        self.head.weight = self.table.weight
        self.attention, self.recurrent = nn.MultiheadAttention(6, 2, batch_first=True), nn.GRUCell(6, 6)
        self.frozen, self.extra = nn.Linear(6, 6).requires_grad_(False), nn.ParameterList([torch.randn(6, 6)])
        self.checkpointed = False

    def inner(self, x):
        return self.frozen(x @ self.extra[0].t()).tanh()

    def forward(self, ids):
        x = self.table(ids)
        assert x.dtype == self.head.weight.dtype == next(self.parameters()).dtype
        x = self.attention(x, x, x)[0]
        x = checkpoint(self.inner, x, use_reentrant=False) if self.checkpointed else self.inner(x)
        return self.head(self.recurrent(x[:, 0], self.recurrent(x[:, 1]))).square().mean()


@pytest.mark.parametrize(("run", "checkpointed"), [(None, False), (None, True), (sl.jit, True)])
def test_every_read_of_a_weight_is_a_cast(run, checkpointed):
    plain, ids = Odd(), torch.randint(7, (5, 3))
    model = sharded(plain)
    model.checkpointed, before = checkpointed, list(model.parameters())
    found, expected = (run(model) if run else model)(sl.shard(ids, "S0R", MESH)), on_casts(plain, F64, ids)
    found.backward()
    expected.backward()
    same((found, gradients(model), model.state_dict()), (expected, gradients(plain), plain.state_dict()))
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))
    assert model.head.weight is model.table.weight is before[0]


@pytest.mark.parametrize("name", ["smollm", "gpt2", "t5", "vit", "mixtral"] if LONG else ["smollm"])
@pytest.mark.parametrize("mode", ["eager", "checkpointed", "jit"] if LONG else ["checkpointed"])
def test_a_transformers_model_in_bfloat16(name, mode):
    aligned = {"intermediate_size": 24} if name == "mixtral" else {}  # for PyTorch's own grouped product
    plain, batch = models.build(name, **aligned), models.batch(name)
    known = plain.config.model_type in sl.recipes.FAMILIES
    model = sharded(plain, sl.recipes.specs_for(plain.config, "tp", "dp") if known else FULLY_SHARDED, MESH, BF16)
    if mode == "checkpointed":
        model.gradient_checkpointing_enable()
    given = sl.shard(batch, "S0...", MESH) | ({} if name == "vit" else {"use_cache": False})
    found, expected = (sl.jit(model) if mode == "jit" else model)(**given), on_casts(plain, BF16, **batch)
    found.loss.backward()
    expected.loss.backward()
    assert found.logits.dtype == BF16
    same(found.loss, expected.loss, rtol=2e-2, atol=0)
    largest = max(p.grad.abs().max().item() for p in plain.parameters())
    same(gradients(model), gradients(plain), rtol=0, atol=largest / 10)


@pytest.mark.parametrize("run", [lambda model: model, sl.jit])
@pytest.mark.parametrize(("reduce_dtype", "itemsize"), [(None, 4), (BF16, 2)])
def test_weights_travel_narrow_and_gradients_as_told(run, reduce_dtype, itemsize):
    plain, x = mlp(), sl.randn((512, 8), "S0R", LINE, dtype=BF16, requires_grad=True)
    model = sharded(plain, mesh=LINE, compute_dtype=BF16, reduce_dtype=reduce_dtype)
    step, lacking = run(model), 3 * 64 * 3 // 4
    for _ in range(2):  # the second gathers ahead
        with sl.record() as graph:
            step(x).backward(torch.ones_like(x))
        assert max(graph.received) == lacking * (2 + 2 + itemsize)
    assert {p.grad.dtype for p in model.parameters()} == {torch.float32}
    priced = sl.price(plain, x, LINE, FULLY_SHARDED, compute_dtype=BF16, reduce_dtype=reduce_dtype)
    assert max(priced.received) == lacking * (2 + 2 + itemsize) and plain(torch.ones(8)).dtype == torch.float32


def test_narrow_parameters_can_be_summed_wide():
    model = sl.shard_module(nn.Linear(8, 8, bias=False).to(BF16), {}, LINE, reduce_dtype=torch.float32)
    with sl.record() as graph:
        model(sl.ones((512, 8), "S0R", LINE, dtype=BF16)).backward(sl.ones((512, 8), "S0R", LINE, dtype=BF16))
    exact(model.weight.grad, torch.full((8, 8), 512, dtype=BF16))
    assert max(graph.received) == 2 * 48 * 4


@pytest.mark.parametrize("run", [lambda model: model, sl.jit])
def test_no_cast_is_kept_for_backward(run):
    def casts_alive():
        gc.collect()
        return sum(type(x) is torch.Tensor and x.dtype == F64 and 11 not in x.shape for x in gc.get_objects())

    step, x = run(sharded(mlp(), mesh=LINE)), sl.randn((44, 8), "S0R", LINE, dtype=F64, requires_grad=True)
    step(x)
    before, y = casts_alive(), step(x)
    assert casts_alive() == before and y.requires_grad


def test_an_input_is_freed_without_the_garbage_collector():
    model, x = sharded(mlp()), torch.randn(5, 8)
    model(x)
    given = weakref.ref(x)
    gc.disable()
    try:
        with torch.no_grad():
            model(x)
        del x
        assert given() is None
    finally:
        gc.enable()


def test_a_gradient_is_reduced_before_earlier_layers_run_backward():
    model, order = sharded(mlp(depth=2)), []
    model[1].weight.register_post_accumulate_grad_hook(lambda _: order.append("last weight"))
    model[0].register_full_backward_pre_hook(lambda *_: order.append("first layer"))
    model(sl.randn((4, 8), "S0R", MESH, requires_grad=True)).sum().backward()
    assert order == ["last weight", "first layer"]


def test_inputs_are_cast_unless_the_caller_has_chosen():
    class Timed(nn.Linear):
        def forward(self, x, time):
            return x @ self.weight, time

    model, x = sharded(Timed(4, 4), compute_dtype=BF16), torch.randn(3, 4)
    assert [y.dtype for y in model(x, time=x)] == [BF16, BF16]
    assert [y.dtype for y in model(x.to(BF16), time=x)] == [BF16, torch.float32]
    assert list(inspect.signature(model.forward).parameters) == ["x", "time"]


def test_batch_norm_keeps_its_statistics_wide():
    plain, x = nn.Sequential(nn.Conv1d(3, 5, 1), nn.BatchNorm1d(5), nn.Conv1d(5, 2, 1)), torch.randn(6, 3, 4)
    model = sharded(plain, {"*weight": "S0..."}, compute_dtype=BF16)
    found = model(sl.shard(x, "S0RR", MESH))
    found.sum().backward()
    same((found, model.state_dict()), (plain(x).to(BF16), plain.state_dict()), rtol=0.03, atol=0.03)


def test_parts_copies_and_failed_calls():
    plain, x = mlp(), torch.randn(5, 8)
    model = sharded(plain, reduce_dtype=F64)
    same(model[1](x), on_casts(plain[1], F64, x.double()))

    def interrupt(*_):
        raise KeyboardInterrupt

    with model[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(x)
    assert model[0].weight.dtype == torch.float32
    twins = [copy.deepcopy(model)]
    if DEVICE != "away":  # which cannot unpickle a storage
        twins.append(pickle.loads(pickle.dumps(model)))
    nn.init.zeros_(model[0].weight)
    for twin in [*twins, sl.shard_module(copy.deepcopy(twins[0]), {"*": "RS1"}, MESH)]:
        same(twin(x), on_casts(plain, F64, x.double()))
        assert twin[0].weight._local.meta.traits.role.precision == (F64, F64)


def test_a_step_between_forward_and_backward_is_refused():
    model = sharded(mlp())
    loss = model(torch.randn(5, 8)).sum()
    nn.init.zeros_(model[1].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_write_in_forward_changes_only_the_cast_and_warns():
    class Clamped(nn.Linear):
        def forward(self, x):
            transposed = self.weight.t()
            self.weight.data.clamp_(-0.1, 0.1)
            return x @ transposed

    plain, x = Clamped(4, 4), torch.randn(3, 4, dtype=F64)
    model = sharded(plain)
    with pytest.warns(UserWarning, match="wrote to weight"):
        same(model(x), on_casts(plain, F64, x))
    exact(model.weight, plain.weight)


@pytest.mark.parametrize("option", ["compute_dtype", "reduce_dtype"])
@pytest.mark.parametrize("dtype", [torch.int8, "bfloat", 16])
def test_a_bad_dtype_is_refused_before_anything_changes(option, dtype):
    model = mlp()
    with pytest.raises(sl.ShardingError, match=option):
        sl.shard_module(model, {}, MESH, **{option: dtype})
    assert not isinstance(model[0].weight, sl.ShardedTensor)


def test_a_solution_keeps_its_dtypes(tmp_path):
    plain, x = mlp(depth=1), torch.randn(8, 8)
    solution = sl.auto_shard(plain, x, sl.Mesh(2), compute_dtype=F64, reduce_dtype="bf16")
    solution.save(tmp_path / "solution.txt")
    loaded = sl.Solution.load(tmp_path / "solution.txt")
    assert (loaded.compute_dtype, loaded.reduce_dtype) == (F64, BF16)
    assert sl.price(plain, x, sl.Mesh(2), loaded).peak == solution.peak
    same(loaded.apply(copy.deepcopy(plain))(x), on_casts(plain, F64, x.double()))
