"""`auto_shard`: trace a training step, state the choice of specs as an integer program, and solve it."""
