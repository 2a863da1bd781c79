"""Layouts for hardware that isn't here: on one mesh, or ranked over all."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, overload

import jax

from shardviz._api.layout import Layout
from shardviz._api.mesh import Mesh, checked_sharder
from shardviz._api.result import Result
from shardviz._core import words
from shardviz._core.errors import ShardingError
from shardviz._core.estimate import Option
from shardviz._core.finding import Finding
from shardviz._core.hardware import CHIPS, chip_of
from shardviz._core.jobs import Job, checked_job
from shardviz._core.parsing import axis_sizes, checked_count
from shardviz._core.placement import MAX_DEVICES
from shardviz._core.snapshot import Match, Snapshot, name_pattern
from shardviz._core.types import dtype_name
from shardviz._inspect.findings.capacity import nothing_fits
from shardviz._inspect.fixes import with_fixes
from shardviz._planner.code import plan_code
from shardviz._planner.layouts import usual_sharder
from shardviz._planner.planner import Planner, Terms
from shardviz._planner.searching import Candidate
from shardviz._sharding.sharders.assignment import Sharder
from shardviz._sharding.sharders.parallel import ParallelSharder
from shardviz._views.page import Page
from shardviz._views.pages.ranking_page import ranking_page


def plan(
    model: Any,
    mesh: Any,
    sharder: Sharder | None = None,
    *,
    dtype: object = None,
    optimizer: Any = None,
    chip: str | int | None = None,
    job: Job | None = None,
    sample: Any = None,
) -> Layout:
    """How a model would be placed on a mesh, and what a job would take there. It needs no devices.

    Args:
        model: A torch module (meta or live), a pytree of shapes, an abstract Flax model, a
            transformers config, config.json, folder or hub name, a safetensors file or index, or
            a built-in name such as "llama-3.1-70b", "qwen3-32b" or "deepseek-v3".
        mesh: Axis sizes, as `{"data": 32, "model": 8}` or "data=32,model=8", or any mesh.
        sharder: By default the mesh's own, or Flax's annotations, or a ParallelSharder that takes
            an axis named "model", "tensor" or "tp" for tensor parallelism, "expert" or "ep" for
            experts, and "fsdp", "data" or the first other one for FSDP. It leaves "replica" out.
        dtype: Casts floating-point weights, as "bf16" does. With this or an optimizer, a config's
            quantisation is undone.
        optimizer: "adam", "sgd" or an optax transformation, which adds gradients and state.
        chip: A name such as "v5e" or "h100", or a size such as "24 GiB", to measure against. By
            default it is that of `Mesh.for_chip`.
        job: A `Training`, which implies Adam, or a `Serving`. The plan's `estimate` then tells
            whether it fits the chip, and how fast it runs.
        sample: For a job on a module of your own, what it is called with: a tensor, a tuple of
            arguments or a dict of keywords. Only the shapes are used.

    Example:
        sv.plan("llama-3.1-70b", {"data": 32, "model": 8}, chip="v5e", job=sv.Training(512, 8192))
    """
    if isinstance(mesh, Mesh):
        sharder = mesh._sharder if sharder is None else sharder
        chip = mesh._chip if chip is None else chip
    sizes = sizes_of(mesh)
    if sample is not None and job is None:
        raise ValueError("sample= is for estimating a job. Pass job= too, or leave it out.")
    terms = Terms(None if dtype is None else dtype_name(dtype), optimizer, chip, job).checked()
    planner = Planner(model, sample)
    if sharder is None:
        sharder = usual_sharder(planner.shapes(terms.dtype), sizes)
    return Layout(planner.plan(sizes, checked_sharder(sharder), terms))


def sizes_of(mesh: Any) -> dict[str, int]:
    mesh = mesh.jax_mesh if isinstance(mesh, Mesh) else mesh
    is_jax = isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh)
    return axis_sizes(mesh.shape if is_jax else mesh)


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
