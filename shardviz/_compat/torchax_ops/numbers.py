"""Ops whose values or dtype torchax gets wrong, for some of their arguments."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_ops.table import (
    aten,
    axes_of,
    default_float,
    dtype_for,
    in_float32,
    is_whole,
    stands_for,
    theirs,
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


def _window(op: Any, *args: Any, **options: Any) -> Array:
    with plain_torch():
        values = op(*args, **options | {"device": "cpu", "dtype": torch.float64}).numpy()
    return jnp.asarray(values, dtype_for(options.get("dtype"), default_float()))


for _kind in (aten.hann_window, aten.hamming_window):
    for _op in (_kind.default, _kind.periodic):
        stands_for(_op)(partial(_window, _op))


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
        return theirs(aten.div.Tensor_mode)(x, y, rounding_mode)
    return jnp.floor_divide(x - jnp.fmod(x, y) * (rounding_mode == "trunc"), y)


stands_for(aten.fmod.Tensor, aten.fmod.Scalar)(jnp.fmod)
stands_for(aten.ldexp.Tensor)(lambda x, y: x * jnp.exp2(y))
stands_for(aten.sign.default)(lambda x: x if x.dtype == bool else jnp.where(x != x, 0, jnp.sign(x)))


@stands_for(aten.addmm.default, aten.addmv.default)
def _add_product(x: Array, a: Array, b: Array, *, beta: Any = 1, alpha: Any = 1) -> Array:
    """With a beta of 0, `x` is often left uninitialised."""
    return theirs(aten.addmm.default)(
        x if beta else jnp.zeros_like(x), a, b, beta=beta, alpha=alpha
    )


for _kind in (aten.native_layer_norm, aten.native_group_norm):
    stands_for(_kind.default)(in_float32(theirs(_kind.default)))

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


def _polygamma(x: Array, order: int) -> Array:
    """XLA's series is off below -8, so a negative number is reflected."""
    is_reflected = (x < 0) & (x != jnp.round(x))
    own = jnp.where(is_reflected, 1 - x, x)
    if order:
        value = jax.lax.polygamma(np.array(order, x.dtype), own)
    else:
        value = jnp.where(own == 0, -jnp.copysign(jnp.inf, own), jax.lax.digamma(own))

    def pole(turn: Array) -> Array:
        return jnp.pi / jnp.tan(jnp.pi * turn)

    slope = reduce(lambda function, _: jax.grad(function), range(order), pole)
    turn = jnp.where(is_reflected, x - jnp.round(x), 0.5)
    return jnp.where(is_reflected, (-1) ** order * value - jnp.vectorize(slope)(turn), value)


stands_for(aten.digamma.default)(lambda x: in_float32(_polygamma)(x, 0))
stands_for(aten.polygamma.default)(lambda order, x: in_float32(_polygamma)(x, order))

# torchax takes these for the logical ones, and torch's decompositions use them on integers.
stands_for(aten.__and__.Tensor, aten.__and__.Scalar)(jnp.bitwise_and)
stands_for(aten.__or__.Tensor, aten.__or__.Scalar)(jnp.bitwise_or)
stands_for(aten.__xor__.Tensor, aten.__xor__.Scalar)(jnp.bitwise_xor)


@stands_for(torch.argsort)
def _order(input: Array, dim: int = -1, descending: bool = False, stable: bool = False) -> Array:
    """It is stable on the CPU, asked or not."""
    return theirs(torch.argsort)(input, dim, descending, True)


@stands_for(aten.sort.default, aten.sort.stable)
def _sort(x: Array, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    order = _order(x, dim, descending)
    return (jnp.take_along_axis(x, order, dim) if x.ndim else x), order


@stands_for(aten.topk.default)
def _top(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if not largest:
        flip = jnp.invert if is_whole(x) else jnp.negative  # a minus would wrap an integer around
        values, indices = _top(flip(x), k, dim)
        return flip(values), indices
    values, indices = theirs(aten.topk.default)(x, k, dim, sorted=False)  # top_k has sorted them
    return values, indices.astype(int)


@stands_for(aten.slice_scatter.default)
def _with_slice(x: Array, src: Array, dim: int = 0, *args: Any, **kwargs: Any) -> Array:
    return theirs(aten.slice_scatter.default)(x, src, dim % x.ndim, *args, **kwargs)


@stands_for(aten.put.default)
def _put(x: Array, index: Array, source: Array, accumulate: bool = False) -> Array:
    places = x.ravel().at[index.ravel()]
    return (places.add if accumulate else places.set)(source.ravel()).reshape(x.shape)


@stands_for(aten.scatter_reduce.two)
def _scatter(
    x: Array, dim: int, index: Array, src: Array, reduce: str, *, include_self: bool = True
) -> Array:
    scatter = theirs(aten.scatter_reduce.two)
    if not include_self and reduce in ("amax", "amin"):  # an integer has no infinity to start from
        x, include_self = scatter(x, dim, index, jax.lax.stop_gradient(src)), True
        if not is_whole(x):
            x = scatter(
                x, dim, index, jnp.full_like(src, -jnp.inf if reduce == "amax" else jnp.inf)
            )
    return scatter(x, dim, index, src, reduce, include_self=include_self)


@stands_for(torch.nn.functional.linear)
def _linear(input: Array, weight: Array, bias: Any = None) -> Array:
    """torchax gives the arguments other names."""
    return theirs(torch.nn.functional.linear)(input, weight, bias)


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
        result = jnp.where(sizes[:, None] > 0, jax.ops.segment_max(rows, bags, count), 0)
    else:
        rows *= 1 if per_sample_weights is None else per_sample_weights[:, None]
        result = jax.ops.segment_sum(rows, bags, count) / jnp.maximum(sizes[:, None] * mode, 1)
    return result, bags, sizes, sizes
