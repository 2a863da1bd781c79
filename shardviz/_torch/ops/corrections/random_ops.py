"""Random ops. torchax ignores `normal`'s mean, and draws alike for every row of `multinomial`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from shardviz._torch.compat.torchax_ops import aten, default_float, dtype_for, stands_for
from shardviz._torch.compat.torchax_state import key_for

Array = jax.Array


def _wide(dtype: Any) -> Any:
    """The dtype to draw in. JAX's default is float64 wherever that is allowed."""
    return jnp.promote_types(dtype, jnp.float32)


def _shape(*sizes: Any) -> list[int]:
    return [n for each in sizes for n in (each if hasattr(each, "__len__") else [each])]


def _floating_like(*values: Any) -> Any:
    arrays = [value for value in values if isinstance(value, jax.Array)]
    return jnp.result_type(*arrays) if arrays else default_float()


@stands_for(
    aten.normal.Tensor_float,
    aten.normal.float_Tensor,
    aten.normal.Tensor_Tensor,
    aten.normal.float_float,
)
def _normal(mean: Any, std: Any = 1.0, size: Any = (), **options: Any) -> Array:
    shape = jnp.broadcast_shapes(jnp.shape(mean), jnp.shape(std), tuple(size))
    dtype = dtype_for(options.get("dtype"), _floating_like(mean, std))
    noise = jax.random.normal(key_for(options.get("generator")), shape, _wide(dtype))
    return jax.lax.stop_gradient(mean + std * noise).astype(dtype)


@stands_for(aten.randn_like.default)
def _normal_like(x: Array, *, dtype: Any = None, **_: object) -> Array:
    wanted = dtype_for(dtype, x.dtype)
    return jax.random.normal(key_for(None), x.shape, _wide(wanted)).astype(wanted)


@stands_for(torch.randn, aten.randn.default, aten.randn.generator)
def _standard_normal(*sizes: Any, size: Any = (), dtype: Any = None, **options: Any) -> Array:
    key, wanted = key_for(options.get("generator")), dtype_for(dtype, default_float())
    return jax.random.normal(key, _shape(*sizes, size), _wide(wanted)).astype(wanted)


@stands_for(torch.rand, aten.rand.default, aten.rand.generator)
def _uniform(*sizes: Any, size: Any = (), dtype: Any = None, **options: Any) -> Array:
    """Draws in the result's own dtype, since rounding to a narrow one can give 1."""
    wanted = dtype_for(dtype, default_float())
    return jax.random.uniform(key_for(options.get("generator")), _shape(*sizes, size), wanted)


@stands_for(aten.rand_like.default)
def _uniform_like(x: Array, *, dtype: Any = None, **_: object) -> Array:
    return jax.random.uniform(key_for(None), x.shape, dtype_for(dtype, x.dtype))


@stands_for(aten.bernoulli.p)
def _bernoulli(x: Array, p: float, *, generator: Any = None) -> Array:
    return jax.random.bernoulli(key_for(generator), np.float32(p), x.shape).astype(x.dtype)


@stands_for(aten.multinomial.default)
def _multinomial(
    weights: Array, num_samples: int, replacement: bool = False, *, generator: Any = None
) -> Array:
    key = key_for(generator)
    logits = jnp.log(jax.lax.stop_gradient(weights).astype(_wide(weights.dtype)))
    if replacement:
        draws = jax.random.categorical(key, logits, shape=(num_samples, *logits.shape[:-1]))
        return draws.T.astype(int)
    noise = jax.random.gumbel(key, logits.shape, logits.dtype)
    return jax.lax.top_k(logits + noise, num_samples)[1].astype(int)


@stands_for(aten.poisson.default)
def _poisson(rate: Array, generator: Any = None) -> Array:
    return jax.random.poisson(key_for(generator), jax.lax.stop_gradient(rate)).astype(rate.dtype)


@stands_for(aten._standard_gamma.default)
def _gamma(shape: Array, generator: Any = None) -> Array:
    return jax.random.gamma(key_for(generator), shape, dtype=_wide(shape.dtype)).astype(shape.dtype)
