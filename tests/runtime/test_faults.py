"""Ranks that disagree, fail or vanish end the job with the cause."""

import contextlib
import copy
import itertools
import os
import signal
import time

import pytest
import torch
import torch.nn.functional as F
from helpers import Ranks, exact

import shardlang as sl
from shardlang.tensor import dispatch

two, checked = Ranks(2), Ranks(2, SHARDLANG_CHECK="1")


@two
def test_ranks_that_disagree_all_get_an_error_that_names_them():
    mesh, rank = sl.Mesh(2), sl.rank()
    for shape, spec, dtype, cause in [
        ([(2, 3), (3, 2)][rank], "S0R", None, r"rank 0: .*\(2, 3\).*\n.*rank 1: .*\(3, 2\)"),
        ((2, 2), "S0R", [torch.float32, torch.int32][rank], r"rank 0: .*float32.*\n.*rank 1: .*int32"),
        ((2, 2), ["S0R", "RS0"][rank], None, r"rank 0: .*S0R.*\n.*rank 1: .*RS0"),
    ]:
        with pytest.raises(sl.ShardingError, match=cause):
            sl.zeros(shape, spec, mesh, dtype=dtype).full()
    exact(sl.ones((2, 2), "S0R", mesh), torch.ones(2, 2))


@two
def test_ranks_that_pass_different_data_are_refused():
    torch.manual_seed(sl.rank())
    with pytest.raises(sl.ShardingError, match="different data"):
        sl.shard(torch.randn(4), "S0", sl.Mesh(2))
    with pytest.raises(sl.ShardingError, match="different data for weight"):
        sl.shard_module(torch.nn.Linear(2, 2), {}, sl.Mesh(2))


@checked
def test_the_full_check_compares_plain_operands_and_replicas_at_every_use():
    x = sl.ones((4,), "R", sl.Mesh(2))
    exact(x + torch.ones(4), torch.full((4,), 2.0))
    with pytest.raises(sl.ShardingError, match="plain operand 1"):
        x + torch.ones(4) * sl.rank()
    x.local.add_(sl.rank())
    with pytest.raises(sl.ShardingError, match="replicated operand 0"):
        x + torch.ones(4)


def own_batch(shape):
    return torch.randint(6, shape, generator=torch.Generator().manual_seed(sl.rank()))


@two
def test_a_plain_input_mask_or_label_that_differs_is_named_on_every_rank():
    mesh, uses = sl.Mesh(2), itertools.product([lambda fn: fn, sl.jit], ["S0R", "RS0", "RR"])
    for rows, (run, spec) in enumerate(uses, start=6):  # a new size, so that each is a first use
        table = sl.shard_module(torch.nn.Embedding(rows, 6), {"weight": spec}, mesh)
        optimizer = torch.optim.SGD(table.parameters(), 0.1)

        def loss(ids, mask, labels, table=table):
            return F.cross_entropy(table(ids) * mask, labels)

        common = [torch.arange(rows) % 6, torch.ones(rows, 1), torch.arange(rows) % 6]
        own = [own_batch((rows,)), own_batch((rows, 1)).float(), own_batch((rows,))]
        line = f"test_faults.py:{loss.__code__.co_firstlineno + 1}"
        for i, op in enumerate(["embedding", "mul", "nll_loss"]):
            with pytest.raises(sl.ShardingError, match=rf"(?s)plain operand .*{op}.*{line} differs.*from_local"):
                run(loss)(*common[:i], own[i], *common[i + 1 :]).backward()
                optimizer.step()
            optimizer.zero_grad()
        run(loss)(*common).backward()
        optimizer.step()


@two
def test_plain_data_is_compared_when_it_is_copied_and_at_its_first_three_uses():
    x = sl.ones((14,), "S0", sl.Mesh(2))
    with pytest.raises(sl.ShardingError, match="copied to shards.* differs"):
        x.clone().copy_(own_batch((14,))).full()
    weight = sl.ones((14,), "S0", x.mesh, requires_grad=True)
    (weight.full() * own_batch((14,))).sum().backward()
    with pytest.raises(sl.ShardingError, match="copied to shards.* differs"):
        weight.grad.full()
    for _ in range(2):
        (x * torch.ones(14)).full()
    with pytest.raises(sl.ShardingError, match="plain operand 1 of aten.mul"):
        (x * own_batch((14,)).float()).full()
    (x * torch.ones(14)).full()
    (x * own_batch((14,)).float()).full()


@two
def test_what_one_rank_does_alone_without_sending_disturbs_nothing():
    mesh, first = sl.Mesh(2), sl.rank() == 0
    model = sl.shard_module(torch.nn.Linear(3, 3), {}, mesh)
    optimizer, x = torch.optim.AdamW(model.parameters()), sl.randn((4, 3), "S0R", mesh)

    def loss(x):
        y = model(x) * torch.tensor([1.0, 2.0, 3.0])
        return y.sum(), *([y.detach() * torch.tensor([4.0, 5.0, 6.0])] if first else [])

    for run in [loss] * 4 + [sl.jit(loss)] * 4:
        for number in range(10 * first):
            repr(((x * number) * torch.full((3,), float(number))).add_(1).local)
        if first:
            kept = copy.deepcopy(model.state_dict())
            model.load_state_dict({name: torch.zeros(t.shape) for name, t in kept.items()})
            model(torch.randn(5, 3))
            model.load_state_dict(kept)
            dispatch.DECISIONS.clear()
        with sl.record() if first else contextlib.nullcontext():
            total = run(x.detach() * 3)[0]
        total.backward()
        optimizer.step()
        optimizer.zero_grad()
        if first:
            assert total.item() == total.full()
        else:
            assert total.full() == total.item()
    exact((x * float("nan")).isnan().sum(), torch.tensor(12))
    for run in (lambda fn: fn, sl.jit):  # operands that are not initialised
        run(lambda x: torch.addmm(torch.empty(4, 3), x, model.weight, beta=0))(x).full()
    torch.addmm(own_batch((4, 3)).float(), x, model.weight, beta=0).full()
    exact(own_batch((4, 3)).float().copy_(x), x)


@two
def test_a_rank_that_only_receives_may_have_any_stand_in():
    left, right = sl.Mesh(1, ranks=[0]), sl.Mesh(1, ranks=[1])
    x = sl.empty((3,), "R", left) if sl.rank() else sl.ones((3,), "R", left) * torch.tensor([2.0])
    exact(sl.shard(sl.shard(x, "R", right), "S0", sl.Mesh(2)), torch.full((3,), 2.0))


def read_item(x, scale):
    return (x * scale).sum().item()


def read_gradient(x, scale):
    weight = sl.ones((2,), "R", x.mesh, requires_grad=True)
    (x * scale * weight).sum().backward()
    return weight.grad.local.tolist()


def read_jitted(x, scale):
    return sl.jit(lambda x: (x * scale).full())(x).tolist()


READS = [read_item, lambda x, scale: (x * scale).full(), read_gradient, read_jitted]


@checked
def test_steps_with_one_plan_and_different_histories_are_not_paired():
    mesh = sl.Mesh(2)
    x, other = (sl.shard(torch.full((4, 2), value), "S0R", mesh) for value in (1.0, 2.0))
    for read in READS:
        read(x, 1)
        for arguments in [(x, 1 + sl.rank()), ([x, other][sl.rank()], 1)]:
            with pytest.raises(sl.ShardingError, match=r"computed by different ops\n +rank 0: .*test_faults.py"):
                read(*arguments)
    with pytest.raises(sl.ShardingError, match="computed by different ops"):
        [x, other][sl.rank()].mul_(2)
        x.full()


def one_extra_step(folder):
    x = sl.ones((4, 2), "S0R", sl.Mesh(2))
    for scale in [1, 100, 2] if sl.rank() == 0 else [1, 2, 3]:
        (folder / f"{sl.rank()} read {read_item(x, scale)}").touch()


def test_one_ranks_extra_step_ends_the_job_before_any_value_is_returned(tmp_path):
    with pytest.raises(sl.RankError, match="step 2: its tensors were computed by"):
        sl.launch(one_extra_step, 2, tmp_path, timeout=120)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0 read 8.0", "1 read 8.0"]


def short_batch(step, x):
    return sl.ones((6, 2), "S0R", x.mesh) if (step, sl.rank()) == (2, 1) else x


def bad_index(step, x):
    return x[sl.from_local(torch.tensor([9 * (step == 2) * sl.rank()]), "S0", x.mesh, (2,))]


def killed(step, x):
    return os.kill(os.getpid(), signal.SIGKILL) if (step, sl.rank()) == (2, 1) else x


def skipped(step, x):
    return None if (step, sl.rank()) == (2, 1) else x


def stalled(step, x):
    return time.sleep(600) if (step, sl.rank()) == (2, 1) else x


def train(fault, folder):
    (folder / str(os.getpid())).touch()
    x = sl.ones((8, 2), "S0R", sl.Mesh(2))
    for step in range(3):
        if (batch := fault(step, x)) is not None:
            assert batch.full().eq(1).all()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (short_batch, r"disagree at step 3\n.*rank 0: \(8, 2\).*test_faults\.py.*\n.*rank 1: \(6, 2\)"),
        (bad_index, r"(?s)rank . failed.*test_faults\.py.*(out of|range)"),
        (killed, r"(?s)rank 1 was killed by SIGKILL"),
        (skipped, r"step 3 .*test_faults\.py:\d+"),
        (stalled, r"(?s)step 3 .*test_faults\.py:\d+.*SHARDLANG_TIMEOUT is 5 s"),
    ],
)
def test_a_fault_on_one_rank_ends_the_job_and_leaves_no_process(fault, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLANG_TIMEOUT", "5" if fault is stalled else "60")
    with pytest.raises(sl.RankError, match=cause):
        sl.launch(train, 2, fault, tmp_path, timeout=120)
    for path in tmp_path.iterdir():
        with pytest.raises(ProcessLookupError):
            os.kill(int(path.name), 0)
