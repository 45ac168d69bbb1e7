"""Where rank 0's time goes in the gpt2 benchmark's steps, and how much new memory they touch."""

import collections
import resource
import statistics
import time

import gpt2
import torch
from timing import launch, settle

KINDS = {"mm": "matrix products", "adam": "AdamW"}
STEPS = 8


def profiled(step):
    """One step's seconds by kind of work, and its page faults."""
    with torch.profiler.profile() as profile:
        settle()
        began, faults = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        step()
        total, faults = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
    times = collections.Counter()
    for event in profile.key_averages():
        if event.key.startswith("aten::"):
            kind = next((kind for mark, kind in KINDS.items() if mark in event.key), "other kernels")
            times[kind] += event.self_cpu_time_total / 1e6
    return {**times, "waiting and Python": total - times.total()}, faults


def summary(profiles):
    times, faults = zip(*profiles, strict=True)
    kinds = (f"{kind} {statistics.mean(row[kind] for row in times):.2f} s" for kind in sorted(times[0]))
    return f"{', '.join(kinds)}; {statistics.mean(faults) * resource.getpagesize() / 2**20:.0f} MiB of new pages"


def measure(shape, peer):
    """The contenders take turns, and the first two rounds do not count."""
    steps = gpt2.contenders(shape, peer, {})
    rounds = [{name: profiled(step) for name, step in steps.items()} for _ in range(2 + STEPS)]
    return {name: summary(found[name] for found in rounds[2:]) for name in steps}


def main():
    for shape, peer in gpt2.RACES:
        print(f"  on {shape[0]}x{shape[1]} ranks")
        for name, text in (launch(measure, shape[0] * shape[1], shape, peer) or {}).items():
            print(f"  {name:9} {text}")
