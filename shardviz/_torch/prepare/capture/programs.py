"""The programs of one traced call: without gradients, or with them in one or two parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.extend.core import jaxpr_as_fun

from shardviz._compat import jax_internals
from shardviz._core.types import Tree
from shardviz._torch.ops import autocast

Arrays = list[jax.Array]
Gradients = list[jax.Array | None]


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Argument:
    """Stands for a residual that the caller has anyway, and that a program would copy."""

    number: int


def is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


class Programs:
    """Each takes the traced program's arguments in one list, and gives its outputs in one.

    Args:
        traced: A closed jaxpr.
        wanted: For the number of each argument that needs a gradient, that gradient's sharding.
        differentiable: The numbers of the outputs through which gradients pass.
        donated: The numbers of the arguments whose memory a call without gradients may reuse.
    """

    def __init__(
        self, traced: Any, wanted: dict[int, Any], differentiable: list[int], donated: Sequence[int]
    ) -> None:
        run = jaxpr_as_fun(traced)

        def forward(arrays: Arrays) -> Arrays:
            return run(*arrays)

        self._pure, self._donated = jax.jit(forward), list(donated)
        self._wanted, self._differentiable = wanted, differentiable
        self._donating = jax.jit(self._with_donated, donate_argnums=0)
        self.with_gradients, self.forward = jax.jit(self._with_gradients), jax.jit(self._forward)
        self.backward = jax.jit(self._backward)
        # In float16, a loss's scale has to be known before the backward pass underflows.
        is_half = autocast.dtype() is torch.float16 or any(
            value.dtype == jnp.float16 for value in traced.in_avals
        )
        is_scalar = differentiable[:1] == [0] and not traced.out_avals[0].shape
        self.expects_loss = is_scalar and not is_half
        """Whether the first output is a loss, and so far the only one that got a gradient."""

    def plain(self, arrays: Arrays) -> Arrays:
        if not self._donated:
            return self._pure(arrays)
        rest: list[Any] = list(arrays)
        for number in self._donated:
            rest[number] = None
        return self._donating([arrays[number] for number in self._donated], rest)

    def _with_donated(self, donated: Arrays, rest: Arrays) -> Arrays:
        return self._pure(_replaced(rest, self._donated, donated))

    def _vjp(self, arrays: Arrays, numbers: list[int]) -> tuple[Any, Arrays]:
        def chosen(wanted: Arrays) -> tuple[Arrays, Arrays]:
            outputs = self._pure(_replaced(arrays, self._wanted, wanted))
            return [outputs[number] for number in numbers], outputs

        return jax.vjp(chosen, [arrays[number] for number in self._wanted], has_aux=True)[1:]

    def _with_gradients(self, arrays: Arrays) -> tuple[Arrays, Gradients]:
        """One program for both passes frees each activation as soon as it can."""
        vjp, outputs = self._vjp(arrays, [0])
        return outputs, self._pulled(vjp, [jnp.ones_like(outputs[0])], [True])

    def _forward(self, arrays: Arrays) -> tuple[Arrays, Tree]:
        vjp, outputs = self._vjp(arrays, self._differentiable)
        numbers = {id(array): _Argument(number) for number, array in enumerate(arrays)}
        shapes = [(outputs[number].shape, outputs[number].dtype) for number in self._differentiable]
        residuals = jax.tree.map(lambda x: numbers.get(id(x), x), vjp)
        return outputs, jax.tree_util.Partial(partial(_unpack, shapes), residuals)

    def _backward(self, saved: Any, arrays: Arrays, grads: Gradients) -> Gradients:
        shapes, residuals = saved()
        vjp = jax.tree.map(
            lambda x: arrays[x.number] if isinstance(x, _Argument) else x,
            residuals,
            is_leaf=lambda x: isinstance(x, _Argument),
        )
        given = [jnp.zeros(*s) if g is None else g for g, s in zip(grads, shapes, strict=True)]
        return self._pulled(vjp, given, [grad is not None for grad in grads])

    def _pulled(self, vjp: Any, grads: Arrays, is_given: list[bool]) -> Gradients:
        """As in torch, what no given gradient reaches gets None, and so no weight decay."""
        program = jax.make_jaxpr(lambda grads: vjp(grads)[0])(grads)
        is_reached = jax_internals.dependents(program.jaxpr, is_given)
        found = zip(jaxpr_as_fun(program)(*grads), self._wanted.values(), is_reached, strict=True)
        return [_placed(grad, sharding) if reached else None for grad, sharding, reached in found]


def _placed(grad: jax.Array, sharding: Any) -> jax.Array:
    """An array that isn't on the mesh leaves its gradient's layout to the compiler."""
    is_on_mesh = isinstance(sharding, jax.sharding.NamedSharding)
    return jax.lax.with_sharding_constraint(grad, sharding) if is_on_mesh else grad


def _unpack(shapes: Any, residuals: Tree) -> tuple[Any, Tree]:
    return shapes, residuals


def _replaced(arrays: Arrays, numbers: Any, others: Arrays) -> Arrays:
    new = dict(zip(numbers, others, strict=True))
    return [new.get(number, array) for number, array in enumerate(arrays)]


def _scaled(grads: Gradients, factor: jax.Array) -> Gradients:
    return jax.tree.map(lambda grad: (grad * factor).astype(grad.dtype), grads)


scaled, scaled_in_place = jax.jit(_scaled), jax.jit(_scaled, donate_argnums=0)
