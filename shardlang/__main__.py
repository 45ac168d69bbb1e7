"""`python -m shardlang` is the `shardlang` command."""

from shardlang.cli import command

raise SystemExit(command())
