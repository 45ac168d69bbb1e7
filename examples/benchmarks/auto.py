"""auto_shard's solution beside the standard plans: small GPT-2, Llama and BERT on 2x2 ranks, with measured links."""

import functools

import torch
import transformers
from timing import DEVICE, launch, race

import shardlang as sl

SIZES = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 4096}


def build(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **{} if kind == "gpt2" else {"intermediate_size": 1024})
    maker = transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    return maker.from_config(config).to(DEVICE).eval()


def measure():
    (mesh, hardware), rows = sl.measure(sl.Mesh((2, 2))), []
    for kind in ("gpt2", "llama", "bert"):
        model = build(kind)
        batch = dict(zip(["input_ids", "labels"], torch.randint(4096, (2, 8, 64), device=DEVICE), strict=True))
        price = functools.partial(sl.price, model, (), mesh, kwargs=batch, hardware=hardware)
        solutions = {
            "auto_shard": sl.auto_shard(model, (), mesh, kwargs=batch, hardware=hardware, progress=False),
            "data parallel": price({}, inputs=dict.fromkeys(batch, "S01R")),
            "fully sharded": price({"*": "S01..."}, inputs=dict.fromkeys(batch, "S01R")),
            "Megatron": price(sl.recipes.specs_for(model.config, 1), inputs=dict.fromkeys(batch, "S0R")),
        }
        times = race({name: stepper(solution, build(kind), batch) for name, solution in solutions.items()}, 9)
        rows += [(kind, name, solutions[name].seconds, times[name], times["auto_shard"]) for name in times]
    return rows


def stepper(solution, model, batch):
    run = solution.apply(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    return lambda: (run(**batch).loss.backward(), optimizer.step(), optimizer.zero_grad())


def main():
    for kind, name, predicted, seconds, best in launch(measure, 4) or ():
        print(
            f"  {kind:6} {name:14} predicted {predicted * 1e3:6.0f} ms, "
            f"measured {seconds * 1e3:6.0f} ms  {seconds / best:5.2f} x auto_shard"
        )
