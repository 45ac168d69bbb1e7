"""`jit` gives what eager execution gives, or says why not: with aliases, changing state and kept tensors."""

import copy
import functools
import gc
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from helpers import Ranks, exact, gradients, same
from hypothesis import given, settings
from torch import nn

import shardlang as sl
from shardlang import testing

MESH = sl.Mesh((2, 2))
SCALE = 1.0
four = Ranks(4)
pytestmark = pytest.mark.filterwarnings("error::shardlang.FallbackWarning")


def check_both(program, mesh=None):
    testing.check_program(program, mesh)
    try:
        with warnings.catch_warnings(action="ignore", category=sl.FallbackWarning):
            testing.check_program(program, mesh, sl.jit)
    except sl.ShardingError as error:
        assert "retain_grad" in str(error)


@settings(max_examples=settings().max_examples * 2)
@given(testing.programs())
def test_a_random_program_of_views_and_writes(program):
    check_both(program)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(5620, id="a view taken before a write to an input that is a view"),
        pytest.param(6350, id="the caller writes to a hooked view"),
        pytest.param(730, id="a chunk, taken after a write, of a view that is older"),
        pytest.param(6030, id="a write gives an older view its first gradient"),
    ],
)
def test_a_rare_random_program(seed):
    check_both(testing.random_program(seed), sl.Mesh((2, 2)))


@four
def test_random_programs_on_real_ranks():
    for seed in range(10):
        check_both(testing.random_program(seed), sl.Mesh((2, 2)))


def test_the_check_of_a_program_can_fail():
    with pytest.raises(AssertionError, match="def f"):
        testing.check_program(testing.random_program(0), wrap=lambda fn: lambda *xs: [y + 1 for y in fn(*xs)])


def both(run):
    """What `run(wrap, place)` gives under `jit`, and on one device."""
    found = []
    for wrap, place in [(sl.jit, lambda x: sl.shard(x, "S0...", MESH)), (lambda fn: fn, torch.clone)]:
        torch.manual_seed(0)
        found.append(run(wrap, place))
    return found


@pytest.mark.parametrize("fn", [lambda x, w: x.add_(x.clone() @ w), lambda x, w: x.relu_() @ w])
def test_a_write_into_an_input_has_gradients(fn):
    def run(wrap, place):
        leaf, weight = (place(torch.randn(5, 5)).requires_grad_() for _ in range(2))
        x = leaf * 2
        (wrap(fn)(x, weight).square().sum() + x.sum()).backward()
        return x, leaf.grad, weight.grad

    same(*both(run))


def test_results_stay_views_of_each_other_and_of_inputs():
    def run(wrap, place):
        x = place(torch.randn(5, 3))
        whole, row, own = wrap(lambda x: (h := x * 2, h[0], x[3:]))(x)
        row.zero_(), own.add_(1)
        return x, whole, row, own

    same(*both(run))


def test_a_result_that_is_also_used_inside_retains_its_whole_gradient_and_refuses_a_hook():
    def run(wrap, place, watch=torch.Tensor.retain_grad):
        hidden, loss = wrap(lambda x: (h := x.sin(), h.square().sum()))(place(torch.randn(5)).requires_grad_())
        watch(hidden)
        (loss + hidden.sum()).backward()
        return hidden.grad

    same(*both(run))
    with pytest.raises(sl.ShardingError, match="also uses it"):
        run(sl.jit, torch.clone, lambda hidden: hidden.register_hook(torch.neg))


def test_inputs_that_share_memory_are_written_op_by_op():
    x = sl.zeros((5, 1), "S0R", MESH)
    with pytest.warns(sl.FallbackWarning, match="shares memory"):
        sl.jit(lambda a, b: (a.add_(1), b.add_(2)))(x[3], x[4])
    exact(x, torch.tensor([[0.0], [0], [0], [1], [2]]))


@pytest.mark.filterwarnings("ignore:std")
def test_an_unused_result_adds_no_nan_and_may_be_written_to():
    weight = sl.ones((1, 3), "RS0", MESH, requires_grad=True)
    total, spread = sl.jit(lambda w: ((2 * w).sum(), w.std(0)))(weight)
    spread.zero_()
    total.backward()
    exact(weight.grad, torch.full((1, 3), 2.0))


class Slotted:
    __slots__ = ("gain",)


class Stateful(nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.linear, self.extras, self.array, self.flags = nn.Linear(3, 3), [], np.ones(3, "float32"), set()
        self.options = types.SimpleNamespace(layers=[{"gain": 1.0, "shift": torch.zeros(3)}], slotted=Slotted())
        self.options.slotted.gain = 1

    def forward(self, x):
        options = self.options.layers[0]
        x = self.linear(x) * options["gain"] * SCALE * self.options.slotted.gain + options["shift"] + self.offset
        for extra in self.extras:
            x = extra(x)
        return x * float(self.array.sum()) * (-1 if "negate" in self.flags else 1)


CHANGES = {
    "a global": lambda m, patch: patch.setitem(globals(), "SCALE", 3.0),
    "a nested number": lambda m, patch: m.options.layers[0].update(gain=2.0),
    "a nested tensor": lambda m, patch: m.options.layers[0].update(shift=torch.ones(3)),
    "a slot": lambda m, patch: setattr(m.options.slotted, "gain", 5),
    "a class's attribute": lambda m, patch: patch.setattr(Stateful, "offset", 4.0),
    "a list that was empty": lambda m, patch: m.extras.append(torch.tanh),
    "an array": lambda m, patch: m.array.fill(2),
    "a set": lambda m, patch: m.flags.add("negate"),
    "a forward hook": lambda m, patch: m.linear.register_forward_hook(lambda module, args, out: out * 2),
    "a backward hook": lambda m, patch: m.linear.register_full_backward_pre_hook(lambda _, grads: (grads[0] * 2,)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_what_the_trace_read_is_followed(change, monkeypatch):
    plain, x = Stateful(), torch.randn(4, 3, requires_grad=True)
    model = sl.shard_module(copy.deepcopy(plain), {"*weight": "S1R"}, MESH)
    jitted = sl.jit(model)
    jitted(x)
    change(plain, monkeypatch), change(model, monkeypatch)
    found = [run(x) for run in (jitted, plain)]
    sum(found).sum().backward()
    same((found[0], gradients(model)), (found[1], gradients(plain)))


def test_a_change_to_what_it_did_not_read_costs_no_trace():
    model = sl.shard_module(Stateful(), {}, MESH)
    jitted = sl.jit(model)
    for step in range(3):
        model.options.unread = model.never_read = step
        jitted(torch.ones(4, 3))
    assert jitted.traces == 1


def test_a_counter_that_changes_the_result_is_followed():
    steps = [0]

    @sl.jit
    def scaled(x):
        steps[0] += 1
        return x * steps[0]

    assert [scaled(sl.ones((), "", MESH)).item() for _ in range(3)] == [1, 2, 3]


def test_an_effect_is_done():
    model, x = sl.shard_module(nn.Sequential(nn.Linear(3, 3), nn.Dropout()), {}, MESH), torch.ones(4, 3)
    evaluate = sl.jit(lambda x: model.eval()(x))
    for _ in range(2):
        model.train()
        same(evaluate(x), model[0](x))
        assert not model.training
    for weight in (model[0].weight, torch.ones(3, requires_grad=True)):
        weight.sum().backward()
        sl.jit(lambda weight: setattr(weight, "grad", None))(weight)
        assert weight.grad is None


def test_a_tensor_kept_in_a_dict_gets_its_data():
    masks = {}

    def masked(x):
        return x * masks.setdefault(len(x), torch.ones(len(x), len(x)).tril())

    for run in (sl.jit(masked), sl.jit(masked), masked):
        exact(run(sl.ones((4, 4), "S0R", MESH)), torch.ones(4, 4).tril())


@pytest.mark.parametrize("make", [lambda n: torch.ones(n), lambda n: sl.ones((n,), "S0", MESH)])
def test_a_tensor_that_escapes_raises_when_it_is_used(make):
    mask, x = functools.cache(make), sl.ones((4,), "S0", MESH)
    exact(sl.jit(lambda x: x * mask(4))(x), x)
    for use in (lambda x: x * mask(4), sl.jit(lambda x: x + mask(4)), lambda x: mask(4).sum()):
        with pytest.raises(sl.ShardingError, match="after its trace"):
            use(x)


def test_a_checked_run_finds_a_stale_program(monkeypatch):
    monkeypatch.setenv("SHARDLANG_CHECK", "1")
    factors, x = iter([2, 2, 3]), sl.ones((4,), "S0", MESH)
    jitted = sl.jit(lambda x: x.sin() * next(factors))
    same(jitted(x), jitted(x))
    with pytest.raises(sl.ShardingError, match=r"stale.*aten\.mul.*test_jit_equals_eager\.py:\d+"):
        jitted(x)


def test_a_captured_tensor_is_freed_once_it_is_replaced_and_a_long_chain_is_no_obstacle():
    state = types.SimpleNamespace(scale=torch.ones(4), link=None)
    for _ in range(2000):
        state.link = types.SimpleNamespace(link=state.link)
    jitted = sl.jit(lambda x: x * state.scale if state.link else x)
    jitted(sl.ones((4,), "S0", MESH))
    first, state.scale = weakref.ref(state.scale), torch.full((4,), 2.0)
    exact(jitted(sl.ones((4,), "S0", MESH)), state.scale)
    gc.collect()
    assert first() is None and jitted.traces == 1


@pytest.mark.parametrize("look", [torch.detach, torch.zeros_like, lambda view: view > 0])
@pytest.mark.parametrize("wrap", [lambda fn: fn, sl.jit])
def test_an_op_without_a_gradient_leaves_an_older_view_its_own(look, wrap):
    def fn(x):
        base = x * 1
        view = base[1::2]
        base.mul_(3)
        look(view)
        return (view * view).sum() + base.sum()

    plain = torch.randn(5, 3, requires_grad=True)
    sharded = sl.shard(plain.detach(), "RS0", MESH).requires_grad_()
    fn(plain).backward()
    wrap(fn)(sharded).backward()
    torch.testing.assert_close(sharded.grad.full(), plain.grad)
