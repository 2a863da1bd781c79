"""What a compiled method depends on besides its arguments and the module's tensors."""

import enum
from collections.abc import Hashable

import numpy as np
import torch

_LARGEST_ARRAY = 4096
_SCALARS = (bool, int, float, str, type(None), enum.Enum, torch.dtype, np.generic)


class _Itself:
    """Compares by identity, and keeps its object alive, so that no other gets the same id."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def settings(module: torch.nn.Module) -> Hashable:
    """Changes with the modules' modes, hooks and plain attributes, such as a dropout rate."""
    return tuple((type(part), id(part), summary(vars(part), depth=2)) for part in module.modules())


def flags(module: torch.nn.Module) -> list[bool | str]:
    return [v for part in module.modules() for v in vars(part).values() if type(v) in (bool, str)]


def summary(value: object, depth: int) -> object:
    if depth and isinstance(value, dict):
        # This runs on every call, and most of a module's dicts are empty tables of hooks.
        items = [(key, item) for key, item in value.items() if not isinstance(item, dict) or item]
        return tuple([(key, summary(item, depth - 1)) for key, item in items])
    if isinstance(value, _SCALARS):
        return value
    if depth and isinstance(value, list | tuple):
        return tuple([summary(item, depth - 1) for item in value])
    if isinstance(value, torch.Tensor | torch.nn.Module):
        return "part"
    if isinstance(value, np.ndarray) and value.size <= _LARGEST_ARRAY:
        return value.shape, value.tobytes()
    if callable(value):
        return _Itself(value)
    return type(value), summary(getattr(value, "__dict__", None), depth) if depth else None
