"""Checks each example of this folder against one device: on a simulated mesh, and then on 4 real ranks."""

import importlib

import torch

import shardlang as sl

NAMES = ["collective_matmul", "ring_attention", "sample_sort", "functional_training"]


def received(name, simulate):
    """The bytes that each rank receives in one example, which must give one device's values."""
    torch.manual_seed(0)
    with sl.record() as graph:
        found, expected = importlib.import_module(name).compare(sl.Mesh(4, "x", simulate=simulate))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_device=False)
    return graph.received


if __name__ == "__main__":
    real = sl.launch(lambda: {name: received(name, False) for name in NAMES}, 4)[0]
    for name in NAMES:
        assert received(name, True) == real[name]
        print(f"{name}: one device's values, and the same bytes simulated and on 4 ranks: {real[name]}")
