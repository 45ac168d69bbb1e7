"""Counts how random programs end, eagerly and under `jit`.

python tests/random_programs.py 0 10000    these seeds; each that does not end right is printed
"""

import collections
import sys
import traceback
import warnings

import torch

import shardlang as sl
from shardlang import testing

MESHES = [(2, 2), (2, 2), (2,), (3,), (2, 3)]


def outcome(program, wrap):
    """How it ended, and why."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            testing.check_program(program, wrap=wrap)
        except AssertionError as error:
            return "wrong", str(error).partition("\n#")[0]
        except sl.ShardingError as error:
            return "refused", str(error)
        except Exception:
            return "crashed", traceback.format_exc(-3)
    reasons = [str(warning.message) for warning in caught if "op by op" in str(warning.message)]
    return ("right, op by op", reasons[0]) if reasons else ("right", "")


def main(first, last):
    torch.set_num_threads(1)
    counts = collections.Counter()
    for seed in range(first, last):
        program = testing.random_program(seed, MESHES[seed % len(MESHES)])
        for name, wrap in [("eager", None), ("jit", sl.jit)]:
            end, cause = outcome(program, wrap)
            counts[name, end] += 1
            if end != "right":
                print(f"{seed}, {name}: {end}: {cause}", flush=True)
    print(*(f"{name}: {count} {end}" for (name, end), count in sorted(counts.items())), sep="\n")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
