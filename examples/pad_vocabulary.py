"""Pad GPT-2's vocabulary to a multiple of 128. The loss is the same, and the state dict has the original rows."""

import torch
import transformers
from torch.nn.functional import cross_entropy

import shardlang as sl

torch.manual_seed(0)
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=64, n_head=4)).eval()
vocabulary = model.config.vocab_size
ids = torch.randint(vocabulary, (4, 16))
expected = model(ids, labels=ids).loss

padded = sl.pad(model.transformer.wte.weight, -(-vocabulary // 128) * 128, dim=0)
model.transformer.wte.weight = model.lm_head.weight = padded
sl.shard_module(model, {"*wte.weight": "S0R"}, sl.Mesh(4))
print("Shards of the embedding:", [tuple(shard.shape) for shard in model.lm_head.weight.shards])

logits = model(ids).logits[:, :-1, :vocabulary]  # the padding's zero logits would swamp the softmax
loss = cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
print(f"Loss {loss:.6f}, and without padding or sharding {expected:.6f}")
torch.testing.assert_close(loss.full(), expected)

print("Rows in the state dict:", len(model.state_dict()["transformer.wte.weight"]))
