"""Random fills, drawn directly in the destination's shards."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import random
from jax.sharding import Sharding

from shardviz._compat.torch_modes import plain_torch
from shardviz._core.types import Shape
from shardviz._sharding.torch_conversion import array_of
from shardviz._torch.compat import torchax_state
from shardviz._torch.compat.aten_ops import Arguments
from shardviz._torch.ops import distributions
from shardviz._torch.ops.inplace import resharding

_DISTRIBUTIONS: dict[str, distributions.Distribution] = {
    "bernoulli_": distributions.bernoulli,
    "cauchy_": distributions.cauchy,
    "exponential_": distributions.exponential,
    "geometric_": distributions.geometric,
    "log_normal_": distributions.log_normal,
    "normal_": distributions.normal,
    "uniform_": distributions.uniform,
}
NAMES = frozenset({*_DISTRIBUTIONS, "random_"})


def draw(name: str, arguments: Arguments) -> jax.Array:
    """The values for the fill `name`."""
    old, generator = arguments.pop("self").jax(), arguments.pop("generator")
    if name == "random_":
        arguments = {"from": arguments.get("from", 0), "to": _top(arguments.get("to"), old.dtype)}
    parameters = [_parameter(value, old) for value in arguments.values()]
    _check(name, old.dtype, arguments)
    program = _program(name, old.shape, old.dtype, resharding.sharding_of(old))
    return program(_key(generator), *parameters)


def _parameter(value: Any, old: jax.Array) -> Any:
    if isinstance(value, torch.Tensor):
        return resharding.on_devices_of(array_of(value), old)
    # A Python float would be a float64 argument of the program, where those are allowed.
    is_wide = old.dtype in (np.float64, np.complex128)
    return np.float32(value) if isinstance(value, float) and not is_wide else value


def _top(given: int | None, dtype: np.dtype[Any]) -> int:
    if given is not None:
        return given
    if jnp.issubdtype(dtype, jnp.floating):
        top = 2 ** (int(jnp.finfo(dtype).nmant) + 1)
    else:
        top = 1 if dtype == np.bool_ else int(jnp.iinfo(dtype).max)
    return min(top + 1, int(jnp.iinfo(jax.dtypes.canonicalize_dtype(int)).max))


def _check(name: str, dtype: np.dtype[Any], arguments: Arguments) -> None:
    """Has torch judge the parameters, by filling one element."""
    if not any(isinstance(value, torch.Tensor) for value in arguments.values()):
        with plain_torch():
            kind = torch.float32 if "float" in dtype.name else getattr(torch, dtype.name)
            fill = getattr(torch.empty(1, dtype=kind, device="cpu"), name)
            fill(*arguments.values(), generator=torch.Generator())


def _key(generator: torch.Generator | None) -> jax.Array:
    """Under `keep_sharding` a fill follows torch's seed. In interop it follows torchax's."""
    if generator is None and (not resharding.is_keeping_all() or torchax_state.key_is_traced()):
        return torchax_state.next_key()
    return torchax_state.key_from(generator)


def _sample(name: str, key: jax.Array, shape: Shape, dtype: Any, *parameters: Any) -> jax.Array:
    if name == "random_":
        return random.randint(key, shape, *parameters).astype(dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        if name == "normal_":  # the two parts share the variance
            parameters = parameters[0], parameters[1] / math.sqrt(2)
        parts = _sample(name, key, (2, *shape), jnp.finfo(dtype).dtype, *parameters)
        return jax.lax.complex(*parts)
    width = 64 if dtype == np.float64 else 32
    numbers = (jnp.asarray(parameter, f"float{width}") for parameter in parameters)
    return _DISTRIBUTIONS[name](random.bits(key, shape, f"uint{width}"), dtype, *numbers)


@lru_cache(maxsize=256)
def _program(
    name: str, shape: Shape, dtype: np.dtype[Any], sharding: Sharding | None
) -> Callable[..., jax.Array]:
    def fill(key: jax.Array, *parameters: Any) -> jax.Array:
        return _sample(name, key, shape, dtype, *parameters)

    return jax.jit(fill, out_shardings=sharding)
