"""Errors, warnings, and the user's line that they name."""

import functools
import os
import sys
import sysconfig
import traceback
from types import FrameType

import torch

_OURS = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))
_STANDARD = sysconfig.get_path("stdlib")


class ShardingError(ValueError):
    """A refusal. The message says what was given, why it cannot work and what to do."""

    __module__ = "shardlang"


class RankError(ShardingError, RuntimeError):
    """A rank failed, left or fell out of step, so the job cannot go on."""

    __module__ = "shardlang"


class NeedsDataError(ShardingError):
    """Something that reads values was asked of a tensor that has none here."""

    def __init__(self, message: str, what: str = "") -> None:
        super().__init__(message)
        self.what = what


def needs_data(what: str, advice: str) -> NeedsDataError:
    return NeedsDataError(f"{what} needs data{advice}", what)


class EscapedError(ShardingError):
    """A tensor that `jit` traced was used after its trace."""


class EagerOnlyError(ShardingError):
    """The function does what one autograd node cannot stand for. `jit` then runs it as it is."""

    def __str__(self) -> str:
        return f"the function cannot be planned as a whole, because {self.args[0]}"


class FallbackWarning(UserWarning):
    """A result is right, but came the slow way: an op gathered its operands, or `jit` ran a call op by op."""

    __module__ = "shardlang"


def pointing(problem: str, text: str, at: int, label: str, advice: str) -> ShardingError:
    """An error with a caret under character `at` of `text`."""
    start = max(0, at - 60)
    shown = "".join(c if c.isprintable() else " " for c in text[start : at + 60])
    return ShardingError(f"{problem}\n    {shown}\n    {' ' * (at - start)}^ {label}\n  {advice}")


def user_line(error: BaseException | None = None) -> str:
    """`file:line` of the innermost caller outside shardlang, PyTorch and the standard library; or of `error`'s."""
    frame = sys._getframe(1)
    raised = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)] if error else ()
    for path, line in reversed(raised):
        if not is_library(path):
            return f"{path}:{line}"
    frame = _users_frame(frame)
    if is_library(frame.f_code.co_filename):  # a GPU's backward pass has its own thread, with no frame of the user's
        # Not a generator: that would keep this very frame, and so every caller's tensors, in a reference cycle.
        waiting = [top for top in sys._current_frames().values() if top.f_code.co_name == "_engine_run_backward"]
        frame = _users_frame(waiting[0] if waiting else frame)
    path = frame.f_code.co_filename
    if path == "<dynamic-code>":  # a function of the main script, which `launch` sent by value
        path = frame.f_globals.get("__file__", path)
    return f"{path}:{frame.f_lineno}"


def _users_frame(frame: FrameType) -> FrameType:
    while frame.f_back and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


@functools.lru_cache(maxsize=1024)
def is_library(path: str) -> bool:
    """Whether a source file is shardlang's, PyTorch's or the standard library's."""
    standard = path.startswith(_STANDARD) and "-packages" not in path
    return standard or path.startswith((*_OURS, "<shardlang", "<frozen", "<attrs", "<eval_with_key"))
