"""Under `jit`, a mask that is provably causal is never made, and any other is made only in the parts that are read."""

import copy
import math

import models
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import Ranks, exact, gradients, same
from hypothesis import given, settings
from hypothesis import strategies as st
from placement import DEVICE, default_device
from test_models import shard_batch, specs_for
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from shardlang.jit import parts
from shardlang.jit.lowering import Constraints
from shardlang.jit.masks import Constants
from shardlang.jit.planner import Planner
from shardlang.jit.simplify import simplify
from shardlang.jit.tracing import trace

MESH = sl.Mesh((2, 2), names=("dp", "tp"))
S, LONG = 7, 1 << 17
four = Ranks(4)
on_the_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="it counts on the CPU's kernels")


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(parts, "MIN_ELEMENTS", 1)


def squares(jitted, side=S):
    """The lines of the latest programs that have a side x side tensor."""
    return [line for line in str(jitted).splitlines() if f"{side}, {side}]" in line]


def differentiated(fn, *inputs):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    result = fn(*inputs)
    result.float().sin().sum().backward()
    return result, [x.grad for x in inputs]


def checked(fn, *inputs, spec="S0S1RR", **tolerance):
    """`fn`, jitted, after it gave one device's values and gradients. The 4-d inputs are sharded."""
    jitted = sl.jit(fn)
    sharded = [sl.shard(x, spec, MESH) if x.ndim == 4 else x for x in inputs]
    same(differentiated(jitted, *sharded), differentiated(fn, *inputs), **tolerance)
    return jitted


def qkv(groups=6):
    return torch.randn(5, 6, S, 8), torch.randn(5, groups, S, 8), torch.randn(5, groups, S, 8)


def attending(mask):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask(q))


def largest(fn, *inputs):
    """The bytes of the largest value that the fullest rank makes or saves, planned without data."""
    traced = simplify(trace(fn, inputs, {}))
    stages = Planner(traced, [value.meta for value in traced.forward.inputs], Constraints()).usual_step()
    made = [value for stage in stages for step in stage.program.body for value in step.makes]
    return max(value.memory.nbytes for value in made)


def abstract(shape, spec, mesh, dtype=torch.float32):
    return sl.abstract(sl.Layout(shape, spec, mesh, dtype)).requires_grad_(dtype.is_floating_point)


def distance(n=S):
    return torch.arange(n)[:, None] - torch.arange(n)


def lower(n=S):
    return torch.ones(n, n, dtype=torch.bool).tril()


def changed(write):
    def mask(q):
        write(made := lower())
        return made

    return mask


def changed_through_an_older_view(q):
    row = (mask := torch.ones(S, S, dtype=torch.bool))[2]
    mask.tril_()
    row.fill_(True)
    return mask


def changed_after_a_copy(q):
    copied = (mask := lower()).clone()
    mask.fill_(False)
    return copied


NEEDLESS = {
    "tril": lambda q: torch.ones(S, S).tril().bool(),
    "triu of -inf": lambda q: torch.triu(torch.full((S, S), -math.inf), 1),
    "in place": lambda q: torch.empty(S, S).fill_(-math.inf).triu_(1),
    "masked_fill_": lambda q: torch.zeros(S, S).masked_fill_(~lower(), -math.inf),
    "where": lambda q: torch.where(distance() >= 0, torch.tensor(0.0), -math.inf)[None, None].expand(5, 6, S, S),
    "transposed": lambda q: torch.ones(S, S).triu().t().bool().repeat(5, 1, 1, 1),
    "a corner of a larger one": lambda q: lower(11).view(1, 1, 11, 11)[:, :, 2 : 2 + S, 2 : 2 + S],
    "a long window": lambda q: (distance() >= 0) & (distance() < S),
    "after a sharded tensor": lambda q: q.new_ones(S, S, dtype=torch.bool).tril(),
    "copied before a write": changed_after_a_copy,
    "all true": lambda q: torch.ones(5, 1, S, S, dtype=torch.bool),
    "all zero": lambda q: torch.zeros(S, S),
}
NEEDED = {
    "a float triangle, which is a bias": lambda q: torch.ones(S, S).tril(),
    "a large finite penalty": lambda q: torch.full((S, S), -3.0).triu(1),
    "one more diagonal": lambda q: torch.ones(S, S).tril(1).bool(),
    "upper": lambda q: lower().t(),
    "flipped": lambda q: lower().flip(0, 1),
    "a window that hides one score": lambda q: (distance() >= 0) & (distance() < S - 1),
    "a corner off the diagonal": lambda q: lower(11)[2 : 2 + S, :S],
    "by row of the batch": lambda q: distance() >= -torch.arange(5).view(5, 1, 1, 1),
    "padding": lambda q: lower() & (torch.arange(S) != 3),
    "positions that repeat": lambda q: (torch.arange(S) // 2)[:, None] >= torch.arange(S) // 2,
    "data": lambda q: lower() | (q.detach()[:, :, :, :S] > 0),
    "one element written": changed(lambda mask: mask[1, 5].fill_(True)),
    "written through .data": changed(lambda mask: mask.data.fill_(True)),
    "written by out=": changed(lambda mask: torch.ge(distance(), -1, out=mask)),
    "transposed in place": changed(lambda mask: mask.t_()),
    "written through an older view": changed_through_an_older_view,
}


@pytest.mark.parametrize("name", NEEDLESS)
def test_a_needless_mask_is_not_made(name):
    assert not squares(checked(attending(NEEDLESS[name]), *qkv()))


@pytest.mark.parametrize("name", NEEDED)
def test_any_other_mask_stays(name, any_size):
    assert squares(checked(attending(NEEDED[name]), *qkv(), spec="S0RS1R"))


def test_a_mask_is_judged_as_it_is_at_each_call():
    def twice(q, k, v):
        mask = torch.ones(S, S, dtype=torch.bool)
        q = F.scaled_dot_product_attention(q, k, v, mask)
        q = F.scaled_dot_product_attention(q, k, v, attn_mask=mask.tril_(), scale=0.7)
        mask[0] = True
        return F.scaled_dot_product_attention(q, k, v, mask)

    checked(twice, *qkv())


def test_a_buffer_is_read_at_each_call():
    mask = lower()
    fn, inputs = attending(lambda q: mask), qkv()
    jitted = checked(fn, *inputs)
    mask.fill_(True)
    same(differentiated(jitted, *[sl.shard(x, "S0S1RR", MESH) for x in inputs]), differentiated(fn, *inputs))
    assert jitted.traces == 1


@pytest.mark.parametrize(("keys", "diagonal", "stays"), [(9, 0, False), (4, 0, False), (9, 2, True)])
def test_causal_counts_from_the_first_key(keys, diagonal, stays):
    fn = attending(lambda q: torch.ones(S, keys, dtype=torch.bool).tril(diagonal))
    jitted = checked(fn, torch.randn(5, 6, S, 8), *torch.randn(2, 5, 6, keys, 8))
    assert ("tril" in str(jitted)) == stays


@on_the_cpu
def test_a_mask_that_pytorch_refuses_is_still_refused():
    inputs = [sl.shard(x, "S0S1RR", MESH) for x in qkv()]
    for mask in (lambda q: torch.ones(S + 1, S + 1, dtype=torch.bool), lambda q: torch.zeros(S, S, dtype=torch.long)):
        with pytest.raises(RuntimeError):
            sl.jit(attending(mask))(*[x[0] for x in inputs])


# Each takes two n x n integer tensors and a small number to a third.
STEPS = [
    lambda a, b, k: a - b,
    lambda a, b, k: (a <= b).long(),
    lambda a, b, k: (a.float() > b.float()).long(),
    lambda a, b, k: a * k + 1,
    lambda a, b, k: a // 2,
    lambda a, b, k: a.t(),
    lambda a, b, k: a.tril(k),
    lambda a, b, k: a.clone().triu_(k),
    lambda a, b, k: a.masked_fill(b > k, 3),
    lambda a, b, k: a[k].expand_as(b),
    lambda a, b, k: a[:, k, None].repeat(1, len(b)),
    lambda a, b, k: a.cumsum(k % 2),
    lambda a, b, k: torch.cat([a, b], 1)[:, k % 2 :: 2],
    lambda a, b, k: a[b % len(a), torch.full_like(b, k % len(a))],
    lambda a, b, k: a.reshape(-1).view(len(a), 1, -1)[:, 0],
    lambda a, b, k: a[1:, 1:][:1, -1:].expand_as(b) + b,
]


@on_the_cpu
@settings(max_examples=settings().max_examples * 3)
@given(st.lists(st.tuples(st.sampled_from(STEPS), *[st.integers(1, 4)] * 2, st.integers(-2, 2)), max_size=6))
def test_what_is_known_of_a_tensor_is_its_value(steps):
    def program():
        values = [torch.arange(5)[:, None].expand(5, 5), torch.arange(2, 7).expand(5, 5), distance(5)]
        for step, i, j, k in steps:
            values.append(step(values[-i % len(values)], values[-j % len(values)], k))
        return [value.clone() for value in values]

    traced = trace(program, (), {})
    known = list(map(Constants(traced.forward.body).pattern, traced.forward.outputs))
    assert None not in known[:3]
    for found, expected in zip(known, program(), strict=True):
        if found is not None:
            places = found.offset + torch.arange(5)[:, None] * found.steps[0] + torch.arange(5) * found.steps[1]
            exact(found.values[places], expected)


def test_a_mask_is_written_through_a_tensor_that_was_set_to_it():
    def program():
        torch.empty(0, dtype=torch.bool).set_(mask := lower()).fill_(True)
        return mask

    with pytest.warns(sl.FallbackWarning, match="storage"):
        assert sl.jit(program)().all()


class Negated(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.repeat_interleave(2, 1))
    backward = staticmethod(lambda ctx, grad: -grad[:, ::2])


def hooked(x):
    (x := x.repeat_interleave(2, 1)).register_hook(lambda grad: grad * 2)
    return x


def without_grad(x):
    with torch.no_grad():
        return x.repeat_interleave(2, 1)


def source_written(x):
    repeated = (x := x * 1).repeat_interleave(2, 1)
    x.zero_()
    return repeated


@pytest.mark.parametrize(
    "repeat",
    [
        lambda x: x.repeat(1, 2, 1, 1),
        lambda x: x[:, None].expand(5, 2, 3, S, 8).reshape(5, 6, S, 8),
        lambda x: x.repeat_interleave(2, 1).mul_(2),
        lambda x: x.repeat_interleave(2, 1).detach(),
        Negated.apply,
        hooked,
        without_grad,
        source_written,
    ],
)
def test_heads_that_are_not_just_repeated_stay_as_they_are(repeat):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, repeat(k), v.repeat_interleave(2, 1), lower())

    assert not squares(checked(fn, *qkv(3)))


def test_keys_may_be_written_after_their_repeat_was_used():
    def fn(q, k, v):
        k = k * 1
        result = F.scaled_dot_product_attention(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), lower())
        return result + k.mul_(3).mean()

    checked(fn, *qkv(3))


@pytest.mark.parametrize("nested", [False, True])
def test_a_checkpoint_that_is_given_the_mask_and_repeated_heads(nested):
    def inner(q, k, v):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        return checkpoint(F.scaled_dot_product_attention, q, k, v, lower(), use_reentrant=False).tanh()

    jitted = checked((lambda *xs: checkpoint(inner, *xs, use_reentrant=False)) if nested else inner, *qkv(3))
    assert nested or not squares(jitted)


def step(run, model, batch, autocast=False):
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        loss = run(**batch).loss
    loss.backward()
    return loss, gradients(model)


def jitted_model(name, batch, rows="S0...", checkpointed=False, autocast=False, **changes):
    """A jitted model, after it gave one device's loss and gradients."""
    plain = models.build(name, use_cache=False, **changes)
    model = sl.shard_module(copy.deepcopy(plain), specs_for(plain, 1, None), MESH)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    jitted, tolerance = sl.jit(model), {"atol": 0.03, "rtol": 0.03} if autocast else {}
    same(step(jitted, model, shard_batch(batch, rows), autocast), step(plain, plain, batch, autocast), **tolerance)
    return jitted


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("llama", {"checkpointed": True, "autocast": True}),
        ("gpt2", {"checkpointed": True}),
        ("bert", {}),
        ("qwen2", {"rows": "S0S1..."}),
        ("mistral", {"sliding_window": S}),
    ],
)
def test_a_model_without_padding_makes_no_mask(name, options):
    jitted = jitted_model(name, models.batch(name, padded=False), **options)
    assert not squares(jitted)
    if DEVICE == "cpu" or options.get("autocast"):
        assert f"[5, 3, 2, {S}, 4]" not in str(jitted)  # the repeated keys


def test_a_model_keeps_a_window_padding_and_packed_sequences(any_size):
    unpadded = models.batch("llama", padded=False)
    packed = unpadded | {"position_ids": torch.tensor([0, 1, 2, 0, 1, 2, 3]).repeat(5, 1)}
    assert squares(jitted_model("mistral", unpadded, sliding_window=S - 1))
    assert squares(jitted_model("llama", packed))
    masks = squares(jitted_model("llama", models.batch("llama"), checkpointed=True))
    assert masks and all(f"[1, 1, {S}, {S}]" in line or f"{S}, {S}] S0" in line for line in masks)


@pytest.mark.skipif(DEVICE == "cpu", reason="the CPU has one kernel")
def test_flash_attention_takes_a_causal_mask():
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        inputs = [x.bfloat16() for x in qkv()]
        jitted = checked(attending(lambda q: lower()), *inputs, atol=0.05, rtol=0.05)
    assert "flash_attention" in str(jitted)


def window(n):
    return (distance(n) >= 0) & (distance(n) < 3)


def alibi(q):
    heads, n = q.shape[1:3]
    return (-distance(n).abs() * torch.arange(1, heads + 1).view(heads, 1, 1) / 8)[None]


def padded(q, k, v, lengths):
    n = q.shape[2]
    return F.scaled_dot_product_attention(q, k, v, lower(n) & (torch.arange(n) < lengths.view(-1, 1, 1, 1)))


def by_hand(q, k, v):
    n = q.shape[2]
    return (q @ k.mT).masked_fill_(~window(n), -math.inf).softmax(-1) @ v


def also_whole(q, k, v):
    bias = distance().float()
    return F.scaled_dot_product_attention(q, k, v, bias) * bias.amax()


def with_a_trained_bias(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, distance() * q.mean((0, 2, 3)).view(-1, 1, 1))


GROWN = {
    "window": attending(lambda q: window(q.shape[2]).expand(len(q), 1, -1, -1)),
    "alibi": attending(alibi),
    "tril": attending(lambda q: torch.full((q.shape[2],) * 2, 0.5).tril(-2)),
    "checkpointed": lambda *xs: checkpoint(attending(alibi), *xs, use_reentrant=False),
    "by hand": by_hand,
}


@pytest.mark.parametrize("spec", ["S0S1RR", "RS0S1R", "RRS10R"])
@pytest.mark.parametrize("fn", [*GROWN.values(), also_whole, with_a_trained_bias], ids=[*GROWN, "whole", "trained"])
def test_a_tensor_that_is_made_in_parts_has_the_same_values(fn, spec, any_size):
    checked(fn, *qkv(), spec=spec, atol=1e-4, rtol=1e-4)


def test_an_input_that_a_mask_came_from_may_change_before_backward(any_size):
    def fn(q, k, v, visible):
        return F.scaled_dot_product_attention(q, k, v, lower() & visible[:, None, None])

    inputs, visible = qkv(), torch.arange(S) < torch.tensor([[7], [3], [5], [1], [6]])
    expected = differentiated(fn, *inputs, visible)
    jitted = sl.jit(fn)

    def overwriting(*inputs):
        result = jitted(*inputs)
        inputs[3].fill_(True)
        return result

    same(differentiated(overwriting, *[sl.shard(x, "S0RRR", MESH) for x in inputs], visible), expected)
    assert f"[5, 1, {S}, {S}] =" not in str(jitted)


def test_a_shard_of_a_grown_tensor_is_its_own_memory(any_size):
    def fn(x):
        bias = distance().float()
        return sl.shard(bias, "S0S1", MESH).add_(x), x * bias

    x = torch.randn(S, S)
    jitted = sl.jit(fn)
    same(jitted(sl.shard(x, "S0S1", MESH)), (distance() + x, distance() * x))
    assert f"[{S}, {S}] =" not in str(jitted)


@four
def test_masks_on_real_ranks():
    parts.MIN_ELEMENTS, mesh = 1, sl.Mesh((2, 2))
    for fn in (attending(lambda q: lower()), GROWN["window"], GROWN["alibi"]):
        inputs = [x[:1] for x in qkv()]  # so two of the ranks hold nothing
        found = differentiated(sl.jit(fn), *[sl.shard(x, "S0RS1R", mesh) for x in inputs])
        same(found, differentiated(fn, *inputs))


@on_the_cpu
@pytest.mark.parametrize("name", GROWN)
def test_no_rank_makes_more_than_its_rows(name):
    mesh, n = sl.Mesh(32), 1 << 14
    inputs = [abstract((1, 2, n, 8), spec, mesh) for spec in ("RRS0R", "RRRR", "RRRR")]
    assert largest(GROWN[name], *inputs) <= 2 * (n // 32) * n * 8  # its rows of both heads, in int64


@on_the_cpu
def test_a_causal_mask_with_sharded_padding_is_made_in_parts():
    mesh, n = sl.Mesh((4, 8)), 1 << 11
    inputs = [abstract((4, 2, n, 8), spec, mesh) for spec in ("S0RS1R", "S0RRR", "S0RRR")]
    assert largest(padded, *inputs, abstract((4,), "S0", mesh, torch.long)) == n * n * 4 // 8


def priced(name, rows, length, with_mask=False, checkpointed=False, **changes):
    config = models.config(name, use_cache=False, max_position_embeddings=length, **changes)
    with default_device("cpu"), torch.device("meta"):
        model = getattr(transformers, f"AutoModelFor{models.MODELS[name][1]}").from_config(config)
        ids = torch.zeros(rows, length, dtype=torch.long)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    batch = {"input_ids": ids, "labels": ids} | ({"attention_mask": torch.ones_like(ids)} if with_mask else {})
    return sl.price(model, (), sl.Mesh(rows), {}, kwargs=batch, inputs=dict.fromkeys(batch, "S0R"))


@on_the_cpu
@pytest.mark.parametrize(("name", "options"), [("llama", {}), ("gpt2", {"checkpointed": True, "dropout": 0.1})])
def test_a_long_sequence_is_priced_without_a_mask(name, options):
    assert priced(name, 8, LONG, **options).peak < LONG * LONG // 16


@on_the_cpu
def test_a_rank_holds_the_mask_of_its_own_rows():
    n = 1 << 15
    assert n * n * 4 < priced("bert", 64, n, with_mask=True).peak < n * n * 8


@on_the_cpu
@pytest.mark.parametrize(("name", "with_mask"), [("llama", True), ("mistral", False), ("mistral", True)])
def test_a_window_and_a_long_causal_mask_with_padding_are_not_made(name, with_mask):
    n = 1 << 15
    assert priced(name, 64, n, with_mask).peak < n * n // 4
