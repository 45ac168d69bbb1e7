"""A training step of transformers' Llama with AdamW, as one rank of 8 on the fake process group.

Both sides keep float32 weights, gradients and optimizer state, compute in `COMPUTE`, and use the fused optimizer.
The peers are set up as torchtitan does it: each block and the loss are compiled, and the loss is split too.
"""

import contextlib
import os

import torch
import transformers
from profiles import live_bytes, peak_bytes, print_kernels
from timing import DEVICE, PROFILE, QUICK, one_rank_of, race
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module

import shardlang as sl

RANKS = 8
# Llama-3 8B on a GPU. The CPU's model has its proportions: a quarter of the width, an eighth of the layers, and the
# same share of its weights in the vocabulary. A row has as many tokens as the width.
WIDTH, LAYERS, VOCABULARY = (256, 2, 512) if QUICK else (4096, 32, 128256) if DEVICE == "cuda" else (1024, 4, 4008)
TOKENS = WIDTH
BUDGET = 0.72  # of the peer's peak. It leaves a tenth of 0.8 for what a budget does not count.
# On a CPU without bf16 products, a step in bf16 takes minutes, and times nothing but PyTorch's fallback for them.
COMPUTE = torch.bfloat16 if DEVICE == "cuda" or torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32


def llama(dtype=torch.float32, layers=LAYERS, vocabulary=VOCABULARY):
    config = transformers.LlamaConfig(
        hidden_size=WIDTH,
        intermediate_size=WIDTH * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=vocabulary,
        max_position_embeddings=8192,
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def device_mesh():
    return torch.distributed.init_device_mesh(DEVICE, (RANKS,))


def with_dtensor(model, head):
    """Megatron's layout, by the model's own plan."""
    styles = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
    plan = {f"model.{name}": styles[style]() for name, style in model.config.base_model_tp_plan.items()}
    plan |= {"model.embed_tokens": RowwiseParallel(input_layouts=Replicate()), "lm_head": head}
    return parallelize_module(model, device_mesh(), plan, src_data_rank=None)


def compile_blocks(model):
    for block in model.model.layers:
        block.compile()
    model.loss_function = torch.compile(model.loss_function)


def adamw(model):
    """A group holds only DTensors, or none."""
    kinds = dict.fromkeys(map(type, model.parameters()))
    groups = [{"params": [p for p in model.parameters() if type(p) is kind]} for kind in kinds]
    return torch.optim.AdamW(groups, 1e-5, fused=True)


def forward_of(model, autocast):
    def forward(ids):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast and COMPUTE is torch.bfloat16):
            return model(ids, labels=ids, use_cache=False).loss

    return forward


def step_of(forward, optimizer, around=contextlib.nullcontext):
    def step(ids):
        with around():
            loss = forward(ids)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def tokens(rows):
    return torch.randint(VOCABULARY, (rows, TOKENS), device=DEVICE)


def fsdp2(compiled):
    model, options = llama(), {"mesh": device_mesh(), "mp_policy": MixedPrecisionPolicy(COMPUTE, torch.float32)}
    if compiled:
        compile_blocks(model)
    for module in (model.model.embed_tokens, *model.model.layers):
        fully_shard(module, **options)
    fully_shard([model.model.norm, model.lm_head], **options, reshard_after_forward=False)  # backward starts with them
    fully_shard(model, **options)
    return model, step_of(forward_of(model, autocast=False), adamw(model)), tokens(1)


def dtensor(compiled):
    model = with_dtensor(llama(), ColwiseParallel(use_local_output=False))
    if compiled:
        compile_blocks(model)
        # Backward fails if a compiled block is given the result of a collective that is still under way.
        model.model.embed_tokens.register_forward_hook(lambda module, args, hidden: hidden.clone())
    return model, step_of(forward_of(model, autocast=True), adamw(model), loss_parallel), tokens(1)


def ours(compiled, tensor_parallel, memory=None):
    model, mesh = llama(), sl.Mesh(RANKS)
    if tensor_parallel:
        sl.shard_module(model, sl.recipes.specs_for(model.config, tensor=0), mesh)
        ids = sl.shard(tokens(1), "RR", mesh)
    else:
        sl.shard_module(model, sl.recipes.specs_for(model.config, fully_sharded=0), mesh, compute_dtype=COMPUTE)
        ids = sl.shard(tokens(RANKS), "S0R", mesh)
    step = step_of(forward_of(model, autocast=tensor_parallel), adamw(model))
    return model, sl.jit(step, compile=True, memory=memory) if compiled else step, ids


def check_finite(name, model):
    """NaN changes the speed of some kernels, and some releases' fake collectives leave their results uninitialised."""
    for parameter in model.parameters():
        is_dtensor, is_ours = isinstance(parameter, DTensor), isinstance(parameter, sl.ShardedTensor)
        shard = parameter.to_local() if is_dtensor else parameter.local if is_ours else parameter
        if not shard.isfinite().all():
            raise RuntimeError(f"{name}'s weights are no longer finite, so its time means nothing")


def measure(peer, make_peer, compiled):
    makers = {peer: lambda: make_peer(compiled), "shardlang": lambda: ours(compiled, make_peer is dtensor)}
    models, steps, peaks = {}, {}, {}
    if compiled and make_peer is fsdp2:
        makers["memory="] = lambda: ours(True, False, memory=int(BUDGET * peaks[peer]))
    for name, make in makers.items():
        before = live_bytes()
        models[name], step, ids = make()
        steps[name] = lambda step=step, ids=ids: step(ids)
        steps[name](), steps[name]()  # to compile, and to make the optimizer's state
        peaks[name] = live_bytes() - before + peak_bytes(steps[name])
    times = race(steps, 3 if QUICK else 7 if make_peer is fsdp2 else 15)
    for name, seconds in times.items():
        check_finite(name, models[name])
        speed = f"{seconds * 1e3:9.1f} ms {TOKENS / seconds:8,.0f} tokens/s {times[peer] / seconds:5.2f} x its speed"
        peak = f"{peaks[name] / 2**20:7,.0f} MiB {peaks[name] / peaks[peer]:5.2f} x its peak"
        print(f"    {name:10} {speed} {peak}", flush=True)
    if PROFILE:
        print_kernels(steps)


def main():
    print(f"  width {WIDTH:,}, {LAYERS} layers, vocabulary {VOCABULARY:,}, one row of {TOKENS:,} tokens, {COMPUTE}")
    with one_rank_of(RANKS):
        for layout, peer, make_peer in [("fully sharded", "FSDP2", fsdp2), ("tensor parallel", "DTensor", dtensor)]:
            for mode in ("eager", "compiled"):
                if os.environ.get("BENCHMARK_ONLY", "") in (title := f"{layout}, {mode}"):
                    print(f"  {title}, beside {peer}", flush=True)
                    measure(peer, make_peer, mode == "compiled")
