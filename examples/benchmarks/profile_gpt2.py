"""Where rank 0's time goes in the gpt2 benchmark's steps, and how much new memory they touch."""

import resource
import statistics

import gpt2
from profiles import by_kind, kernel_times
from timing import launch

STEPS = 8


def profiled(step):
    """One step's seconds by kind of work, and its page faults."""
    faults = []

    def counted():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        step()
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

    return by_kind(*kernel_times(counted)), faults[0]


def summary(profiles):
    times, faults = zip(*profiles, strict=True)
    kinds = (f"{kind} {statistics.mean(row[kind] for row in times):.2f} s" for kind in times[0] if times[0][kind])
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
