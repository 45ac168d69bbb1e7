"""`ShardedTensor`: the dispatch of its ops, its views and gradients, and the ways to make one."""

from shardlang.tensor.sharded import ShardedTensor

__all__ = ["ShardedTensor"]
