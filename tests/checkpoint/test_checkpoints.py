"""Nothing is lost: checkpoints between meshes, under damage, and when a save is killed."""

import copy
import os
import pickle
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading

import models
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from conftest import BRIEF
from helpers import ROOT, Ranks, exact, numbered, same
from hypothesis import given
from hypothesis import strategies as st
from placement import default_device
from torch import nn

import shardlang as sl
from shardlang import testing
from shardlang.checkpoint import dcp_folder, state_dict, storage

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
MESH, OTHER = sl.Mesh((2, 2)), sl.Mesh(3)
four = Ranks(4)


def sample(mesh=MESH, scale=1):
    return {
        "qkv": sl.shard(numbered((5, 36)) * scale, "R(3*S0*4)", mesh),
        "nested": [{"plain": numbered((3,), torch.bfloat16) * scale}, sl.shard(torch.tensor(7 * scale), "+P0", mesh)],
        "step": 12 * scale,
        "betas": (0.9 * scale, 0.99),
    }


@given(testing.layouts(pending=True, factored=True, dtypes=[torch.float32, torch.int16, torch.bool]), st.data())
def test_any_layout_loads_into_any_other(tmp_path, src, data):
    dst = data.draw(testing.layouts(shape=src.shape, pending=True, factored=True))
    x, path = numbered(src.shape, src.dtype), tmp_path / data.draw(st.sampled_from(["folder", "file.safetensors"]))
    state = {"x": sl.zeros(dst.shape, dst.spec, dst.mesh, dtype=src.dtype)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dcp_folder, "CHUNK_BYTES", 200)
        patch.setattr(state_dict, "MAX_BOXES", 4)
        sl.save({"x": sl.shard(x, src.spec, src.mesh)}, path)
        sl.load(state, path)
    exact(state["x"], x)


def test_the_first_releases_checkpoint_opens():
    sl.load(state := sample(OTHER, 0), ROOT / "tests" / "data" / "checkpoint-1")
    exact(state, sample())


def save_with_pytorch(state, folder):
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)  # copying ahead takes a device with streams
    dcp.save(state, storage_writer=writer)


def test_pytorch_reads_ours_and_we_read_its(tmp_path):
    plain = {
        "qkv": torch.zeros(5, 36),
        "nested": [{"plain": torch.zeros(3).bfloat16()}, torch.tensor(0)],
        "step": 0,
        "betas": (),
    }
    sl.save(sample(), tmp_path)
    dcp.load(plain, checkpoint_id=tmp_path)
    exact(plain, sample())
    save_with_pytorch(plain, tmp_path / "theirs")
    sl.load(state := sample(OTHER, 0), tmp_path / "theirs")
    exact(state, sample())


def trainer(mesh, specs, padded=False):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Embedding(7, 4), nn.Dropout(), nn.Linear(4, 4), nn.Linear(4, 7, bias=False))
    model[3].weight = model[0].weight = sl.pad(model[0].weight, 8, 0) if padded else model[0].weight
    sl.shard_module(model, specs, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3)


def train(model, optimizer, schedule):
    for _ in range(2):
        optimizer.zero_grad()
        (loss := model(torch.arange(7))[:, :7].square().mean()).backward()
        optimizer.step()
        schedule.step()
    return loss


@pytest.mark.parametrize(("before", "after"), [(False, False), (True, False), (False, True)])
def test_training_resumes_on_another_mesh_with_a_fresh_optimizer(before, after, tmp_path):
    first = trainer(MESH, {"0.weight": "S0S1"}, before)
    train(*first)
    sl.save({"parts": list(first), "random": torch.default_generator, "numpy": np.random.get_state()}, tmp_path)
    expected = train(*first)
    second = trainer(OTHER, {"*weight": "S0R"}, after)
    sl.load({"parts": list(second), "random": torch.default_generator, "numpy": None}, tmp_path)
    same((train(*second), second[0].state_dict()), (expected, first[0].state_dict()))
    assert second[1].state[second[0][2].weight]["exp_avg"].spec == sl.S0R


def test_a_fresh_optimizers_state_dict_is_restored_or_refused_with_the_cause(tmp_path):
    model, optimizer, _ = first = trainer(MESH, {"0.weight": "S0S1"})
    train(*first)
    sl.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path)
    model, fresh, _ = trainer(OTHER, {"*weight": "S0R"})
    with pytest.raises(sl.ShardingError, match="put the optimizer itself"):
        sl.load({"optimizer": fresh.state_dict()}, tmp_path)
    sl.load(state := {"model": model.state_dict(), "optimizer": fresh.state_dict()}, tmp_path)
    fresh.load_state_dict(state["optimizer"])
    exact(fresh.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize(("spec", "kept"), [("(4*S0:2*4)(4*S1:2*4)", True), ("(32*S0:2*4)(4*S1:2*4)", False)])
def test_only_a_shard_of_too_many_boxes_moves_to_be_saved(tmp_path, spec, kept):
    x = sl.randn((32 if kept else 256, 32), spec, MESH)
    with sl.record() as graph:
        sl.save({"x": x}, tmp_path)
    sl.load(state := {"x": torch.empty(x.shape)}, tmp_path)
    exact(state["x"], x)
    assert any(graph.received) != kept


def test_replicas_and_tied_weights_are_written_once(tmp_path):
    x = sl.randn((512, 512), "S0R", MESH)
    sl.save({"a": x, "b": x.detach()}, tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.02 * 512 * 512 * 4


def test_a_background_save_stores_the_values_at_the_call(tmp_path, monkeypatch):
    state, changed, write = sample(), threading.Event(), dcp_folder.write
    monkeypatch.setattr(dcp_folder, "write", lambda *args: changed.wait(60) and write(*args))
    future = sl.save(state, tmp_path, background=True)
    state["qkv"].zero_(), state["nested"][0]["plain"].zero_(), changed.set()
    sl.load(state, tmp_path)
    exact(state, sample())
    assert future.done()


def test_a_slow_save_and_load_show_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(storage, "QUIET_SECONDS", 0)
    sl.save(sample(), tmp_path)
    sl.load(sample(), tmp_path)
    assert {line.split()[0] for line in capsys.readouterr().err.splitlines()} == {"saving", "loading"}


def refused(path, cause, state=None):
    state = state or sample(OTHER, 0)
    before = copy.deepcopy(state)
    with pytest.raises(sl.ShardingError, match=cause):
        sl.load(state, path)
    exact(state, before)


def test_100_bit_flips_are_refused(tmp_path):
    sl.save(sample(), tmp_path)
    chance = random.Random(0)
    for _ in range(100):
        file = chance.choice(sorted(tmp_path.iterdir()))
        data = bytearray(intact := file.read_bytes())
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        file.write_bytes(data)
        refused(tmp_path, file.name)
        file.write_bytes(intact)


def test_a_truncated_or_missing_file_a_wrong_shape_and_a_missing_key_are_named(tmp_path):
    sl.save(sample(), tmp_path)
    refused(tmp_path, 'no "qkw".*qkv', sample(OTHER, 0) | {"qkw": torch.zeros(1)})
    refused(tmp_path, r'"qkv" has shape \(5, 36\)', sample(OTHER, 0) | {"qkv": torch.zeros(36, 5)})
    for file in sorted(tmp_path.iterdir(), reverse=True):
        file.write_bytes(file.read_bytes()[:-30])
        refused(tmp_path, file.name)
        file.unlink()
        refused(tmp_path, f"{file.name} is missing")


class Marker:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_loading_runs_no_code(tmp_path):
    with pytest.raises(sl.ShardingError, match="running code"):
        sl.save({"step": Marker(tmp_path / "ran")}, tmp_path)
    save_with_pytorch({"step": Marker(tmp_path / "ran")}, tmp_path)
    refused(tmp_path, "only code", {"step": 0})
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Marker(tmp_path / "ran")))
    refused(tmp_path, "runs no code", {"step": 0})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_a_full_disk_leaves_the_previous_checkpoint(name, tmp_path):
    sl.save({"x": sl.ones((1 << 16,), "S0", MESH)}, tmp_path / name)
    files, limits = set(tmp_path.rglob("*")), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, limits[1]))
    try:
        with pytest.raises(sl.ShardingError, match="cannot write.*too large"):
            sl.save(state := {"x": sl.zeros((1 << 16,), "S0", MESH)}, tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    sl.load(state, tmp_path / name)
    assert state["x"].eq(1).all() and set(tmp_path.rglob("*")) == files


KILLED_SAVES = """
import itertools, os, signal, sys, torch, shardlang as sl

def state(value):
    return {name: sl.full((64,), value, "S0", sl.Mesh(2)) for name in "abc"} | {"step": value}

def die_at(count, calls=itertools.count()):
    watched = ("write", "fsync", "replace", "unlink", "open")
    sys.setprofile(lambda frame, event, fn: event == "c_call" and fn.__name__ in watched and next(calls) == count
                   and os.kill(os.getpid(), signal.SIGKILL))

for count in itertools.count():
    sl.save(state(1), sys.argv[1])
    if not os.fork():
        die_at(count)
        sl.save(state(2), sys.argv[1])
        os._exit(0)
    killed = os.wait()[1]
    sl.load(found := state(0), sys.argv[1])
    print(*{found.pop("step"), *(value for x in found.values() for value in x.tolist())}, flush=True)
    if not killed:
        break
"""


@pytest.mark.skipif(BRIEF, reason="long profile")
def test_a_save_killed_at_each_of_its_file_operations_leaves_the_old_state_or_the_new(tmp_path):
    done = subprocess.run([sys.executable, "-c", KILLED_SAVES, tmp_path], capture_output=True, text=True, timeout=400)
    found = done.stdout.splitlines()
    assert set(found) == {"1", "2"} and found == sorted(found) and len(found) > 20, done.stderr
    assert len(list(tmp_path.iterdir())) == 2


def shared_folder():
    import tempfile

    box = [tempfile.mkdtemp() if sl.rank() == 0 else None]
    dist.broadcast_object_list(box)
    return box[0]


@four
def test_real_ranks_save_for_other_meshes_real_or_simulated():
    folder = shared_folder()
    for background in (False, True):
        sl.save(sample(sl.Mesh((2, 2))), folder, background=background)
        sl.save({"qkv": sample(sl.Mesh(4))["qkv"]}, f"{folder}/x.safetensors", background=background)
        for mesh in (sl.Mesh(4, ranks=[3, 1, 2, 0]), sl.Mesh(3, simulate=True)):
            sl.load(state := sample(mesh, 0), folder)
            exact(state, sample(mesh))
        exact(safetensors.torch.load_file(f"{folder}/x.safetensors")["qkv"], numbered((5, 36)))
        dist.barrier()
    if sl.rank() == 0:
        os.truncate(
            max(
                f"{folder}/{name}"
                for name in os.listdir(folder)
                if "distcp" in name and os.path.getsize(f"{folder}/{name}")
            ),
            10,
        )
    dist.barrier()
    refused(folder, "cut short", sample(sl.Mesh(4), 0))
    dist.barrier()
    shutil.rmtree(folder, ignore_errors=True)


def save_until_killed(folder):
    state = {"x": sl.ones((1 << 20,), "S0", sl.Mesh(2))}
    sl.save(state, folder)
    if sl.rank() == 1:
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    sl.save({"x": state["x"] * 2}, folder)


@pytest.mark.skipif(BRIEF, reason="long profile")
def test_a_rank_that_is_killed_in_a_save_leaves_the_old_checkpoint(tmp_path):
    with pytest.raises(sl.RankError, match="SIGKILL"):
        sl.launch(save_until_killed, 2, tmp_path, timeout=200)
    sl.load(state := {"x": torch.zeros(1 << 20)}, tmp_path)
    assert state["x"].eq(1).all()


@pytest.mark.parametrize("size", ["1GB", "4KB"])
def test_a_hugging_face_folder_loads_into_a_meta_model_and_an_export_opens(size, tmp_path):
    plain, ids = models.build("gpt2").eval(), models.batch("gpt2")["input_ids"]
    plain.transformer.save_pretrained(tmp_path / "in", max_shard_size=size)
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(plain.config).eval()
    sl.load(sl.shard_module(model, sl.recipes.gpt2(plain.config, 1, 0), MESH), tmp_path / "in")
    same(model(ids).logits, plain(ids).logits)
    assert model.lm_head.weight is model.transformer.wte.weight
    sl.save(model, tmp_path / "out" / "model.safetensors")
    model.config.save_pretrained(tmp_path / "out")
    with default_device("cpu"):
        exact(transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "out").state_dict(), plain.state_dict())
