"""Gives JAX the gradients that torch code defines for itself, by a Function or by a hook."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from shardviz._compat import torch_internals
from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import JaxTensor, is_on_jax, store, wrap
from shardviz._sharding.static_values import partition
from shardviz._sharding.torch_conversion import array_of, to_host
from shardviz._torch.ops import checks, no_grad
from shardviz._torch.ops.inplace import aliases

Arrays = Sequence[jax.Array]


class AppliedFunction(NamedTuple):
    backward: Any
    context: list[Any]
    """The values that its `forward` has saved."""
    backward_checks: Callable[[], list[checks.Check]]
    """Traces its `backward`, and gives the checks that this makes."""


_noted: ContextVar[list[AppliedFunction] | None] = ContextVar("functions", default=None)


@contextlib.contextmanager
def noted() -> Iterator[list[AppliedFunction]]:
    """Gathers each autograd.Function that is applied within it."""
    token = _noted.set(functions := [])  # type: ignore[var-annotated]
    try:
        yield functions
    finally:
        _noted.reset(token)


def _with_pullback(
    pull: Callable[[Arrays, Arrays], Arrays], inputs: Arrays, outputs: Arrays, saved: Arrays
) -> Arrays:
    """The outputs, whose gradients `pull(saved, gradients)` turns into those of the inputs."""

    @jax.custom_vjp
    def attach(inputs: Arrays, outputs: Arrays, saved: Arrays) -> Arrays:
        return outputs

    attach.defvjp(
        lambda inputs, outputs, saved: (outputs, saved),
        lambda saved, grads: (pull(saved, grads), None, None),
    )
    return attach(inputs, *jax.lax.stop_gradient((outputs, saved)))


def _is_differentiable(value: object) -> bool:
    return is_on_jax(value) and jnp.issubdtype(value.jax().dtype, jnp.inexact)


def apply_function(
    function: Any, args: Sequence[Any], running_torch: Callable[[], AbstractContextManager[None]]
) -> Any:
    """`function.apply(*args)`, for a subclass of `torch.autograd.Function`."""
    needs = tuple(map(_is_differentiable, args))
    inputs = [no_grad.stopped(arg.jax()) for arg in compress(args, needs)]
    own = [wrap(jax.lax.stop_gradient(arg.jax())) if is_on_jax(arg) else arg for arg in args]
    context = torch_internals.FunctionContext(needs)
    if function.setup_context is torch.autograd.Function.setup_context:
        result = function.forward(context, *own)
    else:
        result = function.forward(*own)
        function.setup_context(context, tuple(own), result)
    results = list(result) if isinstance(result, tuple) else [result]
    is_output = [_is_differentiable(r) and not context.is_constant(r) for r in results]
    saved, with_saved = partition(vars(context), is_on_jax)

    def pull(saved: Arrays, grads: Arrays) -> Arrays:
        restored, given = torch_internals.FunctionContext(needs), iter(grads)
        vars(restored).update(with_saved(map(wrap, saved)))
        with running_torch():
            incoming = (
                wrap(next(given)) if is_out else wrap(jnp.zeros(*shape)) if shape else None
                for is_out, shape in zip(is_output, shapes, strict=True)
            )
            found = function.backward(restored, *incoming)
            found = [g for g, n in zip(_several(found), needs, strict=False) if n]
            return [_like(grad, *shape) for grad, shape in zip(found, input_shapes, strict=True)]

    shapes = [(r.jax().shape, r.jax().dtype) if is_on_jax(r) else None for r in results]
    input_shapes = [(array.shape, array.dtype) for array in inputs]
    outputs = [r.jax() for r, is_out in zip(results, is_output, strict=True) if is_out]
    kept = [tensor.jax() for tensor in saved]
    if (functions := _noted.get()) is not None:
        types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), (kept, outputs))
        probe = partial(checks.made_by, pull, *types)
        functions.append(AppliedFunction(function.backward, jax.tree.leaves(vars(context)), probe))
    attached = iter(_with_pullback(pull, inputs, outputs, kept))
    for number in np.flatnonzero(is_output):
        old, results[number] = results[number], wrap(next(attached))
        for arg, stand_in in zip(args, own, strict=True):
            if stand_in is old and context.is_dirty(old):
                aliases.write(arg, results[number].jax())
                results[number] = arg
    return tuple(results) if isinstance(result, tuple) else results[0]


def _several(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _like(grad: torch.Tensor | None, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """As in torch, a gradient is cast to its input's type, and summed where that was broadcast."""
    if grad is None:
        return jnp.zeros(shape, dtype)
    array = jnp.asarray(array_of(grad))
    array = array.sum(tuple(range(array.ndim - len(shape))))
    spread = tuple(dim for dim, size in enumerate(shape) if size == 1)
    return array.sum(spread, keepdims=True).astype(dtype)


def with_hooks(array: jax.Array, hooks: dict[int, Callable[..., Any]]) -> jax.Array:
    """The array, whose gradient passes through these hooks on the host, in every backward pass."""

    def on_host(grad: jax.Array) -> Any:
        tensor = to_host(grad)
        with plain_torch():
            for hook in list(hooks.values()):
                changed = hook(tensor)
                tensor = tensor if changed is None else changed
        return array_of(tensor)

    def pull(_: Arrays, grads: Arrays) -> Arrays:
        return [jax.pure_callback(on_host, grads[0], grads[0], vmap_method="sequential")]

    return _with_pullback(pull, [array], [array], [])[0]


def register_hook(tensor: JaxTensor, hook: Callable[..., Any]) -> RemovableHandle:
    closure = inspect.getclosurevars(hook).nonlocals if inspect.isfunction(hook) else {}
    for name, value in closure.items():
        if is_on_jax(value) and isinstance(value.jax(), jax.core.Tracer):
            raise RuntimeError(
                f"A tensor's hook uses {name}, which exists only inside the compiled program. "
                "Write a torch.autograd.Function that saves it instead."
            )
    hooks: Any = torch_internals.hook_table()
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    store(tensor, with_hooks(tensor.jax(), hooks))
    return handle
