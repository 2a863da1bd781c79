"""What a saved plan holds of its job and estimate. It is a part of `schema`, since version 2."""

from dataclasses import asdict
from typing import Any, NotRequired, TypedDict

from shardviz._records.estimate import Estimate, Moment
from shardviz._records.jobs import Job, Serving, Training
from shardviz._records.remedies import PlanAgain


class SavedTraining(TypedDict):
    batch: int
    sequence: int | None
    remat: str | None
    microbatches: int | None


class SavedServing(TypedDict):
    batch: int
    context: int | None
    cache_dtype: str | None


class SavedJob(TypedDict, total=False):
    training: SavedTraining
    serving: SavedServing


class SavedRemedy(TypedDict):
    axes: tuple[tuple[str, int], ...]
    uses: tuple[tuple[str, str], ...]
    zero: int
    job: SavedJob


class SavedEstimate(TypedDict):
    job: SavedJob
    memory: tuple[tuple[str, int], ...]
    time: tuple[tuple[str, float], ...]
    hidden: tuple[tuple[str, float], ...]
    tokens: int
    ideal_seconds: float
    limit: str
    assumptions: tuple[str, ...]
    first_token_seconds: float | None
    largest_batch: int | None
    moments: tuple[tuple[float, int, int, str], ...]
    chosen: tuple[str, ...]
    remedy: NotRequired[SavedRemedy]


_AS_THEY_ARE = (
    *("tokens", "ideal_seconds", "limit", "assumptions", "first_token_seconds", "largest_batch"),
    "chosen",
)
_PARTS = ("memory", "time", "hidden")


def _saved_job(job: Any) -> dict[str, Any]:
    return {type(job).__name__.lower(): asdict(job)}


def to_saved(estimate: Estimate) -> dict[str, Any]:
    saved = {"job": _saved_job(estimate.job), "moments": estimate.moments}
    saved |= {name: list(getattr(estimate, name).items()) for name in _PARTS}
    saved |= {name: getattr(estimate, name) for name in _AS_THEY_ARE}
    if fix := estimate.remedy:
        job = _saved_job(fix.job)
        saved["remedy"] = {"axes": fix.sizes, "uses": fix.uses, "zero": fix.zero, "job": job}
    return saved


def _job_from(saved: SavedJob) -> Job:
    if len(saved) != 1:
        raise ValueError("a job is either training or serving")
    return Training(**saved["training"]) if "training" in saved else Serving(**saved["serving"])


def estimate_from(saved: SavedEstimate, capacity: int) -> Estimate:
    """Raises ValueError if it can't be one."""
    given: Any = saved
    job, fix = _job_from(saved["job"]), saved.get("remedy")
    if not (capacity and saved["memory"]) or not all(hasattr(job, n) for n in saved["chosen"]):
        raise ValueError("its estimate has no chip, no memory, or a setting that no job has")
    if fix and not {use for use, _ in fix["uses"]} <= {"fsdp", "tensor", "expert"}:
        raise ValueError("its estimate's fix is for no sharder")
    return Estimate(
        job=job,
        capacity=capacity,
        moments=tuple(Moment(*moment) for moment in saved["moments"]),
        remedy=PlanAgain(fix["axes"], fix["uses"], zero=fix["zero"], job=_job_from(fix["job"]))
        if fix
        else None,
        **{name: dict(given[name]) for name in _PARTS},  # type: ignore[arg-type]
        **{name: given[name] for name in _AS_THEY_ARE},
    )
