"""Makes transformers walk its sets of names in one order on every rank.

Models with several kinds of layer make their masks and rotary tables in `for kind in set(config.layer_types)`. Each
process hashes strings in its own way, so the ranks would take the collectives of that loop in different orders.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import masking_utils

from shardlang import _torch

_MODELS = "transformers.models."


class SortedSet(set):
    """A set that gives its items in order, if they are all strings."""

    @_torch.outside_the_package  # Dynamo must still trace the models that are not sharded
    def __iter__(self) -> Iterator[Any]:
        items = list(set.__iter__(self))
        return iter(sorted(items) if all(isinstance(item, str) for item in items) else items)


def sort_sets(model: nn.Module) -> None:
    """In the files of `model`'s classes, `set` becomes `SortedSet`, and so do the sets that its modules have made."""
    for module in model.modules():
        files = [kind.__module__ for kind in type(module).__mro__ if kind.__module__.startswith(_MODELS)]
        if not files:
            continue
        for file in [masking_utils.__name__, *files]:
            vars(sys.modules[file]).setdefault("set", SortedSet)
        own = {name: x for name, x in vars(module).items() if type(x) is set and not name.startswith("_")}
        vars(module).update({name: SortedSet(x) for name, x in own.items()})
