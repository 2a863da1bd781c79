"""torch's distributions, as functions of random bits, a dtype and the op's own parameters."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri
from jax.typing import DTypeLike

Distribution = Callable[..., Array]


def _unit(bits: Array) -> Array:
    """Uniform between 0 and 1, and never either. It is as wide as the bits are."""
    info = np.finfo(f"f{bits.dtype.itemsize}")
    return ((bits >> info.bits - info.nmant).astype(info.dtype) + 0.5) / 2.0**info.nmant


def uniform(bits: Array, dtype: DTypeLike, low: Array, high: Array) -> Array:
    value = (low + (high - low) * _unit(bits)).astype(dtype)
    # Rounding to a narrow type can reach the upper bound, which is excluded.
    return jnp.where(value == high.astype(dtype), low.astype(dtype), value)


def normal(bits: Array, dtype: DTypeLike, mean: Array, std: Array) -> Array:
    return (mean + std * (math.sqrt(2) * jax.lax.erf_inv(2 * _unit(bits) - 1))).astype(dtype)


def truncated_normal(bits: Array, dtype: DTypeLike, *parameters: Array) -> Array:
    """`first` and `last` are the quantiles of the bounds."""
    mean, scale, low, high, first, last = parameters
    quantile = jnp.minimum(first + (last - first) * _unit(bits), 1 - 2**-24)
    return jnp.clip(mean + scale * ndtri(quantile), low, high).astype(dtype)


def log_normal(bits: Array, dtype: DTypeLike, mean: Array, std: Array) -> Array:
    return jnp.exp(normal(bits, mean.dtype, mean, std)).astype(dtype)


def bernoulli(bits: Array, dtype: DTypeLike, p: Array) -> Array:
    return (_unit(bits) < p).astype(dtype)


def exponential(bits: Array, dtype: DTypeLike, rate: Array) -> Array:
    return (-jnp.log(_unit(bits)) / rate).astype(dtype)


def cauchy(bits: Array, dtype: DTypeLike, median: Array, sigma: Array) -> Array:
    return (median + sigma * jnp.tan(math.pi * (_unit(bits) - 0.5))).astype(dtype)


def geometric(bits: Array, dtype: DTypeLike, p: Array) -> Array:
    return (jnp.floor(jnp.log(_unit(bits)) / jnp.log1p(-p)) + 1).astype(dtype)


def integers(bits: Array, dtype: DTypeLike, low: Array, count: Array) -> Array:
    """Noticeably uneven once `count` is past 2**24."""
    return ((bits % count.astype(np.uint32)).astype(np.int32) + low.astype(np.int32)).astype(dtype)
