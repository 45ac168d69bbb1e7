"""Meshes, specs, layouts and signatures: what they mean, and how they refuse."""

import pickle
import tracemalloc

import pytest
import torch
from helpers import exact, numbered
from hypothesis import given, settings
from hypothesis import strategies as st

import shardlang as sl
from shardlang import testing

MESH = sl.Mesh((2, 4), names=("dp", "tp"))


@given(testing.layouts(pending=True, factored=True))
def test_a_spec_prints_as_text_that_parses_back(layout):
    assert sl.Spec.parse(str(layout.spec)) == layout.spec
    assert sl.Layout(layout.shape, str(layout.spec), layout.mesh) == layout
    assert pickle.loads(pickle.dumps(layout)) == layout


@pytest.mark.parametrize("text", ["S0 R", "s0, r", "[S0, R]", " S{0}R\n"])
def test_spellings_of_one_spec(text):
    assert sl.Spec.parse(text) == sl.S0R


@pytest.mark.parametrize(
    ("shape", "spec", "normal"),
    [
        ((4, 4, 4), "S{dp}...", "S0RR"),
        ((4, 4), "...S{tp,dp}", "RS10"),
        ((4, 512), "R(S1*64)", "RS1"),
        ((4, 576), "R(S1*64)", "R(S1*64)"),
        ((), "", ""),
    ],
)
def test_a_layout_is_in_normal_form(shape, spec, normal):
    assert str(sl.Layout(shape, spec, MESH).spec) == normal


@given(st.integers(0, 40), st.integers(1, 5), st.integers(1, 5))
def test_shards_are_cut_as_torch_chunk_cuts_one_axis_after_another(size, first, second):
    def chunks(x, count):
        return [*x.chunk(count), *[x[:0]] * count][:count]

    x = numbered((size,))
    expected = [inner for outer in chunks(x, first) for inner in chunks(outer, second)]
    exact(sl.shard(x, "S01", sl.Mesh((first, second))).shards, expected)


def test_a_factored_dimension_gives_matching_heads():
    x = numbered((2, 3 * 3 * 4))
    exact(sl.shard(x, "R(3*S0*4)", sl.Mesh(2)).shards, [p.flatten(1) for p in x.view(2, 3, 3, 4).chunk(2, 2)])


def test_sharding_to_a_pending_spec_keeps_the_value_at_coordinate_0():
    x = numbered((3,))
    exact(sl.shard(x, "R+P0", sl.Mesh(2)).shards, [x, torch.zeros(3)])
    exact(sl.shard(x, "R+P0:max", sl.Mesh(2)).shards, [x, torch.full((3,), -torch.inf)])


def test_an_error_points_at_the_character_and_offers_a_fix():
    with pytest.raises(sl.ShardingError) as caught:
        sl.Layout((4, 4), "S0S0", MESH)
    lines = str(caught.value).splitlines()
    assert lines[2].index("^") == lines[1].index("S0S0") + 3
    assert 'try "S0S1"' in lines[3]


@pytest.mark.parametrize(
    "spec", ["S2R", "S{DP}R", "S0", "S0RR", "R(S1*5)", "SR", "S0R+P0", "RR+P1:mean", "...R...", "(S0*S1)R"]
)
def test_a_spec_that_cannot_work_is_refused(spec):
    with pytest.raises(sl.ShardingError, match=r"\^"):
        sl.Layout((4, 4), spec, MESH)


@pytest.mark.parametrize(
    "options", [{"shape": (0, 2)}, {"shape": ()}, {"shape": (2, 2), "names": ("a", "a")}, {"shape": 2, "ranks": [1, 1]}]
)
def test_a_mesh_that_cannot_work_is_refused(options):
    with pytest.raises(sl.ShardingError):
        sl.Mesh(**options)


@settings(max_examples=settings().max_examples * 10)
@given(st.text() | st.text("RSPrs0129(){}[]*:+,. dtpmax", max_size=16))
def test_any_text_is_a_spec_or_a_sharding_error(text):
    try:
        spec = sl.Spec.parse(text)
        sl.Layout((6, 8), text, MESH)
    except sl.ShardingError:
        return
    assert sl.Spec.parse(str(spec)) == spec


@settings(max_examples=settings().max_examples * 10)
@given(st.text() | st.lists(st.sampled_from([*"ab(),_*:3 ²", "->", "..."]), max_size=12).map("".join))
def test_any_text_is_a_signature_or_a_sharding_error(text):
    try:
        decorator = sl.sharded_op(text)
    except sl.ShardingError:
        return
    assert isinstance(decorator(lambda *tensors: None), sl.ShardedOp)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (sl.Spec.parse, "R" * 10**7),
        (sl.Spec.parse, "(" * 3000),
        (sl.Spec.parse, "(" + "9" * 3000 + "*S0)"),
        (sl.sharded_op, "a " * 10**7),
        (sl.Mesh, (10**6, 10**6)),
        (sl.Mesh, (1,) * 1000),
    ],
    ids=range(6),
)
def test_input_past_the_limits_is_refused_in_little_memory(make, text):
    tracemalloc.start()
    with pytest.raises(sl.ShardingError):
        make(text)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
