"""What FSDP and Megatron do in a case's layout. No part of shardlang runs here.

Bytes and arithmetic are counted from the parameters' shapes. Memory is that of the plain model on one
data-parallel rank's rows, run on fake tensors, with each activation counted at the share that Megatron holds.
"""

import math
import re
import weakref
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from scoreboard.cases import Costs

aten = torch.ops.aten
BY_HEAD = r"([qkvo]_proj|c_attn|attn\.c_proj|query|key|value|attention\.output\.dense)\."
BY_WIDTH = r"(mlp\.\w+|intermediate\.dense|\d\.output\.dense)\."
BY_WORD = r"(embed_tokens|lm_head|wte|word_embeddings)\."
ROW_BIAS = r"(o_proj|c_proj|output\.dense|fc2)\.bias"
LOOKED_UP = r"embed_tokens|wte|wpe|embeddings?\.weight|position_embeddings|cls_token"


def share(case, config, name):
    """The part of a parameter that the first tensor-parallel rank has, in whole heads."""
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    if re.search(ROW_BIAS, name):
        return 1
    if re.search(BY_HEAD, name):
        return math.ceil(heads / case.tensor) / heads
    if re.search(BY_WORD, name):
        return math.ceil(config.vocab_size / case.tensor) / config.vocab_size
    return 1 / case.tensor if re.search(BY_WIDTH, name) else 1


def costs(case):
    model = case.build()
    local = {name: p.numel() * share(case, model.config, name) for name, p in model.named_parameters()}
    return Costs(_received(case, model, local), _flops(case, model, local), *_memory(case, model, local))


def _is_multiplied(name, parameter):
    return parameter.ndim > 1 and not re.search(LOOKED_UP, name)


def _received(case, model, local):
    def others(ranks):
        return (ranks - 1) / ranks

    total = 0
    for name, p in model.named_parameters():
        gathered = 2 if _is_multiplied(name, p) else p.itemsize  # autocast's weights travel as bfloat16
        gradient = local[name] * p.itemsize
        total += (2 * local[name] * gathered + gradient) * others(case.shards)
        total += 2 * gradient / case.shards * others(case.replicas)
        if case.sequence and local[name] == p.numel():
            total += 2 * gradient / case.shards * others(case.tensor)
    # Each block's sum is reduced in forward, again if it is recomputed, and its input's gradient in backward.
    activation, wide = case.tokens * model.config.hidden_size * others(case.tensor), 4 if case.autocast else 2
    blocks, has_words = 2 * case.layers, model.config.model_type != "vit"
    # BERT adds a block's input to its output, so one device sums that gradient in the residual's dtype.
    of_gradient = wide if model.config.model_type == "bert" else 2
    total += 2 * activation * (blocks * (2 + 2 * case.checkpoint + of_gradient) + has_words * (wide + 2))
    if case.sequence:  # backward gathers each block's input again, and the head's; the table's sum is only scattered
        total += 2 * activation * (blocks + 1)
    return total + has_words * 3 * 2 * 4 * case.tokens * others(case.tensor)  # and the loss reduces 3 numbers a token


def _flops(case, model, local):
    config, total = model.config, 0
    for name, p in model.named_parameters(remove_duplicate=False):
        tied = name not in local
        if (tied and p.ndim > 1) or _is_multiplied(name, p):
            elements = p.numel() / case.tensor if tied else local[name]
            tokens = case.rows if name.startswith("classifier") else case.tokens
            split = case.tensor if case.sequence and elements == p.numel() else 1
            total += (8 if case.checkpoint and _layer(name) else 6) * tokens * elements / split
    width = config.hidden_size * share(case, config, "q_proj.weight")
    return total + case.layers * (14 + 4 * case.checkpoint) * case.tokens * case.length * width


def _layer(name):
    found = re.search(r"\.(\d+)\.", name)
    return found and found[1]


def _memory(case, model, local):
    """The largest activation, and the peak."""
    units = {}  # what FSDP gathers at once: a layer, or all the rest
    for name, p in model.named_parameters():
        units[_layer(name)] = units.get(_layer(name), 0) + local[name] * p.itemsize
    state = 2 * sum(units.values()) / case.shards
    # FSDP holds the rest throughout and two layers at a time; it and DDP also hold one unit's unreduced gradients.
    buffers = (units[None] + 2 * units["0"]) * (case.shards > 1) + max(units.values()) * (
        case.shards * case.replicas > 1
    )
    if getattr(model.config, "tie_word_embeddings", False):  # the head's gradient waits for the table's
        buffers += max(local[name] * p.itemsize for name, p in model.named_parameters())
    whole = case.tokens * model.config.hidden_size * next(model.parameters()).itemsize
    buffers += whole * (case.tensor > 1) * (1 + case.sequence)  # a block's unreduced sum, and its gathered input
    with FakeTensorMode(allow_non_fake_inputs=True):
        meter = _Activations(case, _faked(model))
        batch = {key: torch.zeros(shape, dtype=dtype) for key, (shape, dtype, _) in case.batch(case.rows).items()}
        with meter, _without_masks(model):
            with case.precision():
                loss = model(**batch).loss
            loss.backward()
    return max(meter.largest, whole), state + buffers + meter.peak


def _without_masks(model):
    """transformers sees that the tensors are fake, and would build a mask that it does not build with data."""
    makers = dict.fromkeys(["create_causal_mask", "create_bidirectional_mask"], lambda *args, **kwargs: None)
    return mock.patch.multiple(type(model).__module__, create=True, **makers)


def _faked(model):
    fakes = {}
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            for key, old in table.items():
                if old is not None and old not in fakes:
                    new = torch.empty(old.shape, dtype=old.dtype)
                    fakes[old] = torch.nn.Parameter(new) if old.requires_grad else new
                table[key] = fakes.get(old)
    return model


class _Activations(TorchDispatchMode):
    """Follows the live memory. A product with a split weight enters a tensor-parallel block, and the next leaves it."""

    def __init__(self, case, model):
        super().__init__()
        self.case, self.now, self.peak, self.largest = case, 0, 0, 0
        self.shapes = {tuple(sorted(p.shape)) for p in model.parameters()}
        self.weights = {p.untyped_storage(): share(case, model.config, name) for name, p in model.named_parameters()}
        self.weights = weakref.WeakKeyDictionary(self.weights)
        self.inside = weakref.WeakKeyDictionary()  # the share of each activation in a block
        self.gradients = weakref.WeakSet()
        self.seen = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        given = [x.untyped_storage() for x in tensors]
        for x in (x for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if (memory := x.untyped_storage()) not in given and memory not in self.seen:
                self.seen.add(memory)
                self._count(memory, self._share(op, given, memory))
        return result

    def _share(self, op, given, memory):
        weights = [self.weights[s] for s in given if s in self.weights]
        inside = [self.inside[s] for s in given if s in self.inside]
        product = op in (aten.mm.default, aten.addmm.default)
        if op is aten._to_copy.default and weights:  # autocast's copy, of this rank's shard
            self.weights[memory] = weights[0]
            return -weights[0] / self.case.shards
        of_weight = (product and not weights) or op is aten.embedding_dense_backward.default
        if of_weight or (given and all(s in self.gradients for s in given)):
            self.gradients.add(memory)
            return 0  # counted with the state and the buffers
        split = min(weights) if product and weights else 1
        if bool(inside) != (split < 1):
            self.inside[memory] = min([*inside, split])
            return self.inside[memory]
        return 1 / self.case.tensor if self.case.sequence else 1

    def _count(self, memory, part):
        size = memory.nbytes() * abs(part)
        self.now += size
        self.peak, self.largest = max(self.peak, self.now), max(self.largest, size if part > 0 else 0)
        weakref.finalize(memory, lambda: setattr(self, "now", self.now - size))
