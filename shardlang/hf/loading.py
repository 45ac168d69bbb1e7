"""`from_pretrained`: build the model without data, tie and shard it, read each shard, and initialise the rest."""

from __future__ import annotations

import math
import operator
import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from transformers.core_model_loading import build_glob_alternation
from transformers.utils import logging
from transformers.utils.loading_report import LoadStateDictInfo

from shardlang import recipes
from shardlang.checkpoint.conversions import ConvertedReader
from shardlang.checkpoint.coordinator import Coordinator, coordinator_of
from shardlang.checkpoint.loading import load_from, materialize
from shardlang.checkpoint.saving import BACKGROUND_SAVES
from shardlang.checkpoint.storage import Box, Progress
from shardlang.core.errors import ShardingError
from shardlang.core.mesh import Mesh
from shardlang.core.spec import Spec
from shardlang.core.text import some_of
from shardlang.hf import unloaded, weights
from shardlang.hf.seeds import first_ranks_random_numbers
from shardlang.nn.modules import axis_numbers, named_tensors, shard_module
from shardlang.recipes import Axis
from shardlang.runtime import job
from shardlang.runtime.distributed import Distributed

COMPARED_BYTES = 16 << 20  # of two stored tensors at a time


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    mesh: Mesh,
    *,
    tensor: Axis = None,
    fully_sharded: Axis = None,
    experts: Axis = None,
    specs: Mapping[str, Spec | str] | None = None,
    cls: Any = None,
    compute_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    is_trainable: bool = False,
    **kwargs: Any,
) -> Any:
    """A transformers model, sharded on `mesh` and in eval mode. Every rank calls it, and reads only its own slices.

    `tensor`, `fully_sharded` and `experts` are the mesh axes of `recipes.specs_for`; or else give `specs`, as to
    `shard_module`. `cls` defaults to `AutoModelForCausalLM`, and `kwargs` are those of its `from_pretrained`.
    Weights that the files lack, such as a new head, are initialised by the model, and named in a warning.
    A PEFT adapter's folder gives a `PeftModel`, whose adapter is frozen unless `is_trainable`.
    """
    is_real = isinstance(job.transport_for(mesh), Distributed)
    if specs is not None and (tensor is not None or experts is not None):
        raise ShardingError("give either specs, or the tensor and experts axes from which they are made")
    for option, axes in {"tensor": tensor, "fully_sharded": fully_sharded, "experts": experts}.items():
        axis_numbers(() if axes is None else axes, mesh, option)
    BACKGROUND_SAVES.wait()
    wants_info = kwargs.pop("output_loading_info", False)
    ranks = coordinator_of(sorted(mesh.ranks) if is_real else [job.rank()], f"load a pretrained model on {mesh!r}")
    found = ranks.on_each("build", lambda: unloaded.build(name_or_folder, cls, kwargs))
    model, path = found.model, weights.folder_of(found)
    with ranks.on_each("open", lambda: weights.open_weights(found)) as reader, torch.no_grad():
        info = _compare_keys(model, reader, found.settings.ignore_mismatched_sizes, str(name_or_folder))
        _keep_in_float32(model, found.settings.dtype_plan)
        names = _tie(model, reader, info, mesh, ranks)
        if specs is None:
            specs = recipes.specs_for(model, tensor, fully_sharded, experts)
        shard_module(
            model, specs, mesh, fully_sharded=fully_sharded, compute_dtype=compute_dtype, reduce_dtype=reduce_dtype
        )
        materialize(model)
        state = model.state_dict(keep_vars=True)
        load_from({name: state[name] for name in names}, path, lambda _: reader, progress=_ProgressBar)
        loaded = [state[name] for name in names]
        _initialise_the_rest(model, loaded, mesh)
    for x in loaded:  # transformers makes each weight that it reads trainable, even one that the model had frozen
        if isinstance(x, torch.nn.Parameter):
            x.requires_grad_(x.is_floating_point())
    if reader.conversions:  # `save_pretrained` reverses those that were used, or else the model's usual ones
        model._weight_conversions = [conversion for conversion in reader.conversions if conversion.was_used()]
    model._adjust_missing_and_unexpected_keys(info)
    if found.adapter is not None:
        info.missing_keys -= found.adapter.shapes.keys()
    _report(model, info, str(name_or_folder))
    if found.adapter is not None:
        model = found.adapter.added_to(model, is_trainable)
    return (model, info.to_dict()) if wants_info else model


def _compare_keys(model: Any, reader: ConvertedReader, ignore_mismatched: bool, name: str) -> Any:
    shapes = {key: x.shape for key, x in model.state_dict().items() if isinstance(x, torch.Tensor)}
    stored = {key: reader.tensors[key].shape for key in shapes.keys() & reader.tensors.keys()}
    mismatched = {(key, shape, shapes[key]) for key, shape in stored.items() if shape != shapes[key]}
    if mismatched and not ignore_mismatched:
        key, theirs, ours = min(mismatched)
        raise ShardingError(
            f'"{key}" has shape {tuple(theirs)} in "{name}", and {tuple(ours)} in this {type(model).__name__}.\n'
            "  Check the configuration, or pass ignore_mismatched_sizes=True to initialise such weights anew."
        )
    if shapes and not stored:
        raise ShardingError(
            f'"{name}" has none of the weights of {type(model).__name__}: its keys are like {some_of(reader.unused)}, '
            f"and the model's like {some_of(list(shapes))}. Pass the cls that it was saved from, or a key_mapping."
        )
    return LoadStateDictInfo(
        missing_keys=set(shapes.keys() - stored.keys()),
        unexpected_keys=set(reader.tensors.keys() - shapes.keys()),
        mismatched_keys=mismatched,
        error_msgs=[],
        conversion_errors={},
        skipped_pp_keys=set(),
    )


def _keep_in_float32(model: Any, dtypes: Mapping[str, torch.dtype]) -> None:
    """`dtypes` has patterns for the weights that the model wants wider than the rest."""
    if dtypes:
        pattern, globs, _ = build_glob_alternation(list(dtypes))
        for name, x in model.state_dict(keep_vars=True).items():
            if (match := pattern.search(name)) and x.is_floating_point():
                x.data = x.data.to(dtypes[globs[match.lastgroup]])


def _tie(model: Any, reader: ConvertedReader, info: Any, mesh: Mesh, ranks: Coordinator) -> list[str]:
    """Tie what the model ties, unless the files hold two different values. Returns one key for each tensor to read."""
    absent, ties = info.missing_and_mismatched(), model.all_tied_weights_keys
    first_stored = {source: source for source in ties.values() if source not in absent}
    stored_twice = {}
    for target, source in ties.items():
        if target not in absent and first_stored.setdefault(source, target) != target:
            stored_twice[target] = first_stored[source]
    if stored_twice:
        share = (ranks.ranks.index(ranks.rank) if ranks.rank in ranks.ranks else 0), len(ranks.ranks)
        own = ranks.on_each("compare", lambda: [a for a, b in stored_twice.items() if _differ(reader, a, b, *share)])
        for target in sorted(set(job.transport_for(mesh).reduce(mesh, "tied weights that differ", own, operator.add))):
            del ties[target]
            warnings.warn(
                f'"{target}" and "{stored_twice[target]}" are stored with different values, so they are not tied',
                stacklevel=3,
            )
    model.tie_weights(recompute_mapping=False)
    state = model.state_dict(keep_vars=True)
    present = {id(x): key for key, x in state.items() if isinstance(x, torch.Tensor) and key not in absent}
    info.missing_keys = {key for key in info.missing_keys if id(state[key]) not in present}
    return list(present.values())


def _differ(reader: ConvertedReader, first: str, second: str, turn: int, turns: int) -> bool:
    """Whether two stored tensors differ in this rank's share of their rows."""
    a, b = reader.tensors[first], reader.tensors[second]
    if a.shape != b.shape or not a.numel():
        return a.shape != b.shape
    rows, dtype = math.prod(a.shape[:1]), torch.promote_types(a.dtype, b.dtype)
    start, stop = rows * turn // turns, rows * (turn + 1) // turns
    step = max(1, min(COMPARED_BYTES * rows // a.nbytes, rows // 8))
    for row in range(start, stop, step):
        offsets, shape = (row, *[0] * a.ndim)[: a.ndim], (min(step, stop - row), *a.shape[1:])[: a.ndim]
        boxes = [Box(offsets, torch.empty(shape, dtype=dtype, device="cpu")) for _ in range(2)]
        reader.read(first, boxes[0])
        reader.read(second, boxes[1])
        if not torch.equal(boxes[0].data, boxes[1].data):
            return True
    return False


def _initialise_the_rest(model: Any, loaded: list[Any], mesh: Mesh) -> None:
    """The model's own initialisation passes over marked tensors. It also computes buffers such as `inv_freq`."""
    for x in loaded:
        x._is_hf_initialized = True
    for _, x in named_tensors(model):
        if not getattr(x, "_is_hf_initialized", False):
            x.zero_()  # so that the ranks agree on one that the model overlooks
    with first_ranks_random_numbers(mesh):
        model.initialize_weights()


def _report(model: Any, info: Any, name: str) -> None:
    kind = type(model).__name__
    if new := sorted(info.missing_and_mismatched()):
        warnings.warn(
            f'{some_of(new, 8)} of {kind} could not be read from "{name}", and {"are" if new[1:] else "is"} newly '
            "initialized: train the model before using it",
            stacklevel=3,
        )
    if info.unexpected_keys:
        unused = some_of(sorted(info.unexpected_keys))
        warnings.warn(f'{kind} has no place for {unused} in "{name}": not loaded', stacklevel=3)


class _ProgressBar(Progress):
    """transformers' bar, so that its switches for progress bars apply."""

    def __init__(self, title: str, total: int, shown: bool) -> None:
        options = {"desc": "Loading weights", "total": total, "unit": "B", "unit_scale": True}
        self._bar = logging.tqdm(**options) if shown else None

    def advance(self, nbytes: int) -> None:
        if self._bar is not None:
            self._bar.update(nbytes)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
