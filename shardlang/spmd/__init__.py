"""Code that users write for one shard: `sharded_op` and `register_rule`."""
