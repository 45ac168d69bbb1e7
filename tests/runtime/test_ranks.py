"""Real ranks do what the simulation does, and write to their sockets what the plans say."""

import copy
import itertools
import random

import models
import opinfo
import torch
import torch.distributed as dist
from helpers import Ranks, counts_socket_bytes, exact, gradients, numbered, same, written
from hypothesis import given, settings
from hypothesis import strategies as st
from test_construction import RAGGED, check_ragged
from test_transforms import check_training, check_transform

import shardlang as sl
from shardlang import testing
from shardlang.runtime.job import transport_for

four, two = Ranks(4), Ranks(2)
DTYPES = [
    getattr(torch, name)
    for name in ["float32", "bool", "int16", "uint16", "uint32", "bfloat16", "complex64", "float8_e5m2"]
]


def cases():
    """Drawn by Hypothesis on rank 0, as all ranks must take the same ones."""
    found = []

    @settings(max_examples=150, derandomize=True, database=None, deadline=None)
    @given(st.sampled_from([(4,), (2, 2), (1, 4), (2, 1, 2)]), st.permutations(range(4)), st.data())
    def draw(shape, ranks, data):
        mesh, pending = sl.Mesh(shape, ranks=ranks, simulate=True), data.draw(st.booleans())
        dtypes = [torch.float32, torch.bool, torch.int16, torch.bfloat16] if pending else DTYPES
        src = data.draw(testing.layouts(mesh=mesh, dtypes=dtypes, pending=pending, factored=True))
        found.append((src, data.draw(testing.specs(src.ndim, mesh, factored=True, shape=src.shape))))

    if sl.rank() == 0:
        draw()
    box = [found]
    dist.broadcast_object_list(box)
    return box[0]


@four
def test_ranks_hold_exactly_the_simulations_shards():
    for (src, spec), native in itertools.product(cases(), [{"cpu"}, {"cuda"}]):
        mesh = sl.Mesh(src.mesh.shape, ranks=src.mesh.ranks, device="cpu")
        transport_for(mesh).native = native  # gloo's own collectives stand in for NCCL's
        shards = sl.shard(numbered(src.shape, src.dtype), sl.Spec(src.spec.dims), src.mesh).shards
        place = mesh.positions[sl.rank()]
        expected = sl.from_local(shards, src.spec, src.mesh, src.shape).reshard(spec).shards[place]
        found = sl.from_local(shards[place], src.spec, mesh, src.shape).reshard(spec).local
        exact(*(t if t.is_complex() else t.float() for t in (found, expected)))


@counts_socket_bytes
@four
def test_the_sockets_carry_the_lower_bound():
    mesh, x = sl.Mesh((2, 2), device="cpu"), torch.randn(1024, 1024)
    specs = ["RR", "S0R", "S1R", "RS0", "RS1", "S0S1", "S1S0", "S01R", "S10R", "RS01", "RS10"]
    for src, dst in itertools.permutations([*specs, "RR+P01", "S0R+P1"], 2):
        source, bound = sl.shard(x, src, mesh), sum(sl.plan_reshard(x.shape, src, dst, mesh).received)
        source.clone().reshard(dst)
        dist.barrier()
        before = written()
        source.reshard(dst)
        total = torch.tensor(written() - before)
        dist.all_reduce(total)
        assert bound <= total <= 1.02 * bound + 1024, (src, dst, bound, total)


@four
def test_a_model_trains_as_on_one_device():
    mesh, plain = sl.Mesh((2, 2)), models.build("gpt2")
    model = sl.shard_module(copy.deepcopy(plain), sl.recipes.gpt2(plain.config, 1, 0), mesh)
    for run in (model, plain):
        optimizer = torch.optim.SGD(run.parameters(), 0.1)
        for seed in range(2):
            batch = models.batch("gpt2", seed=seed)
            optimizer.zero_grad()
            run(**{k: sl.shard(x, "S0R", mesh) if run is model else x for k, x in batch.items()}).loss.backward()
            optimizer.step()
    same(gradients(model), gradients(plain), rtol=1e-3, atol=1e-5)


@four
def test_a_tensor_moves_between_parts_of_the_job():
    x, left, right = numbered((5, 3)), sl.Mesh(2, ranks=[2, 0]), sl.Mesh(3, ranks=[3, 1, 0])
    moved = sl.shard(sl.shard(x, "S0R", left) * 2, "RS0", right)
    assert len(moved.shards) == (sl.rank() != 2)
    exact(sl.shard(moved, "RR", sl.Mesh(4)), x * 2)
    exact(sl.shard(sl.shard(sl.shard(x, "RR+P0", left), "S0R", right), "RR", sl.Mesh(4)), x)


@four
def test_construction_from_each_ranks_own_data():
    mesh, x, rank = sl.Mesh(4), numbered((10, 2)), sl.rank()
    exact(sl.from_local(x.split(3)[rank].to(sl.device(mesh)), "S0R", mesh), x)
    exact(sl.shard(x * rank, "S0R", mesh, source=2), x * 2)
    boxes = {1: [sl.Shard(x[:1], (0, 0)), sl.Shard(x[4:], (4, 0))], 3: [sl.Shard(x[1:4], (1, 0))]}
    exact(sl.from_shards(boxes.get(rank, []), x.shape, "RS0", mesh), x)


@four
def test_from_local_joins_shards_of_any_sizes():
    mesh = sl.Mesh((2, 2), ranks=[2, 0, 3, 1])
    for spec, shape in itertools.product(RAGGED, [None, (5, 4), (5, 4)]):
        check_ragged(spec, mesh, [mesh.positions[sl.rank()]], shape)


@four
def test_function_transforms():
    for name in ("grad", "jvp", "vmap of grad", "hessian"):
        check_transform(name, sl.Mesh((2, 2)))
    for recipe in ("fully sharded", "megatron with a split sequence"):
        check_training(recipe, sl.Mesh((2, 2)))


@four
def test_ranks_that_were_seeded_differently_draw_one_tensor():
    torch.manual_seed(sl.rank())
    found = sl.randn((7, 3), "S0R", sl.Mesh((2, 2)))
    torch.manual_seed(0)
    same(found, sl.randn((7, 3), "RR", sl.Mesh(1, simulate=True)))


@four
def test_a_custom_op_with_empty_shards():
    norm = sl.sharded_op("b d, d -> b d", whole="d")(lambda x, w: x.softmax(-1) * w)
    x, w = torch.randn(3, 4), torch.randn(4, requires_grad=True)
    found = norm(sl.shard(x, "S0R", sl.Mesh(4)), sl.shard(w, "S0", sl.Mesh(4)))
    same(torch.autograd.grad(found.square().sum(), w), torch.autograd.grad(norm(x, w).square().sum(), w))


@four
def test_a_slice_of_the_operator_database():
    opinfo.MESH = sl.Mesh((2, 2), device="cpu")
    for op in random.Random(2).sample(opinfo.op_db, 40):
        outcome, cause = opinfo.check(op, 2) or ("by rules", "")
        assert outcome != "wrong" and (outcome != "raised" or op.name == opinfo.READS_ITS_INDICES), (op.name, cause)


@counts_socket_bytes
@two
def test_tensor_parallel_models_write_megatrons_bytes_to_the_sockets():
    for name, sizes in [("gpt2", {"hidden_size": 768, "num_attention_heads": 12}), ("smollm", {"hidden_size": 576})]:
        model, batch = models.build(name, **sizes), models.batch(name, length=32)
        sl.shard_module(model, sl.recipes.specs_for(model.config, tensor=1), sl.Mesh((1, 2), device="cpu"))
        for _ in range(2):
            before = written()
            model(**batch).loss.backward()
        megatron = (4 * 2 + 2) * 5 * 32 * sizes["hidden_size"] * 4
        assert megatron <= written() - before <= 1.05 * megatron


@two
def test_sampling_gives_one_text_on_all_ranks():
    model = models.build("gpt2").eval()
    sl.shard_module(model, sl.recipes.gpt2(model.config, 0), sl.Mesh(2, device="cpu"))
    torch.manual_seed(sl.rank())
    texts = [None, None]
    dist.all_gather_object(texts, model.generate(torch.tensor([[5, 6]]), max_new_tokens=8, do_sample=True).tolist())
    assert texts[0] == texts[1]


@two
def test_a_custom_op_that_writes_on_one_rank_only():
    @sl.sharded_op("n d -> n d", whole="d")
    def clear_first_row(u, site):
        if site.offset("n") == 0:
            u[0] = 0
        return u * 2

    plain = numbered((4, 3))
    u = sl.shard(plain, "S0R", sl.Mesh(2))
    moved = u[:3]
    exact((clear_first_row(u), u, moved), (clear_first_row(plain), plain, plain[:3]))
