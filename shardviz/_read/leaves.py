"""Finds every tensor in an object, under its dotted name."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np

from shardviz._compat import flax_internals
from shardviz._records.snapshot import MAX_TENSORS

_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.number, np.bool_)
_ATOMS = (str, bytes, int, float, complex, type(None), type, Iterator)
_MAX_VISITS = 20 * MAX_TENSORS


class Node(NamedTuple):
    """A value in an object. A leaf is a node whose value is a tensor."""

    name: str
    value: Any
    kind: str = ""
    put: Callable[[Any], None] | None = None
    """Replaces the value, if a mutable module owns it."""
    annotation: Any = None
    """The entries of the PartitionSpec that Flax declares for it."""

    def child(self, key: object, value: Any, put: Callable[[Any], None] | None = None) -> "Node":
        return Node(f"{self.name}.{key}" if self.name else str(key), value, self.kind, put)


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_torch_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def is_tensor(value: Any) -> bool:
    return isinstance(value, _ARRAYS) or is_torch(value)


def is_module(value: Any) -> bool:
    return is_torch_module(value) or flax_internals.is_nnx_object(value)


def leaves(obj: Any, modules: dict[str, Any] | None = None) -> list[Node]:
    """Every tensor under every name that reaches it, in model order.

    The torch and NNX modules met on the way are added to `modules`.
    """
    found: list[Node] = []
    # The stack is explicit, so that depth is no limit; `ancestors` breaks reference cycles.
    stack: list[tuple[Any, Iterator[Node]]] = [(None, iter([Node("", obj)]))]
    ancestors: set[int] = set()
    for _ in range(_MAX_VISITS):
        if not stack:
            return found
        node = next(stack[-1][1], None)
        if node is None:
            ancestors.discard(id(stack.pop()[0]))
        elif isinstance(node.value, _ATOMS) or id(node.value) in ancestors:
            continue
        elif not flax_internals.is_nnx_variable(node.value) and is_tensor(node.value):
            found.append(node)
            if len(found) > MAX_TENSORS:
                break
        else:
            if modules is not None and is_module(node.value):
                modules[node.name] = node.value
            ancestors.add(id(node.value))
            stack.append((node.value, iter(_children(node))))
    raise ValueError(
        f"This {type(obj).__name__} is too large: the limit is {MAX_TENSORS:,} tensors, among "
        f"{_MAX_VISITS:,} values in all. Pass a part of it, such as one block of layers."
    )


def _children(node: Node) -> Iterable[Node]:
    value = node.value
    if is_torch_module(value):
        from shardviz._read.torch_modules import module_children

        return module_children(node)
    if flax_internals.is_nnx_variable(value):
        kind = (
            "parameter"
            if isinstance(value, sys.modules["flax.nnx"].Param)
            else node.kind or "buffer"
        )
        put = partial(flax_internals.set_nnx_value, value)
        annotation = flax_internals.nnx_annotation(value)
        return [Node(node.name, flax_internals.nnx_value(value), kind, put, annotation)]
    if flax_internals.is_nnx_object(value):
        return (
            node.child(key, vars(value)[key], partial(vars(value).__setitem__, key))
            for key in flax_internals.nnx_attributes(value)
        )
    if flax_internals.is_linen_box(value):
        annotation = flax_internals.linen_annotation(value)
        return [node._replace(value=value.value, put=None, annotation=annotation)]
    if node.name.rpartition(".")[2] in ("batch_stats", "cache") and not node.kind:  # linen's
        node = node._replace(kind="buffer")
    if _is_optimizer_state(value):
        node = node._replace(kind="optimizer state")
    return _container_children(node)


def _is_optimizer_state(value: Any) -> bool:
    return type(value).__module__.startswith("optax.")


def _container_children(node: Node) -> Iterable[Node]:
    value = node.value
    items: Iterable[tuple[Any, Any]]
    if isinstance(value, Mapping):  # not as a pytree, which would sort the keys
        items = value.items()
    elif isinstance(value, list | tuple):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    else:
        return (node.child(key, item) for key, item in _fields(value))
    if node.put is None:
        return (node.child(key, item) for key, item in items)
    if isinstance(value, list | dict):
        return (node.child(key, item, partial(value.__setitem__, key)) for key, item in items)
    if isinstance(value, tuple):
        put = partial(_put_in_tuple, node.put, type(value), list(value))
        return (node.child(key, item, partial(put, i)) for i, (key, item) in enumerate(items))
    return (node.child(key, item) for key, item in items)


def _put_in_tuple(
    put: Callable[[Any], None], tuple_type: Any, items: list[Any], position: int, item: Any
) -> None:
    items[position] = item
    put(getattr(tuple_type, "_make", tuple_type)(items))


def _fields(value: Any) -> Iterable[tuple[Any, Any]]:
    """The parts of a registered pytree node, a dataclass or a namespace."""
    is_root = iter([True])
    parts, _ = jax.tree_util.tree_flatten_with_path(value, lambda _: not next(is_root, False))
    if not parts or parts[0][0]:
        return ((jax.tree_util.keystr(path, simple=True), part) for path, part in parts)
    if dataclasses.is_dataclass(value):
        return ((f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value))
    return vars(value).items() if isinstance(value, SimpleNamespace) else ()
