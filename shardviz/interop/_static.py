"""What a compiled method depends on besides tensors: its flags, and the module's settings."""

import enum
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch

from shardviz._compat.transformers_trees import is_cache
from shardviz.interop._views import flatten

_SCALARS = (bool, int, float, str, type(None), enum.Enum, torch.dtype)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    value: Any
    kind: type  # 1, 1.0 and True are equal, but trace differently


def freeze(tree: Any) -> Any:
    """Hides every leaf that is not a tensor from JAX's tracing."""
    values, structure = flatten(tree, is_cache)
    return structure.unflatten(map(_frozen, values))


def thaw(tree: Any) -> Any:
    values, structure = flatten(tree, lambda node: is_cache(node) or isinstance(node, _Static))
    return structure.unflatten(v.value if isinstance(v, _Static) else v for v in values)


def _frozen(value: Any) -> Any:
    if isinstance(value, torch.Tensor | jax.Array | np.ndarray) or is_cache(value):
        return value
    if not isinstance(value, Hashable):
        raise TypeError(
            f"A compiled method can't take or return a {type(value).__name__}, which is neither a "
            "tensor nor hashable. Use a dict, or register its class with jax.tree_util."
        )
    return _Static(value, type(value))


def settings(module: torch.nn.Module) -> Hashable:
    """Changes with the modules' modes, hooks and plain attributes, such as a dropout rate."""
    return tuple((id(part), _summary(vars(part), depth=2)) for part in module.modules())


def flags(module: torch.nn.Module) -> list[Any]:
    return [v for part in module.modules() for v in vars(part).values() if type(v) in (bool, str)]


def _summary(value: Any, depth: int) -> Any:
    if depth and isinstance(value, dict):
        # This runs on every call, and most of a module's dicts are empty tables of hooks.
        items = [(key, item) for key, item in value.items() if not isinstance(item, dict) or item]
        return tuple([(key, _summary(item, depth - 1)) for key, item in items])
    if isinstance(value, _SCALARS):
        return value
    if depth and isinstance(value, list | tuple):
        return tuple([_summary(item, depth - 1) for item in value])
    if isinstance(value, torch.Tensor | torch.nn.Module):
        return "part"
    return id(value) if callable(value) else type(value)
