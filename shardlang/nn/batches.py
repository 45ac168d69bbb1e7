"""`shard_batch`: each rank's own rows become global tensors.

The ranks exchange one report for the whole batch, through the store: the shapes of their tensors, and a number that
shows whether ranks that must give the same rows did. Every refusal follows from the merged report, so all ranks raise
it. Rows travel only if their counts are not those of the standard cut.
"""

from __future__ import annotations

import base64
import difflib
import functools
import json
import numbers
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from shardlang.core.errors import ShardingError, needs_data
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.notation import Part
from shardlang.core.spec import Spec, resolve
from shardlang.nn.batch_trees import Path, is_array, leaves_by_path, path_text, spec_at, with_leaves
from shardlang.runtime import job
from shardlang.runtime.collective_log import format_by_rank
from shardlang.runtime.devices import resolved
from shardlang.runtime.transport import SIMULATED
from shardlang.tensor import checks, observers
from shardlang.tensor.from_shards import from_known_sizes
from shardlang.tensor.history import checksum
from shardlang.tensor.placing import shard
from shardlang.tensor.sharded import ShardedTensor

DEFAULT_PAD = {"labels": -100}  # the label that `cross_entropy` ignores
_WHOLE = (Part(None, ()),)


def shard_batch(batch: Any, spec: Any, mesh: Mesh, *, pad: Mapping[Any, float] | None = None) -> Any:
    """The global batch of which `batch` has this rank's own rows; on a simulated mesh, a list of all ranks' batches.

    `batch` is a tensor or a pytree of them. Rows are joined in order along the mesh axes that split the first
    dimension of `spec`, and ranks that differ only on other axes give the same rows, at their full length. Row counts
    may differ, and a rank with none may pass None. If all do, the result is None. Other sizes may differ too: the
    shorter are padded on the right with `pad[key]`, by default 0, and -100 for "labels".

    One spec serves tensors of any number of dimensions: it is cut short, or filled up with R. It may also be a pytree
    of specs. Leaves that are not tensors or arrays, and those whose spec is None, stay each rank's own.
    """
    transport = checks.transport(mesh)
    if observers.tracing():
        raise needs_data("shard_batch", ": call it outside the traced function")
    if pad is not None and not isinstance(pad, Mapping):
        raise TypeError(f'pad maps keys to values, such as {{"input_ids": 2}}, and is not a {type(pad).__name__}')
    batches = _by_position(batch, mesh)
    given, report = _exchange_reports(batches, spec, mesh)
    with_rows = [position for position, described in report.tensors.items() if described is not None]
    if not with_rows:
        return None
    template = next((batches[position] for position in with_rows if position in batches), None)
    if len(with_rows) < mesh.size:
        template = _without_rows(batches, with_rows[0], mesh)
        batches = {position: batches[position] if position in with_rows else template for position in batches}
        given, report = _exchange_reports(batches, spec, mesh)
        template = template if transport is SIMULATED else next(iter(batches.values()))

    first = next(iter(given.values()))
    columns = _columns(report, mesh)
    shapes = {name: _common_shape(name, column, mesh) for name, column in columns.items()}
    if report.imbalance:
        raise _different_rows(given, mesh)
    _check_pad_keys(pad or {}, [leaf.path for name, leaf in first.items() if len(shapes[name].shape) > 1])
    fills = {name: _fill(first[name].path, pad or {}, shapes[name], columns[name]) for name in columns}

    leaves = _other_leaves(list(batches.values()), {leaf.path for leaf in first.values()})
    for name, column in columns.items():
        own = {position: tensors[name] for position, tensors in given.items()}
        leaves[first[name].path] = _joined(own, column, shapes[name], fills[name], mesh)
    return with_leaves(template, leaves)


def shard_whole_batch(batch: Any, spec: Spec | str, mesh: Mesh) -> Any:
    """As `shard_batch`, of a global batch that every rank has whole. Sharded tensors in it stay as they are."""
    leaves = leaves_by_path(batch)
    paths = [path for path, x in leaves.items() if isinstance(x, torch.Tensor) and not isinstance(x, ShardedTensor)]
    if not paths:
        return batch
    plain = {".".join(map(str, path)): leaves[path] for path in paths}  # by the names that an error will give
    specs = {name: fitted(resolve(spec, mesh), tensor.ndim) for name, tensor in plain.items()}
    return with_leaves(batch, leaves | dict(zip(paths, shard(plain, specs, mesh).values(), strict=True)))


def fitted(spec: Spec, ndim: int) -> Spec:
    """`spec`, cut short or filled up with R, for a tensor of `ndim` dimensions."""
    if spec.pending:
        raise ShardingError(f'a batch has no pending reduction: drop the "+P" from "{spec}"')
    written = [entry for entry in spec.dims if entry is not ...]
    gap = spec.dims.index(...) if ... in spec.dims else len(written)
    written[gap:gap] = [_WHOLE] * (ndim - len(written))
    return Spec(tuple(written[:ndim]))


@functools.lru_cache(maxsize=256)
def rows_of(spec: Spec) -> Spec:
    """The spec that splits rows over the axes that `spec` does, and nothing else."""
    first = fitted(spec, len(spec.dims) + 1).unsized().dims[0]
    return Spec((first, ...))


class _Given(NamedTuple):
    """One tensor of one rank's batch."""

    path: Path
    tensor: torch.Tensor
    spec: Spec  # as the user wrote it, with axes as numbers


class _Description(NamedTuple):
    """What the other ranks learn of it."""

    shape: Sequence[int]
    dtype: str
    device: str
    requires_grad: bool

    @property
    def is_empty(self) -> bool:
        return len(self.shape) > 0 and self.shape[0] == 0


class _Report(NamedTuple):
    tensors: dict[int, dict[str, _Description] | None]  # by position; None for a rank that has no batch
    imbalance: int  # 0 if the ranks that must give the same rows did


def _by_position(batch: Any, mesh: Mesh) -> dict[int, Any]:
    transport = checks.transport(mesh)
    if transport is not SIMULATED:
        if not transport.positions(mesh):
            raise ShardingError(f"rank {job.rank()} is not in {mesh!r}: only a mesh's ranks call shard_batch")
        return {transport.positions(mesh)[0]: batch}
    if not isinstance(batch, list | tuple) or len(batch) != mesh.size:
        found = f"{len(batch)} batches" if isinstance(batch, list | tuple) else f"a {type(batch).__name__}"
        raise ShardingError(
            f"shard_batch got {found}, but {mesh} is simulated, so it takes a list of {mesh.size}, by rank.\n"
            "  For a batch that already has all the rows, use shard. shardlang.DataLoader serves both kinds of mesh."
        )
    return dict(enumerate(batch))


def _tensors_of(batch: Any, specs: Any, mesh: Mesh) -> dict[str, _Given] | None:
    """The tensors to be joined, in an order that is the same on every rank. None if the batch is empty."""
    leaves = leaves_by_path(batch)
    if not any(map(is_array, leaves.values())):
        parts = batch.values() if isinstance(batch, Mapping) else [batch]
        if all(part is None or (isinstance(part, list | tuple) and not part) for part in parts):
            return None
        raise ShardingError(
            f"shard_batch found no tensor in a {type(batch).__name__}.\n"
            '  Collate the rows first, or give the tokenizer return_tensors="pt".'
        )
    found = {}
    for path, leaf in leaves.items():
        if not is_array(leaf) or (spec := spec_at(specs, path)) is None:
            continue
        if isinstance(leaf, ShardedTensor):
            raise ShardingError(f"{path_text(path)} is sharded already: use its reshard, or give it the spec None")
        tensor = torch.from_numpy(leaf.copy()) if isinstance(leaf, np.ndarray) else leaf
        if tensor.layout != torch.strided or tensor.is_nested:
            raise ShardingError(f"{path_text(path)} is not dense: call to_dense() or to_padded_tensor() first")
        found[path_text(path)] = _Given(path, tensor, resolve(spec, mesh))
    return dict(sorted(found.items()))


def _exchange_reports(batches: dict[int, Any], specs: Any, mesh: Mesh) -> tuple[dict[int, Any], _Report]:
    """This process's tensors by position, and what all ranks have."""
    given, reports = {}, []
    for position, batch in batches.items():
        described: Any
        imbalance = 0
        try:
            tensors = given[position] = _tensors_of(batch, specs, mesh)
            described = tensors and {name: _described(leaf.tensor) for name, leaf in tensors.items()}
            if tensors:
                layouts = [_rows_layout(leaf, mesh) for leaf in tensors.values()]
                imbalance = checks.imbalance([_checksum(leaf, mesh) for leaf in tensors.values()], layouts, position)
        except ShardingError as error:
            described = str(error)
        reports.append([{json.dumps(described): [position]}, imbalance])
    own = functools.reduce(_merge_reports, reports)
    groups, imbalance = checks.transport(mesh).reduce(mesh, f"shard_batch as {specs} on {mesh!r}", own, _merge_reports)
    by_position: dict[int, Any] = {}
    for text, positions in sorted(groups.items()):
        described = json.loads(text)
        if isinstance(described, str):
            culprit = "" if len(positions) == mesh.size else f"rank {mesh.ranks[min(positions)]}: "
            raise ShardingError(culprit + described)
        described = described and {name: _Description(*fields) for name, fields in described.items()}
        by_position |= dict.fromkeys(positions, described)
    return given, _Report(dict(sorted(by_position.items())), imbalance)


def _merge_reports(left: list, right: list) -> list:
    """Ranks with equal descriptions share an entry, so that a large job's report stays short."""
    groups = {text: left[0].get(text, []) + right[0].get(text, []) for text in left[0] | right[0]}
    return [groups, left[1] + right[1]]


def _described(tensor: torch.Tensor) -> _Description:
    return _Description(tuple(tensor.shape), str(tensor.dtype), tensor.device.type, tensor.requires_grad)


def _rows_layout(leaf: _Given, mesh: Mesh) -> Layout:
    """A layout whose replicas are the ranks that must give the same data. For a scalar, all must."""
    return Layout((0,), rows_of(leaf.spec) if leaf.tensor.ndim else "R", mesh)


def _checksum(leaf: _Given, mesh: Mesh) -> str:
    if not _rows_layout(leaf, mesh).replica_axes:
        return ""
    if leaf.tensor.ndim and not len(leaf.tensor):
        return "no rows"
    return f"shape {tuple(leaf.tensor.shape)}, {checksum(leaf.tensor)}"


def _without_rows(batches: dict[int, Any], source: int, mesh: Mesh) -> Any:
    """The batch at position `source` with no rows, for the ranks that have none. Every rank gets it."""
    empty = None
    if source in batches:
        leaves = leaves_by_path(batches[source])
        counts = {len(leaf) for leaf in leaves.values() if is_array(leaf) and leaf.ndim}
        for path, leaf in leaves.items():
            if is_array(leaf):
                leaves[path] = torch.as_tensor(leaf[:0] if leaf.ndim else leaf).detach().to("cpu", copy=True)
            elif isinstance(leaf, list | tuple) and len(leaf) in counts:  # such as the text of each row
                leaves[path] = leaf[:0]
        empty = with_leaves(batches[source], leaves)
    transport = checks.transport(mesh)
    if transport is SIMULATED:
        return empty
    text = "" if empty is None else base64.b64encode(cloudpickle.dumps(empty)).decode()
    return pickle.loads(base64.b64decode(transport.reduce(mesh, "the form of a batch", text, max)))


def _columns(report: _Report, mesh: Mesh) -> dict[str, list[_Description]]:
    """For each tensor, its description at every position."""
    tensors = {position: described or {} for position, described in report.tensors.items()}
    if any(described.keys() != tensors[0].keys() for described in tensors.values()):
        names = {mesh.ranks[position]: ", ".join(described) for position, described in tensors.items()}
        raise ShardingError(
            f"the ranks' batches hold different tensors\n{format_by_rank(names)}\n"
            "  Give every rank the same keys. A rank with no rows may pass None."
        )
    return {name: [described[name] for described in tensors.values()] for name in tensors[0]}


def _common_shape(name: str, column: list[_Description], mesh: Mesh) -> _Description:
    """The largest size in each dimension. A tensor with no rows has no say in the dtype or the dimensions."""
    deciding = [own for own in column if not own.is_empty] or column
    first = deciding[0]
    if any((len(own.shape), own.dtype) != (len(first.shape), first.dtype) for own in deciding):
        kinds = {rank: f"{tuple(own.shape)} {own.dtype}" for rank, own in zip(mesh.ranks, column, strict=True)}
        raise ShardingError(
            f"{name} differs between ranks in its dtype or its number of dimensions\n{format_by_rank(kinds)}\n"
            "  Give every rank the same. Only sizes may differ."
        )
    shapes = [own.shape for own in column if len(own.shape) == len(first.shape)]
    largest = tuple(map(max, zip(*shapes, strict=True)))
    return first._replace(shape=largest, requires_grad=any(own.requires_grad for own in column))


def _different_rows(given: dict[int, dict[str, _Given]], mesh: Mesh) -> ShardingError:
    own = {position: [_checksum(leaf, mesh) for leaf in tensors.values()] for position, tensors in given.items()}
    shared = checks.transport(mesh).share(mesh, "the checksums of a batch", lambda: next(iter(own.values())))
    sums = {mesh.positions[rank]: row for rank, row in zip(sorted(mesh.ranks), shared, strict=False)} or own
    for index, (name, leaf) in enumerate(next(iter(given.values())).items()):
        axes = _rows_layout(leaf, mesh).replica_axes
        for position in range(mesh.size):
            group = {mesh.ranks[peer]: sums[peer][index] for peer in mesh.group(position, axes)}
            if len(set(group.values())) == 1:
                continue
            if not leaf.tensor.ndim:
                advice = "It has no rows to be joined by: give it a first dimension, or the spec None."
            else:
                advice = (
                    f'"{leaf.spec}" does not split rows over mesh axis {", ".join(map(mesh.label, axes))}. '
                    "Choose and shuffle rows by a rank's data coordinate, not its rank, as shardlang.DataLoader does."
                )
            return ShardingError(f"{name} must be the same on these ranks\n{format_by_rank(group)}\n  {advice}")
    raise AssertionError("an imbalance has a cause")


def _check_pad_keys(pad: Mapping[Any, float], paths: list[Path]) -> None:
    """`pad` may name keys that this batch lacks, but not one that looks like a slip."""
    keys = {key for path in paths for key in path if isinstance(key, str)}
    for key in pad:
        if isinstance(key, str) and key not in keys:
            for close in difflib.get_close_matches(key, sorted(keys - pad.keys()), n=1, cutoff=0.85):
                raise ShardingError(f'pad names "{key}", which the batch lacks: did you mean "{close}"?')


def _fill(path: Path, pad: Mapping[Any, float], common: _Description, column: list[_Description]) -> float:
    """The value that pads this tensor: that of the innermost key that has one. It is checked only if it is needed."""
    if all(own.is_empty or tuple(own.shape[1:]) == common.shape[1:] for own in column):
        return 0
    values = {**DEFAULT_PAD, **pad}
    value = next((values[key] for key in reversed(path) if key in values), 0)
    dtype = _dtype(common)
    fits = isinstance(value, numbers.Real) and (
        dtype.is_floating_point or dtype.is_complex or torch.tensor(value, device="cpu").to(dtype).item() == value
    )
    if not fits:
        raise ShardingError(
            f"{path_text(path)} cannot be padded with {value!r}, as it is {dtype}.\n"
            f"  Give pad={{{path[-1]!r}: ...}} a number that it can hold, or use another dtype."
        )
    return value


def _dtype(described: _Description) -> torch.dtype:
    return getattr(torch, described.dtype.removeprefix("torch."))


def _other_leaves(batches: list[Any], joined: set[Path]) -> dict[Path, Any]:
    """The leaves that stay each rank's own. A simulated mesh has one value if they are equal, and else a list."""
    by_rank = list(map(leaves_by_path, batches))
    found = {}
    for path in dict.fromkeys(path for leaves in by_rank for path in leaves if path not in joined):
        values = [leaves.get(path) for leaves in by_rank]
        found[path] = values[0] if all(_is_same(value, values[0]) for value in values[1:]) else values
    return found


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first is second or (first.device == second.device and torch.equal(first, second))
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return np.array_equal(first, second)
    return first is second or (first == second) is True


def _joined(
    own: dict[int, _Given], column: list[_Description], common: _Description, fill: float, mesh: Mesh
) -> ShardedTensor:
    device = job.device(mesh)
    if device.type == "cpu" and checks.transport(mesh).device(mesh) is None:  # nothing names one: the data stays
        held = [leaf.tensor.device for leaf in own.values() if leaf.tensor.device.type == common.device]
        device = held[0] if held else resolved(torch.device(common.device))
    ndim, spec = len(common.shape), next(iter(own.values())).spec
    sizes = {position: (*other.shape[:1], *common.shape[1:]) if ndim else () for position, other in enumerate(column)}
    copies: dict[int, torch.Tensor] = {}  # a tensor that stands for several replicas gets its gradient once
    for position, leaf in own.items():
        if id(leaf.tensor) in copies:
            continue
        # Always a copy, so that a write to `labels` never reaches `input_ids`, whichever ranks needed padding.
        padded = torch.full(sizes[position], fill, dtype=_dtype(common), device=device)
        if not column[position].is_empty:
            padded[tuple(map(slice, leaf.tensor.shape))].copy_(leaf.tensor, non_blocking=leaf.tensor.is_pinned())
        if common.requires_grad and not padded.requires_grad:  # every rank must take part in the backward pass
            padded.requires_grad_()
        copies[id(leaf.tensor)] = padded
    shards = [copies[id(leaf.tensor)] for leaf in own.values()]
    rows = from_known_sizes(shards, sizes, fitted(rows_of(spec), ndim), mesh)
    target = fitted(spec, ndim)
    return rows if Layout(rows.shape, target, mesh, rows.dtype) == rows.sharding else rows.reshard(target)
