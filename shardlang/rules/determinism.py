"""The ops whose GPU kernels add in no fixed order, so that two ranks with equal operands may get other bits.

The lists follow the documentation of `torch.use_deterministic_algorithms`.
"""

from __future__ import annotations

from shardlang import _torch
from shardlang.rules.call import Call

# These have a deterministic kernel too.
_ON_REQUEST = """
    convolution convolution_backward embedding_dense_backward index_add index_copy index_put unsafe_index_put
    scatter scatter_add scatter_reduce unsafe_masked_index_put_accumulate
    scaled_dot_product_flash_attention_backward scaled_dot_product_efficient_attention_backward
"""
# These have none, in some release that shardlang supports.
_NEVER = """
    adaptive_avg_pool2d_backward adaptive_avg_pool3d_backward adaptive_max_pool2d_backward adaptive_max_pool3d_backward
    avg_pool3d_backward max_pool3d_with_indices_backward fractional_max_pool2d_backward fractional_max_pool3d_backward
    max_unpool2d max_unpool3d grid_sampler_2d_backward grid_sampler_3d_backward
    reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
    replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward
    upsample_linear1d_backward upsample_bilinear2d_backward upsample_bilinear2d_aa_backward
    upsample_bicubic2d_backward upsample_bicubic2d_aa_backward upsample_trilinear3d_backward
    nll_loss2d_forward ctc_loss_backward embedding_bag_backward embedding_bag_dense_backward
    put index_reduce bincount median nanmedian kthvalue cumsum
    scaled_dot_product_cudnn_attention_backward
"""


def _name(call: Call) -> str:
    return call.op.overloadpacket.__name__.strip("_") if isinstance(call.op, _torch.OpOverload) else ""


def _on_gpu(call: Call) -> bool:
    return any(operand.device.type not in ("cpu", "meta") for operand in call.operands)


def is_users(call: Call) -> bool:
    """Whether the op is a custom one, whose kernels are unknown."""
    return getattr(call.op, "namespace", None) != "aten"


def can_be_deterministic(call: Call) -> bool:
    """Whether the call may vary from run to run, unless PyTorch is asked to be deterministic."""
    if _name(call) in ("index_put", "unsafe_index_put"):  # the CPU's threads race too
        return True
    return _on_gpu(call) and (is_users(call) or (_name(call) in _ON_REQUEST.split() and not always_varies(call)))


def always_varies(call: Call) -> bool:
    """Whether the call may vary from run to run, whatever PyTorch is asked."""
    name = _name(call)
    if not _on_gpu(call) or is_users(call):
        return False
    if name not in _NEVER.split() and call.get("reduce") not in ("prod", "multiply"):
        return False
    dtypes = [result.dtype for result in call.results] or [operand.dtype for operand in call.operands]
    picks_a_tie = name in ("median", "nanmedian", "kthvalue")
    return picks_a_tie or any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)  # integers are exact
