"""A training step of 8 MLP blocks of width 512 with AdamW, on 2 pipeline ranks with 8 micro-batches of 256 rows."""

import os

import torch
import torch.nn.functional as F
from data_parallel import highest, start_counting
from timing import DEVICE, QUICK, launch, mlp_blocks, race, report
from torch.distributed import pipelining

import shardlang as sl

WIDTH, BLOCKS, MICROBATCHES, ROWS = (16, 4, 4, 8) if QUICK else (512, 8, 8, 256)
PEER = "torch.distributed.pipelining"
# The peer's schedule, and the stages that a rank has. Its zero-bubble schedule with one stage a rank is ZB1P.
SCHEDULES = {
    "gpipe": (pipelining.ScheduleGPipe, 1),
    "1f1b": (pipelining.Schedule1F1B, 1),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, 2),
    "zero-bubble": (pipelining.ScheduleInterleavedZeroBubble, 1),
}


def contender(name, schedule):
    """A training step, and the bytes of this rank's parameters and Adam's state."""
    mesh, model = sl.Mesh(2, "pp"), mlp_blocks(BLOCKS, WIDTH, norm=True)
    x, y = torch.randn(2, MICROBATCHES * ROWS, WIDTH, device=DEVICE)
    kind, chunks = SCHEDULES[schedule]
    count, rank, size = 2 * chunks, sl.rank(), BLOCKS // (2 * chunks)
    state = 3 * sum(parameter.nbytes for parameter in model.parameters()) // 2
    if name == PEER:
        own = {i: model[i * size : (i + 1) * size] for i in range(rank, count, 2)}
        stages = [pipelining.PipelineStage(part, i, count, sl.device(mesh)) for i, part in own.items()]
        takes_a_list = issubclass(kind, pipelining.schedules.PipelineScheduleMulti)
        peer = kind(stages if takes_a_list else stages[0], MICROBATCHES, loss_fn=F.mse_loss)
        parameters = [parameter for part in own.values() for parameter in part.parameters()]

        def forward_and_backward(x, y):
            return peer.step(x) if rank == 0 else peer.step(target=y, return_outputs=False)

    else:
        options = {"schedule": schedule, "stages": [str(i * size) for i in range(1, count)], "loss_fn": F.mse_loss}
        forward_and_backward = sl.pipeline(model, {}, mesh, axis="pp", microbatches=MICROBATCHES, **options)
        parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, 1e-4, foreach=True)

    def step():
        forward_and_backward(x, y)
        optimizer.step()
        optimizer.zero_grad()

    return step, state


def times(schedule):
    return race({name: contender(name, schedule)[0] for name in (PEER, "pipeline")}, 7)


def memory(name, schedule):
    """The fullest rank's peak in a step, with its parameters and Adam's state, but not buffers that outlive a step."""
    step, state = contender(name, schedule)
    step(), step()
    before = start_counting()
    step()
    peak = torch.tensor(highest() - before + state, device=DEVICE)
    torch.distributed.all_reduce(peak, torch.distributed.ReduceOp.MAX)
    return peak.item()


def main():
    for schedule in (name for name in SCHEDULES if os.environ.get("BENCHMARK_ONLY", "") in name):
        print(f"  {schedule}")
        report(launch(times, 2, schedule), PEER)
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that freed tensors leave the resident set
        peaks = {name: launch(memory, 2, name, schedule) for name in (PEER, "pipeline")}
        del os.environ["MALLOC_MMAP_THRESHOLD_"]
        for name, peak in peaks.items() if all(peaks.values()) else ():
            print(f"  {name:34} {peak >> 20:10} MiB {peak / peaks[PEER]:5.2f} x {PEER}", flush=True)
