"""Ranks the ways to run a job. It scores one weight of each sort, so depth costs nothing."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

from shardviz._core.estimate import Estimate, Option
from shardviz._core.hardware import Chip, is_rented
from shardviz._core.jobs import Job, Training
from shardviz._core.placement import MAX_DEVICES, Spec
from shardviz._core.remedies import PlanAgain
from shardviz._core.tensor import Follower, TensorLayout
from shardviz._core.types import Kind
from shardviz._models.roles import Role
from shardviz._planner.blueprints import Blueprint, is_weight
from shardviz._planner.device_state import DeviceState, Weight, axes_of
from shardviz._planner.estimates import divisors, estimates, least_seconds, sort_key, step_of
from shardviz._planner.steps import JobStep
from shardviz._planner.training_state import state_itemsizes, trained_weights
from shardviz._planner.workload import Workload
from shardviz._sharding.sharders.strategy import Splitter, Strategy

_WIDEST = 64
"""Of a tensor axis, and of an expert axis."""
_NEAR = 2
"""A mesh that can't hold the weights and state is scored only this near to the best at that."""


class Candidate(NamedTuple):
    sizes: dict[str, int]
    strategy: Strategy
    estimate: Estimate

    @property
    def devices(self) -> int:
        return math.prod(self.sizes.values())

    @property
    def option(self) -> Option:
        return Option(tuple(self.sizes.items()), self.strategy.zero, self.estimate)

    @property
    def remedy(self) -> PlanAgain:
        sizes, uses = tuple(self.sizes.items()), tuple(self.strategy.axes.items())
        return PlanAgain(sizes, uses, zero=self.strategy.zero, job=self.estimate.job)


class Searcher:
    def __init__(
        self,
        model: Blueprint,
        work: Workload,
        job: Job,
        chip: Chip,
        optimizer: object,
        known: dict[Hashable, JobStep] | None = None,
    ) -> None:
        """`known` keeps each mesh's loads, for searches that differ only in their batches."""
        self._steps = {} if known is None else known
        self._model, self.job, self.chip, self._optimizer = model, job, chip, optimizer
        self._is_training = isinstance(job, Training)
        if self._is_training:
            trained_weights(model)  # raises if there are none
        snapshot = model.as_held(self._is_training)
        firsts: dict[Hashable, TensorLayout] = {}
        first_of = {t.name: firsts.setdefault(self._sort_of(t), t).name for t in snapshot.tensors}
        counts = Counter(first_of.values())
        self._sorts = [(tensor, counts[tensor.name]) for tensor in firsts.values()]
        self._planned = {t.name: replace(t, abstract=True) for t in firsts.values()}
        self._work = work.renamed(first_of)
        self.first = cache(self._first)
        self._rankings: dict[int, list[Candidate]] = {}

    def _sort_of(self, tensor: TensorLayout) -> Hashable:
        structure = self._model.structure
        role, base = structure.roles.get(tensor.name), None
        if isinstance(role, Follower):
            base = role.dims, self._sort_of(structure.by_name[role.base])
        return (
            *(tensor.shape, tensor.nbytes, tensor.itemsize, tensor.kind, self._is_trained(tensor)),
            *(structure.stack_dims.get(tensor.name), base or (role and role.likeness)),  # type: ignore[union-attr]
        )

    def _is_trained(self, tensor: TensorLayout) -> bool:
        return self._is_training and is_weight(tensor) and tensor.name not in self._model.frozen

    @cached_property
    def _widths(self) -> tuple[list[int], list[int]]:
        """The sizes of a tensor axis that shard the most work, and those of an expert axis."""
        roles = [(t, self._model.structure.roles.get(t.name)) for t, _ in self._sorts]
        known = [(tensor, role) for tensor, role in roles if isinstance(role, Role)]
        heads = [role.query_heads for _, role in known if role.query_heads]
        units = [tensor.shape[role.out_dim] for tensor, role in known if role.part == "up"]
        experts = [t.shape[-3] for t, role in known if role.expert and len(t.shape) > 2]
        # A model whose heads nothing divides can still split its MLPs.
        widths = {*divisors(math.gcd(*heads) or 1), *(n for n in (2, 4, 8) if units)}
        widths |= set() if heads else {*divisors(math.gcd(*units) or 1)}
        return (
            sorted(n for n in widths if n <= _WIDEST),
            [n for n in divisors(math.gcd(*experts) or 1) if n <= _WIDEST],
        )

    def _unit(self) -> int:
        """The most devices over which the batch can be sharded."""
        count = getattr(self.job, "microbatches", None) or 1
        return self.job.batch // count if self.job.batch % count == 0 else 0

    def _meshes(self, devices: int) -> Iterator[tuple[dict[str, int], Strategy]]:
        tensors, experts = self._widths
        for tensor in (n for n in tensors if devices % n == 0 and self._unit()):
            rest = devices // tensor
            for expert in (n for n in experts if rest % n == 0 and self._unit() % rest == 0):
                for fsdp in reversed(divisors(rest // expert)):
                    sizes = {"replica": rest // expert // fsdp, "data": fsdp}
                    sizes |= {"expert": expert, "model": tensor}
                    sizes = {axis: n for axis, n in sizes.items() if n > 1} or {"data": 1}
                    axes = (axis if axis in sizes else None for axis in ("data", "model", "expert"))
                    strategy = Strategy(*axes)  # type: ignore[arg-type]
                    for zero in (3, 2, 1) if self._is_training and fsdp > 1 else (3,):
                        yield sizes, strategy._replace(zero=zero)

    def _least_nbytes(self, sizes: dict[str, int], strategy: Strategy) -> float:
        """If every axis but the replicas' split every tensor that it may."""
        weights, state = self._totals
        split = math.prod(sizes.values()) / sizes.get("replica", 1)
        return (weights * (sizes.get("data", 1) if strategy.zero < 3 else 1) + state) / split

    @cached_property
    def _totals(self) -> tuple[int, int]:
        parts = self._holdings({"data": 1}, Strategy()).parts
        return parts["weights"], sum(parts.values()) - parts["weights"]

    def _holdings(self, sizes: dict[str, int], strategy: Strategy) -> DeviceState:
        splitter, weights = Splitter(strategy, self._model.structure, sizes), {}
        parts: Counter[str] = Counter()
        counts: Counter[Weight] = Counter()

        def placed(tensor: TensorLayout, kind: Kind) -> tuple[Spec, int]:
            spec = splitter.spec(tensor, kind)
            return spec, math.prod(tensor.shape) // math.prod([sizes[a] for a in axes_of(spec)])

        for tensor, count in self._sorts:
            own = spec, elements = placed(tensor, tensor.kind)
            planned = self._planned[tensor.name]
            parts["weights"] += count * planned.nbytes_of(elements)
            gradient, state = None, axes_of(spec)
            if self._is_trained(tensor):
                of_gradient = placed(tensor, "gradient") if strategy.zero == 2 else own
                of_state = placed(tensor, "optimizer state") if strategy.zero < 3 else own
                gradient, state = axes_of(of_gradient[0]), axes_of(of_state[0])
                parts["gradients"] += count * tensor.itemsize * of_gradient[1]
                for part, itemsize in state_itemsizes(self._optimizer, tensor.itemsize).items():
                    parts[part] += count * itemsize * of_state[1]
            weights[tensor.name] = Weight(tensor.shape, planned.nbytes, spec, gradient, state)
            counts[weights[tensor.name]] += count
        batch = tuple(axis for axis in sizes if axis != strategy.tensor)
        tensor_axis = tuple(axis for axis in sizes if axis == strategy.tensor)
        return DeviceState(sizes, batch, tensor_axis, weights, counts, parts)

    def _step(self, sizes: dict[str, int], strategy: Strategy) -> JobStep:
        key = *sizes.items(), strategy
        if key not in self._steps:
            self._steps[key] = step_of(self._work, self._holdings(sizes, strategy), self.chip)
        return self._steps[key]

    def _might_fit(self, devices: int) -> list[tuple[dict[str, int], Strategy]]:
        meshes = [(self._least_nbytes(*mesh), mesh) for mesh in self._meshes(devices)]
        most = max(self.chip.memory, _NEAR * min((nbytes for nbytes, _ in meshes), default=0))
        return [mesh for nbytes, mesh in meshes if nbytes <= most]

    def _scored(self, sizes: dict[str, int], strategy: Strategy) -> list[Candidate]:
        found = estimates(self._step(sizes, strategy), self.job, self.chip)
        return [Candidate(sizes, strategy, estimate) for estimate in found]

    def _first(self, devices: int) -> Candidate | None:
        """The first of `ranked`, without scoring the meshes that can't beat one that fits."""
        best = None
        for mesh in self._might_fit(devices):
            pace = best and best.estimate.fits and best.estimate.seconds
            if not (pace and least_seconds(self._step(*mesh), self.job) >= pace):
                rivals = [*filter(None, [best]), *self._scored(*mesh)]
                best = min(rivals, key=lambda each: sort_key(each.estimate))
        return best

    def ranked(self, devices: int) -> list[Candidate]:
        """Those that fit, the fastest first, and then the others, the nearest first."""
        if devices not in self._rankings:
            found = [each for mesh in self._might_fit(devices) for each in self._scored(*mesh)]
            self._rankings[devices] = sorted(found, key=lambda each: sort_key(each.estimate))
        return self._rankings[devices]

    def best(self, devices: int) -> Candidate | None:
        first = self.first(devices)
        return first if first and first.estimate.fits else None

    @cached_property
    def counts(self) -> list[int]:
        """The numbers of devices that can be rented, and that the batch can be sharded over."""
        counts = {n * width for n in divisors(self._unit() or 1) for width in self._widths[0]}
        usable = (n for n in counts if self._unit() and n <= MAX_DEVICES)
        return sorted(n for n in usable if is_rented(self.chip, n))

    def fewest(self, least: int = 1) -> Candidate | None:
        """The best on the fewest devices that hold the job, from so many up."""
        least = max(least, math.ceil(sum(self._totals) / self.chip.memory))
        return next(filter(None, (self.best(n) for n in self.counts if n >= least)), None)
