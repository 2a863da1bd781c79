"""Runs a traced call's programs, does what its Python did, and joins it to torch's autograd."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.extend.core import jaxpr_as_fun

from shardviz._compat import jax_internals
from shardviz._compat.torch_modes import keeps_graph
from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._core.types import Tree
from shardviz._sharding.torch_conversion import array_of, to_host
from shardviz._torch.ops import autocast
from shardviz._torch.ops.inplace import aliases, resharding
from shardviz._torch.prepare.capture.purity import Impure
from shardviz._torch.prepare.capture.structures import Builder
from shardviz._torch.prepare.capture.tracer import TracedCall
from shardviz._torch.prepare.tensors import autograd_nodes
from shardviz._torch.prepare.tensors.mesh_tensor import IS_INNER, IS_ONE, MeshTensor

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


NO_SEED = np.uint32(0)
_CPU = torch.device("cpu")


class CompiledCall:
    """Args:
    trace: Of the call.
    wanted: For the number of each array that needs a gradient, that gradient's sharding.
    donated: The numbers of the arrays whose memory a call without gradients may reuse.
    """

    def __init__(self, trace: TracedCall, wanted: dict[int, Any], donated: Sequence[int]) -> None:
        self.trace, program, count = trace, trace.program, trace.result_count
        self._early_checks: Any = None
        if trace.errors:
            last = len(program.out_avals) - 1
            checks, self._checked = jax_internals.pruned(program, [last])
            # Those of token ids and labels get a program of their own, so that the call can raise
            # without waiting for the model.
            if not any(map(is_float, checks.in_avals)):
                self._early_checks = jax.jit(jaxpr_as_fun(checks))
                program = jax_internals.with_outputs(program, range(last))
        is_read = jax_internals.used_inputs(program.jaxpr)
        # A tensor that an earlier call has stored, and this one only replaces, has a freed graph.
        self._sources = {number: to for number, to in wanted.items() if is_read[number]}
        passes = passes_gradients(program, self._sources)[:count]
        self._differentiable = [number for number in range(count) if passes[number]]
        self._is_inner = jax_internals.reused_outputs(program.jaxpr)
        self._programs = Programs(program, self._sources, self._differentiable, donated)
        self._donates = bool(donated)

    def __call__(self, arrays: Arrays, tensors: list[Any], known: list[Any]) -> Any:
        """`tensors` have the arrays, and `known` is what the results may refer to."""
        trace = self.trace
        # A model that draws nothing leaves torch's generator alone, as it would on the CPU.
        seed: Any = np.uint32(torch.randint(2**32, ()).item()) if trace.is_random else NO_SEED
        outputs, pullback = self._checked_outputs([*arrays, seed], [*tensors, seed])

        for number, array in zip(trace.written, outputs[trace.result_count :], strict=False):
            _write(tensors[number], array)
        results = list(map(MeshTensor.of, outputs[: trace.result_count]))
        for view in trace.aliases:
            owner = [*tensors, *results][view.owner]
            results[view.result] = view.linked(results[view.result], owner)
        if pullback:
            chosen = [results[number] for number in self._differentiable]
            sources = [tensors[number] for number in self._sources]
            recorded = autograd_nodes.record(MeshTensor.of, chosen, pullback, sources)
            for number, tensor in zip(self._differentiable, recorded, strict=True):
                results[number] = tensor  # type: ignore[call-overload]
                if self._is_inner[number]:
                    setattr(tensor, IS_INNER, True)

        builder = Builder(known, results, _CPU)
        result = builder.build(trace.result)
        for number, contents in trace.refills:
            builder.fill(known[number], contents)
        for store, name, shape in trace.stores:
            store[name] = builder.build(shape)
        return result

    def _checked_outputs(self, arrays: Arrays, tensors: list[Any]) -> tuple[Arrays, Any]:
        passed = None
        if self._early_checks:
            # A batch from the host is checked whole on one device, which needs no collective.
            checked = (
                array_of(tensors[n]) if isinstance(tensors[n], torch.Tensor) else arrays[n]
                for n in self._checked
            )
            (passed,) = self._early_checks(*checked)
            if self._donates:
                self._require(passed)
        if self._differentiable:
            outputs, pullback = _differentiated(self._programs, arrays)
        else:
            outputs, pullback = self._programs.plain(arrays), None
        if self.trace.errors:
            self._require(outputs[-1] if passed is None else passed)
        return outputs, pullback

    def _require(self, passed: jax.Array) -> None:
        for is_passed, (error, message) in zip(passed.tolist(), self.trace.errors, strict=True):
            if not is_passed and self.trace.may_catch_errors:
                raise Impure("catches an error that a tensor's values cause")  # or raises it then
            if not is_passed:
                raise error(message)


def passes_gradients(program: Any, sources: Any) -> list[bool]:
    """For each output, whether it depends differentiably on the arguments of these numbers."""
    is_source = [number in sources for number in range(len(program.in_avals))]
    return jax_internals.dependents(program.jaxpr, is_source)


def _write(target: Any, new: jax.Array) -> None:
    if is_on_jax(target):
        aliases.rebind(target, resharding.laid_out_as(new, target.jax()))
    elif isinstance(target, torch.Tensor):
        target.detach().copy_(to_host(new))


def _differentiated(compiled: Programs, arrays: Arrays) -> tuple[Arrays, Any]:
    """The outputs, and their pullback."""

    def intact() -> Arrays:
        autograd_nodes.require_unchanged(arrays)
        return arrays

    if not compiled.expects_loss:
        outputs, saved = compiled.forward(arrays)
        return outputs, lambda grads: compiled.backward(
            saved, intact(), autograd_nodes.cotangents(grads)
        )
    outputs, found = compiled.with_gradients(arrays)

    def pullback(grads: Any) -> Any:
        first, *others = autograd_nodes.cotangents(grads)
        if first is None or any(other is not None for other in others):
            compiled.expects_loss = False  # the script differentiates more than the loss
            found.clear()
            return compiled.backward(compiled.forward(intact())[1], arrays, [first, *others])
        if not found:
            found.extend(compiled.with_gradients(intact())[1])
        own = found.copy()
        if not keeps_graph():
            found.clear()
        if vars(grads[0]).get(IS_ONE) is first and not found:
            return own
        return (scaled if found else scaled_in_place)(own, first)

    return outputs, pullback
