"""Lays a blueprint out on axis sizes. Nothing is allocated."""

from collections.abc import Mapping
from dataclasses import replace

from shardviz._model.blueprints import Blueprint
from shardviz._plan.training_state import training_state
from shardviz._records.bulk import collector_paused
from shardviz._records.chips import chip_of
from shardviz._records.mesh_sizes import axis_uses
from shardviz._records.placement import DeviceMesh
from shardviz._records.snapshot import Snapshot
from shardviz._sharders.asking import Assignment, Sharder
from shardviz._sharders.parallel import ParallelSharder
from shardviz._sharders.simple import Annotated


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
