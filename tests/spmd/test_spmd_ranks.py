"""Per-shard code on real ranks: the simulation's values and bytes, and its errors on every rank."""

import importlib

import pytest
import test_collectives
import test_op_collectives
import test_shard_map
import torch
import torch.nn.functional as F
from conftest import BRIEF, LONG
from helpers import Ranks, exact, numbered, same, written
from hypothesis import given, settings
from hypothesis import strategies as st
from placement import DEVICE
from test_shard_map import with_gradients

import shardlang as sl
from shardlang.runtime.job import transport_for

four, checked = Ranks(4, fresh=DEVICE == "cpu"), Ranks(2, SHARDLANG_CHECK="1")


@four
def test_the_examples_give_the_simulations_bytes():
    for name in test_shard_map.EXAMPLES:
        real, simulated = (sl.Mesh(4, "x", simulate=simulate) for simulate in (False, True))
        assert test_shard_map.run_example(name, real) == test_shard_map.run_example(name, simulated)


@four
def test_each_collective_and_its_derivatives():
    meshes = [sl.Mesh(4), sl.Mesh((2, 2)), sl.Mesh((2, 2), ranks=[2, 0, 3, 1])]
    calls = []

    @settings(max_examples=2 if BRIEF else 3, derandomize=True, database=None, deadline=None)
    @given(st.tuples(*(test_collectives.calls(kind, st.sampled_from(meshes)) for kind in test_collectives.KINDS)))
    def draw(drawn):
        calls.extend((kind, *call) for kind, call in zip(test_collectives.KINDS, drawn, strict=True))

    if sl.rank() == 0:
        draw()
    shared = [calls]
    torch.distributed.broadcast_object_list(shared, device=torch.device("cpu") if DEVICE == "cpu" else None)
    transport, own = transport_for(meshes[0]), set(transport_for(meshes[0]).native)
    for i, call in enumerate(shared[0]):
        transport.native = {"cpu"} if i % 2 and DEVICE == "cpu" else own  # gloo's own collectives stand in for NCCL's
        torch.manual_seed(i)
        mapped, plain, table = test_collectives.both_ways(*call)
        same(test_collectives.derivatives(mapped, table), test_collectives.derivatives(plain, table))
    transport.native = own


@four
def test_an_mlp_under_jit_and_checkpoints():
    for run in test_shard_map.RUNS.values():
        sharded, plain = test_shard_map.mlp_operands(sl.Mesh((2, 2), ("dp", "tp")))
        same(with_gradients(run(test_shard_map.mlp), sharded), with_gradients(test_shard_map.plain_mlp, plain))


@four
def test_an_mlp_writes_megatrons_bytes_to_the_sockets():
    if DEVICE == "cpu":
        operands = test_shard_map.mlp_operands(sl.Mesh((1, 4), ("dp", "tp")), 512, 128, 64)[0]
        for _ in range(2):
            before = written()
            with_gradients(test_shard_map.mlp, operands)
        assert written() - before == pytest.approx(2 * 2 * (512 * 128 * 8) * 3 / 4, rel=0.02)


@four
def test_a_body_that_needs_data_under_jit():
    jitted = sl.jit(lambda x: sl.shard_map(lambda x: x[x > 0], "S0", "S0")(x) * 2)
    for values in ([1.0, -1, 2, -2], [-1.0, 3, 4, -2], [5.0, 6, -1, -2]):
        same(jitted(sl.shard(x := torch.tensor(values), "S0", sl.Mesh(4))), x[x > 0] * 2)
    with pytest.warns(sl.FallbackWarning, match="depends on the data"):
        same(jitted(sl.ones((4,), "S0", sl.Mesh(4))), torch.full((4,), 2.0))


@four
def test_a_sharded_op_with_a_rank_that_holds_nothing():
    x = torch.randn(3, 5, dtype=torch.float64)
    for run in (lambda fn: fn, sl.jit):
        found = with_gradients(run(test_op_collectives.softmax), [sl.shard(x, "RS0", sl.Mesh(4)).requires_grad_()])
        same(found, with_gradients(lambda x: x.softmax(1), [x.clone().requires_grad_()]))


@four
def test_ranks_that_were_seeded_apart_draw_what_the_first_would():
    def draws(mesh):
        x, noise = sl.ones((64,), "S0", mesh), lambda x: F.dropout(x, 0.5)
        torch.manual_seed(0 if mesh.simulate else sl.rank())
        return [op(x).full() for op in (sl.shard_map(noise, "S0", "S0"), sl.sharded_op("n -> n")(noise))]

    exact(draws(sl.Mesh((2, 2))), draws(sl.Mesh((2, 2), simulate=True)))


@four
def test_the_ops_that_work_along_a_split_dimension():
    for name in ["long_context", "experts", "halos", "scans", "tables"] if DEVICE == "cpu" else ():
        importlib.import_module(f"test_{name}").on_real_ranks()


@four
def test_pretrained_models_are_loaded_and_saved():
    if DEVICE == "cpu":
        importlib.import_module("test_pretrained").on_real_ranks()


@four
def test_fused_projections_with_few_key_heads():
    if DEVICE == "cpu":
        importlib.import_module("test_specs_for").on_real_ranks()


@four
def test_batches_of_each_ranks_own_rows_and_the_trainer():
    importlib.import_module("test_batches").on_real_ranks()
    if LONG and DEVICE == "cpu":
        importlib.import_module("test_trainer").on_real_ranks()


@four
def test_whole_blocks_are_gathered_and_reduced_behind_compute():
    importlib.import_module("test_overlap").on_real_ranks()


@four
def test_whole_steps_under_jit():
    importlib.import_module("test_jit_steps").on_real_ranks()


@four
def test_pipelines():
    importlib.import_module("test_pipelines").on_real_ranks()


@four
def test_recomputation_and_a_loss_in_chunks():
    importlib.import_module("test_memory_budget").on_real_ranks()


@four
def test_sharded_optimizers():
    importlib.import_module("test_optimizers").on_real_ranks()


@four
def test_a_mistake_is_an_error_on_every_rank_and_the_job_goes_on():
    for message in test_shard_map.MISTAKES:
        test_shard_map.check_mistake(message, sl.Mesh(4, "x"))
    early = sl.sharded_op("n -> n")(lambda x: x if x[0] == 1 else sl.psum(x, "n"))
    with pytest.raises(sl.ShardingError, match="rank 0: returned"):
        early(sl.shard(numbered((4,)), "S0", sl.Mesh(4)))


@checked
def test_a_checked_run_compares_replicas():
    x = sl.shard(numbered((4,)), "S0", sl.Mesh(2)).requires_grad_()
    with pytest.raises(sl.ShardingError, match="not replicated over mesh axis 0"):
        sl.shard_map(lambda x: x.sum(), "S0", "")(x)
    total = sl.shard_map(lambda x: sl.psum(x.sum(), 0), "S0", "")
    for run in (total, *[sl.jit(total)] * 2):
        exact(with_gradients(run, [x.detach().requires_grad_()]), (torch.tensor(10.0), [torch.full((4,), 20.0)]))
