"""CUDA's three attention kernels: how PyTorch calls them, what they refuse, and what they return.

`torch.nn.attention.sdpa_kernel` chooses among them, as on a GPU. Unlike CUDA's, all take float32.
"""

import math

import torch
import torch.nn.functional as F

from second_device.kernels import as_kernel, library, on_device, on_host, round_differently
from second_device.runtime import AWAY, runtime

aten = torch.ops.aten
masks = []  # a test may read here the shape and strides of the latest masks that the kernels were given


def _attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    mask, enabled = attn_mask, torch.backends.cuda
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, torch.scalar_tensor(0, dtype=q.dtype, device=AWAY), -math.inf)
    fused = q.ndim == 4 and q.numel() and k.numel() and q.dtype != torch.float64
    fused = fused and all(x.stride(-1) == 1 for x in (q, k, v))
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    if fused and enabled.cudnn_sdp_enabled() and not (mask is not None and mask.requires_grad):
        return aten._scaled_dot_product_cudnn_attention(q, k, v, mask, trains, dropout_p, is_causal, scale=scale)[0]
    if fused and enabled.flash_sdp_enabled() and mask is None:
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)[0]
    if fused and enabled.mem_efficient_sdp_enabled() and q.shape[1] == k.shape[1]:
        if mask is not None:
            if mask.stride(-1) != 1 or any(stride % 8 for stride in mask.stride()[:-1]):
                mask = F.pad(mask, (0, 8 - mask.shape[-1] % 8))[..., : mask.shape[-1]]
            mask = mask.expand(*q.shape[:3], k.shape[2])
        return aten._scaled_dot_product_efficient_attention(q, k, v, mask, trains, dropout_p, is_causal, scale=scale)[0]
    return aten._scaled_dot_product_attention_math(
        q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def _check(tensors, mask, aligned_rows=False):
    for tensor in tensors if mask is None else (*tensors, mask):
        if tensor.device != AWAY:
            raise RuntimeError(f"Expected all tensors to be on the same device: attention got {tensor.device}")
        if not tensor.numel():
            raise RuntimeError("attention cannot launch on an empty tensor")
        if tensor.data_ptr() % 16:
            raise RuntimeError("attention got a pointer that is not aligned to 16 bytes")
    if any(tensor.stride(-1) != 1 for tensor in tensors):
        raise RuntimeError("attention needs a contiguous last dimension")
    if mask is not None:
        masks[:] = [*masks[-63:], (mask.shape, mask.stride())]
    if mask is not None and aligned_rows:
        rows = zip(mask.shape[:-1], mask.stride(), strict=False)
        if mask.stride(-1) != 1 or any(size > 1 and stride % 4 for size, stride in rows):
            raise RuntimeError(f"attn_bias is not correctly aligned: its strides are {mask.stride()}")
        if mask.shape[:3] != tensors[0].shape[:3]:
            raise RuntimeError(f"attn_bias has the wrong shape, {mask.shape}")


def _weights(q, k, mask, dropout, causal, scale, seed):
    """The scores, and the factor that dropout gives each weight."""
    scores = q @ k.mT * scale
    if causal:
        mask = torch.full(scores.shape[-2:], -math.inf).triu(1)
    kept = torch.rand(scores.shape, generator=torch.Generator().manual_seed(seed)) >= dropout
    return scores if mask is None else scores + mask, kept / (1 - dropout)


def _floats(q, k, v, mask, scale):
    """On the host, in float32, with a key head for each query head."""
    runtime.synchronize()
    k, v = (on_host(x).float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return on_host(q).float(), k, v, on_host(mask), scale or q.shape[-1] ** -0.5


def _forward(query, key, value, mask, dropout, causal, scale, aligned_rows=False):
    """The result, the log-sum-exp and the seed, on the device."""
    _check((query, key, value), mask, aligned_rows)
    with as_kernel():
        q, k, v, mask, scale = _floats(query, key, value, mask, scale)
        seed = torch.randint(1 << 62, (), generator=runtime.default_generators[0]) if dropout else torch.tensor(0)
        scores, factor = _weights(q, k, mask, dropout, causal, scale, int(seed))
        total = scores.logsumexp(-1).nan_to_num(neginf=0.0)
        out = ((scores - total[..., None]).exp() * factor) @ v
        out = out.to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2)
        return on_device(out), on_device(total.contiguous()), on_device(seed)


def _backward(grad, query, key, value, mask, out, total, seed, dropout, causal, scale, atomic, aligned_rows=False):
    _check((query, key, value, out), mask, aligned_rows)
    with as_kernel():
        q, k, v, mask, scale = _floats(query, key, value, mask, scale)
        grad, total = on_host(grad).float(), on_host(total).flatten(2)[:, :, : q.shape[2], None]
        scores, factor = _weights(q, k, mask, dropout, causal, scale, int(on_host(seed).flatten()[0]))
        weights = (scores - total).exp()
        slope = weights * (grad @ v.mT * factor - (grad * on_host(out)).sum(-1, keepdim=True))
        by_key = (slope.mT @ q * scale, (weights * factor).mT @ grad)
        grads = [slope @ k * scale, *(x.unflatten(1, (key.shape[1], -1)).sum(2) for x in by_key), slope]
        if atomic:
            round_differently(grads[0])
        return [on_device(x.to(query.dtype)) for x in grads]


def _may_vary():
    return torch.get_deterministic_debug_mode() != 2


def _cudnn(q, k, v, mask, compute_log_sumexp, dropout=0.0, causal=False, debug=False, *, scale=None):
    out, total, seed = _forward(q, k, v, mask, dropout, causal, scale)
    total = total[..., None] if compute_log_sumexp else None
    return out, total, None, None, q.shape[2], k.shape[2], seed, torch.zeros_like(seed), None


def _cudnn_backward(grad, q, k, v, out, total, seed, offset, mask, *rest, scale=None):
    return tuple(_backward(grad, q, k, v, mask, out, total, seed, *rest[-2:], scale, atomic=True)[:3])


def _flash(q, k, v, dropout=0.0, causal=False, debug=False, *, scale=None):
    out, total, seed = _forward(q, k, v, None, dropout, causal, scale)
    state, unused = seed.repeat(2).view(torch.uint64), q.new_empty((), dtype=torch.uint64)
    return out, total, None, None, q.shape[2], k.shape[2], state, unused, q.new_empty(0)


def _flash_backward(grad, q, k, v, out, total, *rest, scale=None):
    dropout, causal, state, _ = rest[-4:]
    seed = state.view(torch.int64)
    return tuple(_backward(grad, q, k, v, None, out, total, seed, dropout, causal, scale, _may_vary())[:3])


def _efficient(q, k, v, mask, compute_log_sumexp, dropout=0.0, causal=False, *, scale=None):
    out, total, seed = _forward(q, k, v, mask, dropout, causal, scale, aligned_rows=True)
    total = F.pad(total, (0, -q.shape[2] % 32)) if compute_log_sumexp else total.new_empty(*q.shape[:2], 0)
    with as_kernel():
        return out, total, on_host(seed), torch.tensor(0)  # outside a CUDA graph, its state is on the host


def _efficient_backward(grad, q, k, v, mask, out, total, seed, offset, dropout, wanted, causal=False, *, scale=None):
    *grads, slope = _backward(grad, q, k, v, mask, out, total, seed, dropout, causal, scale, _may_vary(), True)
    return *grads, F.pad(slope, (0, -k.shape[2] % 16))[..., : k.shape[2]] if wanted[3] else None


for _key in ("AutogradPrivateUse1", "PrivateUse1"):
    library.impl("scaled_dot_product_attention", _attention, _key)
for _name, _kernels in {
    "cudnn": (_cudnn, _cudnn_backward),
    "flash": (_flash, _flash_backward),
    "efficient": (_efficient, _efficient_backward),
}.items():
    for _suffix, _kernel in zip(("", "_backward"), _kernels, strict=True):
        library.impl(f"_scaled_dot_product_{_name}_attention{_suffix}", _kernel, "PrivateUse1")
