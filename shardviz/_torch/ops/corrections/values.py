"""Ops whose values or dtype torchax gets wrong, for some of their arguments."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from numpy.polynomial import Polynomial

from shardviz._compat.torch_modes import plain_torch
from shardviz._torch.compat.torchax_ops import (
    aten,
    axes_of,
    default_float,
    dtype_for,
    floating,
    in_float32,
    is_whole,
    left_to_torch,
    original,
    stands_for,
    with_slope_of,
)

Array = jax.Array


@stands_for(torch.tensor)
def _tensor(data: Any, *, dtype: Any = None, **_: object) -> Array:
    """torchax goes by the first element alone, so that [1, 2.5] becomes [1, 2]."""
    if dtype is not None:
        return jnp.array(data, dtype_for(dtype, None))
    leaves = jax.tree.leaves(data)
    kinds = {_dtype_of(leaf) for leaf in leaves} or {default_float()}
    return jnp.array(data, jnp.result_type(*kinds))


def _dtype_of(value: Any) -> Any:
    if type(value) is complex:
        return jnp.promote_types(default_float(), "complex64")
    return default_float() if type(value) is float else jnp.result_type(value)


stands_for(torch.as_tensor)(lambda data, dtype=None, device=None: _tensor(data, dtype=dtype))


@stands_for(torch.Tensor.new_tensor)
def _new_tensor(x: Array, data: Any, *, dtype: Any = None, **_: object) -> Array:
    return jax.lax.stop_gradient(jnp.array(data, dtype_for(dtype, x.dtype)))


@stands_for(torch.full, aten.full.default)
def _full(size: Any, fill_value: Any, *, dtype: Any = None, **_: object) -> Array:
    value = fill_value.item() if isinstance(fill_value, np.generic) else fill_value
    return jnp.broadcast_to(_tensor(value, dtype=dtype), tuple(size))


@stands_for(aten.empty.memory_format)
def _empty(size: Any, *, dtype: Any = None, **_: object) -> Array:
    return jnp.zeros(size, dtype_for(dtype, default_float()))


@stands_for(torch.arange, aten.arange.default, aten.arange.start, aten.arange.start_step)
def _range(
    start: Any = 0, end: Any = None, step: Any = 1, *, dtype: Any = None, **_: object
) -> Array:
    """torchax rounds the bounds and the step to the result's dtype before it counts."""
    bounds = [
        np.asarray(n).item() for n in ((0, start, step) if end is None else (start, end, step))
    ]
    if all(isinstance(bound, int) for bound in bounds):
        return jnp.arange(*bounds).astype(dtype_for(dtype, int))
    return jnp.asarray(np.arange(*bounds).astype(dtype_for(dtype, default_float())))


def _from_torch(op: Any, *args: Any, dtype: Any = None, **options: Any) -> Array:
    """A constant that torch makes on the host, since JAX's formula rounds otherwise."""
    wanted = dtype_for(dtype, default_float())
    exact = torch.complex128 if jnp.issubdtype(wanted, jnp.complexfloating) else torch.float64
    exact = torch.int64 if jnp.issubdtype(wanted, jnp.integer) else exact
    with plain_torch():
        values = op(*args, **options | {"device": "cpu", "dtype": exact}).numpy()
    return jnp.asarray(values.astype(wanted))


for _kind in (aten.hann_window, aten.hamming_window):
    for _op in (_kind.default, _kind.periodic):
        stands_for(_op)(partial(_from_torch, _op))


@stands_for(aten.linspace.default)
def _evenly_spaced(start: Any, end: Any, steps: int, *, dtype: Any = None, **_: object) -> Array:
    if dtype is None and complex in (type(start), type(end)):
        dtype = torch.get_default_dtype().to_complex()
    return _from_torch(aten.linspace.default, start, end, steps, dtype=dtype)


def _triangle(
    indices: Callable[..., Any], row: int, col: int, offset: int = 0, *, dtype: Any = None, **_: Any
) -> Array:
    return jnp.asarray(np.stack(indices(row, offset, col)), dtype_for(dtype, int))


stands_for(aten.tril_indices.default)(partial(_triangle, np.tril_indices))
stands_for(aten.triu_indices.default)(partial(_triangle, np.triu_indices))


@stands_for(torch.unravel_index)
def _unravel(indices: Array, shape: Any) -> tuple[Array, ...]:
    """JAX clips an index that is too large, and torch wraps it around."""
    return jnp.unravel_index(indices.astype(int) % int(np.prod(shape)), shape)


def _to_accumulate(x: Array, dtype: Any) -> Array:
    """Narrow integers would overflow."""
    return x.astype(dtype_for(dtype, int if is_whole(x) else x.dtype))


def _reduced(
    reduce: Callable[..., Array],
    x: Array,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Array:
    x = _to_accumulate(x, dtype)
    return reduce(x, axes_of(x, dim), keepdims=keepdim).astype(x.dtype)


stands_for(aten.sum.default, aten.sum.dim_IntList)(partial(_reduced, jnp.sum))
stands_for(aten.mean.default, aten.mean.dim)(partial(_reduced, jnp.mean))
stands_for(aten.prod.default, aten.prod.dim_int)(partial(_reduced, jnp.prod))


def _accumulated(run: Callable[..., Array], x: Array, dim: int, dtype: Any = None) -> Array:
    x = _to_accumulate(x, dtype)
    return run(x, dim) if x.ndim else x


stands_for(aten.cumsum.default)(partial(_accumulated, jnp.cumsum))
stands_for(aten.cumprod.default)(partial(_accumulated, jnp.cumprod))


# `op_checks` makes these checks.
stands_for(aten._assert_async.default, aten._assert_async.msg)(lambda *_, **__: None)


@stands_for(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(x: Any, y: Any, *, rounding_mode: str | None) -> Array:
    if not (rounding_mode and is_whole(x, y)):
        return original(aten.div.Tensor_mode)(x, y, rounding_mode)
    return jnp.floor_divide(x - jnp.fmod(x, y) if rounding_mode == "trunc" else x, y)


stands_for(aten.fmod.Tensor, aten.fmod.Scalar)(jnp.fmod)
stands_for(aten.ldexp.Tensor)(lambda x, y: x * jnp.exp2(y))
stands_for(aten.sign.default)(lambda x: x if x.dtype == bool else jnp.where(x != x, 0, jnp.sign(x)))


@stands_for(aten.addmm.default, aten.addmv.default)
def _add_product(x: Array, a: Array, b: Array, *, beta: Any = 1, alpha: Any = 1) -> Array:
    """With a beta of 0, `x` is often left uninitialised."""
    return original(aten.addmm.default)(
        x if beta else jnp.zeros_like(x), a, b, beta=beta, alpha=alpha
    )


@stands_for(aten._trilinear.default)
def _trilinear(x: Array, *args: Any) -> Array:
    return original(aten._trilinear.default)(x, *args).astype(x.dtype)


for _kind in (aten.native_layer_norm, aten.native_group_norm):
    stands_for(_kind.default)(in_float32(original(_kind.default)))

# torchax rounds these to float32.
stands_for(aten.complex.default)(
    lambda real, imag: jax.lax.complex(*jnp.broadcast_arrays(real, imag))
)
stands_for(aten.lgamma.default)(in_float32(jax.lax.lgamma))
stands_for(aten.mvlgamma.default)(in_float32(jax.scipy.special.multigammaln))


@stands_for(aten.logit.default)
@in_float32
def _logit(x: Array, eps: float | None = None) -> Array:
    if eps is not None:
        x = jnp.where(x < eps, eps, jnp.where(x > 1 - eps, 1 - eps, x))
    return jnp.log(x / (1 - x))


@stands_for(aten.special_entr.default)
@in_float32
def _entropy(x: Array) -> Array:
    return jnp.where(x < 0, -jnp.inf, jnp.where(x == 0, 0, -x * jnp.log(x)))


# JAX takes int64 through float64 in these.
stands_for(torch.isclose)(left_to_torch)
stands_for(torch.corrcoef)(lambda input: jnp.corrcoef(floating(input)))


def _polygamma(x: Array, order: int) -> Array:
    """XLA's series is off below -8, so a negative number is reflected."""
    is_reflected = (x < 0) & (x != jnp.round(x))
    own = jnp.where(is_reflected, 1 - x, x)
    if order:
        value = jax.lax.polygamma(np.array(order, x.dtype), own)
        value = jnp.where(own <= 0, (-1) ** (order + 1) * jnp.inf, value)
    else:
        value = jnp.where(own == 0, -jnp.copysign(jnp.inf, own), jax.lax.digamma(own))

    # Each derivative of the cotangent is a polynomial in it.
    slope = reduce(
        lambda p, _: p.deriv() * Polynomial([-1, 0, -1]), range(order), Polynomial([0, 1])
    )
    turn = jnp.where(is_reflected, x - jnp.round(x), 0.5)
    cotangent = jnp.sin(jnp.pi * (0.5 - jnp.abs(turn))) / jnp.sin(jnp.pi * turn)
    pole = np.pi ** (order + 1) * jnp.polyval(slope.coef[::-1].astype(x.dtype), cotangent)
    return jnp.where(is_reflected, (-1) ** order * value - pole, value)


stands_for(aten.digamma.default)(lambda x: in_float32(_polygamma)(x, 0))
stands_for(aten.polygamma.default)(lambda order, x: in_float32(_polygamma)(x, order))


@stands_for(
    aten.special_zeta.default, aten.special_zeta.self_scalar, aten.special_zeta.other_scalar
)
def _zeta(x: Any, q: Any) -> Array:
    """XLA and torch differ at the poles, and on where it is undefined."""
    dtype = floating(jnp.zeros((), jnp.result_type(x, q))).dtype
    x, q = jnp.broadcast_arrays(jnp.asarray(x, dtype), jnp.asarray(q, dtype))
    is_pole = (x == 1) | ((x > 1) & (q <= 0) & (q == jnp.round(q)))
    return jnp.where(x < 1, jnp.nan, jnp.where(is_pole, jnp.inf, jax.lax.zeta(x, q)))


@stands_for(aten.special_erfcx.default)
@in_float32
def _scaled_erfc(x: Array) -> Array:
    """`exp(x * x)` overflows past 9, so large values take Laplace's continued fraction."""
    small, large = jnp.where(x > 5, 0, x), jnp.where(x > 5, x, 5)
    fraction = reduce(lambda tail, n: large + n / 2 / tail, range(20, 0, -1), large)
    direct = jnp.exp(small * small) * jax.lax.erfc(small)
    return jnp.where(x > 5, 1 / (math.sqrt(math.pi) * fraction), direct)


# torchax takes these for the logical ones, and torch's decompositions use them on integers.
stands_for(aten.__and__.Tensor, aten.__and__.Scalar)(jnp.bitwise_and)
stands_for(aten.__or__.Tensor, aten.__or__.Scalar)(jnp.bitwise_or)
stands_for(aten.__xor__.Tensor, aten.__xor__.Scalar)(jnp.bitwise_xor)


@stands_for(aten.slice_scatter.default)
def _with_slice(x: Array, src: Array, dim: int = 0, *args: Any, **kwargs: Any) -> Array:
    return original(aten.slice_scatter.default)(x, src, dim % x.ndim, *args, **kwargs)


@stands_for(aten.put.default)
def _put(x: Array, index: Array, source: Array, accumulate: bool = False) -> Array:
    places = x.ravel().at[index.ravel()]
    return (places.add if accumulate else places.set)(source.ravel()).reshape(x.shape)


@stands_for(aten.scatter_reduce.two)
def _scatter(
    x: Array, dim: int, index: Array, src: Array, reduce: str, *, include_self: bool = True
) -> Array:
    scatter = original(aten.scatter_reduce.two)
    if reduce not in ("amax", "amin"):
        return scatter(x, dim, index, src, reduce, include_self=include_self)
    src = src[tuple(map(slice, index.shape))]
    start = x if include_self else scatter(x, dim, index, src)  # an integer has no infinity
    result = scatter(jax.lax.stop_gradient(start), dim, index, jax.lax.stop_gradient(src), reduce)
    if is_whole(x):
        return result
    # Equal values share the gradient. torch counts `x` among them even if it is not included.
    others = tuple(slice(None if d == dim % x.ndim else n) for d, n in enumerate(index.shape))
    is_own, is_given = x == result, src == jnp.take_along_axis(result[others], index, dim)
    count = scatter(is_own.astype(jnp.int32), dim, index, is_given.astype(jnp.int32), "sum")
    own, given = jnp.where(is_own, x, 0), jnp.where(is_given, src, 0)
    total = scatter(own, dim, index, given, "sum", include_self=include_self)
    return with_slope_of(result, total / jnp.maximum(count, 1))


@stands_for(torch.nn.functional.linear)
def _linear(input: Array, weight: Array, bias: Any = None) -> Array:
    """torchax gives the arguments other names."""
    return original(torch.nn.functional.linear)(input, weight, bias)


@stands_for(torch.einsum)
def _einsum(equation: str, *operands: Any) -> Array:
    return jnp.einsum(equation, *jax.tree.leaves(operands))


@stands_for(aten._fft_c2r.default)
def _real_signal(x: Array, dim: list[int], normalization: int, last_dim_size: int) -> Array:
    sizes = [*(x.shape[each] for each in dim[:-1]), last_dim_size]
    return jnp.fft.irfftn(x, sizes, dim, ("forward", "ortho", "backward")[normalization])


@stands_for(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def _bags(
    weight: Array,
    indices: Array,
    offsets: Array,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Array, ...]:
    """The modes are sum, mean and max. torchax needs the offsets' values, and drops the options."""
    if scale_grad_by_freq:
        raise NotImplementedError("embedding_bag can't take scale_grad_by_freq=True on JAX.")
    count, rows = len(offsets) - include_last_offset, jnp.take(weight, indices, axis=0)
    bags = jnp.searchsorted(offsets, jnp.arange(len(indices)), "right") - 1
    bags = jnp.where(indices == padding_idx, count, bags)
    sizes = jnp.bincount(bags, length=count)
    if mode == 2:
        greatest = jax.ops.segment_max(jax.lax.stop_gradient(rows), bags, count)
        # Of equal values, the first gets the gradient.
        places = jnp.where(rows == greatest[bags], jnp.arange(len(rows))[:, None], len(rows))
        first = jnp.take_along_axis(rows, jax.ops.segment_min(places, bags, count), 0)
        result = jnp.where(sizes[:, None] > 0, first, 0)
    else:
        rows *= 1 if per_sample_weights is None else per_sample_weights[:, None]
        result = jax.ops.segment_sum(rows, bags, count) / jnp.maximum(sizes[:, None] * mode, 1)
    return result, bags, sizes, sizes
