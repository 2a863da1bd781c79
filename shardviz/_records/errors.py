"""The error raised about layouts."""

from collections.abc import Sequence


class ShardingError(ValueError, AssertionError):
    """A layout is impossible or wrong.

    It is also an AssertionError, which is what callers of torchax's sharders catch.
    """

    __module__ = "shardviz"

    @classmethod
    def listing(cls, heading: str, problems: Sequence[str]) -> "ShardingError":
        return cls("\n  ".join([heading, *problems]))
