"""Code that is written for one shard: the collectives, `shard_map`, `sharded_op` and `register_rule`."""
