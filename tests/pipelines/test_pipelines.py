"""Pipelines against plain PyTorch on one device."""

import copy
import pickle
import warnings

import models
import pytest
import torch
import torch.nn.functional as F
from conftest import BRIEF, LONG
from helpers import exact, gradients, same, whole
from placement import DEVICE
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardlang as sl

MEGATRON = {"*up.weight": "S{tp}R", "*up.bias": "S{tp}", "*down.weight": "RS{tp}"}
long = pytest.mark.skipif(not LONG, reason="only in the long profile")
# The second device's own mse_loss warns of a resize.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:An output with one or more elements")


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.up, self.down, self.dropout = nn.Linear(6, 9), nn.Linear(9, 6), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(self.up(x).tanh()))


class Tiny(nn.Module):
    """A language model with tied weights, a mask, and a skip connection from its first layer to its last."""

    def __init__(self, blocks=2, dropout=0.0, recompute=False):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(blocks))
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight, self.recompute = self.embed.weight, recompute

    def forward(self, ids, labels=None):
        x = first = self.embed(ids)
        mask = (ids != 0).unsqueeze(-1)
        for block in self.blocks:
            x = checkpoint(block, x * mask, use_reentrant=False) if self.recompute else block(x * mask)
        logits = self.head(x + first)
        return logits if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def tokens(rows=5, length=4):
    """The rows have different numbers of labels, and the last has none."""
    ids = torch.randint(11, (rows, length))
    return ids, ids.roll(1, 1).masked_fill(torch.arange(length) >= torch.arange(rows).flip(0).unsqueeze(1), -100)


def mlp(count=2):
    return nn.Sequential(*(Block() for _ in range(count)))


def piped(model, mesh=None, specs=None, microbatches=2, **options):
    """A pipeline of a copy."""
    mesh = mesh or sl.Mesh(2, "pp")
    return sl.pipeline(copy.deepcopy(model), specs, mesh, axis="pp", microbatches=microbatches, **options)


def check(step, model, loss, *args, **kwargs):
    """One step of the pipeline, against `loss` of the plain model."""
    loss.backward()
    same(step(*args, **kwargs), loss.detach())
    same(gradients(step.module), gradients(model))


def train(model, run, batches, **options):
    optimizer, found = torch.optim.AdamW(model.parameters(), lr=0.01, **options), []
    for batch in batches:
        found += [run(*batch).item(), nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()]
        optimizer.step()
        optimizer.zero_grad()
    return found, whole(dict(model.named_parameters()))


def plainly(model):
    def run(*args, **kwargs):
        loss = model(*args, **kwargs)
        loss.backward()
        return loss

    return run


def check_training(mesh, schedule, specs=MEGATRON, **options):
    model, batch = Tiny(), tokens()
    step = piped(model, mesh, specs, 5, schedule=schedule)
    batches = [batch, batch, tokens(5, 3) if schedule == "1f1b" else batch]
    same(train(step.module, step, batches, **options), train(model, plainly(model), batches), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("schedule", "options"),
    [("gpipe", {"foreach": True}), ("1f1b", {}), ("interleaved", {"foreach": False}), ("zero-bubble", {"fused": True})],
)
def test_training_with_clipping_matches_one_device(schedule, options):
    check_training(sl.Mesh((2, 2), ("pp", "tp")), schedule, **options)


def test_a_stage_lives_on_its_slice_and_a_tied_weight_on_two():
    mesh = sl.Mesh((2, 3), ("tp", "pp"))
    step = piped(Tiny(3), mesh, MEGATRON, stages=["blocks.1", "blocks.2"])
    model = step.module
    assert [block.up.weight.mesh for block in model.blocks] == [mesh.slice("pp", i) for i in range(3)]
    assert model.head.weight is model.embed.weight and model.embed.weight.mesh.ranks == (0, 2, 3, 5)
    assert pickle.loads(pickle.dumps(mesh.slice(1, -1))) == mesh.slice("pp", 2) != mesh.slice("pp", 2).alone()
    assert repr(mesh.slice("pp", (2, 0))) == "Mesh((2, 3), names=('tp', 'pp')).slice('pp', [0, 2])"


def test_only_activations_and_their_gradients_cross_and_a_skip_goes_straight():
    model, (ids, labels) = Tiny(3), tokens(6)
    model.head.weight = nn.Parameter(model.embed.weight.detach().clone())
    step = piped(model, sl.Mesh(3, "pp"), microbatches=3, stages=["blocks.1", "blocks.2"])
    with sl.record() as graph:
        step(ids, labels)
    activation, loss = 6 * 4 * 6 * 4, 4
    assert graph.received == (2 * activation + loss, 2 * activation + loss, 2 * activation)


@pytest.mark.parametrize("specs", [{}, {"*": "S{dp}..."}], ids=["data parallel", "fully sharded"])
def test_gradients_are_reduced_once_a_step(specs):
    model, mesh, (ids, labels) = Tiny(), sl.Mesh((2, 2), ("pp", "dp")), tokens(6)
    step = piped(model, mesh, specs, microbatches=3)
    with sl.record() as graph:
        check(step, model, model(ids, labels), *sl.shard((ids, labels), "S{dp}R", mesh))
    block = [plan for node in graph.nodes for plan in node.plans if plan.src.pending and plan.src.shape == (9, 6)]
    assert sorted(plan.src.mesh.ranks for plan in block) == [(0, 1), (2, 3)]
    assert not any(plan.src.dtype is torch.int64 and plan.src.ndim for node in graph.nodes for plan in node.plans)


def masked_mean(out, y):
    mask = y > 0.8
    return ((out - y).square() * mask).sum() / mask.sum().clamp(min=1)


def in_place_sum(out, y):
    loss = F.cross_entropy(out, classes(y))
    loss += 0.1 * out.logsumexp(1).square().mean()
    return loss / 2 + 1


def classes(y):
    return y.argmax(1).masked_fill(y[:, 0] < 0, -100)


CLASS_WEIGHTS = [0.5, 1, 2, 0.1, 3, 1]
LOSSES = {
    "a mean over rows": nn.BCEWithLogitsLoss(),
    "a masked mean": masked_mean,
    "a sum over the rows' count": lambda out, y: (out - y).abs().sum() / len(y),
    "two means with their own counts": in_place_sum,
    "counts before the sum": lambda out, y: (out * (y - y.mean()) / len(y) * (1 / (y > 0).sum())).sum(),
    "rows that are joined, split and indexed by themselves": lambda out, y: torch.sub(
        *torch.cat([out, out * y]).tanh().chunk(2)
    )[torch.arange(len(y)), y.argmax(1)].mean(),
}
if LONG:
    LOSSES |= {
        "a distribution": lambda out, y: -torch.distributions.Normal(out, 1.0).log_prob(y).mean(),
        "a sum": lambda out, y: F.l1_loss(out, y, reduction="sum"),
        "a mean times the rows' count": lambda out, y: F.huber_loss(out, y) * len(y),
        "class weights": lambda out, y: F.cross_entropy(out, classes(y), torch.tensor(CLASS_WEIGHTS)),
        "label smoothing": lambda out, y: F.cross_entropy(out, classes(y), label_smoothing=0.1),
        "probabilities": lambda out, y: F.cross_entropy(out, y.softmax(1)),
        "batchmean": lambda out, y: F.kl_div(out.log_softmax(1), y.softmax(1), reduction="batchmean"),
        "a mean of means": lambda out, y: torch.stack([(out * y).mean(0).sum(), out.detach().sum()]).mean(),
    }


@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_is_the_whole_batchs(name):
    model, x, y = mlp(), torch.randn(5, 6), torch.randn(5, 6)
    y[-1] = -1  # so the last micro-batch counts nothing
    check(piped(model, microbatches=3, loss_fn=LOSSES[name]), model, LOSSES[name](model(x), y), x, y)


def test_another_loss_needs_weights():
    model, x, y = mlp(), torch.randn(4, 6), torch.randn(4, 6)

    def root(out, y):
        return F.mse_loss(out, y).sqrt()

    with pytest.raises(sl.ShardingError, match=r"comes from aten.sqrt(.|\n)*weights="):
        piped(model, loss_fn=root)(x, y)
    step, parts = piped(model, loss_fn=root, weights=lambda x, y: y.abs().sum()), [slice(0, 2), slice(2, 4)]
    loss = sum(root(model(x[part]), y[part]) * y[part].abs().sum() for part in parts) / y.abs().sum()
    check(step, model, loss, x, y=y)


MIXERS = {"batch norm": lambda: nn.BatchNorm1d(6)}
if LONG:
    MIXERS |= {
        "softmax": lambda: nn.Softmax(0),
        "attention|bmm": lambda: nn.TransformerEncoderLayer(6, 2, 8, 0.0),  # it takes dimension 0 for the sequence
    }


@pytest.mark.parametrize("what", MIXERS)
def test_an_op_that_combines_rows_is_named_once(what):
    model, x = nn.Sequential(Block(), MIXERS[what](), Block()), torch.randn(6, 6)
    step = piped(model, loss_fn=lambda out: out.square().mean())
    with pytest.warns(UserWarning, match=f"({what}).* combines the rows"):
        check(step, model, sum(model(part).square().mean() for part in x.chunk(2)) / 2, x)
    same(dict(step.module.named_buffers()), dict(model.named_buffers()))
    step(x[:4])


REORDERINGS = {
    "index": lambda out: out[torch.arange(len(out) - 1, -1, -1)],
    "split": lambda out: torch.sub(*out.chunk(2)),
    "mul": lambda out: out * torch.arange(len(out)).unsqueeze(1),
}
if LONG:
    REORDERINGS |= {
        "select": lambda out: out - out[0],
        "view": lambda out: out.view(2, -1, 6).prod(0),
        "add": lambda out: out + out.t().reshape(out.shape),
        "roll": lambda out: out * out.argmax(1, keepdim=True).roll(1, 0),
        "full": lambda out: out * torch.full((len(out), 1), 1 / len(out)),
    }


@pytest.mark.parametrize("op", REORDERINGS)
def test_an_op_that_depends_on_the_order_of_rows_is_named(op):
    def loss_fn(out):
        return REORDERINGS[op](out).square().mean()

    model, x = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)), torch.randn(8, 6)
    with pytest.warns(UserWarning, match=rf"aten\.{op}\..* depends on their order"):
        check(piped(model, loss_fn=loss_fn), model, sum(loss_fn(model(part)) for part in x.chunk(2)) / 2, x)


@pytest.mark.parametrize("rows", [6, 12])
def test_rows_may_index_themselves_also_if_there_are_as_many_columns(rows):
    def loss_fn(out, labels):
        return (out * torch.arange(6))[torch.arange(len(out)), labels].mean()

    model, x, labels = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)), torch.randn(rows, 6), torch.randint(6, (rows,))
    check(piped(model, loss_fn=loss_fn), model, loss_fn(model(x), labels), x, labels)


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = mlp()

    def forward(self, x, shift, labels):
        return F.cross_entropy(self.blocks(x + shift), labels)


@pytest.mark.parametrize("microbatches", [2, 6])
def test_an_argument_that_only_happens_to_be_as_long_as_the_batch_stays_whole(microbatches):
    model, batch = Shifted(), (torch.randn(6, 6), torch.randn(6), torch.randint(6, (6,)))
    check(piped(model, microbatches=microbatches), model, model(*batch), *batch)


def test_pytorchs_own_encoder_takes_a_mask():
    layer = nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True)
    model, x, mask = nn.TransformerEncoder(layer, 2), torch.randn(4, 3, 6), torch.ones(3, 3).triu(1).bool()
    step = piped(model, loss_fn=lambda out: out[..., 0].mean())
    check(step, model, model(x, mask)[..., 0].mean(), x, mask)


@long
def test_stages_over_two_axes():
    model, batch = Tiny(), tokens(4)
    step = sl.pipeline(copy.deepcopy(model), {}, sl.Mesh((2, 2)), axis=(1, 0), microbatches=4)
    check(step, model, model(*batch), *batch)
    assert [block.up.weight.mesh.ranks for block in step.module.blocks] == [(2,), (1,)]


@long
def test_a_transformer_on_the_meta_device_is_loaded_and_saved(tmp_path):
    model, batch, mesh = models.build("smollm"), models.batch("smollm", rows=4), sl.Mesh((2, 2), ("pp", "tp"))
    model.save_pretrained(tmp_path)
    with torch.device("meta"):
        empty = type(model)(model.config)
    step = sl.pipeline(empty, sl.recipes.specs_for(model.config, tensor="tp"), mesh, axis="pp", microbatches=2)
    sl.load(empty, tmp_path)
    check(step, model, model(**batch).loss, **batch)
    sl.hf.save_pretrained(empty, tmp_path / "saved")
    exact(type(model).from_pretrained(tmp_path / "saved").state_dict(), model.state_dict())
    options = {"inputs": batch["input_ids"][:1, :4], "max_new_tokens": 2, "do_sample": False}
    exact(empty.eval().generate(**options), model.eval().generate(**options))


def fail_in_the_last_stage():
    torch.manual_seed(0)
    ids, labels = tokens()
    step = piped(Tiny(), microbatches=5)
    step(ids, labels)
    step(ids, labels.clamp(min=0) + 11)


@long
@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's kernel does not raise")
def test_a_failing_stage_ends_the_job_with_its_cause():
    with pytest.raises(sl.RankError, match=r"rank 1(.|\n)*Target \d+ is out of bounds"):
        sl.launch(fail_in_the_last_stage, 2, timeout=120)


def test_evaluation_and_a_direct_call():
    model, (ids, labels) = Tiny(), tokens(4)
    step = piped(model, sl.Mesh((2, 2), ("pp", "tp")), MEGATRON, schedule="interleaved")
    with torch.no_grad():
        same(step(ids, labels), model(ids, labels))
    same(step.outputs(ids), model(ids))
    assert all(grad is None for grad in gradients(step.module).values())
    check(plainly_with(step.module), model, model(ids, labels), ids, labels)


def plainly_with(module):
    run = plainly(module)
    run.module = module
    return run


def test_frozen_stages_inputs_with_gradients_and_hooks():
    model, x, seen = mlp(3), torch.randn(4, 6), []
    model[0].requires_grad_(False)
    step = piped(model, sl.Mesh(3, "pp"), loss_fn=torch.mean, schedule="zero-bubble")
    step.module[2].up.weight.register_hook(seen.append)
    check(step, model, model(x).mean(), x)
    same(seen, [model[2].up.weight.grad])
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    check(step, model, model(inputs[0]).mean(), inputs[1])  # which also adds to the gradients so far
    same(inputs[1].grad, inputs[0].grad)


def dropout_step(mesh, recompute):
    torch.manual_seed(1)
    step = piped(Tiny(dropout=0.5, recompute=recompute), mesh)
    ids, labels = (x[:1].expand(2, -1) for x in tokens())
    return [step(ids, labels).item() for _ in range(2)], whole(gradients(step.module)), torch.rand(()).item(), step


def test_dropout_draws_anew_and_checkpoints_replay_it():
    *plain, step = dropout_step(sl.Mesh(2, "pp"), False)
    same(dropout_step(sl.Mesh(2, "pp"), True)[:3], plain)
    first, second = step.outputs(torch.ones(2, 4, dtype=torch.int64)).full()
    assert plain[0][0] != plain[0][1] and not torch.equal(first, second)


class Awkward(nn.Module):
    """It declares its head first, reads a weight outside its module, writes in place, and keeps a result."""

    def __init__(self):
        super().__init__()
        self.head, self.blocks, self.scale = nn.Linear(6, 1), mlp(3), nn.Parameter(torch.tensor(0.3))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, y, *, shift):
        self.calls.zero_().add_(2)
        x = self.blocks[0](x + shift) * 1
        for block in self.blocks[1:]:
            x += block(x.clone())
            x[:, 0] = 1
        self.kept = x.square()
        x = F.linear(F.linear(x, self.blocks[0].up.weight), self.blocks[0].down.weight)
        return {"loss": F.mse_loss(self.head(x), y) * (-self.scale).exp() + self.scale, "x": x}


def check_an_awkward_model(mesh):
    model, x, y, shift = Awkward(), torch.randn(4, 6), torch.randn(4, 1), torch.randn(6)
    step = piped(model, mesh, stages=["blocks.2"])
    check(step, model, model(x, y, shift=shift)["loss"], x, y, shift=shift)
    assert step.module.calls.item() == 2


def test_an_awkward_model():
    check_an_awkward_model(sl.Mesh(2, "pp"))


def check_resuming(mesh, other, folder):
    model, batch = Tiny(), tokens(4)

    def run(module, step, load=None, save=None):
        optimizer = torch.optim.AdamW(module.parameters(), lr=0.01)
        if load:
            sl.load({"model": module, "optimizer": optimizer}, folder / load)
        step(*batch)
        optimizer.step()
        optimizer.zero_grad()
        if save:
            sl.save({"model": module, "optimizer": optimizer}, folder / save)

    first = piped(model, mesh, MEGATRON)
    run(first.module, first, save="first")
    with torch.device("meta"):
        empty = Tiny()
    second = sl.pipeline(empty, {}, other, axis="pp", microbatches=2, schedule="interleaved", stages=4)
    with pytest.raises(sl.ShardingError, match="meta device"):
        second(*batch)
    run(empty, second, "first", "second")
    last = Tiny()
    run(last, plainly(last), "second")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(3):
        plainly(model)(*batch)
        optimizer.step()
        optimizer.zero_grad()
    same(last.state_dict(), model.state_dict())


def test_a_checkpoint_resumes_with_other_stages_or_none(tmp_path):
    check_resuming(sl.Mesh((2, 2), ("pp", "tp")), sl.Mesh(2, "pp"), tmp_path)


def test_stages_balance_the_embedding_and_the_head():
    with torch.device("meta"):
        model = Tiny(14)
        model.embed, model.head = nn.Embedding(41, 6), nn.Linear(6, 82, bias=False)  # as 2 blocks, and as 4
    step = sl.pipeline(model, {}, sl.Mesh(4, "pp"), axis="pp", microbatches=4)
    assert [sum("blocks" in name for name in stage) for stage in step.stages] == [3, 5, 5, 1]


class UNet(nn.Module):
    """It declares its middle last. That has most of the weights, and little of the work."""

    def __init__(self):
        super().__init__()
        self.down, self.up, self.out = nn.Conv2d(1, 2, 3, padding=1), nn.Conv2d(10, 2, 1), nn.Conv2d(2, 1, 1)
        self.middle = nn.Conv2d(2, 8, 3, padding=1)

    def forward(self, x):
        skip = self.down(x).tanh()
        middle = F.interpolate(self.middle(F.avg_pool2d(skip, 4)), scale_factor=4)
        return self.out(self.up(torch.cat([skip, middle], 1)).tanh())


def test_a_convolutional_model_is_cut_in_the_order_in_which_it_runs():
    model, x = UNet(), torch.randn(2, 1, 4, 4)
    step = piped(model, sl.Mesh(4, "pp"), loss_fn=torch.mean)
    assert step.stages == [["down"], ["middle"], ["up"], ["out"]]
    check(step, model, model(x).mean(), x)


class Backwards(nn.Sequential):
    def forward(self, x):
        for layer in reversed(self):
            x = layer(x)
        return x


def test_an_example_gives_the_order():
    model, x, y = Backwards(nn.Linear(6, 6), nn.Linear(6, 6)), torch.randn(4, 6), torch.randn(4, 6)
    with pytest.warns(UserWarning, match="does not run its modules in the order .* example="):
        piped(model, loss_fn=F.mse_loss)(x, y)
    step = piped(model, loss_fn=F.mse_loss, example=(x, y))
    assert step.stages == [["1"], ["0"]]
    check(step, model, F.mse_loss(model(x), y), x, y)


def test_stages_that_are_far_from_the_best_get_a_warning(monkeypatch):
    monkeypatch.setattr("shardlang.pipelines.planning.WORTH_A_WARNING", (0.2, 0))  # however small the model
    layers = [nn.Linear(6, 6) for _ in range(4)]
    model, x = nn.Sequential(*layers[:2], nn.AvgPool2d((64, 1)), *layers[2:]), torch.randn(2, 256, 6)
    step = piped(model, sl.Mesh(2, "pp", links=sl.Link(0, 1e18)), loss_fn=torch.mean)
    with pytest.warns(UserWarning, match="out of balance .* example="):
        check(step, model, model(x).mean(), x)


class Branching(Tiny):
    def forward(self, ids, labels):
        return super().forward(ids, labels) * (2 if ids.sum() > 0 else 1)


MISTAKES = {
    "too few layers for 6 stages": {"schedule": "interleaved", "stages": 6},
    'names "block.1", which is no module .* blocks.1': {"stages": ["block.1"]},
    "makes 4 stages": {"stages": ["blocks.0", "blocks.1", "head"]},
    "not in the order": {"stages": ["blocks.1", "blocks.0"]},
    "stage 0 with no parameter": {"stages": ["embed"]},
    "which holds the stages": {"specs": {"*up.weight": "S{pp}R"}},
    "no schedule 'fifo'": {"schedule": "fifo"},
    "microbatches=0": {"microbatches": 0},
}


def check_mistakes(mesh):
    model = Tiny()
    for message, options in MISTAKES.items():
        with pytest.raises(sl.ShardingError, match=message):
            sl.pipeline(model, **{"specs": {}, "microbatches": 2} | options, mesh=mesh, axis="pp")
    assert not any(isinstance(parameter, sl.ShardedTensor) for parameter in model.parameters())
    with pytest.raises(sl.ShardingError, match=r"cannot trace the model at .*test_pipelines.py"):
        piped(Branching(), mesh)(*tokens())
    with pytest.raises(sl.ShardingError, match="Tiny returns no loss"):
        piped(model, mesh)(tokens()[0])


def test_mistakes_are_named_and_change_nothing():
    check_mistakes(sl.Mesh(2, "pp"))


def check_transformer(name, mesh, schedule, inputs="...", **options):
    model, batch = models.build(name), models.batch(name, rows=4, length=8)
    axes = {"tensor": "tp", "fully_sharded": "dp", "experts": "ep"}
    axes = {role: axis for role, axis in axes.items() if axis in mesh.names}
    specs = sl.recipes.specs_for(model.config, **axes) if axes else {}
    step = piped(model, mesh, specs, schedule=schedule, **options)
    loss = model(**batch).loss
    loss.backward()
    same(step(**{key: sl.shard(x, inputs if x.ndim > 1 else "R", mesh) for key, x in batch.items()}), loss.detach())
    same(gradients(step.module), gradients(model), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "axes", "schedule", "inputs"),
    [
        pytest.param("smollm", "pp tp", "1f1b", "RS{tp}", marks=pytest.mark.skipif(BRIEF, reason="slow here")),
        pytest.param("llama", "pp dp tp", "zero-bubble", "S{dp}S{tp}", marks=long),
        pytest.param("gpt2", "tp pp", "interleaved", "...", marks=long),
        pytest.param("t5", "pp", "interleaved", "...", marks=long),
        pytest.param("bert", "pp dp", "gpipe", "S{dp}R", marks=long),
        pytest.param("mixtral", "pp ep", "zero-bubble", "S{ep}R", marks=long),
        pytest.param("opt", "pp", "1f1b", "...", marks=long),
        pytest.param("vit", "pp", "1f1b", "...", marks=long),
    ],
)
def test_unedited_transformers(name, axes, schedule, inputs):
    check_transformer(name, sl.Mesh([2] * len(axes.split()), axes.split()), schedule, inputs)


def test_a_model_that_is_sharded_already_keeps_its_specs_and_precision():
    model, mesh, batch = Tiny(), sl.Mesh((2, 2), ("pp", "tp")), tokens(4)
    sharded = sl.shard_module(copy.deepcopy(model), MEGATRON, mesh, compute_dtype=torch.float64)
    step = sl.pipeline(sharded, None, mesh, axis="pp", microbatches=2)
    loss = step(*batch)
    assert sharded.blocks[1].up.weight.spec == sl.Spec.parse("S1R") and loss.dtype is torch.float64
    model.double()(*batch).backward()
    same(gradients(sharded), {name: grad.float() for name, grad in gradients(model).items()})


def on_real_ranks():
    """For a launch of four ranks."""
    mesh = sl.Mesh((2, 2), ("pp", "tp"))
    with warnings.catch_warnings(action="error", category=UserWarning):
        check_training(mesh, "interleaved", foreach=True)
        if LONG:
            check_training(sl.Mesh((4, 1), ("pp", "tp")), "zero-bubble")
            check_mistakes(mesh)
            exact(dropout_step(mesh, True)[:3], dropout_step(sl.Mesh((2, 2), ("pp", "tp"), simulate=True), True)[:3])
            check_training(sl.Mesh((2, 2), ("tp", "pp")), "1f1b", {"*": "S{tp}..."})
            check_an_awkward_model(mesh)
            with pytest.raises(sl.ShardingError, match="the smallest budget"):
                piped(Tiny(), mesh, memory=100)(*tokens())
            step = piped(Tiny(), mesh)
            with pytest.raises(sl.ShardingError, match="the ranks disagree"):
                step(*tokens(6 + (sl.rank() == 3), 9))
            torch.manual_seed(0)
            check_transformer("smollm", mesh, "gpipe", "RS{tp}")
