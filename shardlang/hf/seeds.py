"""transformers and PEFT initialise plain tensors, which must come out equal although the ranks may be seeded apart."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from shardlang.core.mesh import Mesh
from shardlang.runtime import job


@contextlib.contextmanager
def first_ranks_random_numbers(mesh: Mesh) -> Iterator[None]:
    """In the block, every rank draws what the first would. One that was seeded apart then gets its own state back."""
    device = job.device(mesh)
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index or 0])
    own = [generator.get_state() for generator in generators]
    texts = [state.numpy().tobytes().hex() for state in own]
    first = job.transport_for(mesh).broadcast(mesh, "the random state for new weights", texts)
    if first == texts:
        yield
        return
    for generator, text in zip(generators, first, strict=True):
        generator.set_state(torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8))
    try:
        yield
    finally:
        for generator, state in zip(generators, own, strict=True):
            generator.set_state(state)
