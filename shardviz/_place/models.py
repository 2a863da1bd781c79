"""Moves all the tensors of a module or pytree into shards."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from shardviz._model.inspection import Inspection, inspect
from shardviz._place import arrays
from shardviz._place.slots import put
from shardviz._read.jax_arrays import read_mesh
from shardviz._read.members import is_module, is_torch
from shardviz._read.objects import Found
from shardviz._records import words
from shardviz._records.errors import ShardingError
from shardviz._records.placement import DELETED, META
from shardviz._records.tensor import TensorLayout
from shardviz._sharders.asking import Assignment, Sharder
from shardviz._sharders.specs import partition_spec


class Destinations(NamedTuple):
    """Where a sharder sends each tensor that was found in a model."""

    found: list[Found]
    placed: list[TensorLayout]
    shardings: list[NamedSharding]

    def install(self, model: Any, new_arrays: Iterable[Any]) -> Any:
        found = [
            Found(layout, old.leaves) for layout, old in zip(self.placed, self.found, strict=True)
        ]
        return _install(model, found, new_arrays)


def destinations(model: Inspection, mesh: Mesh, sharder: Sharder) -> Destinations:
    placed = Assignment(sharder, model.structure, read_mesh(mesh)).layouts(model.snapshot.tensors)
    shardings = [NamedSharding(mesh, partition_spec(t.placement.spec)) for t in placed]
    return Destinations(model.found, placed, shardings)


def shard_model(model: Any, mesh: Mesh, sharder: Sharder) -> Any:
    to = destinations(inspect(model), mesh, sharder)
    moved = list(map(arrays.move, source_arrays(model, to.found), to.shardings))
    return to.install(model, moved)


def source_arrays(model: Any, found: list[Found]) -> list[Any]:
    """The array behind each tensor, or one error for all that can't be moved."""
    free = any(not leaf.slots for tensor in found for leaf in tensor.leaves)
    in_tree = set(map(id, jax.tree.leaves(model, is_module))) if free else set()
    sources, problems = [], []
    for tensor in found:
        source, problem = tensor.value, _obstacle(tensor, in_tree)
        if not problem and is_torch(source):
            from shardviz._place.torch_tensors import array_of

            source = array_of(source)
        if not problem and isinstance(source, np.ndarray | np.generic):
            problem = arrays.narrowing_problem(tensor.layout.name, source)
        sources.append(source)
        problems += [f"{words.printable(tensor.layout.name)}: {problem}"] if problem else []
    if problems:
        heading = f"Can't move {words.count(len(problems), 'tensor')}."
        raise ShardingError.listing(heading, problems, unchanged=True)
    return sources


def _obstacle(tensor: Found, in_tree: set[int]) -> str | None:
    value, placement = tensor.value, tensor.layout.placement
    if placement == DELETED:
        return "it has been deleted or donated; use what the jitted function returned"
    if is_torch(value) and placement == META:
        return "it has no data; make the model with initialize_model_sharded or load_pretrained"
    if is_torch(value) and str(value.layout) != "torch.strided":
        return "it is sparse; call .to_dense() on it"
    if any(not leaf.slots and id(leaf.value) not in in_tree for leaf in tensor.leaves):
        return "its container is not a pytree; register it with jax.tree_util, or use a dict"
    return None


def _install(model: Any, found: Iterable[Found], new_arrays: Iterable[Any]) -> Any:
    """Puts the arrays in place of the tensors: modules change, and a pytree is built anew."""
    replacements = {}
    for tensor, array in zip(found, new_arrays, strict=True):
        owned = [leaf for leaf in tensor.leaves if leaf.slots]
        new = array
        if is_torch(tensor.value):
            from shardviz._place.torch_tensors import record_note, replacement

            new = replacement((owned or tensor.leaves)[0].value, array, in_place=bool(owned))
            record_note(new, tensor.layout)
        for leaf in tensor.leaves:
            if leaf.slots:
                put(leaf.slots, new)
            else:
                replacements[id(leaf.value)] = new
    if not replacements:
        return model
    return jax.tree.map(lambda leaf: replacements.get(id(leaf), leaf), model, is_leaf=is_module)
