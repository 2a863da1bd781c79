"""Finds every tensor in an object, under its dotted name. It opens pytrees one level at a time."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

import jax

from shardviz._compat import flax_internals
from shardviz._core.snapshot import MAX_TENSORS
from shardviz._models.compat import transformers_facts
from shardviz._models.members import (
    Member,
    Slot,
    is_module,
    is_tensor,
    is_torch_module,
    is_torch_optimizer,
)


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


Modules = dict[str, Any]
"""Torch and NNX modules by name."""

_ATOMS = (str, bytes, int, float, complex, type(None), type, Iterator)
_MAX_VISITS = 20 * MAX_TENSORS


def leaves(
    obj: object, modules: Modules | None = None, optimizers: bool = False, cautious: bool = False
) -> list[Member]:
    """Every tensor under every name that reaches it, in model order.

    Args:
        obj: Anything.
        modules: Gets the modules that are met on the way.
        optimizers: Whether to read a torch optimizer's state.
        cautious: Opens only what `is_readable`, since the user hasn't asked for this object.
    """
    found: list[Member] = []
    # The stack is explicit, so that depth is no limit; `ancestors` breaks reference cycles.
    stack: list[tuple[object, Iterator[Member]]] = [(None, iter([Member("", obj)]))]
    ancestors: set[int] = set()
    resharded = _resharded()
    for _ in range(_MAX_VISITS):
        if not stack:
            return found
        member = next(stack[-1][1], None)
        if member is None:
            ancestors.discard(id(stack.pop()[0]))
        elif isinstance(member.value, _ATOMS) or id(member.value) in ancestors:
            continue
        elif not flax_internals.is_nnx_variable(member.value) and is_tensor(member.value):
            stored = resharded.get(id(member.value))
            found.append(member if stored is None else member._replace(value=stored))
            if len(found) > MAX_TENSORS:
                break
        else:
            if cautious and not is_readable(member.value):
                continue
            if modules is not None and (is_module(member.value) or _has_heads(member.value)):
                modules[member.name] = member.value
            ancestors.add(id(member.value))
            stack.append((member.value, iter(_children(member, modules, optimizers))))
    raise ValueError(
        f"This {type(obj).__name__} is too large: the limit is {MAX_TENSORS:,} tensors, among "
        f"{_MAX_VISITS:,} values in all. Pass a part of it, such as one block of layers."
    )


def _resharded() -> dict[int, Any]:
    if "torch.distributed.fsdp" not in sys.modules:
        return {}
    from shardviz._inspect.compat import torch_distributed

    return torch_distributed.resharded()


def _has_heads(value: object) -> bool:
    """As Equinox's attention has, which is only a dataclass."""
    return dataclasses.is_dataclass(value) and "num_heads" in getattr(value, "__dict__", ())


def is_readable(value: object) -> bool:
    """Whether `leaves` finds the tensors in it, and without loading or computing anything."""
    cls = type(value)
    if issubclass(cls, _ATOMS):
        return False
    if issubclass(cls, dict | list | tuple | SimpleNamespace) or dataclasses.is_dataclass(cls):
        return True
    if is_tensor(value) or is_module(value) or is_torch_optimizer(value):
        return True
    return transformers_facts.is_cache_or_layer(value) or children(value) is not None


@cache
def _torch_objects() -> ModuleType:
    """Loaded only once a torch object has been met, so that JAX-only use never imports torch."""
    from shardviz._inspect.read import torch_objects

    return torch_objects


def _children(member: Member, modules: Modules | None, optimizers: bool) -> Iterable[Member]:
    value = member.value
    if is_torch_module(value):
        return _torch_objects().module_parts(member, lambda inner: leaves(inner, modules))
    if optimizers and is_torch_optimizer(value):
        return _torch_objects().optimizer_state(member)
    if transformers_facts.is_cache_or_layer(value):
        cache = member._replace(kind="cache")
        return (
            cache.child(key, item, (Slot(vars(value), key),)) for key, item in vars(value).items()
        )
    if flax_internals.is_nnx_variable(value):
        is_parameter = isinstance(value, sys.modules["flax.nnx"].Param)
        return [
            member._replace(
                value=flax_internals.nnx_value(value),
                kind="parameter" if is_parameter else member.kind or "buffer",
                slots=(Slot(value),),
                annotation=flax_internals.nnx_annotation(value),
            )
        ]
    if flax_internals.is_nnx_object(value):
        return (
            member.child(key, vars(value)[key], (Slot(vars(value), key),))
            for key in flax_internals.nnx_attributes(value)
        )
    if flax_internals.is_linen_box(value):
        annotation = flax_internals.linen_annotation(value)
        return [member._replace(value=value.value, slots=(), annotation=annotation)]
    if member.name.rpartition(".")[2] in ("batch_stats", "cache") and not member.kind:  # linen's
        member = member._replace(kind="buffer")
    if type(value).__module__.startswith("optax."):
        fields = _container_children(member._replace(kind="optimizer state"))
        return (field._replace(state_prefix=f"{field.name}.") for field in fields)
    return _container_children(member)


def _container_children(member: Member) -> Iterable[Member]:
    value = member.value
    items: Iterable[tuple[object, object]]
    if isinstance(value, Mapping):  # not as a pytree, which would sort the keys
        items = value.items()
    elif isinstance(value, list | tuple):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    else:
        items = _fields(value)
    if member.slots and isinstance(value, list | dict):
        return (member.child(key, item, (Slot(value, key),)) for key, item in items)
    if member.slots and isinstance(value, tuple):
        return (
            member.child(key, item, (Slot(value, position, member.slots),))
            for position, (key, item) in enumerate(items)
        )
    return (member.child(key, item) for key, item in items)


def _fields(value: object) -> Iterable[tuple[object, object]]:
    """The parts of a registered pytree node, a dataclass or a namespace."""
    if (parts := children(value)) is not None:
        return ((jax.tree_util.keystr(path, simple=True), part) for path, part in parts)
    if dataclasses.is_dataclass(value):
        return ((f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value))
    return vars(value).items() if isinstance(value, SimpleNamespace) else ()
