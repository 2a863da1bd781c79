"""What a state comes to: a plan with its sharder and code, or the inputs that are refused."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shardviz._core.errors import ShardingError
from shardviz._core.hardware import chip_of
from shardviz._core.jobs import Serving, Training
from shardviz._core.parsing import axis_sizes, axis_uses, checked_count
from shardviz._core.placement import Spec, spec_code
from shardviz._core.snapshot import Snapshot
from shardviz._core.types import TRAINING_KINDS
from shardviz._core.words import quoted
from shardviz._inspect.fixes.literals import Globs
from shardviz._planner.code import plan_code
from shardviz._planner.estimates import Indivisible
from shardviz._planner.planner import Terms
from shardviz._planner.searching import Searcher
from shardviz._sharding.sharders.assignment import Sharder
from shardviz._sharding.sharders.parallel import ParallelSharder
from shardviz._sharding.sharders.rules import RuleSharder
from shardviz._sharding.sharders.simple import Annotated
from shardviz._sharding.sharders.specs import partition_spec
from shardviz._views.explorer.state import ANNOTATED, GIVEN, STRATEGIES, Inputs
from shardviz._views.explorer.subjects import Subject

Refusals = dict[str, Exception]
"""By the name of the control that is at fault."""
BAD_INPUT = (ValueError, TypeError, OSError, ImportError)


@contextlib.contextmanager
def blaming(refusals: Refusals, control: str) -> Iterator[None]:
    try:
        yield
    except BAD_INPUT as error:
        refusals[control] = error


@dataclass(frozen=True)
class ReadInputs:
    """The inputs, each read by itself. What is refused is None."""

    state: Inputs
    subject: Subject | None
    sizes: dict[str, int] | None
    terms: Terms | None
    given: Sharder | None
    refusals: Refusals

    def strategy(self, sizes: Mapping[str, int]) -> Sharder:
        if self.state.strategy in (GIVEN, ANNOTATED):
            return self.given if self.state.strategy == GIVEN and self.given else Annotated(None)
        (fsdp, tensor, zero), uses = STRATEGIES[self.state.strategy], axis_uses(sizes)
        return ParallelSharder(
            uses.get("fsdp") if fsdp else None,
            uses.get("tensor") if tensor else None,
            uses.get("expert") if fsdp or tensor else None,
            zero,
        )

    def sharder(self, sizes: Mapping[str, int]) -> Sharder:
        rules = {pattern: partition_spec(spec) for pattern, spec in self.state.overrides}
        return RuleSharder(rules, self.strategy(sizes)) if rules else self.strategy(sizes)

    def searcher(self) -> Searcher | None:
        """None if there is no job, or no chip whose speed is known."""
        if not (self.subject and self.terms and self.terms.job and chip_of(self.terms.chip).flops):
            return None
        return self.subject.searcher(self.terms)


def read(state: Inputs, subject_of: Callable[[str], Subject], given: Sharder | None) -> ReadInputs:
    refusals: Refusals = {}
    subject = sizes = None
    with blaming(refusals, "model"):
        subject = subject_of(state.model)
    with blaming(refusals, "mesh"):
        sizes = axis_sizes(state.mesh)
    return ReadInputs(state, subject, sizes, _terms(state, refusals), given, refusals)


def _terms(state: Inputs, refusals: Refusals) -> Terms | None:
    terms = Terms(state.dtype or None, state.optimizer or None, state.chip or None)
    if not state.kind:
        return terms
    before, counts = len(refusals), dict[str, Any]()
    names = {"batch": "batch", "length": "length", "microbatches": "number of microbatches"}
    for control in list(names)[: 2 + (state.kind == "train")]:
        with blaming(refusals, control):
            text = getattr(state, control).strip()
            counts[control] = checked_count(text, f"The {names[control]}") if text else None
    if "batch" not in refusals and not counts["batch"]:
        refusals["batch"] = ValueError("A job needs a batch: how many sequences it takes at once.")
    if not state.chip:
        refusals["chip"] = ValueError("A job needs a chip to run on.")
    if len(refusals) > before:
        return None
    batch, length = counts["batch"], counts["length"]
    if state.kind == "serve":
        return terms._replace(optimizer=None, job=Serving(batch, length, state.cache_dtype or None))
    return terms._replace(job=Training(batch, length, state.remat or None, counts["microbatches"]))


@dataclass(frozen=True)
class Planned:
    reading: ReadInputs
    subject: Subject
    sizes: dict[str, int]
    terms: Terms
    plan: Snapshot

    @cached_property
    def code(self) -> str:
        strategy, lines = self.reading.strategy(self.sizes), []
        rules: dict[str, Spec] = dict(self.reading.state.overrides)
        if isinstance(strategy, ParallelSharder):
            lines.append(f"sharder = sv.{strategy!r}")
        else:  # any other sharder is written out
            weights = (t for t in self.plan.tensors if t.kind not in TRAINING_KINDS)
            specs = {tensor.name: tensor.placement.spec for tensor in weights}
            rules = Globs(specs, list(self.subject.shapes(None).snapshot.by_name)).by_layer()
        if rules:
            listed = [f"    {quoted(rule)}: {spec_code(spec)}," for rule, spec in rules.items()]
            lines += [
                "sharder = sv.RuleSharder({",
                *listed,
                "}, default=sharder)" if lines else "})",
            ]
        imports = [
            *self.subject.imports,
            *(["from jax.sharding import PartitionSpec as P"] if rules else []),
        ]
        job = self.plan.estimate.job if self.plan.estimate else None
        terms = self.terms._replace(job=job)
        return plan_code(self.subject, self.sizes, lines, terms, imports, self.subject.code)


def outcome_of(reading: ReadInputs) -> Planned | Refusals:
    subject, sizes, terms = reading.subject, reading.sizes, reading.terms
    refusals = dict(reading.refusals)
    if subject is None or sizes is None or terms is None:
        return refusals
    if terms.job:
        with blaming(refusals, "length"):
            subject.work(terms)
    if refusals:
        return refusals
    try:
        plan = subject.plan(sizes, reading.sharder(sizes), terms)
    except Indivisible as error:
        return dict.fromkeys(
            ["batch", *(["microbatches"] if reading.state.microbatches else [])], error
        )
    except ShardingError as error:
        return {"dims" if reading.state.overrides else "strategy": error}
    except BAD_INPUT as error:
        return {"dtype": error}
    return Planned(reading, subject, sizes, terms, plan)
