"""Every reshard of a 4 MiB matrix that moves data, on 2x2 ranks, as a geometric mean."""

import functools
import itertools
import statistics

import torch
import torch.distributed as dist
from timing import DEVICE, launch, race, report

import shardlang as sl
from shardlang.plans.routes import size_of

SPECS = ["RR", "S0R", "S1R", "RS0", "RS1", "S0S1", "S1S0", "S01R", "RS01"]  # those that DTensor has too


def redistribute(d, placements):
    return d.redistribute(placements=placements).to_local().view(-1)[0].item()  # reading it waits for it


def reshard(x, spec):
    return x.reshard(spec).local.view(-1)[0].item()


def bare(plan):
    """The plan's messages alone, between buffers that are ready: no packing, no new tensor and no dispatch."""
    route, me = plan.steps[0].route, sl.rank()
    sent = [(dist.isend, t.taken, t.receiver) for t in route.outgoing(me) if t.receiver != me]
    taken = [(dist.irecv, t.put, t.sender) for t in route.incoming(me) if t.sender != me]
    ops = [dist.P2POp(how, torch.ones(size_of(region), device=DEVICE), peer) for how, region, peer in sent + taken]
    return lambda: [work.wait() for work in (dist.batch_isend_irecv(ops) if ops else ())]


def measure():
    mesh, whole, rows = sl.Mesh((2, 2)), torch.ones(1024, 1024, device=DEVICE), {}
    for src, dst in itertools.permutations(SPECS, 2):
        if any((plan := sl.plan_reshard(whole.shape, src, dst, mesh)).received):
            x, placements = sl.shard(whole, src, mesh), sl.to_dtensor(sl.shard(whole, dst, mesh)).placements
            theirs = functools.partial(redistribute, sl.to_dtensor(x), placements)
            ours = functools.partial(reshard, x, dst)
            rows[src, dst] = race({"DTensor": theirs, "shardlang": ours, "messages alone": bare(plan)}, 9, repeats=4)
    return rows


def main():
    if rows := launch(measure, 4):
        print(f"  {len(rows)} reshards")
        names = next(iter(rows.values()))
        report({name: statistics.geometric_mean(row[name] for row in rows.values()) for name in names}, "shardlang")
        speeds = sorted((row["DTensor"] / row["shardlang"], src, dst) for (src, dst), row in rows.items())
        for speed, src, dst in speeds[:3]:
            print(f"  {src} to {dst} is among the slowest, at {speed:.2f} x DTensor's speed")
