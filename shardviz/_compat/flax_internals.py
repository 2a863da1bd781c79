"""What differs between versions of Flax. Flax is imported only if the user has done so."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
from jax.sharding import PartitionSpec

_ANNOTATION_KEYS = ("out_sharding", "sharding_names", "sharding")


def _is_instance(value: object, module: str, *names: str) -> bool:
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, n) for n in names))


def is_nnx_object(value: object) -> bool:
    return _is_instance(value, "flax.nnx", "Pytree")


def is_nnx_module(value: object) -> bool:
    """False for an optimizer, and for the other objects that are no part of a model."""
    return _is_instance(value, "flax.nnx", "Module")


def is_nnx_variable(value: object) -> bool:
    return _is_instance(value, "flax.nnx", "Variable")


def is_linen_module(value: object) -> bool:
    return _is_instance(value, "flax.linen", "Module")


def is_linen_box(value: object) -> bool:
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


def nnx_annotation(variable: Any) -> tuple[Any, ...] | None:
    """The mesh axes that a variable declares. Flax has kept them under three names."""
    metadata = variable.get_metadata()
    names = next((metadata[key] for key in _ANNOTATION_KEYS if metadata.get(key) is not None), None)
    names = getattr(names, "spec", names)
    if not isinstance(names, tuple | list | PartitionSpec):
        return None
    rules = (*_logical_rules(), *(metadata.get("sharding_rules") or ()))
    return _mesh_axes(names, rules)


def annotate_variable(variable: Any, entries: tuple[Any, ...]) -> None:
    """Replaces an NNX variable's annotation, if it is one and has one."""
    metadata = variable.get_metadata() if is_nnx_variable(variable) else {}
    for key in (key for key in _ANNOTATION_KEYS if metadata.get(key) is not None):
        if hasattr(type(variable), "set_metadata"):
            variable.set_metadata(**{**metadata, key: entries})
        else:  # before Flax 0.12
            setattr(variable, key, entries)


def linen_annotation(box: Any) -> tuple[Any, ...]:
    return _mesh_axes(box.names, getattr(box, "rules", None) or _logical_rules())


def _logical_rules() -> Any:
    from flax.core.spmd import get_logical_axis_rules

    return get_logical_axis_rules()


def _mesh_axes(names: Any, rules: Any) -> tuple[Any, ...]:
    """Logical names become the mesh axes that the first rule for each gives."""
    axes = dict(reversed(rules))
    return tuple(axes.get(name, name) if isinstance(name, str) else name for name in names)


def annotations_unapplied() -> AbstractContextManager[object]:
    """Since 0.12, Flax moves a new variable to where it is annotated, or raises."""
    switch = getattr(sys.modules.get("flax.nnx"), "use_eager_sharding", None)
    return switch(False) if switch else nullcontext()


def merged(graph: Any, state: Any) -> Any:
    """`nnx.merge`, with variables that the present transform may change."""
    with annotations_unapplied():
        return sys.modules["flax.nnx"].merge(graph, jax.tree.map(lambda array: array, state))
