"""Looks into pytrees one level at a time, which is safe where JAX's own recursion is not."""

import sys
from collections.abc import Callable
from typing import Any

import jax


def children(node: object) -> list[tuple[Any, Any]] | None:
    """Each child of a pytree node with its path, or None for a leaf."""
    is_root = iter([True])
    parts, _ = jax.tree_util.tree_flatten_with_path(node, lambda _: not next(is_root, False))
    return None if parts and not parts[0][0] else parts


def is_finite(tree: object, is_leaf: Callable[[object], bool] | None = None) -> bool:
    """False if it holds itself, or is too deep for JAX.

    JAX fails on such a tree, and leaves the interpreter with almost no room for recursion.
    """
    level = [tree]
    for _ in range(sys.getrecursionlimit() // 4):
        nodes = (node for node in level if not (is_leaf and is_leaf(node)))
        below = (part for node in nodes for _, part in children(node) or ())
        level = list({id(part): part for part in below if not hasattr(part, "shape")}.values())
        if not level:
            return True
    return False


def require_finite(tree: object, is_leaf: Callable[[object], bool] | None = None) -> None:
    if not is_finite(tree, is_leaf):
        raise ValueError(
            f"This {type(tree).__name__} holds itself, or is nested hundreds deep, so JAX can't "
            "take it as a pytree. Pass a part that has only the tensors."
        )
