"""Replaces a few of torchax's lowerings, only while interop runs torch code."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import torch
import torchax
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torchax.ops import mappings

from shardviz._compat import torchax_state
from shardviz._compat.torch_internals import is_torchax_tensor, is_torchax_view, set_array


def _tensor(array: jax.Array) -> Any:
    return torchax.tensor.Tensor(array, torchax.default_env())


def _matmul(input: Any, other: Any) -> Any:
    # Left to itself torch merges batch and heads in a view, which no layout can describe when
    # both are split: the compiler then gathers them.
    return torch.ops.aten.matmul.default(input, other)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """torchax's merges batch and heads as well, and gives NaN for a query that sees no key."""
    q, k, v = query.jax(), key.jax(), value.jax()
    if autocast := torchax_state.autocast_dtype():
        q, k, v = (x.astype(mappings.t2j_dtype(autocast)) for x in (q, k, v))
    if enable_gqa:
        k, v = (jnp.repeat(x, q.shape[-3] // x.shape[-3], axis=-3) for x in (k, v))
    scores = jnp.matmul(q, k.mT, preferred_element_type=jnp.promote_types(q.dtype, jnp.float32))
    scores *= q.shape[-1] ** -0.5 if scale is None else scale
    if is_causal:
        scores = jnp.where(jnp.tri(q.shape[-2], k.shape[-2], dtype=bool), scores, -jnp.inf)
    if attn_mask is not None:
        mask = torchax.default_env().t2j_iso(attn_mask)
        scores = jnp.where(mask, scores, -jnp.inf) if mask.dtype == bool else scores + mask
    blind = jnp.isneginf(scores).all(-1, keepdims=True)
    weights = jnp.where(blind, 0, jax.nn.softmax(jnp.where(blind, 0, scores)))
    if dropout_p:
        kept = jax.random.bernoulli(torchax_state.next_key(), 1 - dropout_p, weights.shape)
        weights = weights * kept / (1 - dropout_p or 1)
    return _tensor(weights.astype(v.dtype) @ v)


def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Any:
    """torchax computes the running statistics and then drops them."""
    if training and running_mean is not None:
        _track(input.jax(), (0, *range(2, input.ndim)), running_mean, running_var, momentum)
    return functional.batch_norm(input, running_mean, running_var, weight, bias, training, 0.0, eps)


def _instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not use_input_stats:
        return functional.batch_norm(
            input, running_mean, running_var, weight, bias, False, 0.0, eps
        )
    if running_mean is not None:
        _track(input.jax(), tuple(range(2, input.ndim)), running_mean, running_var, momentum)
    return functional.group_norm(input, input.shape[1], weight, bias, eps)


def _track(x: jax.Array, axes: tuple[int, ...], mean: Any, var: Any, momentum: float) -> None:
    x = jax.lax.stop_gradient(x).astype(jnp.promote_types(x.dtype, jnp.float32))
    for running, seen in ((mean, x.mean(axes)), (var, x.var(axes, ddof=1))):
        per_channel = seen.reshape(math.prod(seen.shape[:-1]), -1).mean(0)
        old = running.jax()
        set_array(running, (old + momentum * (per_channel - old)).astype(old.dtype))


_LOWERINGS: dict[Any, Callable[..., Any]] = {
    torch.matmul: _matmul,
    torch.linalg.matmul: _matmul,
    torch.Tensor.matmul: _matmul,
    torch.Tensor.__matmul__: _matmul,
    functional.scaled_dot_product_attention: _attention,
    functional.batch_norm: _batch_norm,
    functional.instance_norm: _instance_norm,
}


def _on_host(value: Any) -> bool:
    return not (is_torchax_tensor(value) or is_torchax_view(value))


class _Lowerings(TorchFunctionMode):
    def __init__(self, obeys_no_grad: bool) -> None:
        super().__init__()
        self._obeys_no_grad = obeys_no_grad
        self._in_no_grad = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = (*args, *kwargs.values())
        if func is torch._C._set_grad_enabled:
            # Not is_grad_enabled() alone, which is also false in an autograd.Function's forward.
            self._in_no_grad = self._obeys_no_grad and not args[0]
        elif func in _LOWERINGS and "out" not in kwargs and not all(map(_on_host, operands)):
            func = _LOWERINGS[func]
        result = func(*args, **kwargs)
        if self._in_no_grad and not torch.is_grad_enabled():
            for tensor in result if isinstance(result, tuple | list) else [result]:
                if is_torchax_tensor(tensor) and all(tensor is not x for x in operands):
                    set_array(tensor, jax.lax.stop_gradient(tensor.jax()))
        return result


@contextlib.contextmanager
def lowerings(differentiable: bool) -> Iterator[None]:
    """With `differentiable`, `no_grad` inside the block stops JAX's gradients."""
    modes = torch.overrides._get_current_function_mode_stack()
    if not differentiable and modes and type(modes[-1]) is _Lowerings:
        yield
        return
    with (
        torch.set_grad_enabled(differentiable or torch.is_grad_enabled()),
        _Lowerings(differentiable),
    ):
        yield
