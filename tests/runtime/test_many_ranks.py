"""In a job of many ranks, what a rank asks of the store and parses of a checkpoint is what it is in a small one."""

import hashlib
import json
import operator
import pickle
import re
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp
from conftest import LONG
from helpers import ROOT, exact, numbered
from hypothesis import given
from hypothesis import strategies as st
from simulated_job import Job

import shardlang as sl
from shardlang import testing
from shardlang.checkpoint import dcp_folder, dcp_metadata
from shardlang.checkpoint.coordinator import Coordinator
from shardlang.checkpoint.dcp_folder import FolderReader
from shardlang.checkpoint.storage import Box, TensorInfo
from shardlang.plans.planner import plan
from shardlang.runtime.collective_log import LATE_ENTRIES_KEPT
from shardlang.runtime.interpreter import InFlightMoves, Move
from shardlang.runtime.job import attempt_name
from shardlang.runtime.transport import SendRecv, Simulated
from shardlang.tensor import checks, from_shards

pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]
MANY, FEW = (1024, 128) if LONG else (256, 80)
STORE_LIMIT = 8 << 20


def mesh_of(size):
    return sl.Mesh((size // 8, 8))


def step(transport, mesh, what):
    return transport.begin((mesh,), what, lambda: what)


def parameters(mesh, count=20):
    layout = sl.Layout((4,), "R", mesh)
    return {f"layer{i}.weight": (torch.full((4,), float(i)), layout) for i in range(count)}


def from_local(transport, mesh, shard, spec="S0R", shape=None):
    return from_shards._layout([shard], sl.Spec.parse(spec), mesh, shape, transport).shape


def rows_of(rank, size):
    """The shard of a rank, of a tensor whose last shards are short."""
    return torch.empty(2 - (rank // 8 == size // 8 - 1), 3)


# What each rank does, and what it must get.
AGREEING = {
    "a new step": (lambda t, mesh: step(t, mesh, "a plan").number, lambda size: 1),
    "shard_module": (lambda t, mesh: checks.same_data(parameters(mesh), t, once=False), lambda size: None),
    "a draw in step": (lambda t, mesh: t.draw(mesh, 7, steady=True), lambda size: 7),
    "a draw out of step": (lambda t, mesh: t.draw(mesh, 5 + t.rank, steady=True), lambda size: 5),
    "from_local": (lambda t, mesh: from_local(t, mesh, rows_of(t.rank, t.size)), lambda size: (size // 4 - 1, 3)),
    "a maximum": (lambda t, mesh: t.reduce(mesh, "measure", t.rank, max), lambda size: size - 1),
    "a broadcast": (lambda t, mesh: t.broadcast(mesh, "auto_shard", f"plan {t.rank:4}"), lambda size: "plan    0"),
}


def assert_same_cost(few, many):
    """Keys and counters have more digits in the larger job."""
    assert many.busiest()[0] <= few.busiest()[0] + 2 and many.busiest()[1] <= 1.2 * few.busiest()[1]


@pytest.mark.parametrize("name", AGREEING)
def test_ranks_that_agree_pay_no_more_in_a_larger_job(name):
    (work, expected), jobs = AGREEING[name], [Job(FEW), Job(MANY)]
    for job in jobs:
        mesh = mesh_of(job.size)
        assert set(job.run(lambda t, mesh=mesh: work(t, mesh))) == {expected(job.size)}
        assert job.keys() == 3  # the last check's
    assert_same_cost(*jobs)
    assert jobs[1].busiest()[1] < 4000


def test_joining_costs_no_more_in_a_larger_job_and_a_restart_gets_a_new_name():
    jobs = [Job(FEW), Job(MANY)]

    def join(t):
        return attempt_name(t.store, t.rank, t.size)

    (_,), (first,) = (set(job.run(join)) for job in jobs)
    assert_same_cost(*jobs)
    (second,) = set(jobs[1].run(join, reversed(range(MANY))))  # all but rank 0 see the old name first
    assert isinstance(second, str) and second != first and jobs[1].keys() == 7


def test_a_rank_that_does_not_join_is_named():
    job = Job(16, round_seconds=30)
    errors = job.run(lambda t: attempt_name(t.store, t.rank, t.size), set(range(16)) - {11})
    assert all("rank 11 did not join the job" in str(error) for error in errors)


def all_raise(errors, kind, cause):
    assert {type(error) for error in errors} == {kind}
    assert all(re.search(cause, text) for text in set(map(str, errors))), errors[0]


def test_one_rank_with_another_step_is_named_on_all_and_the_job_goes_on():
    job, mesh = Job(MANY), mesh_of(MANY)
    long = "a plan " * 100  # they differ only after what an error shows
    errors = job.run(lambda t: step(t, mesh, long + "AB"[t.rank == 170]))
    all_raise(errors, sl.ShardingError, rf"step 1\n +ranks 0, 1, .* and {MANY - 17} more: a plan.*\n +rank 170: a plan")
    assert set(job.run(lambda t: step(t, mesh, "a plan").number)) == {2} and job.keys() == 3


def test_one_rank_with_other_data_is_named_on_all_with_the_tensor():
    job, mesh = Job(MANY), mesh_of(MANY)

    def work(t):
        tensors = parameters(mesh, 4)
        tensors["layer2.weight"][0].add_(t.rank == 190)
        tensors["layer3.weight"][0].add_(t.rank == 5)
        checks.same_data(tensors, t, once=True)

    all_raise(job.run(work), sl.ShardingError, r"data for layer2.weight .*\n.*\d+ more: checksum.*\n +rank 190: check")


@pytest.mark.parametrize("shape", [None, (7, 3)])
@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        (torch.empty(2, 4), r"rank 13: \(2, 4\).*\n(.*\n)? +Rank 13 must hold \(2, 3\)"),
        (torch.empty(2, 3, dtype=torch.int32), r"(?s)differ in dtype.*rank 13: \(2, 3\) torch.int32"),
        (torch.empty(2), r"(?s)number of dimensions.*rank 13: \(2,\)"),
    ],
)
def test_from_local_names_the_rank_whose_shard_does_not_fit(odd, cause, shape):
    job, mesh = Job(32), mesh_of(32)
    errors = job.run(lambda t: from_local(t, mesh, odd if t.rank == 13 else rows_of(t.rank, 32), shape=shape))
    all_raise(errors, sl.ShardingError, cause)


@given(testing.layouts(factored=True))
def test_from_local_finds_the_shape_of_any_layout(layout):
    mesh = sl.Mesh(layout.mesh.shape, layout.mesh.names, ranks=range(layout.mesh.size)[::-1])

    def work(t):
        shard = torch.empty(layout.local_shape(mesh.positions[t.rank]))
        return from_shards._layout([shard], layout.spec, mesh, None, t).shape

    assert set(Job(mesh.size).run(work)) == {layout.shape}


def test_the_full_check_compares_only_replicas_and_pays_no_more_in_a_larger_job():
    def imbalance(t, mesh, odd):
        own = [f"checksum {t.rank // 8 + (t.rank == odd)}"]
        return t.reduce(mesh, "op", checks.imbalance(own, [sl.Layout((8,), "S0", mesh)], t.rank), operator.add)

    jobs = [Job(FEW), Job(MANY)]
    for job in jobs:
        mesh = mesh_of(job.size)
        assert set(job.run(lambda t, mesh=mesh: imbalance(t, mesh, None))) == {0}
    assert_same_cost(*jobs)
    mesh = mesh_of(FEW)
    for odd in (64, 67):
        assert 0 not in jobs[0].run(lambda t, odd=odd: imbalance(t, mesh, odd))


def look(transport, collective_id, waited=2.0):
    """What the watchdog does for a step that is taking long. Returns the fault, if it finds one."""
    transport.faults.inspect(collective_id, time.monotonic() - waited)
    return transport.faults.fault


def cached_step(job):
    """Each rank's collective id for the second use of a plan."""
    mesh = mesh_of(job.size)
    return job.run(lambda t: [step(t, mesh, "a plan") for _ in range(2)][1])


def test_waiting_for_a_slow_rank_costs_no_more_in_a_larger_job():
    jobs = [Job(FEW), Job(MANY)]
    for job in jobs:
        ids = cached_step(job)
        assert not any(look(t, ids[t.rank]) for _ in range(2) for t in job.transports[:-1])
    assert_same_cost(*jobs)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda job: job.killed.add(170), "rank 170 was killed"),
        (lambda job: job.server.set("left/170", "{}"), "rank 170 ended without taking step 2"),
    ],
)
def test_the_watchdogs_find_one_lost_rank_in_one_look_each_and_all_hear_in_the_next(fault, cause):
    job = Job(MANY)
    ids = cached_step(job)
    fault(job)
    for _ in range(2):
        faults = {look(t, ids[t.rank]) for t in job.transports if t.rank != 170}
    assert len(faults) == 1 and cause in faults.pop()


def test_a_socket_that_the_timeout_closed_is_not_taken_for_a_killed_rank(monkeypatch):
    job = Job(8)
    ids = cached_step(job)
    job.killed.update(range(1, 8))
    monkeypatch.setenv("SHARDLANG_TIMEOUT", "5")
    assert not look(job.transports[0], ids[0], waited=5.0)
    assert "was killed" in look(job.transports[0], ids[0], waited=2.0)


def test_a_rank_that_stalls_is_named_at_the_timeout():
    job, mesh = Job(MANY, round_seconds=400), mesh_of(MANY)
    errors = job.run(lambda t: step(t, mesh, "a plan"), set(range(MANY)) - {170})
    all_raise(errors, sl.RankError, "rank 170 did not reach step 1")


def test_a_rank_that_alone_seeds_its_generator_again_ends_the_job(monkeypatch):
    job, mesh = Job(8), mesh_of(8)
    monkeypatch.setattr(torch, "initial_seed", lambda: 0)
    job.run(lambda t: t.draw(mesh, 1, steady=True))
    for t in job.transports[1:]:
        assert t.draw(mesh, 2, steady=True) == 2
        look(t, t._sequence((mesh,)).recent[-1])
    monkeypatch.setattr(torch, "initial_seed", lambda: 5)
    errors = job.run(lambda t: t.draw(mesh, 99, steady=True), [0])
    all_raise(errors, sl.RankError, r"out of step at step 2 \(a random draw\).*\n +rank 0: compared it")


def test_keys_do_not_pile_up_over_checks_refusals_and_slow_steps():
    job, mesh = Job(16), mesh_of(16)

    def work(t):
        for i in range(30):
            step(t, mesh, f"plan {i}")
            t.draw(mesh, t.rank, steady=False)
            assert t.share(mesh, "all", lambda: t.rank) == list(range(16))
            with pytest.raises(sl.ShardingError, match="disagree"):
                step(t, mesh, f"plan of rank {t.rank}")

    assert set(job.run(work)) == {None} and job.keys() == 3
    for _ in range(3 * LATE_ENTRIES_KEPT):  # the last rank is slow each time, so it never publishes
        ids = [step(t, mesh, "plan 0") for t in job.transports]
        assert not any(look(t, ids[t.rank]) for t in job.transports[:-1])
    assert job.keys() == 3 + 4 * LATE_ENTRIES_KEPT
    job.run(lambda t: step(t, mesh, "a new plan"))
    assert job.keys() == 3


def test_a_value_above_the_stores_limit_goes_in_pieces():
    job, mesh = Job(3), sl.Mesh(3)
    texts = [str(rank) * (STORE_LIMIT + 1) for rank in range(3)]
    assert job.run(lambda t: t.reduce(mesh, "texts", texts[t.rank], max) == texts[2]) == [True] * 3
    assert job.keys() == 3


def coordinator_of(transport):
    return Coordinator(transport.rank, range(transport.size), "0123456789ab", transport.store)


def save_rows(job, folder, tensors):
    """Each rank saves its rows of each tensor."""
    entries = {key: TensorInfo(tuple(x.shape), x.dtype) for key, x in tensors.items()}
    manifest = dcp_metadata.Manifest(entries, {key: (key,) for key in tensors}, {})

    def work(t):
        rows = {key: len(x) // t.size for key, x in tensors.items()}
        parts = {key: [Box((t.rank * n, 0), tensors[key][t.rank * n :][:n])] for key, n in rows.items()}
        dcp_folder.write(folder, coordinator_of(t), manifest, parts)

    return job.run(work)


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.fixture
def parsed(monkeypatch):
    """The lengths of the metadata that has been parsed."""
    lengths, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda text: lengths.append(len(text)) or loads(text))
    monkeypatch.setattr(dcp_metadata, "RestrictedUnpickler", None)
    return lengths


def test_a_save_sends_the_store_no_more_for_more_ranks_and_pytorch_reads_it(tmp_path):
    jobs, x = [Job(FEW), Job(MANY)], numbered((MANY, 3))
    for job in jobs:
        assert set(save_rows(job, tmp_path, {"x": x})) == {None}
        assert job.keys() == 0 and len(list(tmp_path.iterdir())) == job.size + 1
    assert_same_cost(*jobs)
    dcp.load(state := {"x": torch.zeros_like(x)}, checkpoint_id=tmp_path)
    exact(state["x"], x)


def test_a_save_sends_the_store_no_more_for_more_tensors(tmp_path):
    one, many = Job(2), Job(2)
    tensors = {f"{i:0100000}": numbered((2, 1)) * i for i in range(100)}  # a rank's list of them takes 10 MB
    assert save_rows(one, tmp_path, {"x": numbered((2, 1))}) == save_rows(many, tmp_path, tensors) == [None] * 2
    assert one.busiest() == many.busiest()
    sl.load(state := {key: torch.zeros(2, 1) for key in tensors}, tmp_path)
    exact(state, tensors)


def test_the_lowest_failing_ranks_error_reaches_all_however_long_it_is():
    def own(rank):
        if rank in (170, 190):
            raise sl.ShardingError("the disk is full" + "!" * STORE_LIMIT)

    job = Job(MANY)
    errors = job.run(lambda t: coordinator_of(t).run(lambda: own(t.rank), pytest.fail))
    all_raise(errors, sl.ShardingError, "^rank 170: the disk is full")
    assert job.keys() == 0


def test_the_first_rank_learns_that_one_rank_sees_another_checkpoint():
    for odd, expected in [(None, True), (70, False)]:
        told = []
        Job(FEW).run(lambda t, odd=odd, told=told: coordinator_of(t).run(lambda: "AB"[t.rank == odd], told.append))
        assert told == [expected]


def test_a_rank_that_does_not_finish_a_save_is_named_and_the_others_keep_their_data(tmp_path):
    job = Job(FEW, round_seconds=400)
    job.run = lambda work: Job.run(job, work, set(range(FEW)) - {70})
    all_raise(save_rows(job, tmp_path, {"x": numbered((FEW, 1))}), sl.RankError, "rank 70 did not finish")
    assert len(list(tmp_path.glob("*.distcp"))) == FEW - 1


def test_a_rank_parses_only_the_metadata_around_its_own_chunks(tmp_path, parsed):
    x = numbered((256, 16))
    sl.save({"x": sl.shard(x, "S0S1", mesh_of(1024))}, tmp_path)
    for row, column in [(0, 0), (130, 6), (254, 14)]:
        parsed.clear()
        folder, shard = FolderReader(tmp_path, check_all=False), torch.empty(2, 2)
        folder.verify("x", (row, column), (2, 2))
        folder.read("x", Box((row, column), shard))
        exact(shard, x[row : row + 2, column : column + 2])
        assert len(parsed) == 5 and sum(parsed) < 1500  # the keys, and a path of 4 nodes to one of 1,024 chunks
    sl.load(state := {"x": sl.zeros(x.shape, "S1S0", sl.Mesh((3, 5)))}, tmp_path)
    exact(state["x"], x)


def test_a_rank_that_reads_only_a_part_of_the_index_notices_damage_to_that_part(tmp_path):
    sl.save({"x": sl.shard(numbered((64,)), "S0", sl.Mesh(64))}, tmp_path)
    intact = (tmp_path / ".metadata").read_bytes()
    assert intact.count(b"[[5],[1],") == 1
    (tmp_path / ".metadata").write_bytes(intact.replace(b"[[5],[1],", b"[[6],[1],"))
    with pytest.raises(sl.ShardingError, match="checksum does not match"):
        FolderReader(tmp_path, check_all=False).verify("x", (6,), (1,))


def test_the_index_leaves_format_1_as_a_reader_without_it_expects(tmp_path):
    """Such a reader finds the pickle at the start of the file, and all else from the end."""
    sl.save(state := {"x": sl.shard(numbered((20, 3)), "S0R", sl.Mesh(20)), "step": 3}, tmp_path)
    data = (tmp_path / ".metadata").read_bytes().removesuffix(b"shardlang checkpoint")
    body, digest = data[:-32], data[-32:]
    trailer = json.loads(body[-8 - int.from_bytes(body[-8:]) : -8])
    assert hashlib.sha256(body).digest() == digest and trailer["version"] == 1
    places = pickle.loads(body).storage_data.values()
    assert len({trailer["checksums"][place.relative_path][str(place.offset)] for place in places}) == 21
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dcp_metadata, "INDEX_MAGIC", b"an index of a later release")
        sl.load(found := {"x": torch.zeros(20, 3), "step": 0}, tmp_path)
    exact(found, state)


def test_a_stored_checkpoint_with_an_index_opens_by_it(parsed):
    state = {"x": torch.zeros(20, 3), "tied": torch.zeros(20, 3), "nested": [{"step": 0}]}
    sl.load(state, ROOT / "tests" / "data" / "checkpoint-1-indexed")
    exact(state, {"x": numbered((20, 3)), "tied": numbered((20, 3)), "nested": [{"step": 3}]})


class WithCollectives(Simulated):
    """A simulated backend with collectives of its own, which refuses an all-to-all that leaves its group."""

    def start(self, collective_id, request):
        if isinstance(request, SendRecv) and request.within:
            mesh, axes, _ = request.within
            for sender, receiver, _ in request.sends:
                assert mesh.positions[receiver] in mesh.group(mesh.positions[sender], axes)
        return super().start(collective_id, request)


@given(testing.layouts(factored=True), st.data())
def test_any_move_gives_the_same_shards_by_collectives(src, data):
    x = numbered(src.shape, src.dtype)
    spec = data.draw(testing.specs(src.ndim, src.mesh, factored=True, shape=src.shape))
    expected = sl.shard(x, spec, src.mesh)
    move = Move(plan(src, expected.sharding), list(sl.shard(x, src.spec, src.mesh).shards), x.device)
    exact(InFlightMoves(WithCollectives(collectives=True), [move]).wait()[0], list(expected.shards))
