"""`python -m shardlang` is the `shardlang` command."""

from shardlang.cli import main

raise SystemExit(main())
