"""What a job is expected to take on a mesh."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from shardviz._core import words
from shardviz._core.jobs import Job
from shardviz._core.remedies import PlanAgain

OVER = "communication over "
"""Begins the name of each part of a step that crosses mesh axes."""


class Moment(NamedTuple):
    """The memory that comes and goes, at one point of a step."""

    position: float
    """The share of the step's time that has passed, from 0 to 1."""
    activations: int
    temporaries: int
    name: str = ""


@dataclass(frozen=True, repr=False)
class Estimate:
    """A job's memory on the fullest device, and the time of its step. Nothing here was measured.

    A step of serving gives each sequence one more token. Times are None for a chip that is known
    only by its size.
    """

    job: Job
    """With all that was left open filled in."""
    memory: dict[str, int]
    """The bytes of each part at the peak."""
    capacity: int
    time: dict[str, float]
    """The seconds of each part of a step. Communication counts only where it is waited for."""
    hidden: dict[str, float]
    """The seconds of communication that pass behind other work."""
    tokens: int
    """Of one step, on all devices."""
    ideal_seconds: float
    """What the model's own FLOPs would take at the chips' peak rate."""
    limit: str
    """A sentence that says what holds the job back."""
    assumptions: tuple[str, ...] = ()
    first_token_seconds: float | None = None
    """In serving, for one prompt that fills the context."""
    largest_batch: int | None = None
    """In serving, the most sequences that fit."""
    moments: tuple[Moment, ...] = ()
    chosen: tuple[str, ...] = field(default=(), compare=False)
    """The job's settings that were left open."""
    remedy: PlanAgain | None = field(default=None, compare=False)
    """If it doesn't fit, the best that does."""

    @property
    def peak_nbytes(self) -> int:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool:
        return self.peak_nbytes <= self.capacity

    @property
    def seconds(self) -> float | None:
        return sum(self.time.values()) or None

    @property
    def tokens_per_second(self) -> float | None:
        """The throughput of all devices together."""
        return self.seconds and self.tokens / self.seconds

    @property
    def mfu(self) -> float | None:
        """The share of the peak FLOP/s that does the model's own work, without recomputation."""
        return self.seconds and self.ideal_seconds / self.seconds

    def __repr__(self) -> str:
        verdict = "fits" if self.fits else "doesn't fit"
        step = f", {words.duration(self.seconds)} a step" if self.seconds else ""
        peak, capacity = map(words.size, (self.peak_nbytes, self.capacity))
        return f"<estimate: {verdict}, {peak} of {capacity}{step}>"


class Option(NamedTuple):
    """One way to run a job, as a ranking lists it."""

    axes: tuple[tuple[str, int], ...]
    zero: int
    estimate: Estimate

    @property
    def mesh(self) -> str:
        return " × ".join(f"{axis}={size}" for axis, size in self.axes)

    @property
    def devices(self) -> int:
        return math.prod(size for _, size in self.axes)
