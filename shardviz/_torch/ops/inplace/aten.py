"""Runs the aten ops that write or make views, and hands the others to torchax."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import JaxTensor, is_on_jax, is_torchax_tensor, wrap
from shardviz._sharding.torch_conversion import array_of, jax_dtype, to_host
from shardviz._torch.compat import aten_ops, torchax_hooks, torchax_state
from shardviz._torch.compat.aten_ops import Args, Kwargs, Op
from shardviz._torch.ops import checks
from shardviz._torch.ops.inplace import aliases, fills, methods, resharding, writes
from shardviz._torch.ops.windows import Window

_RESHAPING = frozenset({"as_strided_", "squeeze_", "t_", "transpose_", "unsqueeze_"})
_FILLED_LIKE = {"empty_like": 0, "full_like": None, "ones_like": 1, "zeros_like": 0}
_RETYPING = {  # each view with the one that undoes it
    torch.ops.aten.view_as_complex.default: torch.ops.aten.view_as_real.default,
    torch.ops.aten.view_as_real.default: torch.ops.aten.view_as_complex.default,
}


def run(op: Op, args: Args, kwargs: Kwargs) -> Any:
    checks.check(op, args, kwargs)
    name = aten_ops.name(op)
    if name.startswith("_foreach_"):
        with torchax_hooks.aten_ops_dispatched():
            return aten_ops.run_one_by_one(op, args, kwargs)
    if name in _FILLED_LIKE and _stays_on_a_layout(args[0], kwargs):
        return _filled_like(op, args, kwargs)
    if op is torch.ops.aten.copy_.default and not is_on_jax(args[0]) and is_on_jax(args[1]):
        with plain_torch():
            return args[0].copy_(to_host(args[1].jax()))
    written = aten_ops.written(op)
    if written:
        arguments = aten_ops.bind(op, args, kwargs)
        ours = any(map(is_on_jax, aten_ops.tensors_in([arguments[each] for each in written])))
    else:
        ours = op.is_view and is_on_jax(args[0])
    if not ours:
        return _with_torchs_strides(op, args, kwargs, torchax_hooks.lower(op, args, kwargs))
    if aten_ops.is_composite(op):  # only under inference_mode does one get this far
        with torchax_hooks.aten_ops_dispatched():
            return aten_ops.run_composite(op, args, kwargs)
    if not written:
        return _view(op, args, kwargs)
    if aten_ops.outs(op):
        return _op_with_out(op, args, kwargs)
    if written != ("self",):  # such as batch norm, whose running statistics `lowerings` keeps
        return torchax_hooks.lower(op, args, kwargs)
    _in_place(op, args, kwargs)
    return args[0]


def _with_torchs_strides(op: Op, args: Args, kwargs: Kwargs, result: Any) -> Any:
    keeps_order = kwargs.get("memory_format") in (None, torch.preserve_format)
    if not (keeps_order and aten_ops.is_elementwise(op) and is_torchax_tensor(result)):
        return result
    shape = result.jax().shape
    first = next((a for a in args if is_torchax_tensor(a) and a.jax().shape == shape), None)
    return aliases.with_strides_of(first, result)


def _stays_on_a_layout(tensor: JaxTensor, kwargs: Kwargs) -> bool:
    leaves_jax = str(kwargs.get("device")) == "cpu"
    return is_on_jax(tensor) and not leaves_jax and resharding.sharding_of(tensor.jax()) is not None


def _filled_like(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """torchax makes these on one device, where an optimizer's state would then be kept."""
    tensor, value = args[0], args[1] if len(args) > 1 else _FILLED_LIKE[aten_ops.name(op)]
    dtype = jax.dtypes.canonicalize_dtype(jax_dtype(kwargs.get("dtype") or tensor.dtype))
    return wrap(resharding.full_like(tensor.jax(), value, dtype))


def _view(op: Op, args: Args, kwargs: Kwargs) -> Any:
    tensor, link = args[0], aliases.link_of(args[0])
    if op is torch.ops.aten.as_strided.default:
        return _restrided(op, args, kwargs)
    if op in _RETYPING:
        return _retyped(op, tensor)
    result = torchax_hooks.lower(op, args, kwargs)
    try:
        with plain_torch():
            geometry = op(link.geometry, *args[1:], **kwargs)
    except RuntimeError:
        # Only elementwise ops pass strides on here, so torch may well allow this view.
        refusal = "it is a view that the strides of its base don't allow"
        return aten_ops.map_items(JaxTensor, lambda t: aliases.unwritable(t, refusal), result)
    if is_on_jax(result):
        return aliases.view(tensor, geometry, result.jax())
    return [aliases.view(tensor, g, part.jax()) for g, part in zip(geometry, result, strict=True)]


def _retyped(op: Op, tensor: JaxTensor) -> JaxTensor:
    return aliases.derived(
        tensor,
        lambda array: torchax_hooks.lower(op, (wrap(array),), {}).jax(),
        lambda _, array: torchax_hooks.lower(_RETYPING[op], (wrap(array),), {}).jax(),
    )


def _restrided(op: Op, args: Args, kwargs: Kwargs) -> Any:
    link = aliases.link_of(args[0])
    with plain_torch():
        geometry = op(link.geometry.detach(), *args[1:], **kwargs)
        window = Window.of(geometry)
    return aliases.view(args[0], geometry, window.read(link.memory.array))


def _in_place(op: Op, args: Args, kwargs: Kwargs) -> None:
    name, tensor = aten_ops.name(op), args[0]
    arguments = aten_ops.bind(op, args, kwargs)
    if name in _RESHAPING:
        aliases.become(tensor, _restrided(op, args, kwargs))
    elif name in ("resize_", "resize_as_"):
        shape = args[1] if name == "resize_" else args[1].shape
        if tuple(shape) != tensor.shape:
            methods.set_data(tensor, wrap(jnp.resize(tensor.jax(), tuple(shape))))
    elif op is torch.ops.aten.set_.source_Tensor:
        methods.set_data(tensor, args[1])
    elif name == "copy_":
        writes.copy(tensor, writes.values_of(args[1]))
    elif name in ("index_put_", "_index_put_impl_"):
        index = tuple(slice(None) if i is None else array_of(i) for i in args[1])
        writes.put(tensor, index, array_of(args[2]), arguments["accumulate"])
    elif name in fills.NAMES:
        aliases.write(tensor, fills.draw(name, arguments))
    elif name in ("zero_", "fill_"):
        _fill(tensor, arguments.get("value", 0))
    else:
        writes.check(op, args, kwargs)
        writes.store(name, tensor, writes.compute(op, *writes.operands(tensor, (args, kwargs))))


def _fill(tensor: JaxTensor, value: Any) -> None:
    old = tensor.jax()
    if isinstance(value, torch.Tensor):
        writes.check_broadcast(tuple(value.shape), ())
        writes.copy(tensor, array_of(value))
    else:
        aliases.write(tensor, resharding.full_like(old, value, old.dtype))


def _op_with_out(op: Op, args: Args, kwargs: Kwargs) -> Any:
    outs = [kwargs[name] for name in aten_ops.outs(op)]
    inputs = {name: value for name, value in kwargs.items() if name not in aten_ops.outs(op)}
    _store_all(op, outs, writes.compute(op, *writes.operands(outs[0], (args, inputs))))
    return outs[0] if len(outs) == 1 else tuple(outs)


def run_function_with_out(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    outs: list[Any] = aten_ops.tensors_in(kwargs["out"])
    inputs = {name: value for name, value in kwargs.items() if name not in ("out", "requires_grad")}
    if aten_ops.tensors_in((args, inputs)):
        args, inputs = writes.operands(outs[0], (args, inputs))
        with torchax_state.environment():
            results = func(*args, **inputs)
    else:  # a constructor, such as eye or randn
        with plain_torch():
            results = func(*args, **inputs | {"dtype": outs[0].dtype, "device": "cpu"})
    _store_all(func, outs, results)
    return kwargs["out"] if len(outs) == 1 else type(results)(outs)


def _store_all(func: Any, outs: Sequence[Any], results: Any) -> None:
    for out, result in zip(outs, aten_ops.tensors_in(results), strict=True):
        writes.store(func.__name__, out, result, resizable=True)
