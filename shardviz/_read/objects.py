"""Reads any object into a snapshot."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import jax

from shardviz._compat import jax_internals
from shardviz._read.jax_arrays import read_array
from shardviz._read.leaves import Node, is_tensor, is_torch, is_torch_module, leaves
from shardviz._read.model_facts import ModelFacts, model_facts
from shardviz._read.roles import with_model_facts
from shardviz._records.bulk import collector_paused
from shardviz._records.placement import full_spec
from shardviz._records.snapshot import Snapshot
from shardviz._records.tensor import TensorLayout


class Found(NamedTuple):
    """One tensor, and every place in the object that refers to it."""

    layout: TensorLayout
    leaves: list[Node]

    @property
    def value(self) -> Any:
        return self.leaves[0].value


class Reading(NamedTuple):
    found: list[Found]
    facts: ModelFacts
    snapshot: Snapshot


def read(obj: Any, may_be_empty: bool = False) -> Snapshot:
    return inspect(obj, gradients=True, may_be_empty=may_be_empty).snapshot


def find(obj: Any) -> list[Found]:
    """The distinct tensors of an object, in model order."""
    return inspect(obj).found


@collector_paused()
def inspect(obj: Any, gradients: bool = False, may_be_empty: bool = False) -> Reading:
    modules: dict[str, Any] = {}
    nodes = _uniquely_named(leaves(obj, modules))
    if not nodes and not may_be_empty:
        raise ValueError(f"Found no tensors in this {type(obj).__name__}. {_advice(obj)}")
    groups = _tied_groups(nodes)
    has_torch = any(is_torch(group[0].value) for group in groups)
    if gradients and has_torch:
        groups += _gradients(groups)
    facts = model_facts(modules)
    tensors = with_model_facts([_layout(group) for group in groups], facts)
    found = list(map(Found, tensors, groups))
    snapshot = Snapshot(_title(obj), tuple(tensors), 0, _idle_devices(tensors), has_torch)
    return Reading(found, facts, snapshot)


def _gradients(groups: list[list[Node]]) -> list[list[Node]]:
    parameters = (n for n, *_ in groups if n.kind == "parameter" and is_torch(n.value))
    return [
        [Node(f"{node.name}.grad", node.value.grad, "gradient")]
        for node in parameters
        if node.value.is_leaf and node.value.grad is not None
    ]


def _idle_devices(tensors: list[TensorLayout]) -> int:
    if any(tensor.placement.device_count > 1 or tensor.abstract for tensor in tensors):
        return 0
    used = {t.placement.mesh.devices[0] for t in tensors if t.placement.mesh}
    if not used or not jax_internals.backend_started():
        return 0
    devices = jax.devices("cpu" if min(used)[0] == "cpu" else None)
    return len({(device.platform, device.id) for device in devices} - used)


def _tied_groups(nodes: list[Node]) -> list[list[Node]]:
    owned = {id(node.value) for node in nodes if node.put}
    groups: dict[Hashable, list[Node]] = {}
    for node in nodes:
        key: Hashable = id(node.value)
        if is_torch(node.value):
            key = _torch_reader().identity(node.value, key in owned)
        groups.setdefault(key, []).append(node)
    return list(groups.values())


def _layout(group: list[Node]) -> TensorLayout:
    first = group[0]
    reader = _torch_reader().read_tensor if is_torch(first.value) else read_array
    layout = reader(first.name, first.value, first.kind)
    if len(group) > 1:
        layout = replace(layout, aliases=tuple(node.name for node in group[1:]))
    if first.annotation is not None:
        spec = full_spec(first.annotation, len(layout.shape))
        layout = replace(layout, annotation=tuple(tuple(map(str, axes)) for axes in spec))
    return layout


@cache
def _torch_reader() -> Any:
    """Loaded only once a torch tensor has been met, so that JAX-only use never imports torch."""
    from shardviz._read import torch_tensors

    return torch_tensors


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
    if type(obj) in (dict, list, tuple, OrderedDict):
        return "Tensors"
    if is_torch_module(obj):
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
