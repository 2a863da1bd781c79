"""JAX functions in torch's autograd."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._core.types import Tree
from shardviz._sharding.static_values import partition
from shardviz._sharding.torch_conversion import to_host
from shardviz._torch.runtime.crossing import Function, call_jax, jax_view, stops_nowhere
from shardviz._torch.runtime.environment import running_torch


def j2t_autograd(fn: Function, call_jax: Function = call_jax) -> Function:
    """A JAX function as a torch function whose backward pass is `jax.vjp`'s.

    Arguments and results can be any pytrees. Call `backward` inside the torchax environment.
    """

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Tree:
        wanted, with_inputs = partition((args, kwargs), _requires_grad, stops_nowhere)
        with_outputs: Callable[[Sequence[Any]], Tree]

        def differentiable_part(*arrays: jax.Array) -> list[jax.Array]:
            nonlocal with_outputs
            args, kwargs = jax_view(with_inputs(arrays))
            outputs, with_outputs = partition(fn(*args, **kwargs), _is_inexact, stops_nowhere)
            return outputs

        with running_torch():
            tensors = _Vjp.apply(call_jax, differentiable_part, *wanted)
        return call_jax(lambda: with_outputs(tensors))  # converts the other results

    return call


class _Vjp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call_jax: Function, function: Function, *tensors: torch.Tensor) -> Any:
        ctx.call_jax, ctx.on_jax = call_jax, list(map(is_on_jax, tensors))
        outputs, ctx.pullback = call_jax(functools.partial(jax.vjp, function), *tensors)
        ctx.outputs = jax.eval_shape(lambda arrays: arrays, jax_view(outputs))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        def pull(pullback: Function, grads: Sequence[jax.Array | None]) -> tuple[jax.Array, ...]:
            pairs = zip(grads, ctx.outputs, strict=True)
            return pullback(
                [jax.numpy.zeros(y.shape, y.dtype) if g is None else g for g, y in pairs]
            )

        pairs = zip(ctx.call_jax(pull, ctx.pullback, grads), ctx.on_jax, strict=True)
        return None, None, *(grad if on_jax else to_host(grad.jax()) for grad, on_jax in pairs)


def _requires_grad(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _is_inexact(value: object) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.numpy.inexact)
