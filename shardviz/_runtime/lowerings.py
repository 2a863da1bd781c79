"""The torch functions whose lowerings in torchax are replaced."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.nn import functional

from shardviz._compat import torchax_hooks, torchax_state
from shardviz._compat.torchax_tensors import JaxTensor, is_on_jax, wrap
from shardviz._place.torch_tensors import array_of, jax_dtype
from shardviz._runtime.inplace import aliases
from shardviz._runtime.inplace.layouts import is_traced


def _torch_records(*tensors: torch.Tensor) -> bool:
    """Whether `backward()` may be called later, and must then find the op in torch's graph."""
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return False
    return not any(is_on_jax(tensor) and is_traced(tensor.jax()) for tensor in tensors)


class _Recorded(torch.autograd.Function):
    """A JAX function of one result, in torch's graph."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., jax.Array], *tensors: JaxTensor) -> JaxTensor:
        result, ctx.pullback = jax.vjp(function, *map(array_of, tensors))
        return wrap(result)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: JaxTensor) -> tuple[JaxTensor | None, ...]:
        pairs = zip(ctx.pullback(grad.jax()), ctx.needs_input_grad[1:], strict=True)
        return None, *(wrap(array) if is_needed else None for array, is_needed in pairs)


def _matmul(input: JaxTensor, other: JaxTensor) -> JaxTensor:
    # Left to itself torch merges batch and heads in a view, which no layout can describe when
    # both are split: the compiler then gathers them.
    if _torch_records(input, other):
        raise torchax_hooks.LeftToTorch
    return torchax_hooks.lower(torch.ops.aten.matmul.default, (input, other), {})


def _attention(
    query: JaxTensor,
    key: JaxTensor,
    value: JaxTensor,
    attn_mask: JaxTensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> JaxTensor:
    """torchax's merges batch and heads as well, and gives NaN for a query that sees no key."""

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, mask: Any = None) -> jax.Array:
        if autocast := torchax_state.autocast_dtype():
            q, k, v = (x.astype(jax_dtype(autocast)) for x in (q, k, v))
        if enable_gqa:
            k, v = (jnp.repeat(x, q.shape[-3] // x.shape[-3], axis=-3) for x in (k, v))
        scores = jnp.matmul(q, k.mT, preferred_element_type=jnp.promote_types(q.dtype, jnp.float32))
        scores *= q.shape[-1] ** -0.5 if scale is None else scale
        if is_causal:
            scores = jnp.where(jnp.tri(q.shape[-2], k.shape[-2], dtype=bool), scores, -jnp.inf)
        if mask is not None:
            scores = jnp.where(mask, scores, -jnp.inf) if mask.dtype == bool else scores + mask
        sees_nothing = jnp.isneginf(scores).all(-1, keepdims=True)
        weights = jnp.where(sees_nothing, 0, jax.nn.softmax(jnp.where(sees_nothing, 0, scores)))
        if dropout_p:
            kept = jax.random.bernoulli(torchax_state.next_key(), 1 - dropout_p, weights.shape)
            weights = weights * kept / (1 - dropout_p or 1)
        return weights.astype(v.dtype) @ v

    tensors = [query, key, value, *([] if attn_mask is None else [attn_mask])]
    if _torch_records(*tensors):
        return _Recorded.apply(attend, *tensors)
    return wrap(attend(*(jnp.asarray(array_of(tensor)) for tensor in tensors)))


def _batch_norm(
    input: JaxTensor,
    running_mean: JaxTensor | None,
    running_var: JaxTensor | None,
    weight: JaxTensor | None = None,
    bias: JaxTensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    """torchax computes the running statistics and then drops them."""
    result = functional.batch_norm(
        input, running_mean, running_var, weight, bias, training, 0.0, eps
    )
    if training:
        _track(input.jax(), (0, *range(2, input.ndim)), running_mean, running_var, momentum)
    return result


def _instance_norm(
    input: JaxTensor,
    running_mean: JaxTensor | None = None,
    running_var: JaxTensor | None = None,
    weight: JaxTensor | None = None,
    bias: JaxTensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    if not use_input_stats:
        return _batch_norm(input, running_mean, running_var, weight, bias, False, 0.0, eps)
    result = functional.group_norm(input, input.shape[1], weight, bias, eps)
    _track(input.jax(), tuple(range(2, input.ndim)), running_mean, running_var, momentum)
    return result


def _track(
    x: jax.Array,
    axes: tuple[int, ...],
    mean: JaxTensor | None,
    var: JaxTensor | None,
    momentum: float,
) -> None:
    if mean is None or var is None or not momentum:
        return
    x = jax.lax.stop_gradient(x).astype(jnp.promote_types(x.dtype, jnp.float32))
    for running, seen in ((mean, x.mean(axes)), (var, x.var(axes, ddof=1))):
        per_channel = seen.reshape(math.prod(seen.shape[:-1]), -1).mean(0)
        old = running.jax()
        aliases.overwrite(running, (old + momentum * (per_channel - old)).astype(old.dtype))


LOWERINGS: dict[Callable[..., Any], Callable[..., torch.Tensor]] = {
    torch.matmul: _matmul,
    torch.linalg.matmul: _matmul,
    torch.Tensor.matmul: _matmul,
    torch.Tensor.__matmul__: _matmul,
    functional.scaled_dot_product_attention: _attention,
    functional.batch_norm: _batch_norm,
    functional.instance_norm: _instance_norm,
}
