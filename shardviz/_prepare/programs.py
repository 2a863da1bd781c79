"""The programs of one kind of call: without gradients, or with them in one or two parts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.extend.core import jaxpr_as_fun

from shardviz._compat import jax_internals
from shardviz._records.types import Tree
from shardviz._runtime import autocast

Arrays = list[jax.Array]
Gradients = list[jax.Array | None]
Pure = Callable[[Arrays, Any], tuple[Tree, Tree]]
"""From the weights and the inputs in one list, and a seed, to the result and the writes."""
NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Argument:
    """Stands for a residual that the caller has anyway, and that a program would copy."""

    number: int


def is_float(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


class Programs:
    """`wanted` maps the number of each array that needs a gradient to that gradient's sharding."""

    def __init__(self, pure: Pure, wanted: dict[int, Any], donated: Sequence[int]) -> None:
        self._pure, self._wanted, self._donated = jax.jit(pure), wanted, list(donated)
        self._donating = jax.jit(self._with_donated, donate_argnums=0)
        self.with_gradients, self.forward = jax.jit(self._with_gradients), jax.jit(self._forward)
        self.backward = jax.jit(self._backward)
        self._inner: list[bool] | None = None
        self.expects_loss: bool | None = None
        """Whether the first result is a loss, and so far the only one that got a gradient."""

    def plain(self, arrays: Arrays, seed: Any) -> tuple[Tree, Tree]:
        if not self._donated:
            return self._pure(arrays, seed)
        rest: list[Any] = list(arrays)
        for number in self._donated:
            rest[number] = None
        return self._donating([arrays[number] for number in self._donated], rest, seed)

    def _with_donated(self, donated: Arrays, rest: Arrays, seed: Any) -> tuple[Tree, Tree]:
        return self._pure(_replaced(rest, self._donated, donated), seed)

    def has_loss(self, arrays: Arrays, seed: Any) -> bool:
        if self.expects_loss is None:
            results = jax.tree.leaves(self._pure.eval_shape(arrays, seed)[0])
            is_loss = bool(results) and is_float(results[0]) and not results[0].shape
            # In float16, a loss's scale has to be known before the backward pass underflows.
            is_half = autocast.dtype() is torch.float16 or any(
                x.dtype == jnp.float16 for x in arrays
            )
            self.expects_loss = is_loss and not is_half
        return self.expects_loss

    def inner_results(self, arrays: Arrays, seed: Any) -> list[bool]:
        """For each result, whether the program goes on to compute with it."""
        if self._inner is None:
            self._inner = jax_internals.reused_outputs(self._pure.trace(arrays, seed).jaxpr.jaxpr)
        return self._inner

    def differentiable_writes(self, arrays: Arrays, seed: Any) -> list[int]:
        """The numbers of the arrays that are given values through which gradients would pass."""
        traced = self._pure.trace(arrays, seed)
        is_source = [number in self._wanted for number in range(len(arrays) + 1)]
        reached = jax_internals.dependents(traced.jaxpr.jaxpr, is_source)
        writes = jax.tree.unflatten(jax.tree.structure(traced.out_info), reached)[1]
        return [number for number, is_reached in writes.items() if is_reached is True]

    def _vjp(self, arrays: Arrays, seed: Any, outputs: int | None) -> tuple[Any, Tree]:
        def floats(wanted: Arrays) -> tuple[Arrays, Tree]:
            outcome = self._pure(_replaced(arrays, self._wanted, wanted), seed)
            return list(filter(is_float, jax.tree.leaves(outcome[0])))[:outputs], outcome

        return jax.vjp(floats, [arrays[number] for number in self._wanted], has_aux=True)[1:]

    def _with_gradients(self, arrays: Arrays, seed: Any) -> tuple[Tree, Gradients]:
        """One program for both passes frees each activation as soon as it can."""
        vjp, outcome = self._vjp(arrays, seed, 1)
        return outcome, self._pulled(vjp, [jnp.ones_like(jax.tree.leaves(outcome)[0])], [True])

    def _forward(self, arrays: Arrays, seed: Any) -> tuple[Tree, Tree]:
        vjp, outcome = self._vjp(arrays, seed, None)
        numbers = {id(array): _Argument(number) for number, array in enumerate(arrays)}
        shapes = [(x.shape, x.dtype) for x in jax.tree.leaves(outcome[0]) if is_float(x)]
        residuals = jax.tree.map(lambda x: numbers.get(id(x), x), vjp)
        return outcome, jax.tree_util.Partial(partial(_unpack, shapes), residuals)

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
        return [
            jax.lax.with_sharding_constraint(grad, sharding) if reached else None
            for grad, sharding, reached in found
        ]


def _unpack(shapes: Any, residuals: Tree) -> tuple[Any, Tree]:
    return shapes, residuals


def _replaced(arrays: Arrays, numbers: Any, others: Arrays) -> Arrays:
    new = dict(zip(numbers, others, strict=True))
    return [new.get(number, array) for number, array in enumerate(arrays)]


def _scaled(grads: Gradients, factor: jax.Array) -> Gradients:
    return jax.tree.map(lambda grad: (grad * factor).astype(grad.dtype), grads)


scaled, scaled_in_place = jax.jit(_scaled), jax.jit(_scaled, donate_argnums=0)
