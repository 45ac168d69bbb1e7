"""Which gradients inside per-shard code are known to be equal on several ranks.

The transpose of `psum` is a `psum`. If all ranks of the group hold the same gradient, that is a multiplication, and
sends nothing. This is what gives a tensor-parallel layer Megatron's bytes.

The gradient of a replicated result is equal on its replicas. It stays so through a backward node of PyTorch's own that
has saved no data, as those of sums and views have. A *proof* is a hash of that path. Ranks may have run different code,
so they compare their proofs before they rely on them. Gradients are known by identity: one that a hook has replaced, or
that autograd has added to another, has no proof.
"""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from shardlang import _torch


class Proof(NamedTuple):
    axes: tuple[int, ...]  # along which the gradient is equal
    path: int


class Replication:
    """What one rank knows, in one backward pass."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[torch.Tensor, int, Proof]] = {}

    def add(self, gradient: torch.Tensor, axes: Sequence[int], path: Any) -> None:
        if axes:
            proof = Proof(tuple(axes), zlib.crc32(repr(path).encode()) + 1)
            self._known[id(gradient)] = gradient, _torch.version(gradient), proof

    def proof(self, gradient: torch.Tensor | None) -> Proof | None:
        tensor, version, proof = self._known.get(id(gradient), (None, 0, None))
        return proof if tensor is not None and _torch.version(tensor) == version else None

    @contextlib.contextmanager
    def following(self, roots: Iterable[Any]) -> Iterator[None]:
        """Pass proofs on while backward runs from the nodes `roots`."""
        waiting, seen = list(roots) if self._known else [], set()
        with contextlib.ExitStack() as hooks:
            while waiting:
                node = waiting.pop()
                if node is not None and node not in seen:
                    seen.add(node)
                    if (constants := _torch.saved_constants(node)) is not None:
                        hooks.enter_context(node.register_hook(functools.partial(self._pass_on, constants)))
                        waiting += [earlier for earlier, _ in node.next_functions]
            yield

    def _pass_on(self, constants: Any, made: Sequence[Any], given: Sequence[Any]) -> None:
        proofs = [self.proof(gradient) for gradient in given if gradient is not None]
        known = [proof for proof in proofs if proof is not None]
        if not known or len(known) < len(proofs):
            return
        axes = [axis for axis in known[0].axes if all(axis in proof.axes for proof in known)]
        path = (constants, [gradient is None for gradient in given], [proof.path for proof in known])
        for place, gradient in enumerate(made):
            if gradient is not None and self.proof(gradient) is None:
                self.add(gradient, axes, (path, place, tuple(gradient.shape)))
