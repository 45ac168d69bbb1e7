"""Where rank 0's time goes in the gpt2 benchmark's steps, and how much new memory they touch."""

import collections
import resource
import time

import gpt2
import torch
from timing import launch

KINDS = {"mm": "matrix products", "adam": "AdamW"}
STEPS = 4


def profiled(step):
    step(), step()
    with torch.profiler.profile() as profile:
        began, faults = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(STEPS):
            step()
        total, faults = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
    times = collections.Counter()
    for event in profile.key_averages():
        if event.key.startswith("aten::"):
            kind = next((kind for mark, kind in KINDS.items() if mark in event.key), "other kernels")
            times[kind] += event.self_cpu_time_total / 1e6
    rows = [*sorted(times.items()), ("waiting and Python", total - times.total())]
    fresh = faults * resource.getpagesize() / STEPS / 2**20
    return ", ".join(f"{kind} {seconds / STEPS:.2f} s" for kind, seconds in rows) + f"; {fresh:.0f} MiB of new pages"


def measure(shape, peer):
    return {name: profiled(step) for name, step in gpt2.contenders(shape, peer, {}).items()}


def main():
    for shape, peer in gpt2.RACES:
        print(f"  on {shape[0]}x{shape[1]} ranks")
        for name, text in (launch(measure, shape[0] * shape[1], shape, peer) or {}).items():
            print(f"  {name:9} {text}")
