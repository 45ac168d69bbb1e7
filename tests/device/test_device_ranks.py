"""Real ranks whose data is on the device: NCCL's branch of the transport."""

import datetime
import functools
import itertools

import pytest
import test_fused_attention
import test_jit
import test_ranks
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import Ranks, exact, no_host_reads, numbered
from placement import DEVICE
from torch.nn.attention import sdpa_kernel

import shardlang as sl
from shardlang.runtime import job

four, two = Ranks(4, "cpu"), Ranks(2, "cpu", SHARDLANG_CHECK="1")


@four
def test_a_part_of_the_job_sends_messages_before_the_whole_job_has_met():
    x, left, right = numbered((5, 3)), sl.Mesh(2, ranks=[2, 0]), sl.Mesh(3, ranks=[3, 2, 0])
    moved = sl.shard(sl.shard(x, "S0R", left).reshard("RS0") * 2, "S0R", right).reshard("RS0")
    assert moved.device.type == sl.device(sl.Mesh(4)).type == DEVICE
    exact(sl.shard(moved, "RR", sl.Mesh(4)), x * 2)


def calls_of(work):
    """The result, and the names of what this rank ran on the second device's backend; None on CUDA."""
    if DEVICE != "away":
        return work(), None
    from second_device.collectives import calls

    calls.clear()
    return work(), [name for name, _ in calls]


@four
def test_parts_of_the_job_run_collectives_without_the_other_ranks():
    """The ranks come to each mesh with different numbers of groups, and those outside it never call."""
    x = numbered((7, 5))
    for ranks in ([0, 1], [2, 1, 0], [3, 1], [3, 0, 2], [1, 0]):
        if sl.rank() in ranks:
            mesh = sl.Mesh(len(ranks), ranks=ranks)
            for src, dst, expected in [
                ("S0R", "RR", ["all_gather"]),
                ("S0R", "RS0", ["all_to_all"]),
                ("RR+P0", "S0R", ["reduce_scatter"]),
                ("RR+P0", "RR", ["all_reduce"]),
            ]:
                moved, names = calls_of(functools.partial(sl.shard(x, src, mesh).reshard, dst))
                exact(moved, x)
                assert names in (None, expected), (ranks, src, dst, names)


@four
def test_the_users_own_groups_still_meet_after_those():
    if sl.rank() in (0, 3):
        exact(sl.shard(numbered((4,)), "S0", sl.Mesh(2, ranks=[0, 3])), numbered((4,)))
    limit = datetime.timedelta(seconds=20)
    group = dist.new_group([0, 1, 2, 3], limit, "gloo", use_local_synchronization=True)
    dist.all_reduce(total := torch.ones(1), group=group)
    assert total == 4


@four
def test_a_pending_sum_moves_from_one_part_of_the_job_to_another():
    x, left, right = numbered((5, 3)), sl.Mesh(2, ranks=[2, 0]), sl.Mesh(3, ranks=[3, 1, 0])
    exact(sl.shard(sl.shard(sl.shard(x, "RR+P0", left), "S0R", right), "RR", sl.Mesh(4)), x)


@four
def test_uneven_moves_are_collectives_and_a_permutation_is_messages():
    line, grid = sl.Mesh(4, ranks=[2, 0, 3, 1]), sl.Mesh((2, 2))
    sl.ones((4,), "S0", line).full()  # the job's first step also connects the ranks
    for mesh, shape, src, dst, expected in [
        (line, (5, 3), "S0R", "RR", "all_gather"),
        (line, (1, 3), "S0R", "RR", "all_to_all"),  # padding would send four times the data
        (line, (5, 3), "S0R", "RS0", "all_to_all"),
        (line, (1, 2), "S0R", "RS0", "all_to_all"),  # two ranks neither send nor receive
        (line, (7, 3), "RR+P0", "S0R", "reduce_scatter"),
        (grid, (5, 3), "S0S1", "RS1", "all_gather"),
        (grid, (5, 3), "S0S1", "RR", "all_gather"),
        (grid, (5, 3), "S1R", "RS1", "all_to_all"),
        (grid, (5, 3), "S0S1", "S1S0", "messages"),
    ]:
        for dtype in (torch.float32, torch.int16):
            x = numbered(shape, dtype)
            moved, names = calls_of(functools.partial(sl.shard(x, src, mesh).reshard, dst))
            exact(moved, x)
            if names is not None and dtype == torch.float32:
                assert names == [expected] or (expected, names) == ("messages", []), (shape, src, dst, names)


@four
def test_ranks_hold_exactly_the_simulations_shards():
    for src, spec in test_ranks.cases():
        mesh = sl.Mesh(src.mesh.shape, ranks=src.mesh.ranks)
        shards = sl.shard(numbered(src.shape, src.dtype), sl.Spec(src.spec.dims), src.mesh).shards
        place = mesh.positions[sl.rank()]
        expected = sl.from_local(shards, src.spec, src.mesh, src.shape).reshard(spec).shards[place]
        found = sl.from_local(shards[place].to(DEVICE), src.spec, mesh, src.shape).reshard(spec).local
        assert found.device.type == DEVICE
        exact(*(t.cpu() if t.is_complex() else t.cpu().float() for t in (found, expected)))


def sent_by(work):
    """The result, and the bytes that this rank gave the second device's collectives; None on CUDA."""
    if DEVICE != "away":
        return work(), None
    from second_device.collectives import calls

    calls.clear()
    return work(), sum(size for _, size in calls)


@four
def test_a_short_sum_is_rounded_once_and_sends_the_rings_bytes():
    mesh = sl.Mesh(4)
    for dtype, (spec, passes) in itertools.product([torch.bfloat16, torch.float16], [("R", 2), ("S0", 1)]):
        terms = (torch.rand(4, 4000) + 1).to(dtype)
        pending = sl.from_local(terms[sl.rank()].to(DEVICE), "R+P0", mesh, (4000,))
        total, sent = sent_by(lambda pending=pending, spec=spec: pending.reshard(spec))
        exact(total, terms.double().sum(0).to(dtype))
        assert sent in (None, passes * 3000 * 2)


def extreme_terms(dtype):
    """A row for each of 4 ranks. Each pair of a dtype's notable values meets in some column."""
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        values = [torch.nan, -torch.nan, torch.inf, -torch.inf, limits.max, limits.min, -limits.tiny / 2, 0, -1, -2, 3]
    else:
        values = [0, 1] if dtype == torch.bool else [torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0, 1]
    pairs = torch.tensor(list(itertools.product(values, repeat=2)), dtype=dtype).T
    return torch.cat([pairs[[0, 1, 1, 1]], pairs[[1, 1, 1, 0]]], 1)


@four
def test_max_and_min_are_one_devices_and_the_backends_own_where_it_has_integers_of_that_width():
    own = [torch.float32, torch.float64, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool]
    for dtype, reduction, (spec, name) in itertools.product(
        [*own, torch.bfloat16, torch.float16, torch.int16],
        ["max", "min"],
        [("R", "all_reduce"), ("S0", "reduce_scatter")],
    ):
        terms = extreme_terms(dtype)
        pending = sl.from_local(terms[sl.rank()].to(DEVICE), f"R+P0:{reduction}", sl.Mesh(4), terms.shape[1:])
        result, names = calls_of(functools.partial(pending.reshard, spec))
        exact((result, pending.local), (getattr(terms, f"a{reduction}")(0), terms[sl.rank()]))
        assert names is None or (names == [name] if dtype in own else "messages" not in names), (dtype, names)


@four
def test_a_tensor_moves_between_a_cpu_mesh_and_a_device_mesh():
    x, host, device = numbered((5, 3)), sl.Mesh((2, 2), ranks=[1, 0, 3, 2], device="cpu"), sl.Mesh((2, 2))
    for (src, dst), (here, there) in itertools.product(
        itertools.product(["RR", "S0S1", "S1R+P0"], repeat=2), [(host, device), (device, host)]
    ):
        moved = sl.shard(sl.shard(x, src, here), dst, there)
        assert moved.local.device == sl.device(there)
        exact(moved, x)


@four
def test_models_built_on_the_cpu_train():
    test_jit.train("gpt2", "fully sharded and sequence", sl.Mesh((2, 2)))
    test_jit.train("llama", "data and tensor", sl.Mesh((2, 2)))


@four
def test_a_steady_step_reads_nothing_on_the_host():
    mesh = sl.Mesh((2, 2))
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Dropout(), torch.nn.Linear(6, 3))
    optimizer = torch.optim.AdamW(sl.shard_module(model, {"0.weight": "S1S0"}, mesh).parameters())
    x, labels = torch.randn(5, 4).to(DEVICE), torch.tensor([0, 1, 2, 1, 0]).to(DEVICE)

    def step():
        F.cross_entropy(model(sl.shard(x, "S0R", mesh)), sl.shard(labels, "S0", mesh)).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    with no_host_reads():
        step()


@two
def test_ranks_that_disagree_on_the_device_are_told():
    with pytest.raises(sl.ShardingError, match=f"rank 0: .* on {DEVICE}"):
        sl.ones((4,), "S0", sl.Mesh(2), device=[DEVICE, "cpu"][sl.rank()]).full()


@two
def test_the_full_check_lets_attention_keep_a_seed_for_each_shard():
    for kernel in test_fused_attention.KERNELS:
        q = sl.randn((2, 2, 8, 16), "S0RRR", sl.Mesh(2), dtype=torch.float16, requires_grad=True)
        with sdpa_kernel(kernel):
            F.scaled_dot_product_attention(q, q, q, dropout_p=0.5).sum().backward()
        assert q.grad.isfinite().all()


def own_group(backend):
    """Replace the default group, as a user's script would make one, over a new part of the store."""
    store, rank = dist.distributed_c10d._get_default_store(), sl.rank()
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group(backend, store=dist.PrefixStore(backend, store), rank=rank, world_size=2)


@two
def test_a_group_that_the_user_made_with_the_devices_backend_alone():
    own_group(dist.Backend.default_device_backend_map[DEVICE])
    job.current().backends.pop("cpu", None)  # the second device's group could carry them
    for mesh, kind in [(sl.Mesh(2), DEVICE), (sl.Mesh(2, device="cpu"), "cpu")]:
        x = sl.shard(numbered((5, 3)), "S0R", mesh).reshard("RS0")
        assert x.local.device.type == kind
        exact((x, x.sum()), (numbered((5, 3)), torch.tensor(120.0)))


@two
def test_a_gloo_group_that_the_user_made_warns_and_carries_the_devices_shards():
    own_group("gloo")
    x = numbered((5, 3))
    with pytest.warns(RuntimeWarning, match="has GPUs, but the job runs on the CPU"):
        assert sl.shard(x, "S0R", sl.Mesh(2)).is_cpu
    for found in (sl.shard(x, "S0R", sl.Mesh(2, device=DEVICE)), sl.shard(x.to(DEVICE), "S0R", sl.Mesh(2))):
        assert found.reshard("RS0").local.device.type == DEVICE
        exact((found.reshard("RS0"), found.sum(0), found.amax(0)), (x, x.sum(0), x.amax(0)))
