"""Ranking, and the call that makes one."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, overload

from shardviz._api.layout import Layout
from shardviz._api.result import Result
from shardviz._core import words
from shardviz._core.dtypes import dtype_name
from shardviz._core.errors import ShardingError
from shardviz._core.estimate import Option
from shardviz._core.finding import Finding
from shardviz._core.hardware import CHIPS, chip_of
from shardviz._core.jobs import Job, checked_job
from shardviz._core.parsing import checked_count
from shardviz._core.placement import MAX_DEVICES
from shardviz._core.snapshot import Match, Snapshot, name_pattern
from shardviz._inspect.findings.capacity import nothing_fits
from shardviz._inspect.fixes import with_fixes
from shardviz._planner.code import plan_code
from shardviz._planner.planner import Planner, Terms
from shardviz._planner.searching import Candidate
from shardviz._sharding.sharders.parallel import ParallelSharder
from shardviz._views.page import Page
from shardviz._views.pages.ranking_page import ranking_page


class _Entry(Layout):
    """A plan in a ranking. Its tensors are laid out only when they are asked for."""

    def __init__(self, planner: Planner, terms: Terms, candidate: Candidate) -> None:
        self._planner, self._candidate, self._judged = planner, candidate, True
        self._terms = terms._replace(job=candidate.estimate.job)

    @cached_property
    def _snapshot(self) -> Snapshot:  # type: ignore[override]
        return self._planner.plan(self.mesh_sizes, self.sharder, self._terms)

    @property
    def estimate(self) -> Any:
        return self._candidate.estimate

    @property
    def mesh_sizes(self) -> dict[str, int]:
        return dict(self._candidate.sizes)

    @property
    def sharder(self) -> ParallelSharder:
        return ParallelSharder(*self._candidate.strategy[:4])

    @property
    def code(self) -> str:
        """Python that makes this plan, with a function `set_up` that puts the job on the mesh."""
        sharder = [f"sharder = sv.{self.sharder!r}"]
        return plan_code(self._planner, self.mesh_sizes, sharder, self._terms)


class _Ranking(Result, Sequence[Layout]):
    """Plans for one job: those that fit, the fastest first, and then those that don't.

    Each also has `mesh_sizes`, `sharder`, `job` and `code`.
    """

    _COLUMNS = (
        *("mesh", "zero", "remat", "microbatches", "fits", "peak_nbytes", "seconds"),
        *("tokens_per_second", "mfu", "limit"),
    )

    def __init__(self, planner: Planner, terms: Terms, devices: int, is_fewest: bool) -> None:
        self._searcher, self._devices, self._is_fewest = planner.searcher(terms), devices, is_fewest
        self._title = planner.shapes(terms.dtype).snapshot.title
        candidates = self._searcher.ranked(devices)
        self._entries = [_Entry(planner, terms, candidate) for candidate in candidates]
        self._options = [candidate.option for candidate in candidates]

    @overload
    def __getitem__(self, index: int) -> Layout: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Layout]: ...

    def __getitem__(self, index: Any) -> Any:
        return self._entries[index]

    def __len__(self) -> int:
        return len(self._entries)

    @cached_property
    def findings(self) -> list[Finding]:
        if self._options[0].estimate.fits:
            return []
        other = self._searcher.fewest(self._devices + 1)
        found = nothing_fits(self._options[0], self._searcher.chip, other and other.remedy)
        return with_fixes([found], Snapshot(self._title, ()), None)

    def records(self) -> list[dict[str, Any]]:
        return [dict(zip(self._COLUMNS, _record(each), strict=True)) for each in self._options]

    def _page(self, match: Match | None = None) -> Page:
        pattern = name_pattern(match or "")
        options = [each for each in self._options if pattern.search(each.mesh)]
        if not options:
            raise ValueError(f"No mesh of this ranking matches {match!r}.")
        return ranking_page(
            self._title,
            self._searcher.job,
            self._searcher.chip,
            self._options,
            options,
            self.findings,
            self._is_fewest,
        )


def _record(option: Option) -> tuple[object, ...]:
    found = option.estimate
    settings = (getattr(found.job, name, None) for name in ("remat", "microbatches"))
    speed = found.seconds, found.tokens_per_second, found.mfu
    return option.mesh, option.zero, *settings, found.fits, found.peak_nbytes, *speed, found.limit


def search(
    model: Any,
    job: Job,
    *,
    chip: str,
    devices: int | None = None,
    dtype: object = None,
    optimizer: str | None = None,
    sample: Any = None,
) -> _Ranking:
    """Ranks the meshes and settings on which a job could run, by their estimates.

    It tries replica, FSDP, tensor and expert axes, ZeRO's stages, and whatever the job leaves open.
    Pipeline and context parallelism are not searched.

    Args:
        model: Anything that `plan` takes.
        job: A `Training` or a `Serving`.
        chip: A name such as "v5e" or "h100".
        devices: How many there are. By default, the fewest that are rented and hold the job.
        dtype: As for `plan`.
        optimizer: "adam", the default for training, or "sgd".
        sample: As for `plan`.

    Example:
        sv.search("llama-3.1-70b", sv.Training(512, 8192), chip="v5p", devices=256)[0].code
    """
    if not chip_of(chip).flops:
        raise ValueError(f"A search needs times, so chip is one of {', '.join(CHIPS)}, not a size.")
    devices = None if devices is None else checked_count(devices, "devices", MAX_DEVICES)
    if optimizer is not None and str(optimizer).strip().lower() not in ("adam", "adamw", "sgd"):
        raise ValueError("search takes optimizer='adam' or 'sgd'. For optax, use sv.plan.")
    terms = Terms(None if dtype is None else dtype_name(dtype), optimizer, chip, checked_job(job))
    planner = Planner(model, sample)
    searcher = planner.searcher(terms)
    fewest = None if devices else searcher.fewest()
    count = devices or (fewest.devices if fewest else max(searcher.counts, default=1))
    if not searcher.ranked(count):
        near = sorted(sorted(searcher.counts, key=lambda n: abs(n - count))[:3])
        raise ShardingError(
            f"{job!r} doesn't divide over any mesh of {words.count(count, 'device')}. Give it a "
            f"multiple of {count * (getattr(job, 'microbatches', None) or 1):,} sequences"
            + (f", or use {' or '.join(f'{n:,}' for n in near)} devices." if near else ".")
        )
    return _Ranking(planner, terms, count, is_fewest=fewest is not None)
