"""The values inside an object, and how to tell what they are without importing their library."""

import sys
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import jax
import numpy as np

from shardviz._compat import flax_internals
from shardviz._core.types import Kind

if TYPE_CHECKING:
    import torch

_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.number, np.bool_)


class Slot(NamedTuple):
    """Where a module holds a value: under `key` in a dict, list or tuple, or in an NNX variable."""

    holder: Any
    key: Any = None
    outer: tuple["Slot", ...] = ()
    """Where the holder itself is held, if it is a tuple."""


class Member(NamedTuple):
    """A value in an object, under its dotted name. A leaf is a member whose value is a tensor."""

    name: str
    value: Any
    kind: Kind = ""
    slots: tuple[Slot, ...] = ()
    """Empty unless a module owns the value."""
    annotation: tuple[Any, ...] | None = None
    """The entries of the PartitionSpec that Flax declares for it."""
    state_prefix: str = ""
    """In an optimizer's state, the part of the name that comes before the parameter's."""
    parameter: Any = None
    """For a `.grad`, the torch parameter that has it."""
    state_of: Any = None
    """For a torch optimizer's state, its parameter."""

    def child(self, key: object, value: object, slots: tuple[Slot, ...] = ()) -> "Member":
        name = f"{self.name}.{key}" if self.name else str(key)
        return Member(name, value, self.kind, slots, None, self.state_prefix)


def is_torch(value: object) -> TypeGuard["torch.Tensor"]:
    loaded = sys.modules.get("torch")
    return loaded is not None and isinstance(value, loaded.Tensor)


def is_torch_module(value: object) -> TypeGuard["torch.nn.Module"]:
    loaded = sys.modules.get("torch")
    return loaded is not None and isinstance(value, loaded.nn.Module)


def is_torch_class(value: object) -> bool:
    loaded = sys.modules.get("torch")
    return loaded is not None and isinstance(value, type) and issubclass(value, loaded.nn.Module)


def is_tensor(value: object) -> bool:
    return isinstance(value, _ARRAYS) or is_torch(value)


def is_module(value: object) -> bool:
    return is_torch_module(value) or flax_internals.is_nnx_object(value)


def is_torch_optimizer(value: object) -> bool:
    loaded = sys.modules.get("torch.optim")
    return loaded is not None and isinstance(value, loaded.Optimizer)
