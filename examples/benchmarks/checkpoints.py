"""Saving and loading 256 MiB in 32 tensors on 2 ranks, beside torch.distributed.checkpoint."""

import tempfile

import torch.distributed.checkpoint as dcp
from timing import launch, race, report

import shardlang as sl


def measure(folder):
    ours = {f"weight {i}": sl.randn((2048, 1024), "S0R", sl.Mesh(2)) for i in range(32)}
    theirs = {key: sl.to_dtensor(x) for key, x in ours.items()}
    return [
        race(
            {
                f"PyTorch's {name}": lambda peer=peer: peer(theirs, checkpoint_id=f"{folder}/theirs"),
                name: lambda own=own: own(ours, f"{folder}/ours"),
            },
            7,
        )
        for name, peer, own in [("save", dcp.save, sl.save), ("load", dcp.load, sl.load)]
    ]


def main():
    with tempfile.TemporaryDirectory() as folder:
        for times in launch(measure, 2, folder) or ():
            report(times, next(iter(times)))
