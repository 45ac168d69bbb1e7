"""The ops whose GPU kernels add in no fixed order, so that two ranks with equal operands may get other bits.

The lists follow the documentation of `torch.use_deterministic_algorithms`, and so they are kept together.
"""

from __future__ import annotations

from shardlang.rules.call import Call
from shardlang.rules.table import TABLE, Determinism

# These have a deterministic kernel too.
_ON_REQUEST = """
    convolution _convolution convolution_backward embedding_dense_backward index_add index_copy
    scatter scatter_add scatter_reduce _unsafe_masked_index_put_accumulate
    _scaled_dot_product_flash_attention_backward _scaled_dot_product_efficient_attention_backward
"""
# These have none, in some release that shardlang supports.
_NEVER = """
    _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward adaptive_avg_pool3d_backward
    adaptive_max_pool2d_backward adaptive_max_pool3d_backward avg_pool3d_backward max_pool3d_with_indices_backward
    fractional_max_pool2d_backward fractional_max_pool3d_backward max_unpool2d max_unpool3d
    grid_sampler_2d_backward grid_sampler_3d_backward
    reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
    replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward
    upsample_linear1d_backward upsample_bilinear2d_backward _upsample_bilinear2d_aa_backward
    upsample_bicubic2d_backward _upsample_bicubic2d_aa_backward upsample_trilinear3d_backward
    nll_loss2d_forward _ctc_loss_backward _embedding_bag_backward _embedding_bag_dense_backward
    put index_reduce bincount cumsum _scaled_dot_product_cudnn_attention_backward
"""


def _on_request(call: Call) -> Determinism:
    if call.get("reduce") in ("prod", "multiply") and _never(call) is Determinism.NEVER:
        return Determinism.NEVER
    return Determinism.ON_REQUEST if call.on_gpu else Determinism.ALWAYS


def _never(call: Call) -> Determinism:
    dtypes = [result.dtype for result in call.results] or [operand.dtype for operand in call.operands]
    rounds = any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
    return Determinism.NEVER if call.on_gpu and rounds else Determinism.ALWAYS


def _picks_any_tie(call: Call) -> Determinism:
    return Determinism.NEVER if call.on_gpu else Determinism.ALWAYS


TABLE.define(_ON_REQUEST, determinism=_on_request)
TABLE.define(_NEVER, determinism=_never)
TABLE.define("median nanmedian kthvalue", determinism=_picks_any_tie)
TABLE.define("index_put _unsafe_index_put", determinism=lambda call: Determinism.ON_REQUEST)  # CPU threads race too
