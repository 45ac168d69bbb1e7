"""A whole training step under `jit`, and a decoding step, give what plain PyTorch does."""

import copy
import random
import types
import warnings

import models
import pytest
import torch
import torch.nn.functional as F
from conftest import LONG
from helpers import gradients, same
from placement import DEVICE
from test_models import shard_batch, specs_for
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint
from transformers import MistralConfig, MistralForCausalLM

import shardlang as sl

pytestmark = pytest.mark.filterwarnings("error::shardlang.FallbackWarning")
MESH = sl.Mesh((2, 2))
SPECS = {"0.weight": "S10R", "0.bias": "S1", "3.weight": "S0S1"}


def loss_of(run, x):
    return (run.model(x) - x[:, :3]).square().mean()


def usual(run, x):
    loss = loss_of(run, x)
    loss.backward()
    norm = nn.utils.clip_grad_norm_(run.model.parameters(), 0.5)
    run.optimizer.step()
    run.schedule.step()
    run.optimizer.zero_grad()
    return loss, norm


def zeroing_first(run, x):
    run.model.zero_grad()
    out = run.model(x)
    out.square().sum().backward()
    nn.utils.clip_grad_value_(run.optimizer.param_groups[0]["params"], 0.3)
    run.optimizer.step()
    return {"out": out[1:], "largest": out.detach().max(), "grad": run.model[0].bias.grad}


def zeroing_in_between(run, x):
    loss = loss_of(run, x)
    run.optimizer.zero_grad(set_to_none=False)
    torch.autograd.backward([loss], [torch.full_like(loss, 2.0)])
    run.optimizer.step()
    return loss.detach()


def accumulating(run, x):
    total = 0
    for i, part in enumerate(x.chunk(3)):
        with sl.defer_gradients() if i < 2 else torch.enable_grad():
            loss = loss_of(run, part) / 3
            loss.backward()
        total += loss
        run.seen += loss.detach()
    run.optimizer.step()
    run.optimizer.zero_grad()
    return total


def updating_by_hand(run, x):
    checkpoint(run.model[2:], run.model[:2](x), use_reentrant=False).sin().sum().backward()
    with torch.no_grad():
        for parameter in run.model.parameters():
            parameter.grad *= 0.5
            parameter -= 0.1 * parameter.grad
            parameter.grad = None
        return run.model(x)


def two_passes_over_one_graph(run, x):
    hidden = run.model[:3](x)
    run.optimizer.zero_grad()
    run.model[3](hidden.detach()).square().mean().backward()
    run.optimizer.step()
    run.optimizer.zero_grad()
    hidden.sum().backward(retain_graph=True, inputs=[run.model[0].weight])
    run.model[3](hidden).sum().backward()


def setting_the_rate(run, x):
    for group in run.optimizer.param_groups:
        group["lr"] = 0.03
    run.model(x).backward(x[:, :3])
    run.model[0].bias.grad = torch.ones(5).double() * x.mean()
    run.optimizer.step()
    run.optimizer.param_groups[0]["lr"] = 0.0


def with_a_gradient_penalty(run, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(run.model(x).sum(), x, create_graph=True)
    slope.square().sum().backward(inputs=list(run.model.parameters()))
    run.optimizer.step()


def counting(run, x):
    loss_of(run, x).backward()
    run.calls += 1
    if run.calls % 3 == 0:
        run.optimizer.step()


def reading_numbers(run, x):
    group, before = run.optimizer.param_groups[0], run.schedule.get_last_lr()
    loss = loss_of(run, x)
    value = loss.item()
    loss.backward()
    loss.detach().zero_()
    group["eps"] *= 1 + value
    run.optimizer.step()
    run.schedule.step()
    run.calls += 2 - value / 2
    return {"loss": value, "rates": (before, group["lr"], group["betas"]), "epoch": run.schedule.last_epoch}


def averaging(run, x):
    usual(run, x)
    run.average.update_parameters(run.model)
    return run.average.module[0].weight * 1


def stepping_first(run, x):
    run.optimizer.step()
    loss_of(run, x).backward()


def computing_with_the_rate(run, x):
    usual(run, x)
    return torch.tensor(run.schedule.get_last_lr())


def branching_on_a_number(run, x):
    return 1.0 if usual(run, x)[0].item() > 1.2 else 2.0


def branching_on_a_tensor(run, x):
    return 1.0 if usual(run, x)[0] > 1.2 else 2.0


def keeping_a_history(run, x):
    run.history.append(usual(run, x)[0].detach())


def with_a_closure(run, x):
    run.optimizer.step(lambda: loss_of(run, x).backward())


def leaving_a_graph(run, x):
    loss_of(run, x).backward()
    return torch.ones(()) * run.model(x).sum()


def compare(step, mesh=MESH, make=torch.optim.AdamW, **options):
    layers = nn.Linear(4, 5), nn.Tanh(), nn.BatchNorm1d(5), nn.Linear(5, 3)
    if step is updating_by_hand:
        layers = layers[0], nn.BatchNorm1d(5), layers[1], layers[3]
    plain, batches, found = nn.Sequential(*layers).double(), torch.randn(4, 9, 4).double(), []
    for model in (sl.shard_module(copy.deepcopy(plain), SPECS, mesh), plain):
        optimizer = make(model.parameters(), 0.05)
        schedule = lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (n + 1))
        run = types.SimpleNamespace(model=model, optimizer=optimizer, schedule=schedule, calls=0)
        run.seen, run.history = torch.zeros(()).double(), []
        run.average = AveragedModel(model).requires_grad_(False) if step is averaging else None
        if step is stepping_first and model is not plain:
            sl.shard_optimizer(optimizer, 0)
        call, inputs = lambda x, run=run: step(run, x), batches
        if model is not plain:
            call = jitted = sl.jit(call, **options)
            inputs = [sl.shard(x, "S0R", mesh) for x in batches]
        results = [copy_of(call(x)) for x in inputs]
        state = run.seen, run.calls, run.history, schedule.get_last_lr()
        found.append((results, model.state_dict(), gradients(model), state))
    same(*found, rtol=1e-5, atol=1e-6)
    return jitted


def copy_of(result):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), result)


STEPS = [usual, zeroing_first, zeroing_in_between, accumulating, updating_by_hand, two_passes_over_one_graph]
STEPS += [reading_numbers, averaging, stepping_first]


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize("step", [*STEPS, setting_the_rate, with_a_gradient_penalty])
def test_a_step_is_traced_once(step):
    assert compare(step).traces == 1


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (counting, "counts its calls in 'calls'"),
        (computing_with_the_rate, "get_last_lr"),
        (branching_on_a_number, "needs the value of item"),
        (branching_on_a_tensor, "needs the data"),
        (keeping_a_history, "keeps a result in a list"),
        (with_a_closure, "closure"),
        (leaving_a_graph, "a graph to differentiate"),
    ],
)
def test_a_step_that_no_program_can_stand_for_runs_op_by_op(step, reason):
    with pytest.warns(sl.FallbackWarning, match=reason):
        compare(step)


def on_real_ranks():
    for step in (usual, accumulating, reading_numbers):
        torch.manual_seed(0)
        compare(step, sl.Mesh((2, 2), device=DEVICE))


def test_a_step_sends_what_a_jitted_forward_pass_does_and_takes_its_optimizer_as_an_argument():
    plain, batch, sent = models.build("llama"), models.batch("llama"), []

    def step(forward, optimizer, batch):
        (loss := forward(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    for whole in (True, False):
        model = sl.shard_module(copy.deepcopy(plain), specs_for(plain, 1, 0), MESH)
        run, forward = (sl.jit(step), model) if whole else (step, sl.jit(model))
        with sl.record() as graph:
            loss = run(forward, torch.optim.SGD(model.parameters(), 0.1), shard_batch(batch, "S0R", MESH))
        sent.append((max(graph.received), loss, dict(model.named_parameters())))
    expected = step(plain, torch.optim.SGD(plain.parameters(), 0.1), batch)
    same(sent[0][1:], (expected, dict(plain.named_parameters())), rtol=1e-3, atol=1e-5)
    assert 0 < sent[0][0] <= sent[1][0]


@pytest.mark.parametrize(
    ("cache", "window", "traces"), [("static", None, 2), ("static", 8, 3), ("dynamic", None, 4)][: 2 + LONG]
)
def test_generate_runs_jitted(cache, window, traces):
    """A window takes one more program once it is full. A cache that grows has new shapes at each call."""
    sizes = {"hidden_size": 12, "intermediate_size": 8, "num_attention_heads": 3, "num_key_value_heads": 3}
    config = MistralConfig(vocab_size=31, num_hidden_layers=1, sliding_window=window, **sizes)
    plain, ids = MistralForCausalLM(config).eval(), torch.randint(3, 31, (2, 3))
    model = sl.shard_module(copy.deepcopy(plain), sl.recipes.specs_for(config, 1), MESH)
    model.forward = forward = sl.jit(model.forward)
    options = {"max_new_tokens": 10, "min_new_tokens": 10, "do_sample": False, "cache_implementation": cache}
    options |= {"return_dict_in_generate": True, "output_logits": True, "disable_compile": True, "pad_token_id": 0}
    found, expected = (m.generate(ids, attention_mask=torch.ones_like(ids), **options) for m in (model, plain))
    same((found.sequences, found.logits), (expected.sequences, expected.logits), rtol=1e-3, atol=1e-5)
    assert str(found.past_key_values.layers[0].keys.spec) == "RS1RR"
    assert forward.traces == traces


def test_a_cache_in_a_closure_that_starts_empty_and_counts_its_tokens():
    def decoder():
        cache = types.SimpleNamespace(is_ready=False, total=None, length=0)

        def decode(x):
            if not cache.is_ready:
                cache.total, cache.is_ready = torch.zeros(4), True
            cache.length += 1
            return cache.total.add_(x if cache.length < 5 else -x).clone()

        return decode

    jitted, plain = sl.jit(decoder()), decoder()
    with pytest.warns(sl.FallbackWarning, match="'length'"):
        same([jitted(sl.ones((4,), "S0", MESH)) for _ in range(7)], [plain(torch.ones(4)) for _ in range(7)])


def test_a_class_may_count_its_calls():
    class Doubling:
        calls = 0

        def __call__(self, x):
            Doubling.calls += 1
            return x * 2

    with pytest.warns(UserWarning, match="changes 'calls' only while it is traced"):
        same(sl.jit(Doubling())(sl.ones((4,), "S0", MESH)), torch.full((4,), 2.0))


@pytest.mark.parametrize(
    ("effect", "text"),
    [
        (lambda run: setattr(run, "steps", run.steps + 1), "changes 'steps' only while"),
        (lambda run: run.log.append("step"), "the length of a list only while"),
        (lambda run: random.random(), "random generator"),
    ],
)
def test_what_happens_only_in_the_trace_gets_a_warning(effect, text):
    run, weight = types.SimpleNamespace(steps=0, log=[]), sl.ones((4,), "S0", MESH, requires_grad=True)
    with pytest.warns(UserWarning, match=text):
        sl.jit(lambda: (effect(run), weight.square().sum().backward()))()
    same(weight.grad, torch.full((4,), 2.0))


def test_changes_to_arguments_reach_the_caller():
    def note(x, log, state):
        log.append(x * 2)
        state.inner["last"] = log[-1]
        del state.old
        return state, log

    jitted, x = sl.jit(note), sl.ones((4,), "S0", MESH)
    for scale in (1, 2):
        log, state = [], types.SimpleNamespace(inner={}, old=1)
        returned = jitted(x * scale, log, state)
        assert returned[0] is state and returned[1] is log and state.inner["last"] is log[0]
        assert not hasattr(state, "old")
        same(log, [torch.full((4,), 2.0 * scale)])
    assert jitted.traces == 1


def test_a_new_length_is_traced_only_once_it_recurs():
    weight = torch.randn(3, 3)
    jitted = sl.jit(lambda x: F.linear(x, weight).cumsum(0))
    with warnings.catch_warnings(action="error"):
        for rows, traces in [(1, 1), (2, 2), (3, 3), (4, 3), (5, 3), (6, 3), (5, 3), (5, 3), (5, 4), (5, 4), (7, 4)]:
            x = torch.randn(rows, 3)
            same(jitted(sl.shard(x, "S0R", MESH)), F.linear(x, weight).cumsum(0))
            assert jitted.traces == traces
