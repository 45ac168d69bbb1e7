"""A path gives one save, whole: beside other saves and loads, with no shared disk, and among older files."""

import fcntl
import json
import os
import random
import shutil
import tempfile
import threading
import zlib
from concurrent import futures

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from helpers import Ranks, exact, numbered
from hypothesis import given
from hypothesis import strategies as st

import shardlang as sl
from shardlang import testing
from shardlang.checkpoint import commit, loading, safetensors_files, sources, storage

MESH = sl.Mesh((2, 2))
NAMES = ["folder", "file.safetensors"]
both_formats = pytest.mark.parametrize("name", NAMES)
two = Ranks(2)


def filled(value, mesh=MESH):
    return {key: sl.full((8, 4), float(value), "S0R", mesh) for key in "abc"}


def loaded(path, mesh=MESH):
    """The one value that a save of `filled` has."""
    sl.load(state := filled(-1, mesh), path)
    (value,) = {value for x in state.values() for value in x.full().flatten().tolist()}
    return value


def before_first_call(patch, owner, name, action):
    original = getattr(owner, name)

    def once(*args, **kwargs):
        patch.setattr(owner, name, original)
        action()
        return original(*args, **kwargs)

    patch.setattr(owner, name, once)


def files_under(path):
    return [file for file in path.rglob("*") if file.is_file()]


@both_formats
def test_threads_that_save_and_load_at_once_see_whole_saves(name, tmp_path):
    path, stop = tmp_path / name, threading.Event()
    sl.save(filled(0), path)

    def keep_saving(value):
        while not stop.is_set():
            future = sl.save(filled(value), path, background=value == 3)
        return future and future.result()

    with futures.ThreadPoolExecutor(3) as pool:
        savers = [pool.submit(keep_saving, value) for value in (1, 2, 3)]
        try:
            seen = {loaded(path) for _ in range(12)}
        finally:
            stop.set()
    assert not any(saver.result() for saver in savers) and seen <= {0, 1, 2, 3} and loaded(path) in {1, 2, 3}
    sl.save(filled(4), path)
    assert len(files_under(tmp_path)) == 1 + (name == "folder")


@both_formats
@pytest.mark.parametrize("step", ["durable_open", "_durable_replace", "_remove_ended_saves"])
def test_a_save_inside_another_leaves_the_last_to_commit(name, step, tmp_path, monkeypatch):
    before_first_call(monkeypatch, commit, step, lambda: sl.save(filled(2), tmp_path / name))
    sl.save(filled(1), tmp_path / name)
    assert loaded(tmp_path / name) == (2 if step == "_remove_ended_saves" else 1)
    assert len(files_under(tmp_path)) == 1 + (name == "folder")


@both_formats
@pytest.mark.parametrize("step", ["durable_open", "_durable_replace"])
def test_without_locks_the_slower_save_fails_and_the_other_is_whole(name, step, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: os.close(-1))
    before_first_call(monkeypatch, commit, step, lambda: sl.save(filled(2), tmp_path / name))
    with pytest.raises(sl.ShardingError, match="whole"):
        sl.save(filled(1), tmp_path / name)
    assert loaded(tmp_path / name) == 2


@both_formats
@pytest.mark.parametrize("descriptors", [0, 128])
@pytest.mark.parametrize("step", ["_plan", "fill"])
def test_a_save_inside_a_load_gives_the_old_or_the_new(name, step, descriptors, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "MAX_DESCRIPTORS", descriptors)
    sl.save(filled(1), tmp_path / name)
    before_first_call(monkeypatch, loading._Loader, step, lambda: sl.save(filled(2), tmp_path / name))
    assert loaded(tmp_path / name) == (2 if (name, step) == ("folder", "_plan") else 1)


def shared_folder():
    box = [tempfile.mkdtemp() if sl.rank() == 0 else None]
    dist.broadcast_object_list(box)
    return box[0]


@two
def test_ranks_with_no_shared_disk_all_refuse_and_keep_what_they_had():
    alone = sl.Mesh(2, simulate=True)
    for name in NAMES:
        for background in (False, True):
            with tempfile.TemporaryDirectory() as own:
                sl.save(filled(sl.rank(), alone), path := f"{own}/{name}")
                before = sorted(os.walk(own))
                with pytest.raises(sl.ShardingError, match="rank 1 wrote .* shared file system"):
                    sl.save(filled(5, sl.Mesh(2)), path, background=background).result()
                assert loaded(path, alone) == sl.rank() and sorted(os.walk(own)) == before
                with pytest.raises(sl.ShardingError, match="different checkpoints"):
                    loaded(path, sl.Mesh(2))


@two
def test_ranks_that_open_different_saves_start_again():
    folder, alone = shared_folder(), sl.Mesh(2, simulate=True)
    for name in NAMES:
        sl.save(filled(1, sl.Mesh(2)), path := f"{folder}/{name}")
        with pytest.MonkeyPatch.context() as patch:
            if sl.rank() == 0:
                before_first_call(patch, loading._Loader, "_check_unused", dist.barrier)
            else:
                save = lambda path=path: (dist.barrier(), sl.save(filled(2, alone), path))  # noqa: E731
                before_first_call(patch, sources, "open_checkpoint", save)
            assert loaded(path, sl.Mesh(2)) == 2
    dist.barrier()
    shutil.rmtree(folder, ignore_errors=True)


@two
def test_processes_that_save_and_load_at_once_see_whole_saves():
    folder, alone = shared_folder(), sl.Mesh(2, simulate=True)
    for name in NAMES:
        for _ in range(40):
            dist.barrier()
            sl.save(filled(sl.rank(), alone), f"{folder}/{name}")
            assert loaded(f"{folder}/{name}", alone) in (0, 1)
    dist.barrier()
    shutil.rmtree(folder, ignore_errors=True)


@two
def test_ranks_that_share_a_block_give_it_one_checksum():
    folder, x = shared_folder(), {"rows": numbered((301, 1100)), "line": numbered((70001,)), "one": numbered((1, 3))}
    sl.save(
        {key: sl.shard(v, "S0" + "R" * (v.ndim - 1), sl.Mesh(2)) for key, v in x.items()}, f"{folder}/x.safetensors"
    )
    sl.load(state := {key: torch.zeros_like(v) for key, v in x.items()}, folder)
    exact((state, safetensors.torch.load_file(f"{folder}/x.safetensors")), (x, x))
    dist.barrier()
    shutil.rmtree(folder, ignore_errors=True)


def save_with_index(folder, value):
    for key in "abc":
        safetensors.torch.save_file({key: torch.full((8, 4), float(value))}, folder / f"model-{key}.safetensors")
    index = {"weight_map": {key: f"model-{key}.safetensors" for key in "abc"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def make_older(folder):
    for file in folder.iterdir():
        os.utime(file, (0, file.stat().st_mtime - 60))


WRITERS = {
    ".metadata": lambda folder, value: sl.save(filled(value), folder),
    "model.safetensors": lambda folder, value: sl.save(filled(value), folder / "model.safetensors"),
    "model.safetensors.index.json": save_with_index,
    "tuned.safetensors": lambda folder, value: sl.save(filled(value), folder / "tuned.safetensors"),
}


@pytest.mark.parametrize(("old", "new"), [(old, new) for old in WRITERS for new in WRITERS if old != new])
def test_an_old_checkpoint_in_a_folder_never_hides_a_new_one_in_silence(old, new, tmp_path):
    WRITERS[old](tmp_path, 1)
    make_older(tmp_path)
    WRITERS[new](tmp_path, 2)
    assert (loaded(tmp_path / old), loaded(tmp_path / new)) == (1, 2)
    order = list(WRITERS)
    if order.index(new) < order.index(old) and (old, new) != ("tuned.safetensors", "model.safetensors"):
        assert loaded(tmp_path) == 2
    elif old == ".metadata":
        with pytest.warns(UserWarning, match=f"more recent {new}"):
            assert loaded(tmp_path) == 1
    else:
        with pytest.raises(sl.ShardingError, match="name the one to load"):
            loaded(tmp_path)


def test_an_export_with_other_keys_does_not_stop_a_folder_from_loading(tmp_path):
    sl.save(filled(1), tmp_path)
    sl.save({"weight": torch.ones(2)}, tmp_path / "model.safetensors")
    assert loaded(tmp_path) == 1


def test_200_bit_flips_in_a_safetensors_file_are_refused(tmp_path):
    sl.save(filled(1), path := tmp_path / "x.safetensors")
    chance, intact, state = random.Random(0), path.read_bytes(), filled(0)
    for _ in range(200):
        data = bytearray(intact)
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        path.write_bytes(data)
        with pytest.raises(sl.ShardingError, match="x.safetensors"):
            sl.load(state, path)
    exact(state, filled(0))


@given(testing.layouts(factored=True), st.data())
def test_blocks_of_any_layout_are_checked(tmp_path, layout, data):
    x, path = numbered(layout.shape, layout.dtype), tmp_path / "x.safetensors"
    state = {"x": sl.zeros(x.shape, layout.spec, layout.mesh, dtype=x.dtype)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(safetensors_files, "BLOCK_BYTES", 50)
        patch.setattr(safetensors_files, "PAGE_BYTES", 12)
        sl.save({"x": sl.shard(x, layout.spec, layout.mesh)}, path)
        sl.load(state, path)
        exact(state["x"], x)
        if x.numel():
            damaged = bytearray(path.read_bytes())
            damaged[-data.draw(st.integers(1, x.nbytes))] ^= 1
            path.write_bytes(damaged)
            with pytest.raises(sl.ShardingError, match='at "x": its checksum does not match'):
                sl.load(state, path)


@pytest.mark.parametrize(("offsets", "shape"), [((128, 0), (64, 4096)), ((0, 1024), (256, 1024))])
def test_a_rank_checks_only_its_own_rows_or_columns(offsets, shape, tmp_path, monkeypatch):
    sl.save({"x": torch.ones(256, 4096)}, path := tmp_path / "x.safetensors")
    checked, crc32 = [], zlib.crc32
    with safetensors_files.SafetensorsReader(path) as reader:
        monkeypatch.setattr(zlib, "crc32", lambda data: checked.append(data.nbytes) or crc32(data))
        reader.verify("x", offsets, shape)
    assert sum(checked) == 256 * 4096


def test_the_library_can_copy_a_file_with_its_checksums(tmp_path):
    sl.save(state := {"z": numbered((3,)), "a": numbered((2, 2))}, path := tmp_path / "x.safetensors")
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    safetensors.torch.save_file(state, path, metadata)
    sl.load(found := {"z": torch.zeros(3), "a": torch.zeros(2, 2)}, path)
    exact(found, state)


@both_formats
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (torch.float8_e4m3fn, "weight_scale_inv"),
        (torch.float8_e5m2, "scale_weight"),
        (torch.int8, "weight_scale"),
        (torch.int8, "SCB"),
        (torch.uint8, "weight.absmax"),
        (torch.int32, "scales"),
    ],
)
def test_a_quantized_weight_loads_only_with_its_scale(dtype, scale, name, tmp_path):
    saved = {"0.weight": torch.full((4, 4), 112).to(dtype), f"0.{scale}": torch.tensor(0.07 / 112)}
    sl.save(saved, tmp_path / name)
    model = sl.shard_module(torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False)), {"*": "S0S1"}, MESH)
    with pytest.raises(sl.ShardingError, match=f"quantized.*0.{scale}"):
        sl.load(model, tmp_path / name)
    sl.load(state := {key: torch.zeros(x.shape) for key, x in saved.items()}, tmp_path / name)
    exact(state, {key: x.float() for key, x in saved.items()})


def test_a_scale_of_something_else_is_no_obstacle(tmp_path):
    saved = {"a": torch.ones(2, 2).to(torch.float8_e4m3fn), "random": torch.get_rng_state(), "b": torch.ones(1)}
    sl.save(saved | {"b_scale": torch.ones(1), "random_cuda": torch.get_rng_state()}, tmp_path)
    sl.load(state := {"a": torch.zeros(2, 2), "random": torch.Generator()}, tmp_path)
    exact(state["a"], torch.ones(2, 2))
