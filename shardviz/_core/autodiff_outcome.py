"""What one transform made of one function."""

from dataclasses import dataclass

from shardviz._core.snapshot import Snapshot

TRANSFORMS = ("forward", "vmap", "grad", "jacrev", "jacfwd", "jvp", "vjp")


@dataclass(frozen=True)
class Outcome:
    result: Snapshot | None = None
    lost: tuple[str, ...] = ()
    """The results that are sharded less than the input was."""
    reason: str = ""
    """Why there is no result."""
    failure: str = ""
    """The kind of reason, such as the name of an error."""

    @property
    def explanation(self) -> str:
        return self.failure and f"{self.failure}: {self.reason}"
