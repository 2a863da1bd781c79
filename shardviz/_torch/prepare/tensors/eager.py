"""Runs one torch call on tensors that are on a mesh, from a script that knows of no mesh."""

import re
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import torch

from shardviz._compat.torch_modes import flatten, unflatten
from shardviz._compat.torchax_tensors import is_on_jax, wrap
from shardviz._sharding.torch_conversion import to_host
from shardviz._torch.compat import jax_precision, torchax_state
from shardviz._torch.compat.aten_ops import Args, Kwargs, tensors_in, written_by
from shardviz._torch.compat.causal_bias import is_causal_bias
from shardviz._torch.compat.torchax_hooks import LeftToTorch
from shardviz._torch.ops.inplace import aliases
from shardviz._torch.prepare.tensors import autograd_nodes, views
from shardviz._torch.runtime.crossing import jax_view_elem
from shardviz._torch.runtime.environment import keep_sharding, running_torch

Function = Callable[..., Any]
_MAKER = re.compile(r"new_\w+|\w+_like")


def call(kind: Any, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """`kind` is the class of the results."""
    with jax_precision.x64(), torchax_state.random_keys(_key_from_torch()):
        return _call(kind, func, args, kwargs)


def _key_from_torch() -> torchax_state.Key:
    """Drawn only if an op asks, and from torch's generator, so that its seed governs them all."""
    return cache(partial(torchax_state.key_from, None))


def _call(kind: Any, func: Function, args: Args, kwargs: Kwargs) -> Any:
    written = written_by(func, args, kwargs)
    target = written if isinstance(written, torch.Tensor) else None
    leaves, structure = flatten((args, kwargs))
    if written is not None and not any(map(is_on_jax, tensors_in(written))):
        return on_host(func, args, kwargs)

    def run(values: list[Any]) -> Any:
        args, kwargs = unflatten(values, structure)
        return func(*args, **kwargs)

    try:
        if torch.is_grad_enabled() and _has_gradient(func) and any(map(_needs_grad, leaves)):
            return _recorded(kind, run, leaves, target)
        results, shape = _unrecorded(kind, run, leaves)
        if torch.is_grad_enabled():
            _join_views(results, leaves)
        return unflatten(results, shape)
    except LeftToTorch:  # torchax has no lowering
        if written is None:
            return on_host(func, args, kwargs)
        if torch.is_grad_enabled() and any(map(_needs_grad, leaves)):
            raise
        copies = {id(leaf): host_copy(leaf) for leaf in leaves if is_on_jax(leaf)}
        result = run([copies.get(id(leaf), leaf) for leaf in leaves])
        for tensor in filter(is_on_jax, leaves):
            tensor.copy_(copies[id(tensor)])  # such an op may write to any of its arguments
        return None if result is None else written


def on_host(func: Function, args: Args, kwargs: Kwargs) -> Any:
    leaves, structure = flatten((args, kwargs))
    args, kwargs = unflatten([host_copy(v) if is_on_jax(v) else v for v in leaves], structure)
    return func(*args, **kwargs)


def host_copy(tensor: Any) -> torch.Tensor:
    copy = to_host(tensor.jax())
    if not (torch.is_grad_enabled() and tensor.requires_grad):
        return copy
    return autograd_nodes.record(type(tensor).of, [copy], autograd_nodes.cotangents, [tensor])[0]


def _has_gradient(func: Function) -> bool:
    """Not if it makes a new tensor, or turns gradients off only once it runs."""
    is_initialiser = getattr(func, "__module__", "") == "torch.nn.init"
    return not (is_initialiser or _MAKER.fullmatch(getattr(func, "__name__", "")))


def _needs_grad(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _on_jax(value: Any) -> Any:
    """A scalar stays on the host, where it takes no part in type promotion."""
    is_on_host = isinstance(value, torch.Tensor) and not is_on_jax(value) and value.ndim
    return wrap(jax_view_elem(value)) if is_on_host and not is_causal_bias(value) else value


def _kept(kind: Any, result: Any, given: set[int]) -> Any:
    if not is_on_jax(result) or isinstance(result, kind):
        return result
    if id(result.jax()) in given and not aliases.is_view(result):
        return kind.of(jnp.copy(result.jax()))  # the optimizer will donate the original
    return kind.adopt(result)


def _unrecorded(kind: Any, run: Function, leaves: list[Any]) -> tuple[list[Any], Any]:
    with keep_sharding():
        results, shape = flatten(run(list(map(_on_jax, leaves))))
        given = {id(leaf.jax()) for leaf in leaves if is_on_jax(leaf)}
        return [_kept(kind, result, given) for result in results], shape


def _join_views(results: list[Any], leaves: list[Any]) -> None:
    for result in filter(aliases.is_view, filter(is_on_jax, results)):
        sources = (leaf for leaf in leaves if is_on_jax(leaf) and aliases.is_view_of(result, leaf))
        if (source := next(sources, None)) is not None and not any(result is v for v in leaves):
            views.join(result, source)


def _recorded(kind: Any, run: Function, leaves: list[Any], target: Any) -> Any:
    """JAX differentiates the call, since torchax can't run many of torch's own backward ops."""
    if target is not None:
        views.require_writable(target)
    is_written = target is not None and target.is_floating_point()
    inputs = {id(v): v for v in leaves if _needs_grad(v) or (is_written and v is target)}
    results: list[Any] = []
    is_alias: list[bool] = []
    shape: Any = None

    def pure(*arrays: jax.Array) -> tuple[list[jax.Array], Any]:
        nonlocal shape
        with running_torch():
            own = dict(zip(inputs, map(wrap, arrays), strict=True))
            result = run([own[id(v)] if id(v) in own else _on_jax(v) for v in leaves])
            is_returned = result is not None or not is_written
            results[:], shape = flatten(own[id(target)] if is_written else result)
            shape = shape if is_returned else None
            is_alias[:] = (_is_alias(each, own.values()) for each in results)
            found = [each.jax() for each in results if is_on_jax(each)]
            pairs = zip(own.items(), arrays, strict=True)
            writes = {key: new.jax() for (key, new), old in pairs if new.jax() is not old}
        return [a for a in found if _is_float(a)], ([a for a in found if not _is_float(a)], writes)

    floats, vjp, (others, writes) = jax.vjp(
        pure, *map(jax_view_elem, inputs.values()), has_aux=True
    )
    shapes = [(array.shape, array.dtype) for array in floats]

    def pullback(grads: autograd_nodes.Gradients) -> Any:
        autograd_nodes.require_unchanged(jax.tree.leaves(vjp))
        pairs = zip(autograd_nodes.cotangents(grads), shapes, strict=True)
        return vjp([jnp.zeros(*shape) if grad is None else grad for grad, shape in pairs])

    with keep_sharding():
        for key, array in writes.items():  # besides the target, as by an embedding's max_norm
            if is_on_jax(inputs[key]):
                aliases.write(inputs[key], array)
    if is_written:
        autograd_nodes.record(kind.of, [target], pullback, [*inputs.values()])
        views.after_write(target)
        return None if shape is None else unflatten([target], shape)

    numbers = [n for n, result in enumerate(results) if is_on_jax(result)]
    differentiable = [n for n in numbers if _is_float(results[n].jax())]
    rest = [n for n in numbers if n not in differentiable]
    for number, array in zip(differentiable + rest, floats + others, strict=True):
        results[number] = kind.of(array)
    if any(is_alias):
        with torch.no_grad():
            real, _ = _unrecorded(kind, run, leaves)
        if len(real) == 1 and id(real[0]) in inputs:  # as `contiguous` gives its argument
            return unflatten(real, shape)
        for number in (n for n in numbers if is_alias[n] and aliases.is_view(real[n])):
            results[number] = real[number].detach()
    if differentiable:
        outputs = [results[number] for number in differentiable]
        recorded = autograd_nodes.record(kind.of, outputs, pullback, [*inputs.values()])
        for number, tensor in zip(differentiable, recorded, strict=True):
            results[number] = tensor
    _join_views(results, leaves)
    return unflatten(results, shape)


def _is_alias(result: Any, sources: Iterable[Any]) -> bool:
    return is_on_jax(result) and any(result is s or aliases.is_view_of(result, s) for s in sources)


def _is_float(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)
