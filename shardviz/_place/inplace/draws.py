"""Random fills, drawn directly in the destination's shards."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import random

from shardviz._compat import torchax_hooks
from shardviz._compat.torch_internals import plain_torch
from shardviz._place.inplace import layouts
from shardviz._place.torch_tensors import array_of


def _uniform(key: Any, shape: Any, dtype: Any, low: Any, high: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return jax.lax.complex(*random.uniform(key, (2, *shape), float, low, high))
    values = random.uniform(key, shape, _wide(dtype), low, high).astype(dtype)
    # Rounding to a narrow type can reach the upper bound, which is excluded.
    return jnp.where(values == jnp.asarray(high, dtype), jnp.asarray(low, dtype), values)


def _normal(key: Any, shape: Any, dtype: Any, mean: Any, std: Any) -> Any:
    return mean + std * random.normal(key, shape, _wide(dtype))


def _wide(dtype: Any) -> Any:
    return dtype if dtype.itemsize >= 4 else jnp.float32


# Each takes a key, a shape, a dtype and then the op's own arguments.
_DRAWS: dict[str, Callable[..., Any]] = {
    "bernoulli_": lambda key, shape, _, p: random.uniform(key, shape) < p,
    "cauchy_": lambda key, shape, _, median, sigma: median + sigma * random.cauchy(key, shape),
    "exponential_": lambda key, shape, _, rate: random.exponential(key, shape) / rate,
    "geometric_": lambda key, shape, _, p: random.geometric(key, p, shape),
    "log_normal_": lambda *arguments: jnp.exp(_normal(*arguments)),
    "normal_": _normal,
    "random_": lambda key, shape, _, low, high: random.randint(key, shape, low, high),
    "uniform_": _uniform,
}
NAMES = frozenset(_DRAWS)


def draw(name: str, arguments: dict[str, Any]) -> Any:
    """The values for the fill `name`, given its arguments by their names in the aten schema."""
    old, generator = arguments.pop("self").jax(), arguments.pop("generator")
    if name == "random_":
        arguments = {"from": arguments.get("from", 0), "to": _top(arguments.get("to"), old.dtype)}
    parameters = [
        layouts.beside(array_of(value), old) if isinstance(value, torch.Tensor) else value
        for value in arguments.values()
    ]
    _check(name, old.dtype, arguments)
    program = _program(name, old.shape, old.dtype, layouts.sharding_of(old))
    return program(_key(generator), *parameters)


def _top(given: int | None, dtype: Any) -> int:
    if given is not None:
        return given
    if jnp.issubdtype(dtype, jnp.floating):
        top = 2 ** (int(jnp.finfo(dtype).nmant) + 1)
    else:
        top = 1 if dtype == bool else int(jnp.iinfo(dtype).max)  # noqa: E721
    return min(top + 1, int(jnp.iinfo(jax.dtypes.canonicalize_dtype(int)).max))


def _check(name: str, dtype: Any, arguments: dict[str, Any]) -> None:
    """Has torch judge the parameters, by filling one element."""
    if not any(isinstance(value, torch.Tensor) for value in arguments.values()):
        with plain_torch():
            kind = torch.float32 if "float" in dtype.name else getattr(torch, dtype.name)
            fill = getattr(torch.empty(1, dtype=kind, device="cpu"), name)
            fill(*arguments.values(), generator=torch.Generator())


def _key(generator: torch.Generator | None) -> Any:
    key = torchax_hooks.traced_key() if generator is None else None
    if key is not None:
        return key
    with plain_torch():
        high, low = torch.randint(2**31, (2,), generator=generator, device="cpu").tolist()
    return random.fold_in(random.key(high), low)


@lru_cache(maxsize=256)
def _program(name: str, shape: Any, dtype: Any, sharding: Any) -> Any:
    def fill(key: Any, *parameters: Any) -> Any:
        return _DRAWS[name](key, shape, dtype, *parameters).astype(dtype)

    return jax.jit(fill, out_shardings=sharding)
