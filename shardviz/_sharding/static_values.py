"""Keeps the values in a tree that are not arrays out of JAX's sight. It needs no torch."""

from collections.abc import Callable, Iterable
from typing import Any

import jax

from shardviz._core.types import Tree

Test = Callable[[Any], bool]


@jax.tree_util.register_static
class _Static:
    """A pytree with no leaves. A jitted function compiles again if its value changes."""

    def __init__(self, value: object) -> None:
        self.value = value
        self._identity = _identity(value, depth=2)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)


def _identity(value: Any, depth: int) -> object:
    """With an object's attributes as they are now, since its own hash may not follow them."""
    if depth and isinstance(value, list | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return tuple((key, _identity(item, depth - 1)) for key, item in items)
    is_plain = not any("__eq__" in vars(cls) for cls in type(value).__mro__[:-1]) and not callable(
        value
    )
    state = (
        _identity(vars(value), depth) if depth and is_plain and hasattr(value, "__dict__") else None
    )
    # 1, 1.0 and True are equal, but trace differently.
    is_value = is_hashable(value) and not hasattr(value, "__torch_function__")
    return type(value), value if is_value else id(value), state


def is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def hide(tree: Tree, is_array: Test, is_leaf: Test | None = None) -> Tree:
    """A tree of the same shape, whose only leaves are those that pass `is_array`."""
    return jax.tree.map(lambda v: v if is_array(v) else _Static(v), tree, is_leaf=is_leaf)


def reveal(tree: Tree, is_leaf: Test | None = None) -> Tree:
    """Undoes `hide`."""

    def stops_at(node: object) -> bool:
        return isinstance(node, _Static) or (is_leaf is not None and is_leaf(node))

    return jax.tree.map(lambda v: v.value if isinstance(v, _Static) else v, tree, is_leaf=stops_at)


def partition(
    tree: Tree, is_array: Test, is_leaf: Test | None = None
) -> tuple[list[Any], Callable[[Iterable[Any]], Tree]]:
    """The leaves that pass `is_array`, and a function that makes the tree with others for them."""
    arrays, structure = jax.tree.flatten(hide(tree, is_array, is_leaf), is_leaf)
    return arrays, lambda others: reveal(jax.tree.unflatten(structure, others), is_leaf)
