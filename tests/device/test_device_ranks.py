"""Real ranks whose data is on the device: NCCL's branch of the transport."""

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


@four
def test_a_maximum_keeps_nan():
    terms = torch.tensor([[1.0, torch.nan, 0], [2, 0, 0], [0, 5, -1], [-3, 1, torch.nan]])
    exact(sl.from_local(terms[sl.rank()].to(DEVICE), "R+P0:max", sl.Mesh(4), (3,)), terms.amax(0))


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
