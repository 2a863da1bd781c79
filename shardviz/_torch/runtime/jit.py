"""`jax.jit` for torch functions, and carrying their in-place writes out of a transform."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import torch

from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._sharding.torch_conversion import to_host
from shardviz._torch.compat import jax_precision
from shardviz._torch.compat.torchax_state import Key, next_key
from shardviz._torch.compat.transformers_trees import is_cache
from shardviz._torch.ops import autocast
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


def jit(function: Callable[..., Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    @functools.cache
    def jitted(count: int, _autocast: Any) -> Callable[..., Any]:
        pure = _with_key(function)
        return jax.jit(pure, **_shifted(options, list(inspect.signature(pure).parameters), count))

    def call(*args: Any, **kwargs: Any) -> Any:
        program = functools.partial(jitted(len(args), autocast.dtype()), next_key())
        return call_and_write(program, args, kwargs)

    return functools.update_wrapper(call, function, updated=())


def _with_key(function: Callable[..., Any]) -> Callable[..., Any]:
    """A JAX function that takes a key before the user's arguments, and also returns its writes."""

    def pure(key: jax.Array, /, *args: Any, **kwargs: Any) -> Any:
        return run_pure(function, lambda: key, args, kwargs)

    pure.__name__ = pure.__qualname__ = getattr(function, "__name__", type(function).__name__)
    with contextlib.suppress(ValueError):  # a builtin may have no signature
        # JAX matches argnames with argnums, and names arguments in errors, by the signature.
        first = inspect.Parameter("_random_key", inspect.Parameter.POSITIONAL_ONLY)
        rest = inspect.signature(function).parameters.values()
        pure.__signature__ = inspect.Signature([first, *rest])  # type: ignore[attr-defined]
    return pure


def _shifted(options: Mapping[str, Any], names: list[str], count: int) -> dict[str, Any]:
    """The user's options, for a call with a key and then `count` positional arguments."""
    shifted = dict(options)
    for name in ("static_argnums", "donate_argnums"):
        if options.get(name) is not None:
            shifted[name] = tuple((i if i >= 0 else i + count) + 1 for i in _several(options[name]))
    if "out_shardings" in options:
        shifted["out_shardings"] = (options["out_shardings"], None)
    if "in_shardings" in options:
        shardings = options["in_shardings"]
        if not isinstance(shardings, tuple | list):  # one for all that aren't static
            static_names = _several(options.get("static_argnames") or ())
            static = shifted.get("static_argnums")
            if static is None:
                static = [i for i, name in enumerate(names) if name in static_names]
            shardings = [shardings for i in range(1, count + 1) if i not in static]
        shifted["in_shardings"] = (None, *shardings)
    return shifted


def _several(value: Any) -> tuple[Any, ...]:
    return (value,) if isinstance(value, int | str) else tuple(value)
