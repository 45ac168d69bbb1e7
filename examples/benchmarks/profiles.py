"""Where a step's time goes, and how much memory its tensors take."""

import collections
import cProfile
import gc
import itertools
import pstats
import re
import time
from pathlib import Path

import torch
from timing import DEVICE, settle

# A kernel is of the first kind that matches its name.
KINDS = {
    "attention": r"attention|flash|sdpa|fmha",
    "matrix products": r"mm\b|gemm|nvjet|linear",
    "AdamW": r"(?i)adam",
    "Inductor's kernels": r"CompiledFxGraph|triton",
    "copies and casts": r"(?i)copy|cat\b|memcpy",
    "other kernels": r"",
}
REST = "idle" if DEVICE == "cuda" else "waiting and Python"


def kernel_times(step):
    """One step's seconds, and those of each of its kernels by name."""
    with torch.profiler.profile() as profile:
        settle()
        began = time.perf_counter()
        step()
        torch.get_device_module(DEVICE).synchronize()
        total = time.perf_counter() - began
    times = collections.Counter()
    for event in profile.key_averages():
        if DEVICE == "cuda":
            if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation:
                times[event.key] += event.self_device_time_total / 1e6
        elif match := re.search(r"^aten::.*|CompiledFxGraph", event.key):
            times[match[0]] += event.self_cpu_time_total / 1e6
    return total, times


def by_kind(total, kernels):
    times = dict.fromkeys(KINDS, 0.0)
    for name, seconds in kernels.items():
        times[next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))] += seconds
    return times | {REST: total - kernels.total()}


def print_kernels(contenders, rounds=3):
    """Each contender's fastest step of a few under PyTorch's profiler, which itself adds to the time of Python."""
    runs = [{name: kernel_times(step) for name, step in contenders.items()} for _ in range(rounds)]
    for name in contenders:
        total, kernels = min((run[name] for run in runs), key=lambda found: found[0])
        kinds = (f"{kind} {seconds * 1e3:.1f}" for kind, seconds in by_kind(total, kernels).items() if seconds)
        slowest = (f"{kernel[:60]} {seconds * 1e3:.1f}" for kernel, seconds in kernels.most_common(8))
        print(f"    {name}, {total * 1e3:.1f} ms: {', '.join(kinds)}\n      slowest: {', '.join(slowest)}", flush=True)


def print_functions(contenders, repeats):
    """The functions in which each contender spends most of its own time, under `cProfile`."""
    for name, step in contenders.items():
        with cProfile.Profile() as profile, torch.autograd.set_multithreading_enabled(False):
            for _ in range(repeats):
                step()
        stats = pstats.Stats(profile)
        print(f"    {name}: {stats.total_calls // repeats:,} calls from Python a step")
        rows = sorted(stats.stats.items(), key=lambda row: -row[1][2])
        for (path, _, function), (_, calls, seconds, *_) in rows[:8]:
            where = function if path == "~" else f"{Path(path).name}: {function}"
            print(f"      {seconds / stats.total_tt:4.0%} {calls // repeats:6,} x {where}", flush=True)


def live_bytes():
    """The bytes of all tensors on the device that are alive now."""
    gc.collect()
    if DEVICE == "cuda":
        return torch.cuda.memory_allocated()
    plain = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu)
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in plain})


def peak_bytes(step):
    """The most that the allocator holds during a step, beyond what it held before."""
    if DEVICE == "cuda":
        before = live_bytes()
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))
