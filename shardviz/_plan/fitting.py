"""Finds a mesh and a strategy on which a plan fits its chip, by planning each candidate."""

import math
from collections import Counter
from collections.abc import Iterator

from shardviz._analysis.pairing import parameter_of
from shardviz._analysis.suggestions import likenesses
from shardviz._model.facts import ModelFacts
from shardviz._model.structure import Structure
from shardviz._records import remedies
from shardviz._records.mesh_sizes import axis_uses
from shardviz._records.placement import MAX_DEVICES, full_spec
from shardviz._records.snapshot import Snapshot
from shardviz._records.tensor import TensorLayout
from shardviz._records.types import TRAINING_KINDS, Kind
from shardviz._sharders.strategy import Splitter, Strategy

_FILLS = (0.75, 1)  # the first leaves room for activations


def mesh_that_fits(plan: Snapshot) -> remedies.PlanAgain | None:
    """With as few devices as will do, and as much of the plan's own mesh as can stay."""
    assert plan.chip is not None
    structure, costs = _structure(plan), _nbytes_by_sort(plan)
    uses = {"fsdp": "fsdp", "tensor": "model"} | axis_uses(plan.meshes[0].sizes)

    def device_bytes(sizes: dict[str, int], strategy: Strategy) -> int:
        splitter, held = Splitter(strategy, structure, sizes), 0
        for (name, kind), nbytes in costs.items():
            tensor = plan.by_name[name]
            # State that has no weight's shape, as Adafactor's, stays whole.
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
