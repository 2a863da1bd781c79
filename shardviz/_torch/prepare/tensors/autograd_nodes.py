"""Puts a computation of JAX's into torch's autograd graph, as one node."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._sharding.torch_conversion import array_of, to_host
from shardviz._torch.compat import jax_precision, torch_dynamo

Gradients = Sequence[torch.Tensor | None]
Pullback = Callable[[Gradients], Sequence[jax.Array | None]]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, make: Any, outputs: list[torch.Tensor], pullback: Pullback, *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        # In a saved tensor, what the pullback holds is freed with the graph. It is on the storage
        # since torch's activation checkpointing keeps a detached tensor.
        holder = torch.empty(1)
        vars(holder.untyped_storage())["pullback"] = pullback
        ctx.save_for_backward(holder)
        ctx.pullback = weakref.ref(pullback)  # so that sv.show() can tell what holds its arrays
        ctx.set_materialize_grads(False)
        ctx.make, ctx.on_jax, given = make, list(map(is_on_jax, inputs)), set(map(id, inputs))
        ctx.mark_dirty(*(output for output in outputs if id(output) in given))
        return tuple(outputs)

    @staticmethod
    @torch_dynamo.skipped
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if all(grad is None for grad in grads):  # then it may well have been freed
            return (None,) * len(ctx.needs_input_grad)
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A prepared model has no second derivatives, so create_graph=True can't pass "
                "through it. Use interop's transforms for those."
            )
        (holder,) = ctx.saved_tensors
        with jax_precision.x64():
            pairs = zip(holder.untyped_storage().pullback(grads), ctx.on_jax, strict=True)
        found = (g if g is None else ctx.make(g) if on_jax else to_host(g) for g, on_jax in pairs)
        return None, None, None, *found


def record(
    make: Callable[[jax.Array], torch.Tensor],
    outputs: Sequence[torch.Tensor],
    pullback: Pullback,
    inputs: Sequence[torch.Tensor],
) -> tuple[torch.Tensor, ...]:
    """The outputs, as results of the inputs. One that is also an input has been written to."""
    return _Node.apply(make, outputs, pullback, *inputs)


def cotangents(grads: Gradients) -> list[jax.Array | None]:
    return [None if grad is None else jnp.asarray(array_of(grad)) for grad in grads]


def require_unchanged(saved: Sequence[Any]) -> None:
    """A step donates the parameters' arrays, and JAX can crash on being given one of those."""
    if any(isinstance(array, jax.Array) and array.is_deleted() for array in saved):
        raise RuntimeError(
            "A parameter that this backward pass needs has been modified by an inplace operation: "
            "an optimizer has stepped since the forward pass. Call backward() before step(), or "
            "run the forward pass again."
        )
