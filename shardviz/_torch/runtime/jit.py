"""`jax.jit` for torch functions."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax

from shardviz._torch.compat.torchax_state import next_key
from shardviz._torch.ops import autocast
from shardviz._torch.runtime.side_effects import call_and_write, run_pure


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
