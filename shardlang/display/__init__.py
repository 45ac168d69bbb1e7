"""Pictures of layouts and plans, and reports of what a program costs."""

from shardlang.display.pictures import show
from shardlang.display.reports import save

__all__ = ["save", "show"]
