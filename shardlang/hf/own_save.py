"""A sharded model's own `save_pretrained`. Scripts often call it on the first rank alone, which must not hang."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from shardlang.checkpoint.coordinator import coordinator_of, ranks_holding
from shardlang.core.errors import ShardingError
from shardlang.hf import adapters
from shardlang.hf.saving import refuse_other_targets, save_pretrained, write_folder
from shardlang.runtime import environment, job
from shardlang.runtime.collective_log import format_ranks
from shardlang.runtime.store import missing_ranks, poll
from shardlang.tensor.sharded import ShardedTensor

PATIENCE_SECONDS = 20.0  # how long the first rank waits for the others to call it too
_OPTIONS = ("state_dict", "max_shard_size", "variant", "save_original_format")


def save_as_method(
    model: Any, original: Callable[..., Any], folder: str | os.PathLike[str], options: dict[str, Any]
) -> Any:
    """`original` is the library's method, bound to `model`."""
    given = options.get("state_dict")
    if given is not None and not any(isinstance(x, ShardedTensor) for x in given.values()):
        return original(folder, **options)
    refuse_other_targets(options)
    state = model.state_dict() if given is None else given
    is_main, ranks = options.pop("is_main_process", True), ranks_holding(state.values())
    if adapters.has_adapters(model):
        options.pop("state_dict", None)
        saved = {key: state[key] for key in adapters.saved_keys(model, state, options)}
        if _on_every_rank(saved.values(), ranks):
            if is_main:
                _save_adapters_alone(model, Path(folder), _local(saved), options)
            return None
        options["state_dict"] = state
    elif len(ranks) > 1 and 0 in ranks and _on_every_rank(state.values(), ranks):
        return original(folder, is_main_process=is_main, **options | {"state_dict": _local(state)})
    else:
        options = {key: value for key, value in options.items() if key in _OPTIONS}
    _require_all(ranks)
    return save_pretrained(model, folder, **options)


def _on_every_rank(values: Iterable[Any], ranks: Sequence[int]) -> bool:
    """Whether any one of the ranks could save these without the others."""
    sharded = [x for x in values if isinstance(x, ShardedTensor)]
    return all(x.sharding.replicated and set(ranks) <= set(x.mesh.ranks) for x in sharded)


def _local(state: dict[str, Any]) -> dict[str, Any]:
    return {key: x.local if isinstance(x, ShardedTensor) else x for key, x in state.items()}


def _save_adapters_alone(model: Any, folder: Path, state: dict[str, Any], options: dict[str, Any]) -> None:
    """Any number of ranks may do this at once: each replaces whole files with equal ones."""
    alone = coordinator_of([job.rank()], "save adapters")
    with torch.no_grad():
        write_folder(folder, alone, lambda draft: adapters.write(model, draft, state, options))


def _require_all(ranks: Sequence[int]) -> None:
    """Raise unless all `ranks` come here. It is no collective, so the job stays in step if they do not."""
    own = job.rank()
    if len(ranks) == 1 or own not in ranks:
        return
    store, name = job.current().store, f"save_pretrained/{zlib.crc32(repr(ranks).encode())}"
    number = int(store.read(name) or 0)
    present, verdict = f"{name}/{number}/present", f"{name}/{number}/verdict"
    store.append(present, f"{own} ")
    # The first rank is often late, as it logs and evaluates, so the others wait for as long as in any collective.
    limit = min(PATIENCE_SECONDS, environment.timeout()) if own == ranks[0] else environment.timeout()

    def decide(waited: float) -> None:
        if own != ranks[0] and waited <= limit:
            return
        absent = missing_ranks(store, present, ranks)
        if not absent or waited > limit:
            store.write(name, str(number + 1))
            store.write_first(verdict, format_ranks(absent) if absent else "none")

    if (absent := poll(lambda: store.read(verdict), decide)) != "none":
        raise ShardingError(
            f"every rank must call save_pretrained, as each holds a part of the weights, and {absent} did not within "
            f'{limit:g} s.\n  Remove the "if rank == 0" around it. If ranks can be that late, call '
            "shardlang.hf.save_pretrained(model, folder) on all of them, which waits longer."
        )
