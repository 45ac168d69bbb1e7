"""Whole programs: recording them, tracing them, compiling them and searching for their specs."""
