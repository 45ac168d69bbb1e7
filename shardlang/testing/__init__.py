"""For users' own test suites: Hypothesis strategies, and checks against one device."""

try:
    import hypothesis  # noqa: F401
except ImportError as error:
    raise ImportError('shardlang.testing needs Hypothesis: pip install "shardlang[testing]"') from error

from shardlang.testing.generators import layouts, meshes, shapes, specs

__all__ = ["layouts", "meshes", "shapes", "specs"]
