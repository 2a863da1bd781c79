"""Finds a mesh and a strategy on which a plan fits its chip, by planning each candidate."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from shardviz._core import remedies
from shardviz._core.parsing import axis_uses
from shardviz._core.placement import MAX_DEVICES, full_spec
from shardviz._core.snapshot import Snapshot
from shardviz._core.tensor import TensorLayout
from shardviz._core.types import TRAINING_KINDS, Kind
from shardviz._inspect.findings import capacity
from shardviz._inspect.pairing import parameter_of
from shardviz._inspect.read.variables import user_frame, variables_of
from shardviz._inspect.suggestions import likenesses
from shardviz._models.facts import ModelFacts
from shardviz._models.structure import Structure
from shardviz._sharding.sharders.strategy import Splitter, Strategy

_FILLS = (0.75, 1)  # the first leaves room for activations


def refit(plan: Snapshot) -> remedies.PlanAgain | None:
    """The remedy for a plan that is over its chip's memory. None for a plan that fits."""
    if not capacity.excess(plan):
        return None
    remedy = plan.estimate.remedy if plan.estimate else _mesh_that_fits(plan)
    # A mesh of real devices may hold the user's model, so the fix mustn't replace it.
    is_taken = not isinstance(variables_of(user_frame()).get("mesh", ""), str | Mapping)
    return replace(remedy, variable="mesh_sizes") if remedy and is_taken else remedy


def _mesh_that_fits(plan: Snapshot) -> remedies.PlanAgain | None:
    """With as few devices as will do, and as much of the plan's own mesh as can stay."""
    assert plan.chip is not None
    structure, costs = _structure(plan), _nbytes_by_sort(plan)
    uses = {"fsdp": "fsdp", "tensor": "model"} | axis_uses(plan.meshes[0].sizes)

    def device_bytes(sizes: dict[str, int], strategy: Strategy) -> int:
        splitter, held = Splitter(strategy, structure, sizes), 0
        for (name, kind), nbytes in costs.items():
            tensor = plan.by_name[name]
            # State that has no weight's shape, as Adafactor's, stays replicated.
            spec = () if kind in TRAINING_KINDS else splitter.answer(tensor, kind).spec
            axes = sum(full_spec(spec, 0), ())
            held += nbytes // math.prod(sizes[axis] for axis in axes)
        return held

    for fill in _FILLS:
        room = fill * plan.chip.memory
        for sizes in _candidates(plan.meshes[0].sizes, uses, math.ceil(plan.nbytes / room)):
            kept = {use: axis for use, axis in uses.items() if axis in sizes}
            strategy = Strategy(kept["fsdp"], kept.get("tensor"), kept.get("expert"))
            if device_bytes(sizes, strategy) <= room:
                return remedies.PlanAgain(tuple(sizes.items()), tuple(strategy.axes.items()))
    return None


def _candidates(
    sizes: dict[str, int], uses: dict[str, str], fewest: int
) -> Iterator[dict[str, int]]:
    devices = math.prod(sizes.values())
    tensor, expert = (sizes.get(uses.get(use, ""), 1) for use in ("tensor", "expert"))
    doubled = {start * 2**power for start in (1, devices) for power in range(18)}
    for count in sorted(n for n in doubled if max(devices, fewest) <= n <= MAX_DEVICES):
        widths = {tensor, *(2**power for power in range(8))}
        for width in sorted(widths, key=lambda n: (n > tensor, abs(math.log(n / tensor)))):
            experts = math.gcd(expert, count // width)
            if count % width == 0:
                chosen = {"fsdp": count // width // experts, "expert": experts, "tensor": width}
                yield {uses[use]: n for use, n in chosen.items() if n > 1 or use == "fsdp"}


def _structure(plan: Snapshot) -> Structure:
    """What the plan still knows of its model, so that a saved one gets the same answer."""
    weights = [tensor for tensor in plan.tensors if tensor.kind not in TRAINING_KINDS]
    head_sizes = {
        tensor.name.removesuffix(".weight").rpartition(".")[0]: size
        for tensor in weights
        if tensor.heads and (size := tensor.shape[tensor.heads.dim] // tensor.heads.count)
    }
    return Structure(weights, ModelFacts(head_sizes=head_sizes))


def _nbytes_by_sort(plan: Snapshot) -> Counter[tuple[str, Kind]]:
    """For one weight of each sort, what all of that sort take with their gradients and state."""
    firsts: dict[object, TensorLayout] = {}
    costs: Counter[tuple[str, Kind]] = Counter()
    parameters = parameter_of(plan)
    for tensor in plan.tensors:
        weight = parameters.get(tensor.name, tensor)
        first = firsts.setdefault((likenesses(weight)[1], weight.kind), weight)
        costs[first.name, weight.kind] += tensor.nbytes
    return costs
