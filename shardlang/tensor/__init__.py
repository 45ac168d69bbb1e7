"""Tensors: `ShardedTensor`, the dispatch of its ops, and the ways to make one."""

from shardlang.tensor import dispatch, grads, kernels, pieces, placing

__all__ = ["dispatch", "grads", "kernels", "pieces", "placing"]
