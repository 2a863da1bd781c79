"""Lays a blueprint out on axis sizes, with gradients and optimizer state. Nothing is allocated."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax

from shardviz._analysis.pairing import Parameters
from shardviz._place.parallel import ParallelSharder
from shardviz._place.sharders import Annotated, RuleSharder
from shardviz._place.specs import Sharder, assign, shapedtype
from shardviz._read.blueprints import Blueprint, is_weight
from shardviz._read.objects import read
from shardviz._records.bulk import collector_paused
from shardviz._records.chips import chip_of
from shardviz._records.mesh_sizes import axis_uses
from shardviz._records.placement import DeviceMesh, Placement
from shardviz._records.snapshot import MAX_TENSORS, Snapshot
from shardviz._records.tensor import TensorLayout


def usual_sharder(model: Blueprint, sizes: Mapping[str, int]) -> Sharder:
    """A Flax model's annotations, or else what the axes' names suggest."""
    if any(tensor.annotation is not None for tensor in model.snapshot.tensors):
        return Annotated(None)
    uses = axis_uses(sizes)
    return ParallelSharder(uses.get("fsdp"), uses.get("tensor"), uses.get("expert"))


@collector_paused()
def lay_out(
    model: Blueprint, sizes: Mapping[str, int], sharder: Sharder, optimizer: Any, chip: Any
) -> Snapshot:
    mesh = DeviceMesh.of_sizes(sizes)
    capacity = None if chip is None else chip_of(chip)

    def place(kind: str = "") -> list[TensorLayout]:
        tensors = model.snapshot.tensors
        as_kind = [replace(t, kind=kind) for t in tensors] if kind else tensors
        return assign(model.facts, as_kind, mesh, sharder, abstract=True)

    tensors = place()
    if optimizer is not None:
        inner = sharder.default if isinstance(sharder, RuleSharder) else sharder
        staged = isinstance(inner, ParallelSharder) and inner.zero < 3
        for_gradients, for_state = (
            [
                t
                for t, p in zip(place(kind) if staged else tensors, tensors, strict=True)
                if _trains(p, model)
            ]
            for kind in ("gradient", "optimizer state")
        )
        if len(tensors) + 4 * len(for_state) > MAX_TENSORS:
            raise ValueError(
                f"With an optimizer, this plan is past the {MAX_TENSORS:,} tensor limit."
            )
        tensors = [
            *tensors,
            *(
                _beside(t, f"grads.{t.name}", "gradient", t.dtype, t.itemsize)
                for t in for_gradients
            ),
            *_optimizer_state(optimizer, for_state, mesh, model.names),
        ]
    return replace(model.snapshot, tensors=tuple(tensors), idle_devices=0, chip=capacity)


def _trains(tensor: TensorLayout, model: Blueprint) -> bool:
    return is_weight(tensor) and tensor.name not in model.frozen


def _beside(tensor: TensorLayout, name: str, kind: str, dtype: str, itemsize: int) -> TensorLayout:
    return TensorLayout(
        name, tensor.shape, dtype, itemsize, tensor.placement, (), kind, tensor.note, abstract=True
    )


def _optimizer_state(
    optimizer: Any, weights: list[TensorLayout], mesh: DeviceMesh, names: Any
) -> Iterator[TensorLayout]:
    name = optimizer.strip().lower() if isinstance(optimizer, str) else None
    if name in ("adam", "adamw"):
        for part in ("mu", "nu"):
            yield from (
                _beside(t, f"adam.{part}.{t.name}", "optimizer state", "float32", 4)
                for t in weights
            )
        narrow = (tensor for tensor in weights if tensor.itemsize < 4)
        yield from (_beside(t, f"master.{t.name}", "master copy", "float32", 4) for t in narrow)
    elif callable(getattr(optimizer, "init", None)):
        yield from _optax_state(optimizer, weights, mesh, names)
    elif name != "sgd":
        raise ValueError(
            f"Unknown optimizer {optimizer!r:.60}. Give 'adam', 'sgd' or an optax transformation."
        )


def _optax_state(
    optimizer: Any, weights: list[TensorLayout], mesh: DeviceMesh, names: Any
) -> Iterator[TensorLayout]:
    shapes = {tensor.name: shapedtype(tensor.shape, tensor.dtype) for tensor in weights}
    # Masks and labels refer to the model's own structure.
    whole_tree = set(jax.tree.leaves(names)) == shapes.keys()
    state = jax.eval_shape(
        optimizer.init, jax.tree.map(shapes.get, names) if whole_tree else shapes
    )
    parameters = Parameters((tensor.name, tensor.shape, tensor) for tensor in weights)
    order = {tensor.name: i for i, tensor in enumerate(weights)}
    placed = []
    for part in read({"opt_state": state}).tensors if jax.tree.leaves(state) else ():
        owner = parameters.owner_of(part.name, part.shape)
        like = owner or replace(part, placement=Placement(mesh, ((),) * len(part.shape)))
        position = (part.name.removesuffix(like.name), order.get(like.name, -1))
        placed.append(
            (position, _beside(like, part.name, "optimizer state", part.dtype, part.itemsize))
        )
    return (tensor for _, tensor in sorted(placed, key=lambda pair: pair[0]))  # JAX sorts by name
