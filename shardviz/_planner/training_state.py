"""The gradients and optimizer state that training adds to a plan."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from shardviz._core.placement import Placement
from shardviz._core.snapshot import MAX_TENSORS
from shardviz._core.tensor import TensorLayout
from shardviz._core.types import Kind, Tree
from shardviz._inspect.pairing import Parameters
from shardviz._inspect.read.objects import find
from shardviz._planner.blueprints import Blueprint, is_weight
from shardviz._sharding.sharders.assignment import Assignment
from shardviz._sharding.sharders.specs import shapedtype

_FLOAT32 = 4
_ADAM: tuple[tuple[str, Kind], ...] = (
    ("adam.mu", "optimizer state"),
    ("adam.nu", "optimizer state"),
    ("master", "master copy"),
)


class _Place(NamedTuple):
    """Where a weight's gradient or state goes."""

    weight: TensorLayout
    placement: Placement
    note: str

    def holding(self, name: str, kind: Kind, dtype: str, itemsize: int) -> TensorLayout:
        shape = self.weight.shape
        return TensorLayout(name, shape, dtype, itemsize, self.placement, (), kind, self.note, True)


def trained_weights(model: Blueprint) -> list[TensorLayout]:
    weights = [t for t in model.snapshot.tensors if is_weight(t) and t.name not in model.frozen]
    if not weights:
        dtypes = " and ".join(dict.fromkeys(tensor.dtype for tensor in model.snapshot.tensors))
        why = (
            "all are frozen"
            if any(map(is_weight, model.snapshot.tensors))
            else f"they are {dtypes}"
        )
        raise ValueError(
            f"An optimizer has no weight to train in {model.snapshot.title}: {why}. Plan trainable "
            "floating-point weights, as with dtype='bf16', or leave optimizer= out."
        )
    return weights


def training_state(model: Blueprint, optimizer: Any, assignment: Assignment) -> list[TensorLayout]:
    weights = trained_weights(model)
    if len(model.snapshot.tensors) + 4 * len(weights) > MAX_TENSORS:
        raise ValueError(f"With an optimizer, this plan is past the {MAX_TENSORS:,} tensor limit.")

    def places(kind: Kind) -> list[_Place]:
        pairs = zip(weights, assignment.placements(weights, kind), strict=True)
        return [_Place(weight, *answer) for weight, answer in pairs]

    gradients = [
        place.holding(f"grads.{weight.name}", "gradient", weight.dtype, weight.itemsize)
        for weight, place in zip(weights, places("gradient"), strict=True)
    ]
    name = _name_of(optimizer)
    if name == "sgd":
        return gradients
    if name in ("adam", "adamw"):
        return [*gradients, *_adam_state(places("optimizer state"))]
    if callable(getattr(optimizer, "init", None)):
        whole = Placement(assignment.mesh)
        return gradients + _optax_state(optimizer, places("optimizer state"), whole, model.names)
    raise ValueError(
        f"Unknown optimizer {optimizer!r:.60}. Give 'adam', 'sgd' or an optax transformation."
    )


def state_itemsizes(optimizer: object, itemsize: int) -> Counter[str]:
    """The bytes of state for each element of a weight. An optax transformation counts as Adam."""
    sizes: Counter[str] = Counter()
    for _, kind in () if _name_of(optimizer) == "sgd" else _ADAM:
        if _is_kept(kind, itemsize):
            sizes[kind] += _FLOAT32
    return sizes


def _name_of(optimizer: object) -> str | None:
    return optimizer.strip().lower() if isinstance(optimizer, str) else None


def _is_kept(kind: Kind, itemsize: int) -> bool:
    return kind != "master copy" or itemsize < _FLOAT32


def _adam_state(places: list[_Place]) -> Iterator[TensorLayout]:
    for prefix, kind in _ADAM:
        for place in (place for place in places if _is_kept(kind, place.weight.itemsize)):
            yield place.holding(f"{prefix}.{place.weight.name}", kind, "float32", _FLOAT32)


def _optax_state(
    optimizer: Any, places: list[_Place], whole: Placement, names: Tree
) -> list[TensorLayout]:
    weights = [place.weight for place in places]
    shapes = {weight.name: shapedtype(weight.shape, weight.dtype) for weight in weights}
    # Masks and labels refer to the model's own structure.
    whole_tree = set(jax.tree.leaves(names)) == shapes.keys()
    state = jax.eval_shape(
        optimizer.init, jax.tree.map(shapes.get, names) if whole_tree else shapes
    )
    parameters = Parameters((weight.name, weight.shape, i) for i, weight in enumerate(weights))
    placed = []
    for part, _ in find({"opt_state": state}):
        owner = parameters.owner_of(part.name, part.shape)
        replicated = _Place(part, replace(whole, spec=((),) * len(part.shape)), "")
        place = replicated if owner is None else places[owner]
        # JAX sorts by name, and a view lists each moment in the model's order.
        order = (part.name.removesuffix(place.weight.name), -1 if owner is None else owner)
        placed.append(
            (order, place.holding(part.name, "optimizer state", part.dtype, part.itemsize))
        )
    return [tensor for _, tensor in sorted(placed, key=lambda pair: pair[0])]
