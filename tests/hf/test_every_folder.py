"""Every architecture's folder, as transformers writes it, goes into shards and comes back the same."""

import pytest
import small_models
from conftest import LONG
from helpers import exact
from test_pretrained import stored, tensors_of

import shardlang as sl
from shardlang.nn.modules import tied_names

SPECS = ["", "S0", "S0 S1"]


@pytest.mark.parametrize("kind", small_models.ARCHITECTURES if LONG else ["qwen3_moe"])
def test_the_round_trip(kind, tmp_path):
    try:
        built = small_models.build(kind)
        built.save_pretrained(tmp_path / "in")
        plain = type(built).from_pretrained(tmp_path / "in")
    except Exception as error:
        pytest.skip(f"transformers cannot build, save and load it small: {error!r:.200}")
    specs = {name: SPECS[x.ndim] if x.ndim < 3 else "S0 S1 ..." for name, x in plain.named_parameters()}
    model = sl.hf.from_pretrained(tmp_path / "in", sl.Mesh((3, 2)), specs=specs, cls=type(plain))
    exact(tensors_of(model), tensors_of(plain))
    assert tied_names(model) == tied_names(plain)
    sl.hf.save_pretrained(model, tmp_path / "out")
    plain.save_pretrained(tmp_path / "plain")
    exact(stored(tmp_path / "out"), stored(tmp_path / "plain"))
