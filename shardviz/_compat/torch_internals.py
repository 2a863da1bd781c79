"""What torch and torchax offer only privately."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Suspends torchax, and any other mode, for work on CPU tensors."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def module_stores(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The dicts that hold a module's own parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules


def plain_attributes(module: torch.nn.Module) -> list[str]:
    return [key for key in vars(module) if key not in _MODULE_INTERNALS]


def _is_torchax(value: Any, module: str, name: str) -> bool:
    # No torchax object can exist before torchax is imported. type() because JittableModule
    # answers isinstance with the class that it wraps.
    loaded = sys.modules.get(f"torchax.{module}")
    return loaded is not None and issubclass(type(value), getattr(loaded, name))


def is_torchax_tensor(value: Any) -> bool:
    return _is_torchax(value, "tensor", "Tensor")


def is_torchax_view(value: Any) -> bool:
    return _is_torchax(value, "view", "View")


def is_torchax_jittable(value: Any) -> bool:
    return _is_torchax(value, "interop", "JittableModule")


def view_indexes(view: Any) -> list[Any]:
    """The index expressions that lead from `view.source_jax()` to a torchax View."""
    return [step.slices for step in view.get_transformation_chain()]


def set_array(tensor: Any, array: Any) -> None:
    """Points a torchax tensor at another array."""
    tensor._elem = array


def storage_id(tensor: torch.Tensor) -> int:
    """Identifies a storage, on the meta device too, where every data pointer is 0."""
    return tensor.untyped_storage()._cdata


def remove_forward_hooks(module: torch.nn.Module, kind: type) -> None:
    for key, hook in list(module._forward_hooks.items()):
        if isinstance(hook, kind):
            del module._forward_hooks[key]
