"""Where rank 0's time goes in the gpt2 benchmark's step, on 2x2 ranks."""

import collections
import time

import gpt2
import torch
from timing import launch

KINDS = {"mm": "matrix products", "adam": "AdamW"}


def measure():
    rows = {}
    for name, step in gpt2.contenders((2, 2), "DTensor", {}).items():
        step(), step()
        with torch.profiler.profile() as profile:
            began = time.perf_counter()
            step(), step()
            total = time.perf_counter() - began
        times = collections.Counter()
        for event in profile.key_averages():
            if event.key.startswith("aten::"):
                times[next((kind for mark, kind in KINDS.items() if mark in event.key), "other kernels")] += (
                    event.self_cpu_time_total / 1e6
                )
        rows[name] = {
            **{kind: times[kind] / 2 for kind in sorted(times)},
            "waiting and Python": (total - times.total()) / 2,
        }
    return rows


def main():
    for name, times in (launch(measure, 4) or {}).items():
        print(f"  {name:8} " + ", ".join(f"{kind} {seconds:.2f} s" for kind, seconds in times.items()))
