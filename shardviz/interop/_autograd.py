"""JAX functions in torch's autograd."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import torch

from shardviz._place.torch_tensors import is_on_jax
from shardviz.interop._running import running_torch
from shardviz.interop._views import call_jax, flatten, jax_view
from shardviz.interop._writes import to_host


def j2t_autograd(
    fn: Callable[..., Any], call_jax: Callable[..., Any] = call_jax
) -> Callable[..., Any]:
    """A JAX function as a torch function whose backward pass is `jax.vjp`'s.

    Arguments and results can be any pytrees. Call `backward` inside the torchax environment.
    """

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        inputs, in_structure = flatten((args, kwargs))
        wanted = [i for i, x in enumerate(inputs) if getattr(x, "requires_grad", False)]
        result: dict[str, Any] = {}

        def differentiable_part(*arrays: jax.Array) -> list[jax.Array]:
            args, kwargs = in_structure.unflatten(_replaced(jax_view(inputs), wanted, arrays))
            outputs, result["structure"] = flatten(fn(*args, **kwargs))
            result["inexact"] = [i for i, y in enumerate(outputs) if _is_inexact(y)]
            result["others"] = _replaced(outputs, result["inexact"], [None] * len(outputs))
            return [outputs[i] for i in result["inexact"]]

        with running_torch():
            tensors = _Vjp.apply(call_jax, differentiable_part, *(inputs[i] for i in wanted))
        others = call_jax(lambda: result["others"])
        return result["structure"].unflatten(_replaced(others, result["inexact"], tensors))

    return call


class _Vjp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call_jax: Any, function: Any, *tensors: Any) -> Any:
        ctx.call_jax, ctx.on_jax = call_jax, list(map(is_on_jax, tensors))
        outputs, ctx.pullback = call_jax(functools.partial(jax.vjp, function), *tensors)
        ctx.outputs = jax.eval_shape(lambda arrays: arrays, jax_view(outputs))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        def pull(pullback: Any, grads: Any) -> Any:
            pairs = zip(grads, ctx.outputs, strict=True)
            return pullback(
                [jax.numpy.zeros(y.shape, y.dtype) if g is None else g for g, y in pairs]
            )

        pairs = zip(ctx.call_jax(pull, ctx.pullback, grads), ctx.on_jax, strict=True)
        return None, None, *(grad if on_jax else to_host(grad.jax()) for grad, on_jax in pairs)


def _is_inexact(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.numpy.inexact)


def _replaced(values: list[Any], positions: list[int], new: Any) -> list[Any]:
    replacements = dict(zip(positions, new, strict=False))
    return [replacements.get(i, value) for i, value in enumerate(values)]
