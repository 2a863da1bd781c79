"""Runs torch code so that the backward pass makes its activations again instead of keeping them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import torch

from shardviz._compat.torchax_tensors import JaxTensor, is_on_jax, store, wrap
from shardviz._inspect.read.leaves import leaves
from shardviz._sharding.static_values import partition
from shardviz._torch.compat import transformers_hooks
from shardviz._torch.ops import checks
from shardviz._torch.ops.inplace import aliases
from shardviz._torch.runtime import host_tensors

POLICIES = {"full": None, "dots": jax.checkpoint_policies.dots_with_no_batch_dims_saveable}


def checkpoint(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], policy: Any = None
) -> Any:
    """What the function leaves in its arguments or its module is carried out of the transform."""
    outer = _tensors_in(function, args, kwargs)
    tensors = list(outer.values())
    before, lists = [tensor.jax() for tensor in tensors], transformers_hooks.collected()
    lengths = list(map(len, lists))
    rebuild: Callable[[Any], Any]
    made: list[checks.Check]
    stored: list[JaxTensor]

    def pure() -> tuple[list[Any], ...]:
        nonlocal rebuild, made, stored
        with aliases.set_aside(tensors), checks.collected() as made:
            result = function(*args, **kwargs)
            added = [each[length:] for each, length in zip(lists, lengths, strict=True)]
            outputs, rebuild = partition((result, added), is_on_jax)
            stored = [
                t for key, t in _tensors_in(function, args, kwargs).items() if key not in outer
            ]
            pairs = zip(tensors, before, strict=True)
            writes = [None if tensor.jax() is old else tensor.jax() for tensor, old in pairs]
            passed = [check.passed for check in made]
            return [t.jax() for t in outputs], [t.jax() for t in stored], writes, passed

    outputs, new_arrays, writes, passed = jax.checkpoint(pure, policy=policy)()
    for condition, check in zip(passed, made, strict=True):
        checks.require(condition, check.error, check.message)
    result, added = rebuild(map(wrap, outputs))
    for each, length, new in zip(lists, lengths, added, strict=True):
        each[length:] = new
    for tensor, array in zip(stored, new_arrays, strict=True):
        aliases.unlink(tensor)
        store(tensor, array)
    for tensor, array in zip(tensors, writes, strict=True):
        if array is not None:
            aliases.write(tensor, array)
    return result


def torch_checkpoint(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """`torch.utils.checkpoint.checkpoint`, whose second run repeats the function's writes."""
    tensors = list(_tensors_in(function, args, kwargs).values())
    before = [tensor.jax() for tensor in tensors]
    result = checkpoint(function, args, kwargs)
    has_written = any(t.jax() is not old for t, old in zip(tensors, before, strict=True))
    if has_written and host_tensors.is_reused() and torch.is_grad_enabled():
        raise host_tensors.Uncompilable("updates a buffer in a checkpointed block")
    return result


def _tensors_in(function: Any, args: Any, kwargs: Any) -> dict[int, JaxTensor]:
    own = (member.value for member in leaves(_module_of(function)))
    return {id(x): x for x in (*jax.tree.leaves((args, kwargs)), *own) if is_on_jax(x)}


def _module_of(function: Any) -> torch.nn.Module | None:
    while isinstance(function, partial):
        function = function.func
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, torch.nn.Module) else None
