"""Carries in-place writes to a function's arguments out of a JAX transform."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._sharding.torch_conversion import to_host
from shardviz._torch.compat import jax_precision
from shardviz._torch.compat.torchax_state import Key
from shardviz._torch.compat.transformers_trees import is_cache
from shardviz._torch.ops.inplace import aliases
from shardviz._torch.runtime.crossing import (
    Function,
    flatten,
    jax_view,
    results_for_torch,
    torch_view,
)
from shardviz._torch.runtime.environment import running_torch

Writes = list[Any]
"""For each leaf of the arguments, its new value or None. A cache counts as one leaf."""


def run_pure(
    function: Function, key: Key, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, Writes]:
    """Like `call_torch`, and also returns what the function wrote to its arguments."""
    before, structure = flatten((args, kwargs))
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
    # A cast through `.data` lasts only for the call, since it would change the caller's types.
    return slot.jax() if slot.jax().dtype == before.dtype else None


def call_and_write(pure: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Like `call_jax`, for a function that returns what `run_pure` does."""
    slots, _ = flatten((args, kwargs))
    result, writes = pure(*jax_view(args), **jax_view(kwargs))
    for slot, new in zip(slots, writes, strict=True):
        if new is not None:
            write(slot, new)
    return results_for_torch(result)


def write(target: Any, new: Any) -> None:
    if is_cache(target):
        vars(target).update(vars(torch_view(new)))
    elif is_on_jax(target):
        # In its old layout: one that drifted to the compiler's would make the next call compile.
        with jax_precision.keeping([target.jax()]):
            aliases.overwrite(target, new.astype(target.jax().dtype))
    elif isinstance(target, torch.Tensor):
        with plain_torch(), torch.no_grad():
            target.copy_(to_host(new))
