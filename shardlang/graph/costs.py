"""Pickles name `Hardware` by this module."""

from shardlang.rules.costs import Hardware

__all__ = ["Hardware"]
