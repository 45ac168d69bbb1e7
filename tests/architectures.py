"""Runs `specs_for` on every architecture of `small_models`, and writes docs/models.md.

python tests/architectures.py                  # all of them, and the page
python tests/architectures.py phi3 falcon      # only prints these, with their traffic
python tests/architectures.py --cache FILE     # keeps the rows in FILE, and runs those it lacks and those named
"""

import argparse
import collections
import contextlib
import copy
import json
import re
import signal
import textwrap
import warnings
from pathlib import Path
from typing import NamedTuple

import small_models
import torch
import transformers
from helpers import ROOT, gradients, whole
from small_models import ARCHITECTURES, HEADS, HIDDEN, KEY_HEADS, LAYERS, LENGTH, ROWS, loss_of

import shardlang as sl

PAGE = ROOT / "docs" / "models.md"
RANKS, CPU_SECONDS, TOLERANCE = 4, 60, 1e-3
DENSE, MIXTURE, RECURRENT, UNBUILT = "dense", "mixture", "recurrent", "not built"

# Megatron takes two all-reduces for each attention or MLP, one for the embedding and one for the head. For each model
# that is not the usual decoder, this is how many tokens of a row they all hold together.
USUAL_COUNT = (4 * LAYERS + 2) * LENGTH
HAND_COUNTS = {
    "t5": (10 * LAYERS + 4) * LENGTH,  # an encoder too, cross-attention, and the gradient of its keys
    "vit": 4 * LAYERS * 17,  # 16 patches and a class token
    "git": 4 * LAYERS * 17 + (4 * LAYERS + 1) * (17 + LENGTH) + LENGTH,  # that ViT, and then its patches with the text
    "cpmant": USUAL_COUNT + 4 * LAYERS * 32,  # a prompt comes before each row
    "prophetnet": (3 * 4 * LAYERS + 3) * LENGTH,  # two streams that predict, beside the main one
    "xmod": (6 * LAYERS + 2) * LENGTH,  # each layer has a second MLP, for its language
    "dory": USUAL_COUNT + 4 * LAYERS * LENGTH,  # its layers run twice
    "reformer": (6 * LAYERS + 3) * LENGTH,  # backward runs each layer again, and the head reads two streams
    "hrm_text": (2 * LAYERS * (8 + 5) + 2) * LENGTH,  # its stacks run 8 times, and backward goes through 5 of those
    # Two stacks over bytes and one over 9 patches; cross-attention from their 18 states, and in each layer to those.
    "blt": USUAL_COUNT + 4 * LAYERS * (LENGTH + 9) + (2 * 18 + LENGTH) + LAYERS * (2 * LENGTH + 18),
}


class Row(NamedTuple):
    name: str
    kind: str
    values: str = ""  # "right", "WRONG" or "refused"
    bytes: str = ""
    jit: str = ""  # "yes", "no" or "WRONG"
    note: str = ""


class TooSlow(BaseException):
    """Not an `Exception`, which `specs_for` or a model might catch."""


@contextlib.contextmanager
def time_limit():
    def stop(*_):
        raise TooSlow(f"it took over {CPU_SECONDS} seconds")

    before = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def step(model, batch, loss=loss_of):
    model.zero_grad()
    value = loss(model, batch)
    value.backward()
    return whole({"loss": value.detach()} | gradients(model))


def differing(found, expected):
    """The tensors that are off by more than a share of their largest element, or of a much larger gradient's."""
    floor = TOLERANCE * max(
        x.abs().max() for name, x in expected.items() if x is not None and x.numel() and name != "loss"
    )

    def agree(x, y):
        if x is None or y is None:  # an expert without tokens may have no gradient, or one of zeros
            return all(z is None or not z.any() for z in (x, y))
        return not y.numel() or (x - y).abs().max() <= TOLERANCE * max(y.abs().max(), floor)

    return [name for name in expected if not agree(found[name], expected[name])]


def megatron_bytes(name):
    return 2 * (ROWS * HAND_COUNTS.get(name, USUAL_COUNT) * HIDDEN * 4) * (RANKS - 1) / RANKS


def kind_of(model):
    if any("expert" in name for name, _ in model.named_parameters()):
        return MIXTURE
    has_state = any(
        isinstance(x, torch.nn.Conv1d) or re.search("Rwkv|LSTM|Lightning", type(x).__name__) for x in model.modules()
    )
    return RECURRENT if has_state else DENSE


def sharded(plain, mesh, **axes):
    """A sharded copy, and what `specs_for` warned of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        specs = sl.recipes.specs_for(plain.config, **axes)
    return sl.shard_module(copy.deepcopy(plain), specs, mesh), [str(warning.message) for warning in caught]


def split_rows(batch, mesh):
    return {name: sl.shard(x, "S0...", mesh) for name, x in batch.items()}


def brief(error):
    """One line that can stand in a table, without any folder's name."""
    text = re.sub(r"\S*/(\S+\.py)(:\d+)?", r"\1", " ".join(re.split(r"(?<!:)\n  ", str(error))[0].split()))
    return textwrap.shorten(text.replace("|", "/").replace("`", "'"), 130, placeholder=" ...")


def examine(name, verbose=False):
    try:
        with time_limit():
            plain = small_models.build(name)
            batch, untouched = small_models.batch(plain), copy.deepcopy(plain)
            expected = step(plain, batch)
            assert expected["loss"].isfinite(), "its loss is not finite"
    except (Exception, TooSlow) as error:
        return Row(name, UNBUILT, note=brief(error))
    row, notes, mesh = Row(name, kind_of(plain)), [], sl.Mesh((2, 3))
    try:
        with time_limit():
            model, warned = sharded(untouched, sl.Mesh(RANKS), tensor=0)
            with sl.record() as graph:
                loss_of(model, batch).backward()
            wrong = differing(whole(gradients(model)), {key: x for key, x in expected.items() if key != "loss"})
            row = row._replace(bytes=f"{max(graph.received) / megatron_bytes(name):.2f}")
            notes += [f"warns: {re.search(r'[0-9]+%', text)[0]} left whole" for text in warned]
            model, _ = sharded(untouched, mesh, tensor=1, fully_sharded=0)
            wrong += differing(step(model, split_rows(batch, mesh)), expected)
    except (Exception, TooSlow) as error:
        if verbose:
            raise
        return row._replace(values="refused", note=brief(error))
    if verbose:
        print(graph)
    row = row._replace(values="WRONG" if wrong else "right")
    notes += wrong[:1]
    try:
        with time_limit(), warnings.catch_warnings():
            warnings.filterwarnings("error", "jit runs this call op by op")
            wrong = differing(step(model, split_rows(batch, mesh), sl.jit(loss_of)), expected)
        row = row._replace(jit="WRONG" if wrong else "yes")
    except (Exception, TooSlow) as error:
        row = row._replace(jit="no")
        notes.append(brief(error))
    return row._replace(note="; ".join(notes))


def page(rows, version=transformers.__version__):
    built = [row for row in rows if row.kind != UNBUILT]
    values, jit = (collections.Counter(getattr(row, column) for row in built) for column in ("values", "jit"))
    dense = [float(row.bytes) for row in built if row.kind == DENSE and row.bytes]
    table = "\n".join(f"| `{row.name}` | {' | '.join(row[1:])} |" for row in built)
    unbuilt = "\n".join(f"| `{row.name}` | {row.note} |" for row in rows if row.kind == UNBUILT)
    others = ", ".join(f"`{name}`" for name in sorted(HAND_COUNTS))
    return f"""# Models

[`specs_for`](recipes.md) on every causal language model of transformers {version}, and on T5, BERT and ViT.
`python tests/architectures.py` writes this page, from simulated ranks on a CPU.

| Of the {len(built)} architectures that can be built small | |
|---|---|
| give plain PyTorch's loss and gradients | {values["right"]} |
| give other values | {values["WRONG"] + jit["WRONG"]} |
| are refused with an error | {values["refused"]} |
| are traced by `jit`, with the same values | {jit["yes"]} |
| are dense, and receive at most 1.1 times Megatron's bytes | {sum(x <= 1.1 for x in dense)} of {len(dense)} |

Each model has its default configuration, cut down to about {LAYERS} layers of width {HIDDEN}. It has {HEADS} heads,
and {KEY_HEADS} key heads where it can have fewer. It trains on {ROWS} rows of {LENGTH} tokens, in float32.

- **Kind.** `{DENSE}` has attention and MLPs, `{MIXTURE}` has experts, and `{RECURRENT}` has convolutions or a
  recurrence along the sequence.
- **Values.** Without dropout, each gradient is within {TOLERANCE:.1%} of its largest element. That is checked with
  `tensor=` on {RANKS} ranks, and with `fully_sharded=` and `tensor=` on 2 x 3 ranks, where heads split unevenly.
- **Bytes.** What the busiest of the {RANKS} ranks receives in an eager step, over Megatron's {4 * LAYERS + 2}
  all-reduces of an activation. A layer that runs attention beside its MLP, or has only one of them, needs fewer. So
  does one that stays whole. Models with other stacks or tokens have the same count made for those:
  {others}.
  Mixtures and recurrent models may need more: a gated shared expert has all-reduces of its own, and the parts of
  a fused projection [change rank](recipes.md) where they differ in size.
- **`jit`.** Whether it traces the training step on 2 x 3 ranks. Where it does not, it says why, and the model runs
  without it.

| Architecture | Kind | Values | Bytes | `jit` | Notes |
|---|---|---|---|---|---|
{table}

## Not built

The generator cannot make these train at that size, even without sharding, so they are untested.

| Architecture | Why |
|---|---|
{unbuilt}
"""


def rows_of(text):
    """The rows that a page was made from."""
    lines = [
        line[2:-2].split(" | ") for line in text.partition("| Architecture |")[2].splitlines() if line[:3] == "| `"
    ]
    rows = [[name.strip("`"), *cells] for name, *cells in lines]
    return sorted(Row(*row) if len(row) > 2 else Row(row[0], UNBUILT, note=row[1]) for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="name")
    parser.add_argument("--cache", type=Path)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    if options.names and not options.cache:
        for name in options.names:
            print(*examine(name, verbose=True), sep=" | ")
        return
    kept = json.loads(options.cache.read_text()) if options.cache and options.cache.exists() else []
    rows = {row[0]: Row(*row) for row in kept if row[0] not in options.names}
    for name in ARCHITECTURES:
        if name not in rows:
            rows[name] = examine(name)
            print(*rows[name], sep=" | ", flush=True)
            if options.cache:
                options.cache.write_text(json.dumps(list(rows.values())))
    PAGE.write_text(page([rows[name] for name in ARCHITECTURES]), "utf-8")


if __name__ == "__main__":
    main()
