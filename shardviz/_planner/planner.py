"""A model that has been read once, to be planned on any mesh and for any job."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from shardviz._core.hardware import CHIPS, chip_of
from shardviz._core.jobs import Job, Serving, Training, checked_job
from shardviz._core.parsing import is_batch_axis
from shardviz._core.snapshot import Snapshot
from shardviz._core.types import bits_of
from shardviz._models.members import is_torch_module
from shardviz._planner.blueprints import Blueprint, blueprint, is_description
from shardviz._planner.device_state import device_state_of
from shardviz._planner.estimates import estimate
from shardviz._planner.layouts import lay_out
from shardviz._planner.passes.work import followed_module, work_of
from shardviz._planner.searching import Searcher
from shardviz._planner.workload import Workload
from shardviz._sharding.sharders.assignment import Sharder

_USUAL_LENGTH = 4096
_QUANTISED = (
    "The weights count as quantised, as another engine holds them. shardviz itself runs only "
    'dequantised ones: for those, pass dtype="bf16".'
)
_HEADLESS = (
    "The config names no architectures, so the model was built without an output head, and no "
    "logits are counted."
)
_NO_TENSOR_AXIS = (
    "Every axis is taken to shard the batch. For tensor parallelism, call an axis model, tensor or "
    "tp, or name it in a ParallelSharder."
)


class Terms(NamedTuple):
    """All that a plan depends on, besides its model, its mesh and its sharder."""

    dtype: Any = None
    optimizer: Any = None
    chip: Any = None
    job: Job | None = None

    def checked(self) -> "Terms":
        """With Adam, if the job trains and names no optimizer."""
        if self.job is None:
            return self
        if self.chip is None:
            raise ValueError(f"A job needs chip=, one of {', '.join(CHIPS)} or a size.")
        if isinstance(checked_job(self.job), Serving) and self.optimizer is not None:
            raise ValueError("Serving has no optimizer. Leave optimizer= out, or plan Training.")
        is_open = isinstance(self.job, Training) and self.optimizer is None
        return self._replace(optimizer="adam") if is_open else self


class Planner:
    def __init__(self, model: Any, sample: Any = None) -> None:
        self._model, self._sample, self._shapes = model, sample, blueprint(model)
        self.shapes = lru_cache(maxsize=4)(self._shapes.cast)
        self._work = lru_cache(maxsize=16)(self._read_work)
        self._meshes: Any = lru_cache(maxsize=4)(lambda _: {})
        self._searcher = lru_cache(maxsize=4)(self._new_searcher)

    @property
    def name(self) -> str | None:
        """The name or path that it was given by."""
        return os.fspath(self._model) if isinstance(self._model, str | os.PathLike) else None

    @property
    def has_sample(self) -> bool:
        return self._sample is not None

    @property
    def is_torch(self) -> bool:
        return is_description(self._model) or is_torch_module(self._model)

    @cached_property
    def _module(self) -> tuple[Any, str]:
        return followed_module(self._model)

    @property
    def usual_length(self) -> int | None:
        """Of a sequence, for a first job. A sample or an image has its own."""
        module = self._module[0]
        if self.has_sample or getattr(module, "main_input_name", "") == "pixel_values":
            return None
        most = getattr(getattr(module, "config", None), "max_position_embeddings", None)
        return most if type(most) is int and 0 < most <= _USUAL_LENGTH // 4 else _USUAL_LENGTH

    def _read_work(self, dtype: Any, job: Job) -> Workload:
        shapes: Blueprint = self.shapes(dtype)
        work = work_of(*self._module, shapes, job, self._sample)
        notes = [_QUANTISED] if self.is_quantised(Terms(dtype, job=job)) else []
        if (
            is_description(self._model)
            and type(self._module[0]).__name__.endswith("Model")
            and not hasattr(self._module[0], "lm_head")
            and not getattr(self._module[0].config, "architectures", None)
        ):
            notes.append(_HEADLESS)
        return replace(work, assumptions=(*work.assumptions, *notes))

    def is_quantised(self, terms: Terms) -> bool:
        shapes: Blueprint = self.shapes(terms.dtype)
        is_narrow = terms.dtype is not None and bits_of(terms.dtype) < 16
        held = shapes.as_held(isinstance(terms.job, Training)) if terms.job else shapes.snapshot
        return is_narrow or held is not shapes.snapshot

    def work(self, terms: Terms) -> Workload:
        assert terms.job is not None
        return self._work(terms.dtype, type(terms.job)(1, terms.job.length))

    def _new_searcher(self, terms: Terms) -> Searcher:
        assert terms.job is not None
        model, chip = self.shapes(terms.dtype), chip_of(terms.chip)
        known = self._meshes(terms._replace(job=type(terms.job)(1, terms.job.length)))
        return Searcher(model, self.work(terms), terms.job, chip, terms.optimizer, known)

    def searcher(self, terms: Terms) -> Searcher:
        return self._searcher(terms.checked())

    def plan(self, sizes: Mapping[str, int], sharder: Sharder, terms: Terms) -> Snapshot:
        terms = terms.checked()
        plan = lay_out(self.shapes(terms.dtype), sizes, sharder, terms.optimizer, terms.chip)
        if terms.job is None or plan.chip is None:
            return plan
        held = device_state_of(plan, sharder)
        found = estimate(self.work(terms), held, terms.job, plan.chip)
        if not held.tensor and any(n > 1 and not is_batch_axis(axis) for axis, n in sizes.items()):
            found = replace(found, assumptions=(*found.assumptions, _NO_TENSOR_AXIS))
        if not found.fits:
            found = replace(found, remedy=self._remedy(terms, math.prod(sizes.values())))
        return replace(plan, estimate=found)

    def _remedy(self, terms: Terms, devices: int) -> Any:
        """On the same devices if it can be, and with the job's own settings before any others."""
        assert terms.job is not None
        free = terms._replace(job=type(terms.job)(terms.job.batch, terms.job.length))
        own = self.searcher(terms)
        freed = self.searcher(free) if isinstance(terms.job, Training) else own
        best = own.best(devices) or freed.best(devices) or freed.fewest(devices)
        return best and best.remedy
