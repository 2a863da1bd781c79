"""What each device holds of a model and its training state, which is all that an estimate reads."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shardviz._core.placement import Spec
from shardviz._core.snapshot import Snapshot
from shardviz._core.types import TRAINING_KINDS
from shardviz._inspect.memory import bytes_by_part
from shardviz._inspect.pairing import parameter_of
from shardviz._sharding.sharders.parallel import activation_split

Axes = tuple[str, ...]


class Weight(NamedTuple):
    shape: tuple[int, ...]
    nbytes: int
    spec: Spec
    gradient: Axes | None
    """The axes that shard its gradient, or None if it isn't trained."""
    state: Axes


class DeviceState(NamedTuple):
    sizes: Mapping[str, int]
    batch: Axes
    tensor: Axes
    weights: Mapping[str, Weight]
    counts: Mapping[Weight, int]
    parts: Mapping[str, int]
    """A device's bytes of weights, gradients and state."""

    def size(self, axes: Iterable[str]) -> int:
        return math.prod([self.sizes[axis] for axis in axes])


def axes_of(spec: Spec) -> Axes:
    return sum(spec, ())


def device_state_of(plan: Snapshot, sharder: object) -> DeviceState:
    followers: dict[tuple[str, bool], Axes] = {}
    for name, parameter in parameter_of(plan).items():
        tensor = plan.by_name[name]
        key = parameter.name, tensor.kind == "gradient"
        followers.setdefault(key, axes_of(tensor.placement.spec))
    weights = {}
    for tensor in (tensor for tensor in plan.tensors if tensor.kind not in TRAINING_KINDS):
        spec, gradient = tensor.placement.spec, followers.get((tensor.name, True))
        state = followers.get((tensor.name, False), gradient or axes_of(spec))
        weights[tensor.name] = Weight(tensor.shape, tensor.nbytes, spec, gradient, state)
    sizes, parts = plan.meshes[0].sizes, bytes_by_part((tensor, 1) for tensor in plan.tensors)
    batch, tensor_axis = activation_split(sharder, sizes)
    return DeviceState(sizes, batch, tensor_axis, weights, Counter(weights.values()), parts)
