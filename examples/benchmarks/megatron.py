"""GPT-2 in Megatron's layout, written by hand twice: on plain shards, and on DTensors with hooks."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel


def _layers(model, ranks):
    """The layers split by output and by input. Each rank's heads of q, k and v are put side by side."""
    columns, rows = [], []
    for block in model.transformer.h:
        for tensor in (block.attn.c_attn.weight, block.attn.c_attn.bias):
            tensor.data = tensor.data.unflatten(-1, (3, ranks, -1)).transpose(-2, -3).flatten(-3)
        block.attn.split_size //= ranks
        columns += [block.attn.c_attn, block.mlp.c_fc]
        rows += [block.attn.c_proj, block.mlp.c_proj]
    return columns, rows


def _next_tokens(ids):
    return F.pad(ids[:, 1:], (0, 1), value=-100).flatten()


class _SumBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad)
        return grad


class _SumForward(torch.autograd.Function):
    backward = staticmethod(lambda ctx, grad: grad)

    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x)
        ctx.mark_dirty(x)
        return x


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels, first):
        dist.all_reduce(top := logits.amax(-1, keepdim=True), dist.ReduceOp.MAX)
        mine = ((labels >= first) & (labels < first + logits.shape[1])).unsqueeze(1)
        local, counted = (labels.unsqueeze(1) - first) * mine, (labels >= 0).unsqueeze(1)
        picked = logits.sub_(top).gather(1, local) * mine
        dist.all_reduce(sums := torch.cat([picked, logits.exp_().sum(-1, keepdim=True)], 1))
        ctx.saved = logits.div_(sums[:, 1:]), local, mine, counted / counted.sum()
        return ((sums[:, 1:].log() - sums[:, :1]) * ctx.saved[3]).sum()

    @staticmethod
    def backward(ctx, grad):
        chances, local, mine, weights = ctx.saved
        return chances.scatter_add_(1, local, -mine.float()).mul_(weights * grad), None, None


def by_hand(model):
    """A function that runs forward and backward over all ranks, and gives the loss."""
    rank, ranks, table = dist.get_rank(), dist.get_world_size(), model.transformer.wte
    columns, rows = _layers(model, ranks)
    first = rank * -(-len(table.weight) // ranks)

    def keep(layer, name, dim):
        setattr(layer, name, nn.Parameter(getattr(layer, name).data.chunk(ranks, dim)[rank].clone()))

    for layer in columns:
        keep(layer, "weight", 1), keep(layer, "bias", 0)
        layer.forward = lambda x, layer=layer: F.linear(_SumBackward.apply(x), layer.weight.t(), layer.bias)
    for layer in rows:
        keep(layer, "weight", 0)
        layer.forward = lambda x, layer=layer: _SumForward.apply(x @ layer.weight) + layer.bias
    keep(table, "weight", 0)
    model.lm_head.weight = table.weight

    def lookup(ids):
        mine = (ids >= first) & (ids < first + len(table.weight))
        return _SumForward.apply(F.embedding((ids - first) * mine, table.weight) * mine.unsqueeze(-1))

    def run(ids):
        hidden = _SumBackward.apply(model.transformer(ids, use_cache=False).last_hidden_state.flatten(0, 1))
        (loss := _CrossEntropy.apply(hidden @ table.weight.t(), _next_tokens(ids), first)).backward()
        return loss

    table.forward = lookup
    return run


def with_dtensor(model, mesh):
    """The same on a (dp, tp) mesh. Only the split layers see DTensors, which is DTensor's fastest set-up."""
    tp, table = mesh["tp"], model.transformer.wte
    columns, rows = _layers(model, tp.size())

    def hook(layer, given, taken, **placements):
        for name, placement in placements.items():
            setattr(layer, name, nn.Parameter(distribute_tensor(getattr(layer, name).data, tp, [placement])))
        layer.register_forward_pre_hook(lambda _, args: DTensor.from_local(args[0], tp, [given], run_check=False))
        if taken:
            layer.register_forward_hook(lambda _, args, out: out.redistribute(placements=[taken]).to_local())

    for layer in columns:
        hook(layer, Replicate(), Shard(2), weight=Shard(1), bias=Shard(0))
    for layer in rows:
        hook(layer, Shard(2), Replicate(), weight=Shard(0), bias=Replicate())
    hook(table, Replicate(), Replicate(), weight=Shard(0))
    hook(model.lm_head, Replicate(), None)
    model.lm_head.weight, works = table.weight, []

    def add_up(parameter):
        grad = parameter.grad.to_local() if isinstance(parameter, DTensor) else parameter.grad
        works.append(dist.all_reduce(grad, group=mesh["dp"].get_group(), async_op=True))

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(add_up)

    def run(ids):
        ids = ids.chunk(mesh["dp"].size())[mesh["dp"].get_local_rank()]
        with loss_parallel():
            loss = (
                F.cross_entropy(model(ids, use_cache=False).logits.flatten(0, 1), _next_tokens(ids)) / mesh["dp"].size()
            )
            loss.backward()
        while works:
            works.pop().wait()
        dist.all_reduce(loss := loss.detach().to_local().clone(), group=mesh["dp"].get_group())
        return loss

    return run
