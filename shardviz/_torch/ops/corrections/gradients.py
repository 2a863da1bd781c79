"""Ops whose gradient JAX takes from their formula, which is not torch's at a kink or a pole.

Such points are common: a weight that starts at zero, a padded row, or DPO's first step.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from shardviz._torch.compat.torchax_ops import (
    aten,
    axes_of,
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
_LOWEST_LOG, _LEAST_VARIANCE = -100, 1e-12
"""The bounds in torch's binary cross-entropy."""


def _held(is_held: Any, x: Any) -> Array:
    return jnp.where(is_held, jax.lax.stop_gradient(x), x)


def _flat_at(is_flat: Any, function: Callable[..., Array], *xs: Any) -> Array:
    """`function(*xs)`, with a gradient of 0 in those places, where it might be NaN."""
    return _held(is_flat, function(*(_held(is_flat, x) for x in xs)))


def _root(x: Array) -> Array:
    return _flat_at(x == 0, jnp.sqrt, x)


@cache
def _first_takes_ties() -> bool:
    """Whether clamp and fmax give a tie's gradient to their first argument, as on torch 2.13.

    On 2.16 two tensors share it, and a number takes it. A new thread is free of all torch's modes.
    """

    def slope() -> float:
        x = torch.zeros((), device="cpu", requires_grad=True)
        return torch.autograd.grad(x.clamp(min=0), x)[0].item()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(slope).result() == 1


@stands_for(aten.abs.default)
def _abs(x: Array) -> Array:
    return jnp.abs(x) if is_whole(x) else _held(x == 0, jnp.abs(x))


@stands_for(aten.copysign.Tensor, aten.copysign.Scalar)
def _copysign(x: Array, sign: Any) -> Array:
    return jnp.copysign(_held(x == 0, floating(x)), sign)


@stands_for(aten.clamp.default, aten.clamp.Tensor, aten.clamp_min.default, aten.clamp_min.Tensor)
def _clamp(x: Array, min: Any = None, max: Any = None) -> Array:
    has_range = isinstance(min, jax.Array) and max is not None
    if _first_takes_ties():
        return _between(x, _held(min == max, min) if has_range else min, max)
    shared = x
    for bound, bounded in ((min, jnp.maximum), (max, jnp.minimum)):
        if bound is not None:
            own = shared if isinstance(bound, jax.Array) else _held(shared == bound, shared)
            shared = bounded(own, bound)
    return jnp.where(min == max, _between(x, min, max), shared) if has_range else shared


def _between(x: Array, low: Any, high: Any) -> Array:
    x = x if low is None else jnp.where((x < low) | (low != low), low, x)
    return x if high is None else jnp.where((x > high) | (high != high), high, x)


@stands_for(aten.clamp_max.default, aten.clamp_max.Tensor)
def _clamp_max(x: Array, max: Any) -> Array:
    return _clamp(x, max=max)


@stands_for(aten.hardtanh.default)
def _hardtanh(x: Array, min_val: float = -1, max_val: float = 1) -> Array:
    low, high = (np.asarray(bound).astype(x.dtype) for bound in (min_val, max_val))
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


@stands_for(aten.hardsigmoid.default)
@in_float32
def _hardsigmoid(x: Array) -> Array:
    return _hardtanh(x + 3, 0, 6) / 6


@stands_for(aten.hardswish.default)
@in_float32
def _hardswish(x: Array) -> Array:
    return x * _hardsigmoid(x)


@stands_for(aten.leaky_relu.default)
def _leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    return jnp.where(x > 0, x, x * negative_slope)


@stands_for(aten.elu.default)
@in_float32
def _elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(_held(x > 0, x) * input_scale))


@stands_for(aten.celu.default)
def _celu(x: Array, alpha: float = 1.0) -> Array:
    return _elu(x, alpha, 1, 1 / alpha)


@stands_for(aten.softplus.default)
@in_float32
def _softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


@stands_for(aten.mish.default)
@in_float32
def _mish(x: Array) -> Array:
    return x * jnp.tanh(jax.nn.softplus(x))


@stands_for(aten.log_sigmoid_forward.default)
@in_float32
def _log_sigmoid(x: Array) -> tuple[Array, Array]:
    return jax.nn.log_sigmoid(x), x


stands_for(aten.sinc.default)(in_float32(jnp.sinc))
stands_for(aten.special_log_ndtr.default)(in_float32(jax.scipy.special.log_ndtr))


@jax.custom_jvp
def _surprise(p: Array, target: Array) -> Array:
    yes, no = (jnp.maximum(log, _LOWEST_LOG) for log in (jnp.log(p), jnp.log1p(-p)))
    return -target * yes - (1 - target) * no


_surprise.defjvps(
    lambda dp, _, p, target: dp * ((p - target) / jnp.maximum(p * (1 - p), _LEAST_VARIANCE)),
    lambda dt, _, p, target: dt * (_surprise(p, jnp.ones_like(p)) - _surprise(p, 0 * p)),
)


@stands_for(aten.binary_cross_entropy.default)
@in_float32
def _binary_cross_entropy(p: Array, target: Array, weight: Any = None, reduction: int = 1) -> Array:
    losses = _surprise(p, target.astype(p.dtype)) * (1 if weight is None else weight)
    return _reduced(losses, reduction)


def _reduced(losses: Array, reduction: int) -> Array:
    return losses if not reduction else losses.mean() if reduction == 1 else losses.sum()


@stands_for(aten.multi_margin_loss.default)
@in_float32
def _margin_loss(
    x: Array, target: Array, p: int = 1, margin: float = 1, weight: Any = None, reduction: int = 1
) -> Array:
    """torch's decomposition has a slope where the margin is just met, and its kernel has none."""
    rows, labels = jnp.atleast_2d(x), target.reshape(-1, 1)
    if rows.ndim != 2 or target.ndim > 1 or len(labels) != len(rows):
        raise RuntimeError(f"multi_margin_loss: targets {target.shape} don't fit input {x.shape}.")
    shortfalls = jax.nn.relu(margin - jnp.take_along_axis(rows, labels, 1) + rows) ** p
    shortfalls *= 1 if weight is None else weight.reshape(rows.shape[1])[labels]
    losses = jnp.where(_positions(rows, 1) == labels, 0, shortfalls).mean(1)
    return _reduced(losses.reshape(target.shape), reduction)


@stands_for(aten.multilabel_margin_loss_forward.default)
@in_float32
def _multilabel_margin_loss(x: Array, target: Array, reduction: int) -> tuple[Array, Array]:
    """A row's labels end at its first -1."""
    if x.ndim > 2 or x.shape != target.shape:
        raise RuntimeError(f"multilabel_margin_loss: targets {target.shape} don't fit {x.shape}.")
    rows, labels = jnp.atleast_2d(x, target)
    counts = (jnp.cumsum(labels < 0, 1) == 0)[..., None]
    is_label = (counts & (labels[..., None] == jnp.arange(rows.shape[1]))).any(1)
    shortfalls = jax.nn.relu(1 - jnp.take_along_axis(rows, labels, 1)[..., None] + rows[:, None])
    losses = jnp.where(counts & ~is_label[:, None], shortfalls, 0).sum(1).mean(1)
    losses = _reduced(losses.reshape(x.shape[:-1]), reduction)
    return losses, is_label.reshape(x.shape).astype(x.dtype)


def _times_log(log: Callable[[Any], Array], x: Any, y: Any) -> Array:
    is_void = (x == 0) & ~jnp.isfinite(log(jax.lax.stop_gradient(y))) & (y == y)
    return x * jnp.where(is_void, 0, log(_held(is_void, y)))


stands_for(aten.xlogy.Tensor, aten.xlogy.Scalar_Other, aten.xlogy.Scalar_Self)(
    partial(_times_log, jnp.log)
)
stands_for(aten.special_xlog1py.default)(partial(_times_log, jnp.log1p))


@stands_for(aten.atan2.default)
def _atan2(y: Array, x: Array) -> Array:
    return _flat_at((y == 0) & (x == 0), jnp.arctan2, floating(y), floating(x))


@stands_for(aten.angle.default, torch.angle)
def _angle(input: Array) -> Array:
    return _flat_at(input == 0, jnp.angle, floating(input))


@stands_for(aten.polar.default)
def _polar(size: Array, angle: Array) -> Array:
    """torch differentiates it along the result's direction, which 0 doesn't have."""
    size = with_slope_of(size, _abs(size))
    return jax.lax.complex(size * jnp.cos(angle), size * jnp.sin(angle))


@stands_for(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)
def _power(x: Any, y: Any) -> Array:
    """torchax takes integers through float32, which rounds them."""
    if is_whole(x, y):
        return jnp.where((y < 0) & (jnp.abs(x) != 1), 0, jnp.power(x, abs(y)))
    if isinstance(x, jax.Array) and (isinstance(y, jax.Array) or y == 0):
        x = _held(y == 0, x)
    return original(aten.pow.Tensor_Tensor)(x, y)


@stands_for(aten.linalg_vector_norm.default)
def _norm(
    x: Array, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Array:
    over: dict[str, Any] = {"axis": axes_of(x, dim), "keepdims": keepdim}

    @in_float32
    def of(sizes: Array) -> Array:
        if abs(ord) == jnp.inf:
            return sizes.max(**over) if ord > 0 else sizes.min(**over)
        if ord in (0, 1):
            return (sizes if ord else sizes != 0).sum(dtype=sizes.dtype, **over)
        if ord == 2:
            return _root(jnp.square(sizes).sum(**over))
        total = _flat_at(sizes == 0, lambda each: each**ord, sizes).sum(**over)
        return _flat_at((total == 0) | jnp.isinf(total), lambda each: each ** (1 / ord), total)

    return of(_abs(x.astype(dtype_for(dtype, x.dtype))))


@stands_for(aten.dist.default)
def _distance(x: Array, other: Array, p: float = 2) -> Array:
    return _norm(x - other, p)


stands_for(torch.cdist)(left_to_torch)


def _length(differences: Array, p: float) -> Array:
    """Unlike in a norm, equal values that are the largest each get the whole gradient."""
    length = _norm(differences, p, -1)
    if p != jnp.inf:
        return length
    sizes = _abs(differences)
    return with_slope_of(length, jnp.where(sizes == length[..., None], sizes, 0).sum(-1))


@stands_for(aten._cdist_forward.default)
def _distances(x: Array, y: Array, p: float, compute_mode: Any = None) -> Array:
    return _length(x[..., None, :] - y[..., None, :, :], p)


@stands_for(aten._euclidean_dist.default)
def _distances_by_product(x: Array, y: Array) -> Array:
    squares = (x * x).sum(-1)[..., None] + (y * y).sum(-1)[..., None, :] - 2 * x @ y.mT
    return _root(_clamp(squares, 0))


@stands_for(aten._pdist_forward.default)
def _distances_within(x: Array, p: float = 2) -> Array:
    first, second = np.triu_indices(len(x), 1)
    return _length(x[first] - x[second], p)


@stands_for(aten.var.correction)
def _variance(x: Array, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Array:
    return jnp.var(
        x, axes_of(x, dim), ddof=1 if correction is None else correction, keepdims=keepdim
    )


@stands_for(aten.std.correction)
@in_float32
def _deviation(x: Array, dim: Any = None, **options: Any) -> Array:
    return _root(_variance(x, dim, **options))


@stands_for(aten.std_mean.correction)
def _deviation_and_mean(x: Array, dim: Any = None, **options: Any) -> tuple[Array, Array]:
    mean = x.mean(axes_of(x, dim), keepdims=options.get("keepdim", False))
    return _deviation(x, dim, **options), mean


def _positions(x: Array, dim: int) -> Array:
    return jax.lax.broadcasted_iota(dtype_for(None, int), x.shape, dim % x.ndim)


def _extreme(find: Any, x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    """Of equal values, only the one whose index is returned gets a gradient."""
    if not x.ndim:
        return x, jnp.zeros((), int)
    index = find(x, dim, keepdims=True)
    value = jnp.where(_positions(x, dim) == index, x, 0).sum(dim, keepdims=keepdim).astype(x.dtype)
    return value, index.reshape(value.shape)


stands_for(aten.max.dim)(partial(_extreme, jnp.argmax))
stands_for(aten.min.dim)(partial(_extreme, jnp.argmin))


def _running_extreme(run: Any, x: Array, dim: int) -> tuple[Array, Array]:
    if not x.ndim:
        return x, jnp.zeros((), int)
    plain = jax.lax.stop_gradient(x).astype(jnp.promote_types(x.dtype, jnp.uint8))
    is_record = (plain == run(plain, dim % x.ndim)) | (plain != plain)
    index = jax.lax.cummax(jnp.where(is_record, _positions(x, dim), 0), dim % x.ndim)
    return jnp.take_along_axis(x, index, dim), index


stands_for(aten.cummax.default)(partial(_running_extreme, jax.lax.cummax))
stands_for(aten.cummin.default)(partial(_running_extreme, jax.lax.cummin))


def _either(is_first: Any, shared: Any, x: Array, y: Array) -> Array:
    chosen = jnp.where(is_first(x, y) | (y != y), x, y)
    return chosen if _first_takes_ties() else jnp.where(x == y, shared(x, y), chosen)


stands_for(aten.fmax.default)(partial(_either, jnp.greater_equal, jnp.maximum))
stands_for(aten.fmin.default)(partial(_either, jnp.less_equal, jnp.minimum))


@stands_for(aten.i0.default)
@in_float32
def _bessel(x: Array) -> Array:
    return _flat_at(x == 0, jax.scipy.special.i0, x)
