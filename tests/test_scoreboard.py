"""At real sizes, the busiest rank does no more than it would under hand-written FSDP and Megatron."""

import pytest
from conftest import LONG
from hypothesis import given, settings
from hypothesis import strategies as st
from scoreboard import by_hand, measured
from scoreboard.cases import LAYOUTS, MODELS, Costs, with_tokens

MOST = Costs(received=1.05, flops=1.05, largest=1.0001, peak=1.1)
# A count that is far above what runs would let anything pass.
LEAST = Costs(received=0.25, flops=0.9, largest=0.25, peak=0.25)
LEAST_IN_CHUNKS = LEAST._replace(largest=0, peak=0.05)  # the hand-written loss makes its logits whole


def check(case):
    theirs = by_hand.costs(case)
    eager, jitted = measured.eager(case), measured.jitted(case)
    for ours, least in ((eager, LEAST), (jitted, LEAST_IN_CHUNKS)):
        ratios = ours.over(theirs)
        assert all(low <= ratio <= high for low, ratio, high in zip(least, ratios, MOST, strict=True)), (case, ratios)
    assert jitted.received <= 1.001 * eager.received and jitted.flops <= eager.flops


def applies(model, layout):
    """A ViT's tokens are made inside the model, so no spec of its input splits their sequence."""
    return not (model == "ViT-L" and layout.get("sequence"))


# Each model meets every third layout, or in the long profile each, while the sizes and the options take turns.
SIZES = [
    {"tokens": 512},
    {"tokens": 4096, "autocast": True},
    {"tokens": 8192},
    {"tokens": 32768, "checkpoint": True},
    {"tokens": 2048, "autocast": True, "checkpoint": True},
]
GRID = [
    with_tokens(model, **layout, **SIZES[(i + j) % len(SIZES)])
    for i, model in enumerate(MODELS)
    for j, layout in enumerate(LAYOUTS.values())
    if applies(model, layout) and (LONG or (i + j) % 3 == 0)
]


@pytest.mark.parametrize("case", GRID, ids=str)
def test_a_standard_layout(case):
    check(case)


@st.composite
def cases(draw):
    model, tensor = draw(st.sampled_from(list(MODELS))), draw(st.sampled_from([1, 2, 4, 8]))
    shards = draw(st.sampled_from([n for n in (1, 2, 4, 8, 16, 64, 128, 512) if n * tensor <= 512]))
    replicas = draw(st.integers(-(-8 // (shards * tensor)), 512 // (shards * tensor)))
    sequence = tensor > 1 and model != "ViT-L" and draw(st.booleans())
    options = {"autocast": draw(st.booleans()), "checkpoint": draw(st.booleans()), "layers": draw(st.integers(1, 3))}
    tokens = draw(st.integers(512 // 8, 32768 // 8)) * 8
    case = with_tokens(model, tokens, replicas=replicas, shards=shards, tensor=tensor, sequence=sequence, **options)
    rows = draw(st.sampled_from([1, 2, 3, 4])) if case.rows == 1 and tokens >= 2048 else 1
    return case._replace(rows=case.rows * rows, length=case.length // rows // 8 * 8) if rows > 1 else case


@settings(max_examples=settings().max_examples // 6)
@given(cases())
def test_any_size(case):
    check(case)


@pytest.mark.parametrize("run", [measured.eager, measured.jitted])
@pytest.mark.parametrize("model", ["Llama-3 8B", "GPT-2 XL", "BERT-large"])
def test_sequence_parallelism_shrinks_the_peak_as_it_does_by_hand(model, run):
    whole, split = (with_tokens(model, 16384, tensor=8, sequence=sequence, layers=4) for sequence in (False, True))
    saving = by_hand.costs(whole).peak - by_hand.costs(split).peak
    assert run(whole).peak - run(split).peak >= 0.75 * saving > 0.1 * by_hand.costs(whole).peak
