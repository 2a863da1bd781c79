"""The aten ops that devices can do in shards, under aten's names for their arguments."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from shardviz._torch.compat import aten_ops
from shardviz._torch.compat.aten_ops import Op

_AS_IN_NUMPY = (
    "abs acos asin atan atan2 bitwise_and bitwise_not bitwise_or bitwise_xor ceil cos cosh exp "
    "exp2 expm1 floor floor_divide fmod log log10 log1p log2 logical_and logical_not logical_or "
    "maximum minimum reciprocal remainder sign sin sinh sqrt tan tanh trunc"
)
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def _divide(a: jax.Array, b: jax.Array, rounding_mode: str | None = None) -> jax.Array:
    if rounding_mode == "trunc":
        return jax.lax.div(a, b) if jnp.issubdtype(a.dtype, jnp.integer) else jnp.trunc(a / b)
    return a // b if rounding_mode else a / b


# Each takes the op's tensors and numbers in order, all of one dtype, and then its strings.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in _AS_IN_NUMPY.split()},
    **COMPARISONS,
    "_to_copy": lambda x: x,
    "add": lambda a, b, alpha: a + alpha * b,
    "addcdiv": lambda x, a, b, value: x + value * a / b,
    "addcmul": lambda x, a, b, value: x + value * a * b,
    "clamp": jnp.clip,
    "clamp_max": jnp.minimum,
    "clamp_min": jnp.maximum,
    "copy": lambda _, source: source,
    "div": _divide,
    "erf": jax.lax.erf,
    "erfinv": jax.lax.erf_inv,
    "fill": lambda _, value: value,
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "masked_fill": lambda x, mask, value: jnp.where(mask, value, x),
    "mul": jnp.multiply,
    "neg": jnp.negative,
    "polar": lambda length, angle: length * jnp.exp(1j * angle),
    "pow": jnp.power,
    "relu": lambda x: jnp.maximum(x, 0),
    "round": lambda x, decimals=0: jnp.round(x * 10**decimals) / 10**decimals,
    "rsqrt": jax.lax.rsqrt,
    "rsub": lambda a, b, alpha: b - alpha * a,
    "sigmoid": jax.nn.sigmoid,
    "sub": lambda a, b, alpha: a - alpha * b,
    "where": jnp.where,
}


def _arange(position: jax.Array, dtype: Any, start: Any = 0, step: Any = 1, **_: Any) -> jax.Array:
    return start + step * position.astype(dtype)


def _linspace(
    position: jax.Array, dtype: Any, start: Any, end: Any, steps: int, **_: Any
) -> jax.Array:
    return start + (end - start) / max(steps - 1, 1) * position.astype(float)


def _above_diagonal(position: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return position % shape[-1] - position // shape[-1] % shape[-2]


# These take an element's flat position, and the rest by name.
POSITIONAL: dict[str, Callable[..., Any]] = {
    "arange": _arange,
    "linspace": _linspace,
    "eye": lambda at, shape, **_: _above_diagonal(at, shape) == 0,
    "tril": lambda at, x, shape, diagonal, **_: jnp.where(
        _above_diagonal(at, shape) <= diagonal, x, 0
    ),
    "triu": lambda at, x, shape, diagonal, **_: jnp.where(
        _above_diagonal(at, shape) >= diagonal, x, 0
    ),
}


def is_elementwise(op: Op) -> bool:
    # linspace also has overloads whose ends are tensors.
    return aten_ops.family(op) in ELEMENTWISE or (
        aten_ops.family(op) in POSITIONAL and "Tensor" not in str(op)
    )


def _over(reduce: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim=None, **_: reduce(x, axis=dim or None if dim != 0 else 0)


def _spread(reduce: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim=None, correction=None, **_: reduce(
        x, axis=dim or None, ddof=1 if correction is None else correction
    )


def _norm(x: jax.Array, dim: Any = None, ord: Any = None, p: Any = None, **_: Any) -> jax.Array:
    order = next(given for given in (ord, p, 2) if given is not None)
    return jnp.linalg.vector_norm(x, axis=dim or tuple(range(x.ndim)), ord=order)


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")


# Ops with one small result, which devices work out together from a large tensor.
REDUCTIONS: dict[str, Callable[..., Any]] = {
    **{n: _over(getattr(jnp, n)) for n in ("all", "amax", "amin", "any", "mean", "sum")},
    "linalg_vector_norm": _norm,
    "max": _over(jnp.max),
    "min": _over(jnp.min),
    "mm": _product,
    "mv": _product,
    "norm": _norm,
    "std": _spread(jnp.std),
    "var": _spread(jnp.var),
}
