"""Runs PyTorch's operator database on sharded tensors, against plain ones: values and gradients.

python tests/opinfo.py            every operator; rewrites docs/operators.md
python tests/opinfo.py sort mm    only these, with the cause of each failure
"""

import collections
import concurrent.futures
import importlib.util
import itertools
import multiprocessing
import random
import re
import sys
import textwrap
import traceback
import types
import unittest
import warnings
from pathlib import Path

import hypothesis
import torch
from placement import DEVICE
from torch.utils._pytree import tree_leaves, tree_map

import shardlang as sl
from shardlang.tensor import observers

if not importlib.util.find_spec("expecttest"):  # the database only wants a base class; GPU images often lack it
    sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)
_profile = hypothesis.settings.get_current_profile_name()
from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402

hypothesis.settings.load_profile(_profile)  # that import loads PyTorch's own, which is short and not seeded

MESH = sl.Mesh((2, 3), simulate=True)
SAMPLES = 12
KERNELS = "cuda" if DEVICE == "cuda" else "cpu"  # the second device has the CPU's
OUTCOMES = ["stays split", "made whole", "by gathering", "refused", "raised", "wrong"]  # from best to worst
MEANINGS = [
    "Right, and stays split",
    "Right, with no gather fallback, but its rule makes a split operand whole in some sample",
    "Right, with the gather fallback in some sample",
    "Refused with a `ShardingError`",
    "Raised another error",
    "Silently wrong",
]
PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
# Their values are not one device's: they are uninitialised or random, or follow a storage that shards lack.
UNDEFINED = {"empty_like", "new_empty", "new_empty_strided", "empty", "empty_strided", "empty_permuted"}
# PyTorch reads this op's tensor of indices before any dispatch, so a sharded one gives its own error.
READS_ITS_INDICES = "tensor_split"


def name_of(op):
    return op.name + (f".{op.variant_test_name}" if op.variant_test_name else "")


def random_spec(tensor, chance):
    """Each mesh axis splits a dimension, holds a pending sum, or does nothing."""
    places = [None, *range(tensor.ndim), *range(tensor.ndim)] + ["P"] * tensor.is_floating_point()
    homes = {axis: chance.choice(places) for axis in chance.sample(range(MESH.ndim), MESH.ndim)}
    axes = {place: "".join(str(a) for a in homes if homes[a] == place) for place in places}
    dims = "".join(f"S{axes[d]}" if axes[d] else "R" for d in range(tensor.ndim))
    return dims + (f"+P{axes['P']}" if axes.get("P") else "")


def is_dense(value):
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def whole(value):
    return value.full() if isinstance(value, sl.ShardedTensor) else value


def run(op, sample, place):
    """The outputs, the inputs afterwards, and the gradients."""
    made = {}

    def leaf(value):
        if is_dense(value) and id(value) not in made:
            made[id(value)] = place(value.detach().clone()).requires_grad_(value.requires_grad)
        return made.get(id(value), value)

    first, args, kwargs = tree_map(leaf, (sample.input, sample.args, sample.kwargs))
    torch.manual_seed(0)
    outputs = op.op(first, *args, **kwargs)
    live = [t for t in tree_leaves(sample.output_process_fn_grad(outputs)) if is_dense(t) and t.requires_grad]
    inputs = [t for t in made.values() if t.requires_grad]
    grads = []
    if live and inputs:
        generator = torch.Generator().manual_seed(1)
        drawn = [torch.randn(t.shape, dtype=t.dtype, generator=generator, device="cpu").to(t.device) for t in live]
        weights = list(map(place, drawn))
        grads = torch.autograd.grad(live, inputs, weights, allow_unused=True)
    with torch.no_grad():
        return [whole(value) for value in tree_leaves((outputs, list(made.values()), grads))]


class Draws(torch.utils._python_dispatch.TorchDispatchMode):
    """Notes whether a run drew random numbers."""

    drew = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        before = _random_state()
        result = op(*args, **kwargs or {})
        self.drew |= torch.Tag.nondeterministic_seeded in op.tags and not torch.equal(before, _random_state())
        return result


class MadeWhole(observers.Observer):
    """Notes each split that a rule gathers, whatever its size, in the parts of a decomposed op too."""

    def __init__(self):
        self.found = set()

    def chose(self, strategy):
        self.found.update(f'dimension {dim} of {x.shape} as "{x.layout.spec}"' for x, dim in strategy.made_whole)


def _random_state():
    with torch.utils._python_dispatch._disable_current_modes():
        own = [] if DEVICE == "cpu" else [torch.get_device_module(DEVICE).get_rng_state()]
        return torch.cat([torch.get_rng_state(), *own])


def compare(found, expected, by_value):
    assert len(found) == len(expected)
    for got, wanted in zip(found, expected, strict=True):
        if isinstance(wanted, torch.Tensor) and not by_value:
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        elif isinstance(wanted, torch.Tensor | float | complex):
            single = getattr(wanted, "dtype", None) in (torch.float32, torch.complex64)
            torch.testing.assert_close(got, wanted, equal_nan=True, rtol=1e-5, atol=1e-5 if single else 1e-6)
        else:
            assert got == wanted


def check(op, count=SAMPLES, seed=0):
    """The worst outcome over the first `count` samples and its cause; None if no sample has a dense tensor."""
    kinds = (torch.float64, torch.float32, torch.complex128, torch.complex64, torch.int64, torch.bool)
    dtype = next((d for d in kinds if d in op.supported_dtypes(KERNELS)), None)
    if dtype is None:
        return None
    chance, results = random.Random(f"{name_of(op)} {seed}"), []
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes(KERNELS)
    samples = list(itertools.islice(op.sample_inputs(DEVICE, dtype, requires_grad=differentiable), 400))
    samples = [s for s in samples if any(map(is_dense, tree_leaves((s.input, s.args, s.kwargs))))]
    for sample in chance.sample(samples, min(SAMPLES, len(samples)))[:count]:
        specs = []

        def place(tensor, specs=specs):
            specs.append((tuple(tensor.shape), random_spec(tensor, chance)))
            return sl.shard(tensor, specs[-1][1], MESH)

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                expected = run(op, sample, lambda tensor: tensor)
            except Exception:  # one device cannot do it either
                continue
            with Draws() as draws:
                run(op, sample, lambda tensor: tensor)
            outcome, cause = attempt(op, sample, place, expected, not draws.drew and op.name not in UNDEFINED)
        results.append((outcome, cause and f"{cause}\n{specs} {str(sample.args)[:200]} {str(sample.kwargs)[:200]}"))
    return max(results, key=lambda result: OUTCOMES.index(result[0]), default=None)


def attempt(op, sample, place, expected, by_value):
    made_whole = MadeWhole()
    try:
        with sl.record() as graph, observers.observing(made_whole):
            found = run(op, sample, place)
    except sl.ShardingError as error:
        return "refused", str(error)
    except Exception:
        return "raised", traceback.format_exc(-5)
    try:
        compare(found, expected, by_value)
    except (AssertionError, TypeError, AttributeError) as error:
        return "wrong", str(error)
    gathered = sorted({node.op for node in graph.nodes if node.fallback})
    if gathered:
        return "by gathering", " ".join(gathered)
    return "made whole" if made_whole.found else "stays split", "; ".join(sorted(made_whole.found))


def check_at(index):
    torch.set_num_threads(1)
    return name_of(op_db[index]), check(op_db[index])


def pinned():
    """Each operator's outcome, as the page has it."""
    sections = PAGE.read_text("utf-8").split("\n## ")[1:]
    return {name: outcome_of(text) for text in sections for name in names_in(text)}


def outcome_of(section):
    heading = section.partition("\n")[0]
    return next(outcome for outcome, meaning in zip(OUTCOMES, MEANINGS, strict=True) if meaning.startswith(heading))


def names_in(section):
    return re.findall("`(.+?)`", section.partition("\n")[2])


def page(results):
    names = collections.defaultdict(list)
    for name, (outcome, _) in sorted(results.items()):
        names[outcome].append(f"`{name}`")
    intro = (
        f"`python tests/opinfo.py` writes this page. It runs the {len(results)} operators of PyTorch "
        f"{torch.__version__}'s `op_db` that take a dense tensor on the CPU, on a simulated 2x3 mesh. Each runs up to "
        f"{SAMPLES} samples, mostly in float64, with a random spec for each tensor, and its values and gradients are "
        "compared with plain PyTorch's. An operator counts by its worst sample. Where values are random or "
        "uninitialised, only shapes and dtypes are compared. An operator stays split if no rule gathers an operand "
        "because it cannot work with its split. It may still move data: a split may go to another dimension, and of "
        "two operands whose splits clash, one gives way. A gather fallback gives a `FallbackWarning` naming your line, "
        "and so does a rule that makes an operand of 512 KiB or more whole; here that counts at any size. The tests "
        "hold each operator to its outcome here."
    )
    lines = ["# Operators", "", textwrap.fill(intro, 110), "", "| Outcome | Operators | Share |", "|---|---|---|"]
    rows = list(zip(MEANINGS, (names[outcome] for outcome in OUTCOMES), strict=True))
    lines += [f"| {meaning} | {len(found)} | {len(found) / len(results):.1%} |" for meaning, found in rows]
    right = sum(len(names[outcome]) for outcome in OUTCOMES[: OUTCOMES.index("refused")])
    lines += ["", f"In all, {right} are right, and {len(names['stays split'])} of those stay split."]
    for meaning, found in rows[::-1]:
        lines += ["", f"## {meaning}", "", textwrap.fill(", ".join(found), 110)] if found else []
    return "\n".join(lines) + "\n"


def main(wanted):
    chosen = [i for i, op in enumerate(op_db) if not wanted or {op.name, name_of(op)} & set(wanted)]
    results = {}
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for name, result in pool.map(check_at, chosen):
            if result:
                results[name] = result
                print(
                    f"{name}: {result[0]}", textwrap.indent(result[1], "    "), sep="\n" * bool(result[1]), flush=True
                )
    if not wanted:
        PAGE.write_text(page(results), "utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
