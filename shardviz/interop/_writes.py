"""Carries in-place writes to a function's arguments out of a JAX transform."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import torch
from torchax.ops import mappings

from shardviz._compat import torch_internals
from shardviz._compat.transformers_trees import is_cache
from shardviz._place.torch_tensors import is_on_jax
from shardviz.interop._running import Key, running_torch
from shardviz.interop._views import flatten, jax_view, torch_view

Writes = list[Any]
"""For each leaf of the arguments, its new value or None. A cache counts as one leaf."""


def run_pure(
    function: Callable[..., Any], key: Key, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, Writes]:
    """Like `call_torch`, and also returns what the function wrote to its arguments."""
    before, structure = flatten((args, kwargs), is_cache)
    slots = torch_view(before)
    args, kwargs = structure.unflatten(slots)
    with running_torch(key):
        result = jax_view(function(*args, **kwargs))
        return result, list(map(written, before, slots))


def written(before: Any, slot: Any) -> Any:
    """The new value of a tensor or cache that was made from `before`, if it has one."""
    if is_cache(slot):
        return jax_view(slot)
    if not is_on_jax(slot) or slot.jax() is before:
        return None
    # No in-place op changes a dtype, but torchax's x.type_as(y) changes x's.
    return slot.jax() if slot.jax().dtype == before.dtype else None


def call_and_write(pure: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Like `call_jax`, for a function that returns what `run_pure` does."""
    slots, _ = flatten((args, kwargs), is_cache)
    result, writes = pure(*jax_view(args), **jax_view(kwargs))
    for slot, new in zip(slots, writes, strict=True):
        if new is not None:
            write(slot, new)
    return torch_view(result)


def write(target: Any, new: Any) -> None:
    if is_cache(target):
        vars(target).update(vars(torch_view(new)))
    elif torch_internals.is_torchax_tensor(target):
        torch_internals.set_array(target, _laid_out_like(new, target.jax()))
    elif torch_internals.is_torchax_view(target):
        target.update(new)
    elif isinstance(target, torch.Tensor):
        with torch_internals.plain_torch(), torch.no_grad():
            target.copy_(to_host(new))


def to_host(array: jax.Array) -> torch.Tensor:
    with torch_internals.plain_torch():
        bits = torch.from_numpy(jax.device_get(array).reshape(-1).copy().view("uint8"))
        return bits.view(mappings.j2t_dtype(array.dtype)).reshape(array.shape)


def _laid_out_like(new: Any, old: Any) -> Any:
    """A buffer that drifted to the compiler's layout would make the next call compile again."""
    if isinstance(new, jax.core.Tracer) or isinstance(old, jax.core.Tracer):
        return new
    return jax.device_put(new, old.sharding) if len(old.sharding.device_set) > 1 else new
