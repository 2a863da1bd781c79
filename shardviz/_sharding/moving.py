"""Moves the tensors of a module or pytree into shards, and puts them back in their slots."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from shardviz._compat import flax_internals
from shardviz._core import words
from shardviz._core.errors import ShardingError
from shardviz._core.placement import DELETED, META, UNKNOWN
from shardviz._core.tensor import TensorLayout
from shardviz._inspect.inspection import Inspection, inspect
from shardviz._inspect.read.jax_arrays import read_mesh
from shardviz._inspect.read.leaves import require_finite
from shardviz._inspect.read.objects import Found
from shardviz._models.members import Slot, is_module, is_torch
from shardviz._sharding import arrays
from shardviz._sharding.sharders.assignment import Assignment, Sharder
from shardviz._sharding.sharders.specs import entries, partition_spec


def put(slots: Iterable[Slot], value: object) -> None:
    for slot in slots:
        if isinstance(slot.holder, tuple):
            items = list(_latest_holder(slot))
            items[slot.key] = value
            put(slot.outer, getattr(slot.holder, "_make", type(slot.holder))(items))
        elif isinstance(slot.holder, list | dict):
            slot.holder[slot.key] = value
        else:
            flax_internals.set_nnx_value(slot.holder, value)


def _latest_holder(slot: Slot) -> Any:
    """A tuple is replaced whole, so an earlier `put` may have left a new one in its place."""
    if not isinstance(slot.holder, tuple):
        return slot.holder
    outer = slot.outer[0]
    try:
        holder = _latest_holder(outer)
        is_variable = flax_internals.is_nnx_variable(holder)
        latest = flax_internals.nnx_value(holder) if is_variable else holder[outer.key]
    except LookupError:  # the module has dropped it since
        return slot.holder
    is_alike = type(latest) is type(slot.holder) and len(latest) == len(slot.holder)
    return latest if is_alike else slot.holder


class Destinations(NamedTuple):
    """Where a sharder sends each tensor that was found in a model."""

    found: list[Found]
    placed: list[TensorLayout]
    shardings: list[NamedSharding]

    def install(self, model: Any, new_arrays: Iterable[Any], annotate: bool = False) -> Any:
        """Puts the arrays in place of the tensors: modules change, and a pytree is built anew."""
        replacements: dict[int, Any] = {}
        specs: dict[int, tuple[Any, ...]] = {}
        parameters: dict[int, Any] = {}
        for tensor, layout, array in zip(self.found, self.placed, new_arrays, strict=True):
            new = array
            if is_torch(tensor.value):
                from shardviz._sharding.torch_conversion import install

                new = install(tensor, layout, array, replacements)
                if new is not tensor.value and layout.kind == "parameter":
                    parameters[id(tensor.value)] = new
            spec = entries(layout.placement.spec)
            for leaf in tensor.leaves:
                put(leaf.slots, new)
                replacements[id(leaf.value)], specs[id(leaf.value)] = new, spec
                for slot in leaf.slots if annotate else ():
                    flax_internals.annotate_variable(slot.holder, spec)
        if parameters:
            from shardviz._sharding.torch_conversion import update_optimizers

            update_optimizers(parameters)
        if all(map(_is_owned, self.found)):
            return model

        def rebuilt(leaf: Any) -> Any:
            if flax_internals.is_linen_box(leaf) and id(leaf.value) in specs:
                box = leaf.replace(value=replacements[id(leaf.value)])
                return box.replace(names=specs[id(leaf.value)]) if annotate else box
            return replacements.get(id(leaf), leaf)

        return jax.tree.map(rebuilt, model, is_leaf=_is_box_or_module)


def _is_box_or_module(value: object) -> bool:
    return is_module(value) or flax_internals.is_linen_box(value)


def _is_owned(tensor: Found) -> bool:
    return tensor.parameter is not None or all(leaf.slots for leaf in tensor.leaves)


def destinations(
    model: Inspection, mesh: Mesh, sharder: Sharder, names: Collection[str] | None = None
) -> Destinations:
    """For all the tensors, or for those of these names."""
    by_name = model.snapshot.by_name
    # A sharder is asked about a `.grad` under its parameter's name, unless the user named it.
    own = [
        t for t in model.found if (t.parameter is None if names is None else t.layout.name in names)
    ]
    layouts = [tensor.layout for tensor in own]
    named_grads = [tensor.layout for tensor in own if tensor.parameter is not None]
    structure = model.structure.with_tensors(named_grads) if named_grads else model.structure
    assignment = Assignment(sharder, structure, read_mesh(mesh))
    placed = assignment.layouts(layouts)
    grads = [tensor for tensor in model.found if _goes_along(tensor, names)]
    parameters = [by_name[tensor.layout.name.removesuffix(".grad")] for tensor in grads]
    for grad, (placement, _) in zip(
        grads, assignment.placements(parameters, "gradient"), strict=True
    ):
        placed.append(replace(grad.layout, placement=placement))
    shardings = [NamedSharding(mesh, partition_spec(t.placement.spec)) for t in placed]
    return Destinations([*own, *grads], placed, shardings)


def _goes_along(tensor: Found, names: Collection[str] | None) -> bool:
    """Whether it is a `.grad` that moves with its parameter, as one on the host has to."""
    name = tensor.layout.name
    if tensor.parameter is None or names is None:
        return tensor.parameter is not None
    is_left = name not in names and name.removesuffix(".grad") in names
    return is_left and tensor.layout.placement.mesh is None


def shard_model(model: Any, mesh: Mesh, sharder: Sharder) -> Any:
    return move(model, inspect(model, gradients=True), None, mesh, sharder)


def move(
    model: Any,
    inspection: Inspection,
    names: Collection[str] | None,
    mesh: Mesh,
    sharder: Sharder,
    values: Inspection | None = None,
    annotate: bool = False,
) -> Any:
    to = destinations(inspection, mesh, sharder, names)
    found = to.found if values is None else _with_values_of(to.found, values)
    if real := [t.layout.name for t in found if not isinstance(t.value, jax.ShapeDtypeStruct)]:
        arrays.require_present(mesh, f"move {words.printable(words.some(real)) or 'the tensor'}")
    moved = list(map(arrays.move, source_arrays(model, to.found, found), to.shardings))
    return to.install(model, moved, annotate)


def _with_values_of(found: list[Found], values: Inspection) -> list[Found]:
    by_name = {name: tensor for tensor in values.found for name in tensor.layout.names}
    problems = [
        f"{words.printable(t.layout.name)}: values has none of {words.shape(t.layout.shape)}"
        for t in found
        if t.layout.name not in by_name or by_name[t.layout.name].layout.shape != t.layout.shape
    ]
    _refuse(problems)
    return [by_name[tensor.layout.name] for tensor in found]


def source_arrays(model: Any, found: list[Found], values: list[Found] | None = None) -> list[Any]:
    """The array behind each tensor, or one error for all that can't be moved."""
    in_tree: set[int] = set()
    if not all(map(_is_owned, found)):
        require_finite(model, is_module)
        in_tree = set(map(id, jax.tree.leaves(model, is_module)))
    moving = {id(tensor.value) for tensor in found}
    sources, problems = [], []
    for tensor, value in zip(found, values or found, strict=True):
        source, problem = value.value, _lack_of_data(value) or _obstacle(tensor, in_tree, moving)
        if not problem and is_torch(source):
            from shardviz._sharding.torch_conversion import array_of

            source = array_of(source)
        if not problem and isinstance(source, np.ndarray | np.generic):
            problem = arrays.narrowing_problem(tensor.layout.name, source)
        sources.append(source)
        problems += [f"{words.printable(tensor.layout.name)}: {problem}"] if problem else []
    _refuse(problems)
    return sources


def _refuse(problems: list[str]) -> None:
    if problems:
        heading = f"Can't move {words.count(len(problems), 'tensor')}."
        raise ShardingError.listing(heading, problems, unchanged=True)


def _lack_of_data(tensor: Found) -> str | None:
    value, placement = tensor.value, tensor.layout.placement
    if placement == DELETED:
        return "it has been deleted or donated; use what the jitted function returned"
    if is_torch(value) and placement == META:
        return "it has no data; make the model with initialize_model_sharded or load_pretrained"
    if placement == UNKNOWN and tensor.layout.note:
        return f"it is {tensor.layout.note}; turn it into a plain tensor"
    if is_torch(value) and str(value.layout) != "torch.strided":
        return "it is sparse; call .to_dense() on it"
    return None


def _obstacle(tensor: Found, in_tree: set[int], moving: set[int]) -> str | None:
    if tensor.parameter is not None:
        stays_on_host = id(tensor.parameter) not in moving and not hasattr(tensor.parameter, "jax")
        return "its parameter is not on JAX; move that too" if stays_on_host else None
    if any(not leaf.slots and id(leaf.value) not in in_tree for leaf in tensor.leaves):
        return "its container is not a pytree; register it with jax.tree_util, or use a dict"
    return None
