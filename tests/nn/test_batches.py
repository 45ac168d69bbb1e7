"""`shard_batch` and `DataLoader`, against one process's padding and order."""

import dataclasses
import itertools
import random
import tempfile
from collections import namedtuple

import numpy as np
import pytest
import torch
import transformers
from conftest import LONG
from helpers import exact, numbered
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import shardlang as sl
from shardlang.runtime.job import transport_for

MESH = sl.Mesh((2, 2), ("dp", "tp"))


def joined(batches, spec, mesh, **options):
    """`shard_batch` of a list by position, on a simulated mesh or a real one."""
    own = transport_for(mesh).positions(mesh)
    return sl.shard_batch(batches if len(own) == mesh.size else batches[own[0]], spec, mesh, **options)


def rows_on(count, length, start):
    ids = numbered((count, length), torch.int64) + start
    return {"input_ids": ids, "labels": ids, "weight": ids.sum(1).float()}


def check_ragged(mesh, row_axes, rest, sizes, use_none):
    """`sizes` has a count of rows and a length for each data coordinate."""
    parts = [rows_on(*size, 20 * i) for i, size in enumerate(sizes)]
    grid = [mesh.shape[axis] for axis in row_axes]
    places = [
        np.ravel_multi_index([mesh.coords(p)[a] for a in row_axes], grid) if grid else 0 for p in range(mesh.size)
    ]
    own = [None if use_none and not sizes[place][0] else parts[place] for place in places]
    first = "S" + "".join(map(str, row_axes)) if row_axes else "R"
    batch = joined(own, first + rest, mesh, pad={"input_ids": 7})
    if not any(own):
        assert batch is None
        return
    longest = max(part["labels"].shape[1] for part in own if part)
    for key, fill in {"input_ids": 7, "labels": -100}.items():
        padded = [nn.functional.pad(p[key], (0, longest - p[key].shape[1]), value=fill) for p in parts if len(p[key])]
        exact(batch[key], torch.cat(padded) if padded else torch.zeros(0, longest, dtype=torch.int64))
        assert batch[key].sharding == sl.Layout(batch[key].shape, first + rest, mesh, torch.int64)
    exact(batch["weight"], torch.cat([part["weight"] for part in parts]))


@settings(max_examples=500 if LONG else 25)
@given(
    st.sampled_from([((0,), "R"), ((1,), "S0"), ((0,), "S1"), ((0, 1), "..."), ((1, 0), "R"), ((), "S1")]),
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 5)), min_size=6, max_size=6),
    st.booleans(),
)
def test_rows_of_any_count_and_length_are_joined_in_order(split, sizes, use_none):
    mesh = sl.Mesh((3, 2))
    check_ragged(mesh, *split, sizes[: mesh.count(split[0])], use_none)


def test_rows_travel_only_to_the_rank_that_lacks_them():
    for counts, moved in [((3, 3), 0), ((3, 2), 0), ((1, 0), 0), ((5, 1), 2)]:
        with sl.record() as graph:
            sl.shard_batch([torch.ones(count, 4) for count in counts for _ in "ab"], "S{dp}R", MESH)
        assert graph.received == (0, 0, 16 * moved, 16 * moved)
    with sl.record() as graph:
        sl.shard_batch([torch.ones(3, 4)] * 4, "S{dp}S{tp}", MESH)
    assert not any(graph.received)


@dataclasses.dataclass
class Sample:
    pixels: torch.Tensor
    texts: list


def test_containers_keep_their_types_and_other_leaves():
    Pair = namedtuple("Pair", "x y")

    def own(count, size):
        encoding = transformers.BatchEncoding({"labels": torch.ones(count, size, dtype=torch.int64), "flag": True})
        sample = Sample(torch.ones(count, 3, size, size), ["text"] * count)
        return [encoding, Pair(np.ones(count, np.float32), sample), torch.tensor(0.5)]

    encoding, pair, scalar = sl.shard_batch([own(2, 1), None, own(1, 2)], "S0R", sl.Mesh(3))
    assert isinstance(encoding, transformers.BatchEncoding) and encoding["flag"] is True
    assert encoding.labels.tolist() == [[1, -100], [1, -100], [1, 1]]
    assert pair.x.tolist() == [1, 1, 1] and scalar.item() == 0.5
    assert str(pair.y.pixels.spec) == "S0RRR" and pair.y.pixels.sum().item() == 2 * 3 + 3 * 4
    assert pair.y.texts == [["text"] * 2, [], ["text"]]


def test_a_tree_of_specs_and_empty_tensors_of_any_dtype():
    table = torch.ones(5)
    full = {"ids": torch.ones(2, 3, dtype=torch.int32), "table": table, "kept": table}
    specs = {"ids": "S0R", "table": "R", "kept": None}
    batch = sl.shard_batch([full | {"ids": torch.tensor([])}, full], specs, sl.Mesh(2))
    exact([batch["ids"], batch["table"]], [full["ids"], table])
    assert batch["kept"] is table


def test_a_write_to_one_tensor_reaches_no_other():
    own = rows_on(2, 3, 0)
    batch = sl.shard_batch([own] * 4, "S0R", MESH)
    batch["labels"].zero_()
    assert batch["input_ids"].min().item() == own["input_ids"].min().item() == 1


def test_each_rank_gets_the_gradient_of_its_rows():
    x, y = torch.ones(3, 1, requires_grad=True), torch.ones(1, 2, requires_grad=True)
    weights = numbered((4, 2))
    (sl.shard_batch([x, x, None, None, y, y], "S0R", sl.Mesh((3, 2))) * weights).sum().backward()
    exact([x.grad, y.grad], [weights[:3, :1], weights[3:]])


def check_mistakes(mesh):
    a, b = rows_on(2, 3, 0), rows_on(2, 3, 1)
    small = {"labels": torch.ones(1, 2, dtype=torch.uint8)}
    for message, batches, options in [
        (r"(?s)batch\['input_ids'\] must be the same.*rank 2.*rank 3.*axis tp", [a, a, a, b], {}),
        ("(?s)must be the same.*no rows", [a, None, a, a], {}),
        ("no rows to be joined by", [{"x": torch.tensor(i // 2)} for i in range(4)], {}),
        ("different tensors", [a, a, small, small], {}),
        ("differs between ranks in its dtype", [a, a] + [a | {"weight": torch.ones(2, 1)}] * 2, {}),
        ("(?s)rank 3: .*return_tensors", [a, a, a, {"input_ids": [[1, 2]]}], {}),
        ("cannot be padded with -100", [small] * 2 + [{"labels": small["labels"][:, :1]}] * 2, {}),
        ("cannot be padded with None", [a, a] + [rows_on(1, 1, 0)] * 2, {"pad": {"input_ids": None}}),
        ('did you mean "input_ids"', [a] * 4, {"pad": {"input_id": 1}}),
    ]:
        with pytest.raises(sl.ShardingError, match=message):
            joined(batches, "S{dp}R", mesh, **options)


def test_mistakes_are_refused():
    check_mistakes(MESH)
    for message, batch, spec in [
        ("takes a list of 4", {"x": torch.ones(2)}, "S0"),
        ("no pending", [torch.ones(2)] * 4, "R+P0"),
        ("sharded already", [sl.ones((2,), "R", MESH)] * 4, "S0"),
        (r"no entry for batch\['x'\]", [{"x": torch.ones(2)}] * 4, {"y": "S0"}),
    ]:
        with pytest.raises(sl.ShardingError, match=message):
            sl.shard_batch(batch, spec, MESH)


class Noisy(torch.utils.data.Dataset):
    """Rows that start with their own number. It draws from every global generator, and notes what is read."""

    def __init__(self, count):
        self.count, self.read = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.read.append(index)
        noise = torch.rand(1 + index % 3, device="cpu") + random.random() + np.random.rand()
        return torch.cat([torch.tensor([float(index)], device="cpu"), noise])


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (torch.tensor([float(i)], device="cpu") for i in random.sample(range(11), 11))


def loader_of(dataset, mesh, batch_size=5, **options):
    shuffle = not isinstance(dataset, Stream)
    options = {"batch_size": batch_size, "shuffle": shuffle, "collate_fn": padded} | options
    return sl.DataLoader(dataset, "S0R", mesh, **options)


def padded(rows):
    return pad_sequence(rows, batch_first=True)


def numbers_in(loader):
    return [batch[:, 0].int().tolist() for batch in loader]


def check_resuming(dataset, before, after, folder):
    whole = loader_of(dataset, sl.Mesh(1, simulate=True))
    epochs = [numbers_in(whole) for _ in range(3)]
    assert [list(map(len, epoch)) for epoch in epochs] == [[5, 5, 1]] * 3 and epochs[0] != epochs[1]
    assert all(sorted(number for batch in epoch for number in batch) == list(range(11)) for epoch in epochs)
    for stop in (1, 3):
        loader, resumed = loader_of(dataset, before), loader_of(dataset, after)
        seen = numbers_in(loader)
        seen += numbers_in(batch for _, batch in zip(range(stop), loader, strict=False))
        sl.save({"loader": loader}, folder)
        sl.load({"loader": resumed}, folder)
        for _ in range(resumed.epoch, 3):
            seen += numbers_in(resumed)
        assert seen == [batch for epoch in epochs for batch in epoch]


@pytest.mark.parametrize("dataset", [Noisy(11), Stream()], ids=["indexed", "stream"])
def test_a_loader_gives_each_row_once_and_resumes_on_another_mesh(dataset, tmp_path):
    check_resuming(dataset, MESH, sl.Mesh(3), tmp_path)


def test_a_loader_resumes_with_another_batch_size_but_not_another_dataset():
    loader, resumed = loader_of(Noisy(11), MESH), loader_of(Noisy(11), MESH, batch_size=4, drop_last=True)
    order = [number for batch in numbers_in(loader_of(Noisy(11), MESH)) for number in batch]
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert numbers_in(resumed) == [order[5:9]] and len(resumed) == len(numbers_in(resumed)) == 2
    with pytest.raises(sl.ShardingError, match="rows=11, and now has rows=12"):
        loader_of(Noisy(12), MESH).load_state_dict(loader.state_dict())


def test_a_pass_that_took_every_batch_has_ended():
    counted, looped = loader_of(Noisy(11), MESH), loader_of(Noisy(11), MESH)
    for _ in range(2):
        assert numbers_in(itertools.islice(counted, len(counted))) == numbers_in(looped)


def test_a_loader_leaves_the_generators_alone_and_workers_change_nothing():
    state = torch.get_rng_state()
    batches = list(loader_of(Noisy(7), MESH))
    assert torch.equal(state, torch.get_rng_state())
    assert len(set(torch.cat([batch[:, 1] for batch in batches]).tolist())) == 7
    exact(list(loader_of(Noisy(7), MESH, num_workers=1)), batches)


def on_real_ranks():
    for mesh in (MESH, sl.Mesh((2, 2), ranks=[2, 0, 3, 1])):
        check_ragged(mesh, (0,), "S1", [(1, 5), (4, 2)], use_none=False)
        check_ragged(mesh, (1, 0), "R", [(0, 0), (3, 2), (0, 0), (2, 4)], use_none=True)
    check_ragged(MESH, (0,), "R", [(0, 0)] * 2, use_none=True)
    check_mistakes(MESH)

    dataset = Noisy(11)
    random.seed(sl.rank())
    batches = list(loader_of(dataset, MESH))
    assert dataset.read == [int(number) for batch in batches for number in batch.local[:, 0]]
    exact(batches, list(loader_of(dataset, sl.Mesh((2, 2), simulate=True))))
    with pytest.raises(sl.ShardingError, match="loaders differ"):
        next(iter(loader_of(dataset, MESH, seed=sl.rank())))
    with tempfile.TemporaryDirectory() as own:
        folder = transport_for(MESH).broadcast(MESH, "a folder", own)
        for dataset in (Noisy(11), Stream()):
            check_resuming(dataset, MESH, sl.Mesh(4), folder)

    model = sl.shard_module(nn.Linear(3, 2), {}, MESH, source=0)
    with pytest.raises(sl.ShardingError, match="(?s)DistributedDataParallel cannot wrap.*shard_batch"):
        nn.parallel.DistributedDataParallel(model)
    if model.weight.device.type != "away":  # its backend is written in Python, and passes by dispatch
        with pytest.raises(sl.ShardingError, match="Use unshard"):
            torch.distributed.all_reduce(model.weight.sum())
    with pytest.raises(sl.ShardingError, match="shard_batch"):
        sl.shard(torch.full((4, 13), sl.rank()), "S0R", MESH)
