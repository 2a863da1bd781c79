"""Pooling, resampling and transposed convolution."""

import itertools
import math
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn import functional

from shardviz._compat.torch_modes import plain_torch
from shardviz._torch.compat.torchax_ops import (
    aten,
    floating,
    in_float32,
    is_whole,
    left_to_torch,
    original,
    stands_for,
    with_slope_of,
)

Array = jax.Array


@stands_for(aten.convolution.default)
def _convolution(x: Array, weight: Array, *rest: Any) -> Array:
    """torchax regroups a transposed kernel by a mere reshape, which mixes the groups up."""
    *_, is_transposed, _, groups = rest
    if is_transposed and groups > 1:
        weight = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(0, 1).reshape(weight.shape)
    return original(aten.convolution.default)(x, weight, *rest)


def _each(rank: int, sizes: Any) -> list[int]:
    return np.broadcast_to(sizes, rank).tolist()


def _starts(size: int, reach: int, stride: int, padding: int, ceil_mode: bool) -> range:
    """Where the windows begin. None may begin in the padding at the end."""
    last = size + padding - reach + (stride - 1) * ceil_mode
    return range(-padding, min(last + 1, size), stride)


def _over_windows(
    x: Any, start: Any, combine: Any, sizes: tuple[int, ...], *options: list[int], ceil_mode: bool
) -> Any:
    """Reduces an array of these sizes, or several, by torch's kernel, strides and padding."""
    kernel, strides, _ = options
    ones = [1] * (len(sizes) - len(kernel))
    edges = [(0, 0)] * len(ones) + [
        (pad, max(0, _starts(size, width, step, pad, ceil_mode)[-1] + width - size))
        for size, width, step, pad in zip(sizes[len(ones) :], *options, strict=True)
    ]
    return jax.lax.reduce_window(x, start, combine, ones + kernel, ones + strides, edges)


@in_float32
def _average_pool(
    x: Array,
    rank: int,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """With `ceil_mode`, torchax counts the last row and column of windows as whole."""
    kernel, strides, pads = (
        _each(rank, each) for each in (kernel_size, stride or kernel_size, padding)
    )
    counts = []
    for size, width, step, pad in zip(x.shape[-rank:], kernel, strides, pads, strict=True):
        starts, counted = (
            np.array(_starts(size, width, step, pad, ceil_mode)),
            pad * count_include_pad,
        )
        counts.append(np.minimum(starts + width, size + counted) - np.maximum(starts, -counted))
    sums = _over_windows(x, 0.0, jax.lax.add, x.shape, kernel, strides, pads, ceil_mode=ceil_mode)
    return sums / (divisor_override or reduce(np.multiply.outer, counts))


def _pool_of_any_dtype(rank: int, x: Array, *args: Any, **kwargs: Any) -> Array:
    return _average_pool(x, rank, *args, **kwargs).astype(x.dtype)


for _rank, _op in ((2, aten.avg_pool2d.default), (3, aten.avg_pool3d.default)):
    stands_for(_op)(partial(_pool_of_any_dtype, _rank))


def _greatest(x: Array, windows: list[list[list[int]]]) -> tuple[Array, Array]:
    """Values and flat indices. For each of the last dimensions, `windows` lists their positions."""
    rank, places = len(windows), np.zeros((1, 1), int)
    for size, own in zip(x.shape[-rank:], windows, strict=True):
        width = max(map(len, own))
        even = np.array([each + each[-1:] * (width - len(each)) for each in own])
        places = (places[:, None, :, None] * size + even[:, None]).reshape(
            len(places) * len(own), -1
        )
    flat = x.reshape(*x.shape[:-rank], -1)
    index = jnp.asarray(places)[np.arange(len(places)), flat[..., places].argmax(-1)]
    shape = *x.shape[:-rank], *map(len, windows)
    return jnp.take_along_axis(flat, index, -1).reshape(shape), index.reshape(shape)


@stands_for(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _adaptive_max_pool(x: Array, output_size: list[int]) -> tuple[Array, Array]:
    pairs = zip(x.shape[-len(output_size) :], output_size, strict=True)
    return _greatest(
        x, [[[*range(i * n // m, -(-(i + 1) * n // m))] for i in range(m)] for n, m in pairs]
    )


def _first_greatest(x: Array, *options: list[int], ceil_mode: bool) -> Array:
    """Each window's flat index. Of equal values, torchax takes whichever XLA meets first."""

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, ...]:
        wins = (a[0] > b[0]) | (a[0] != a[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return tuple(jnp.where(wins, *pair) for pair in zip(a, b, strict=True))

    count = math.prod(sizes := x.shape[-len(options[0]) :])
    pairs = floating(x), jnp.broadcast_to(jnp.arange(count).reshape(sizes), x.shape)
    start = np.array(-np.inf, pairs[0].dtype), np.array(count, pairs[1].dtype)
    return _over_windows(pairs, start, better, x.shape, *options, ceil_mode=ceil_mode)[1]


def _max_pool(
    rank: int,
    x: Array,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Array, Array]:
    """JAX can't differentiate a dilated window."""
    options = [
        _each(rank, each) for each in (kernel_size, stride or kernel_size, padding, dilation)
    ]
    if max(options[-1]) == 1:
        lowest = np.array(jnp.iinfo(x.dtype).min if is_whole(x) else -np.inf, x.dtype)
        values = _over_windows(x, lowest, jax.lax.max, x.shape, *options[:3], ceil_mode=ceil_mode)
        return values, _first_greatest(jax.lax.stop_gradient(x), *options[:3], ceil_mode=ceil_mode)
    windows = [
        [
            [at for at in range(start, start + width * gap, gap) if 0 <= at < size]
            for start in _starts(size, (width - 1) * gap + 1, step, pad, ceil_mode)
        ]
        for size, width, step, pad, gap in zip(x.shape[-rank:], *options, strict=True)
    ]
    return _greatest(x, windows)


stands_for(aten.max_pool2d_with_indices.default)(partial(_max_pool, 2))
stands_for(aten.max_pool3d_with_indices.default)(partial(_max_pool, 3))
stands_for(functional.max_pool2d)(left_to_torch)


@stands_for(aten.max_unpool2d.default, aten.max_unpool3d.default)
def _unpool(x: Array, indices: Array, output_size: list[int], *_: object) -> Array:
    """Windows that overlap may name one place twice. Both of its values then get its gradient."""
    outer = x.shape[: -len(output_size)]
    zeros = jnp.zeros((*outer, math.prod(output_size)), x.dtype)
    indices, x = (each.reshape(*outer, -1) for each in (indices, x))
    places = zeros.at[(*jnp.indices(x.shape, sparse=True)[:-1], indices)]
    result = with_slope_of(places.set(jax.lax.stop_gradient(x)), places.add(x))
    return result.reshape(*outer, *output_size)


@in_float32
def _smoothed(
    x: Array, op: Any, output_size: list[int], align_corners: bool, *scales: Any
) -> Array:
    """It is a product with one matrix for each dimension, which torch makes from the identity."""
    for dim, size, scale in zip((2, 3), output_size, (*scales, None, None), strict=False):
        with plain_torch():
            identity = torch.eye(x.shape[dim], dtype=torch.float64, device="cpu")[None, :, None]
            matrix = op(identity, [1, size], align_corners, None, scale)[0, :, 0].numpy()
        x = (x.swapaxes(dim, -1) @ matrix.astype(x.dtype)).swapaxes(dim, -1)
    return x


for _op in (aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default):
    stands_for(_op)(lambda x, *args, op=_op: _smoothed(x, op, *args))
# torchax finds the bicubic coordinates in the image's own dtype, which may be too narrow.
stands_for(functional.interpolate)(left_to_torch)


_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _inside(at: Array, size: int, padding_mode: int, align_corners: bool) -> Array:
    """Moves coordinates into the image. One that ends up on its edge has no gradient."""
    if padding_mode == _ZEROS:
        return at
    if padding_mode == _REFLECTION and size > 1:
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        offset = jnp.abs(at - low) % (2 * span)
        at = low + jnp.minimum(offset, 2 * span - offset)
    return jnp.where(at <= 0, 0, jnp.where(at >= size - 1, size - 1, at))


def _cubic(distance: Array, is_near: bool, a: float = -0.75) -> Array:
    if is_near:
        return ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


def _taps(
    at: Array, size: int, mode: int, padding_mode: int, align_corners: bool
) -> list[tuple[Array, Any]]:
    """The pixels along one dimension that a coordinate from -1 to 1 reads, and their weights."""
    inside = partial(_inside, size=size, padding_mode=padding_mode, align_corners=align_corners)
    at = (at + 1) * ((size - 1) / 2) if align_corners else (at + 1) * (size / 2) - 0.5
    at = at if mode == _CUBIC else inside(at)
    if mode == _NEAREST:
        return [(jnp.round(at), 1)]
    before = jnp.floor(at)
    part = at - before
    if mode == _LINEAR:
        return [(before, 1 - part), (before + 1, part)]
    distances = {-1: 1 + part, 0: part, 1: 1 - part, 2: 2 - part}
    return [(inside(before + n), _cubic(d, n in (0, 1))) for n, d in distances.items()]


@stands_for(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
@in_float32
def _grid_sample(x: Array, grid: Array, *options: Any) -> Array:
    """torch's decomposition has a slope on the image's edge, and its kernel has none."""
    sizes, rank = x.shape[2:], x.ndim - 2
    if (len(grid), grid.ndim, grid.shape[-1]) != (len(x), x.ndim, rank):
        raise RuntimeError(f"grid_sample: the grid {grid.shape} doesn't fit the input {x.shape}.")
    if rank == 3 and options[0] == _CUBIC:
        raise RuntimeError("grid_sample: bicubic interpolation only supports 4D input.")
    coordinates = jnp.moveaxis(grid.astype(x.dtype), -1, 0)[::-1]
    taps = [_taps(at, size, *options) for at, size in zip(coordinates, sizes, strict=True)]
    read = jax.vmap(lambda image, *at: image.at[:, *at].get(mode="clip"))
    result = jnp.zeros((), x.dtype)
    for corner in itertools.product(*taps):
        places, weights = zip(*corner, strict=True)
        tests = [(at >= 0) & (at < size) for at, size in zip(places, sizes, strict=True)]
        pixels = read(x, *(at.astype(jnp.int32) for at in places))
        pixels = jnp.where(reduce(jnp.logical_and, tests)[:, None], pixels, 0)
        result += pixels * (1 if options[0] == _NEAREST else reduce(jnp.multiply, weights)[:, None])
    return result
