"""Reads any object into a snapshot."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

from shardviz._read.jax_arrays import read_array
from shardviz._read.leaves import Node, is_tensor, is_torch, leaves
from shardviz._records.bulk import collector_paused
from shardviz._records.snapshot import Snapshot
from shardviz._records.tensor import TensorLayout


class Found(NamedTuple):
    """One tensor, and every place in the object that refers to it."""

    layout: TensorLayout
    leaves: list[Node]

    @property
    def value(self) -> Any:
        return self.leaves[0].value


def read(obj: Any) -> Snapshot:
    return snapshot_of(obj, find(obj))


def snapshot_of(obj: Any, found: list[Found]) -> Snapshot:
    return Snapshot(_title(obj), tuple(tensor.layout for tensor in found))


@collector_paused()
def find(obj: Any) -> list[Found]:
    """The distinct tensors of an object, in model order."""
    nodes = _uniquely_named(leaves(obj))
    if not nodes:
        raise ValueError(f"Found no tensors in this {type(obj).__name__}. {_advice(obj)}")
    torch_ids = {id(node.value) for node in nodes if is_torch(node.value)}
    if torch_ids:
        from shardviz._read.torch_tensors import identity, read_tensor

    tied: dict[Hashable, list[Node]] = {}
    owned = {id(node.value) for node in nodes if node.put}
    for node in nodes:
        key = id(node.value)
        tied.setdefault(identity(node.value, key in owned) if key in torch_ids else key, []).append(
            node
        )
    found = []
    for group in tied.values():
        first = group[0]
        reader = read_tensor if id(first.value) in torch_ids else read_array
        layout = reader(first.name, first.value, first.kind)
        if len(group) > 1:
            layout = replace(layout, aliases=tuple(node.name for node in group[1:]))
        found.append(Found(layout, group))
    return found


def _uniquely_named(nodes: list[Node]) -> list[Node]:
    """{"a.b": x, "a": {"b": y}} has two tensors called a.b; the second becomes a.b#2."""
    uses: dict[str, int] = {}
    for i, node in enumerate(nodes):
        name = base = node.name or "tensor"
        while name in uses:
            uses[base] += 1
            name = f"{base}#{uses[base]}"
        uses[name] = 1
        if name != node.name:
            nodes[i] = node._replace(name=name)
    return nodes


def _title(obj: Any) -> str:
    if is_tensor(obj):
        return "Tensor" if is_torch(obj) else "Array"
    if is_torch(obj, "Module"):
        from shardviz._read.torch_modules import wrapped_module

        obj = wrapped_module(obj)
    return type(obj).__name__


def _advice(obj: Any) -> str:
    if isinstance(obj, type):
        return f"Pass an instance of {obj.__name__}, not the class."
    if hasattr(obj, "init") and hasattr(obj, "apply"):
        return "A Flax linen module holds no variables: pass what its `init` returns."
    if hasattr(obj, "__next__"):
        return "Pass the model itself, or `dict(model.named_parameters())`."
    if isinstance(obj, str) or hasattr(obj, "__fspath__"):
        return "To open a saved layout, use `shardviz.load(path)`."
    return "Pass a torch or Flax model, an array, or a pytree of arrays."
