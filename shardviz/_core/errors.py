"""The error raised about layouts, and warnings."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Self

_OURS = ("shardviz", "contextlib", "torch")


class ShardingError(ValueError, AssertionError):
    """A layout is impossible or wrong.

    It is also an AssertionError, which is what callers of torchax's sharders catch.
    """

    __module__ = "shardviz"

    heading = ""
    problems: Sequence[str] = ()
    """One for each tensor or finding, if the error is a list of them."""
    cause = ""
    """What is wrong, without the tensor's name, if the error is about one tensor."""

    @classmethod
    def listing(cls, heading: str, problems: Sequence[str], unchanged: bool = False) -> Self:
        first = f"{heading} Nothing was changed." if unchanged else heading
        error = cls("\n  ".join([first, *problems]))
        error.heading, error.problems = heading, problems
        return error

    @classmethod
    def about(cls, tensor: str, cause: str) -> Self:
        error = cls(f"{tensor}: {cause}")
        error.cause = cause
        return error


def warn(message: str) -> None:
    """Gives a warning that points at the user's own line, however deep the call has gone."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _OURS:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
