"""What differs between versions of Flax. Flax is imported only if the user has done so."""

import sys
from typing import Any


def _is_instance(value: Any, module: str, *names: str) -> bool:
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, n) for n in names))


def is_nnx_object(value: Any) -> bool:
    return _is_instance(value, "flax.nnx", "Pytree")


def is_nnx_variable(value: Any) -> bool:
    return _is_instance(value, "flax.nnx", "Variable")


def is_linen_box(value: Any) -> bool:
    return _is_instance(value, "flax.core.meta", "Partitioned")


def nnx_attributes(node: Any) -> list[str]:
    return [key for key in vars(node) if not key.startswith(("_pytree__", "_object__"))]


def nnx_value(variable: Any) -> Any:
    """A variable's value, without running its hooks."""
    if hasattr(type(variable), "get_raw_value"):
        return variable.get_raw_value()
    return variable.raw_value


def set_nnx_value(variable: Any, value: Any) -> None:
    if hasattr(type(variable), "set_raw_value"):
        variable.set_raw_value(value)
    else:
        variable.raw_value = value
