"""For users' own test suites: Hypothesis strategies, and checks against one device."""

try:
    import hypothesis  # noqa: F401
except ImportError as error:
    raise ImportError('shardlang.testing needs Hypothesis: pip install "shardlang[testing]"') from error

from shardlang.testing.generators import layouts, meshes, shapes, specs
from shardlang.testing.modules import check_module
from shardlang.testing.ops import check_op
from shardlang.testing.random_programs import check_program, programs, random_program

__all__ = [
    "check_module",
    "check_op",
    "check_program",
    "layouts",
    "meshes",
    "programs",
    "random_program",
    "shapes",
    "specs",
]
