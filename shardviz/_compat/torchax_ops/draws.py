"""Random ops. torchax ignores `normal`'s mean, and draws alike for every row of `multinomial`."""

from typing import Any

import jax
import jax.numpy as jnp
import torch

from shardviz._compat.torchax_ops.table import aten, default_float, dtype_for, stands_for
from shardviz._compat.torchax_state import key_for

Array = jax.Array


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
    noise = jax.random.normal(key_for(options.get("generator")), shape)
    dtype = dtype_for(options.get("dtype"), _floating_like(mean, std))
    return jax.lax.stop_gradient(mean + std * noise).astype(dtype)


@stands_for(aten.randn_like.default)
def _normal_like(x: Array, *, dtype: Any = None, **_: object) -> Array:
    wanted = dtype_for(dtype, x.dtype)
    return jax.random.normal(key_for(None), x.shape, jnp.promote_types(wanted, "float32")).astype(
        wanted
    )


@stands_for(torch.rand, aten.rand.default, aten.rand.generator)
def _uniform(*sizes: Any, size: Any = (), dtype: Any = None, **options: Any) -> Array:
    """In its own dtype, since rounding to a narrow one can give 1."""
    shape = [n for each in (*sizes, size) for n in (each if hasattr(each, "__len__") else [each])]
    wanted = dtype_for(dtype, default_float())
    return jax.random.uniform(key_for(options.get("generator")), shape, wanted)


@stands_for(aten.rand_like.default)
def _uniform_like(x: Array, *, dtype: Any = None, **_: object) -> Array:
    return jax.random.uniform(key_for(None), x.shape, dtype_for(dtype, x.dtype))


@stands_for(aten.bernoulli.p)
def _bernoulli(x: Array, p: float, *, generator: Any = None) -> Array:
    return jax.random.bernoulli(key_for(generator), p, x.shape).astype(x.dtype)


@stands_for(aten.multinomial.default)
def _multinomial(
    weights: Array, num_samples: int, replacement: bool = False, *, generator: Any = None
) -> Array:
    key, logits = key_for(generator), jnp.log(jax.lax.stop_gradient(weights).astype(jnp.float32))
    if replacement:
        return jax.random.categorical(key, logits, shape=(num_samples, *logits.shape[:-1])).T
    return jax.lax.top_k(logits + jax.random.gumbel(key, logits.shape), num_samples)[1]


@stands_for(aten.poisson.default)
def _poisson(rate: Array, generator: Any = None) -> Array:
    return jax.random.poisson(key_for(generator), jax.lax.stop_gradient(rate)).astype(rate.dtype)


@stands_for(aten._standard_gamma.default)
def _gamma(shape: Array, generator: Any = None) -> Array:
    return jax.random.gamma(key_for(generator), shape).astype(shape.dtype)
