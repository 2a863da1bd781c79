"""Lays a blueprint out on axis sizes. Nothing is allocated."""

from collections.abc import Mapping
from dataclasses import replace

from shardviz._core.hardware import chip_of
from shardviz._core.parsing import axis_uses
from shardviz._core.placement import DeviceMesh
from shardviz._core.snapshot import Snapshot
from shardviz._inspect.gc_pause import collector_paused
from shardviz._planner.blueprints import Blueprint
from shardviz._planner.training_state import training_state
from shardviz._sharding.sharders.assignment import Assignment, Sharder
from shardviz._sharding.sharders.parallel import ParallelSharder
from shardviz._sharding.sharders.simple import Annotated


def usual_sharder(model: Blueprint, sizes: Mapping[str, int]) -> Sharder:
    """A Flax model's annotations, or else what the axes' names suggest."""
    if any(tensor.annotation is not None for tensor in model.snapshot.tensors):
        return Annotated(None)
    uses = axis_uses(sizes)
    return ParallelSharder(uses.get("fsdp"), uses.get("tensor"), uses.get("expert"))


@collector_paused()
def lay_out(
    model: Blueprint, sizes: Mapping[str, int], sharder: Sharder, optimizer: object, chip: object
) -> Snapshot:
    capacity = None if chip is None else chip_of(chip)
    assignment = Assignment(sharder, model.structure, DeviceMesh.of_sizes(sizes))
    weights = model.as_held(is_training=optimizer is not None)
    tensors = assignment.layouts(weights.tensors, abstract=True)
    if optimizer is not None:
        tensors += training_state(model, optimizer, assignment)
    return replace(model.snapshot, tensors=tuple(tensors), idle_devices=0, chip=capacity)
