"""Sorting, and the ops that pick a value by its rank.

torchax finds medians as quantiles, which rounds large integers, and may return the index of one
equal value while another gets the gradient.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch

from shardviz._torch.compat.torchax_ops import aten, is_whole, original, stands_for, with_slope_of

Array = jax.Array


@stands_for(torch.argsort)
def _order(input: Array, dim: int = -1, descending: bool = False, stable: bool = False) -> Array:
    """It is stable on the CPU, asked or not."""
    return original(torch.argsort)(input, dim, descending, True)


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
    values, indices = original(aten.topk.default)(x, k, dim, sorted=False)  # top_k has sorted them
    return values, indices.astype(int)


def _ranked(
    rank_in: Callable[[Array], Any], x: Array, dim: int = -1, keepdim: bool = False
) -> tuple[Array, Array]:
    """A value and its index. `rank_in` picks a place in each sorted row, which has NaNs last."""
    if not x.ndim:
        return x, jnp.zeros((), int)
    if not x.shape[dim]:
        raise IndexError(f"Expected reduction dim {dim} to have non-zero size.")
    rows = jnp.moveaxis(x, dim, -1)
    ordered, order = _sort(jax.lax.stop_gradient(rows))
    rank = jnp.broadcast_to(rank_in(ordered), rows.shape[:-1])
    index = jnp.take_along_axis(order, rank[..., None], -1)
    pair = jnp.take_along_axis(rows, index, -1), index
    value, index = (jnp.moveaxis(each, -1, dim) if keepdim else each[..., 0] for each in pair)
    return value, index


@stands_for(aten.kthvalue.default)
def _kth(x: Array, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Array, Array]:
    if not 1 <= k <= (x.shape[dim] if x.ndim else 1):
        raise RuntimeError(f"kthvalue(): selected number k out of range for dimension {dim}")
    return _ranked(lambda _: k - 1, x, dim, keepdim)


def _middle_or_nan(ordered: Array) -> Array:
    numbers, size = (ordered == ordered).sum(-1), ordered.shape[-1]
    return jnp.where(numbers < size, numbers, (size - 1) // 2)


def _middle_number(ordered: Array) -> Array:
    numbers = (ordered == ordered).sum(-1)
    return (jnp.where(numbers > 0, numbers, ordered.shape[-1]) - 1) // 2


def _end_of_longest_run(ordered: Array) -> Array:
    places = jnp.arange(ordered.shape[-1])
    starts = jnp.where(ordered != jnp.roll(ordered, 1, -1), places, 0)
    return (places - jax.lax.cummax(starts, ordered.ndim - 1)).argmax(-1)


def _median_of_all(rank_in: Callable[[Array], Array], x: Array) -> Array:
    """With no index to return, equal values share the gradient."""
    if not x.size:
        return jnp.full((), jnp.nan).astype(x.dtype)
    value = _ranked(rank_in, x.ravel())[0]
    if is_whole(x):
        return value
    is_equal = (x == value) | (jnp.isnan(x) & jnp.isnan(value))
    return with_slope_of(value, jnp.where(is_equal, x, 0).sum() / is_equal.sum())


stands_for(aten.mode.default)(partial(_ranked, _end_of_longest_run))
stands_for(aten.median.dim)(partial(_ranked, _middle_or_nan))
stands_for(aten.nanmedian.dim)(partial(_ranked, _middle_number))
stands_for(aten.median.default)(partial(_median_of_all, _middle_or_nan))
stands_for(aten.nanmedian.default)(partial(_median_of_all, _middle_number))
