"""Costs at real sizes, without data: shardlang's, beside a hand count of what FSDP and Megatron do.

`PYTHONPATH=tests python -m scoreboard` prints the table in the manual.
"""
