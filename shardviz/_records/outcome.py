"""What one transform made of one function."""

from dataclasses import dataclass

from shardviz._records.snapshot import Snapshot

TRANSFORMS = ("forward", "vmap", "grad", "jacrev", "jacfwd", "jvp", "vjp")


@dataclass(frozen=True)
class Outcome:
    result: Snapshot | None = None
    lost: tuple[str, ...] = ()
    """The results that are split less than the input was."""
    reason: str = ""
    """Why there is no result."""
