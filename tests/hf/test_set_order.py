"""Ranks that hash strings differently, as those of a real job do."""

from jobs import mpirun, run_ranks

GENERATE = """
import torch, transformers, shardlang as sl
kinds, mesh = ["sliding_attention", "full_attention"], sl.Mesh(2)
config = transformers.Gemma3TextConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, head_dim=8, sliding_window=4,
    layer_types=kinds,
)
torch.manual_seed(0)
model, ids = transformers.Gemma3ForCausalLM(config), torch.randint(2, 64, (4, 10))
mask = (torch.arange(10) >= torch.tensor([[3], [0], [0], [0]])).long()
options = dict(max_new_tokens=3, do_sample=False, cache_implementation="static")
expected = model.generate(ids, attention_mask=mask, **options)
sl.shard_module(model, {"*.weight": "S0..."}, mesh)
tokens = model.generate(sl.shard(ids, "S0R", mesh), attention_mask=sl.shard(mask, "S0R", mesh), **options)
print(next(iter(set(kinds))), torch.equal(sl.unshard(tokens), expected))
"""


def test_a_model_that_loops_over_a_set_of_layer_types_takes_the_same_steps_on_every_rank(tmp_path):
    places = [place | {"PYTHONHASHSEED": seed} for place, seed in zip(mpirun(2), "12", strict=True)]
    ranks = run_ranks(GENERATE, places, tmp_path)
    assert {rank.stdout for rank in ranks} == {"sliding_attention True\n", "full_attention True\n"}, ranks[0].stderr
