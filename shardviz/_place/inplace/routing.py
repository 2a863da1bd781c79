"""Sends writes and views to their handlers, and every other call to torchax."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torchax.tensor import OperatorNotFound

from shardviz._compat import aten_schemas, torchax_hooks
from shardviz._compat.torch_internals import plain_torch
from shardviz._place.inplace import aliases, draws, indexing, layouts, methods, writes
from shardviz._place.inplace.windows import Window
from shardviz._place.torch_tensors import array_of, is_on_jax, jax_dtype

_RESHAPING = frozenset({"as_strided_", "squeeze_", "t_", "transpose_", "unsqueeze_"})
_FILLED_LIKE = {"empty_like": 0, "full_like": None, "ones_like": 1, "zeros_like": 0}


def dispatch(func: Any, args: Any, kwargs: Any) -> Any:
    if aten_schemas.is_aten(func):
        return _aten_op(func, args, kwargs)
    if func is torch.Tensor.__getitem__ and is_on_jax(args[0]):
        return indexing.get(*args)
    if any(map(is_on_jax, aten_schemas.leaves(kwargs.get("out")))):
        return _function_with_out(func, args, kwargs)
    if func is torch.asarray and args and isinstance(args[0], torch.UntypedStorage):
        with plain_torch():  # how safetensors reads; under any dispatch mode it fails
            return func(*args, **kwargs)
    if func is torch.Tensor.resize_ or aten_schemas.is_unresolved_write_or_view(func):
        raise OperatorNotFound  # torch then calls the aten op
    result = torchax_hooks.lower(func, args, kwargs)
    if func is torch.Tensor.to and kwargs.get("copy") and result is args[0]:
        return result.clone()
    return result


def _aten_op(op: Any, args: Any, kwargs: Any) -> Any:
    if aten_schemas.name(op).startswith("_foreach_"):
        with torchax_hooks.aten_ops_dispatched():
            return aten_schemas.run_one_by_one(op, args, kwargs)
    if aten_schemas.name(op) in _FILLED_LIKE and _stays_on_a_layout(args[0], kwargs):
        return _filled_like(op, args, kwargs)
    if op is torch.ops.aten.copy_.default and not is_on_jax(args[0]) and is_on_jax(args[1]):
        return _copy_to_host(args[0], args[1].jax())
    written = aten_schemas.written(op)
    if written:
        arguments = aten_schemas.by_name(op, args, kwargs)
        ours = any(map(is_on_jax, aten_schemas.leaves([arguments[name] for name in written])))
    else:
        ours = op.is_view and is_on_jax(args[0])
    if not ours:
        return torchax_hooks.lower(op, args, kwargs)
    if aten_schemas.is_composite(op):  # only under inference_mode does one get this far
        with torchax_hooks.aten_ops_dispatched():
            return aten_schemas.run_composite(op, args, kwargs)
    if not written:
        return _view(op, args, kwargs)
    if aten_schemas.outs(op):
        return _op_with_out(op, args, kwargs)
    if written != ("self",):  # such as batch norm, whose running statistics torchax handles
        return torchax_hooks.lower(op, args, kwargs)
    _in_place(op, args, kwargs)
    return args[0]


def _copy_to_host(tensor: torch.Tensor, array: Any) -> torch.Tensor:
    # torch reads no NumPy bfloat16 or float8, and float32 holds them exactly.
    narrow = array.dtype.itemsize < 4 and jnp.issubdtype(array.dtype, jnp.floating)
    with plain_torch():
        return tensor.copy_(torch.from_numpy(np.array(array, np.float32 if narrow else None)))


def _stays_on_a_layout(tensor: Any, kwargs: Any) -> bool:
    leaves_jax = str(kwargs.get("device")) == "cpu"
    return is_on_jax(tensor) and not leaves_jax and layouts.sharding_of(tensor.jax()) is not None


def _filled_like(op: Any, args: Any, kwargs: Any) -> Any:
    """torchax makes these on one device, where an optimizer's state would then be kept."""
    tensor, value = args[0], args[1] if len(args) > 1 else _FILLED_LIKE[aten_schemas.name(op)]
    dtype = jax.dtypes.canonicalize_dtype(jax_dtype(kwargs.get("dtype") or tensor.dtype))
    return torchax_hooks.wrap(layouts.full_like(tensor.jax(), value, dtype))


def _view(op: Any, args: Any, kwargs: Any) -> Any:
    tensor, link = args[0], aliases.link_of(args[0])
    if op is torch.ops.aten.as_strided.default:
        return _restrided(op, args, kwargs)
    result = torchax_hooks.lower(op, args, kwargs)
    try:
        with plain_torch():
            geometry = op(link.geometry, *args[1:], **kwargs)
    except RuntimeError:
        # torch's ops pass strides on and torchax's don't, so torch may well allow this view.
        refusal = "it is a view that the strides of its base don't allow"
        return aten_schemas.map_only(torch.Tensor, lambda t: aliases.unwritable(t, refusal), result)
    if isinstance(result, torch.Tensor):
        return aliases.view(tensor, geometry, array_of(result))
    return [aliases.view(tensor, g, part.jax()) for g, part in zip(geometry, result, strict=True)]


def _restrided(op: Any, args: Any, kwargs: Any) -> Any:
    link = aliases.link_of(args[0])
    with plain_torch():
        geometry = op(link.geometry.detach(), *args[1:], **kwargs)
        window = Window(tuple(geometry.shape), geometry.stride(), geometry.storage_offset())
    return aliases.view(args[0], geometry, window.read(link.memory.array))


def _in_place(op: Any, args: Any, kwargs: Any) -> None:
    name, tensor = aten_schemas.name(op), args[0]
    arguments = aten_schemas.by_name(op, args, kwargs)
    if name in _RESHAPING:
        aliases.become(tensor, _restrided(op, args, kwargs))
    elif name in ("resize_", "resize_as_"):
        shape = args[1] if name == "resize_" else args[1].shape
        if tuple(shape) != tensor.shape:
            methods.set_data(tensor, torchax_hooks.wrap(jnp.resize(tensor.jax(), tuple(shape))))
    elif op is torch.ops.aten.set_.source_Tensor:
        methods.set_data(tensor, args[1])
    elif name == "copy_":
        writes.copy(tensor, writes.values_of(args[1]))
    elif name in ("index_put_", "_index_put_impl_"):
        index = tuple(slice(None) if i is None else array_of(i) for i in args[1])
        indexing.put(tensor, index, array_of(args[2]), arguments["accumulate"])
    elif name in draws.NAMES:
        aliases.write(tensor, draws.draw(name, arguments))
    elif name in ("zero_", "fill_"):
        _fill(tensor, arguments.get("value", 0))
    else:
        writes.check(op, args, kwargs)
        writes.store(name, tensor, writes.compute(op, *writes.operands(tensor, (args, kwargs))))


def _fill(tensor: Any, value: Any) -> None:
    old = tensor.jax()
    if isinstance(value, torch.Tensor):
        writes.check_broadcast(tuple(value.shape), ())
        writes.copy(tensor, array_of(value))
    else:
        aliases.write(tensor, layouts.full_like(old, value, old.dtype))


def _op_with_out(op: Any, args: Any, kwargs: Any) -> Any:
    outs = [kwargs[name] for name in aten_schemas.outs(op)]
    inputs = {name: value for name, value in kwargs.items() if name not in aten_schemas.outs(op)}
    _store_all(op, outs, writes.compute(op, *writes.operands(outs[0], (args, inputs))))
    return outs[0] if len(outs) == 1 else tuple(outs)


def _function_with_out(func: Any, args: Any, kwargs: Any) -> Any:
    outs = aten_schemas.leaves(kwargs["out"])
    inputs = {name: value for name, value in kwargs.items() if name not in ("out", "requires_grad")}
    if any(isinstance(leaf, torch.Tensor) for leaf in aten_schemas.leaves((args, inputs))):
        args, inputs = writes.operands(outs[0], (args, inputs))
        with torchax_hooks.environment():
            results = func(*args, **inputs)
    else:  # a constructor, such as eye or randn
        with plain_torch():
            results = func(*args, **inputs | {"dtype": outs[0].dtype, "device": "cpu"})
    _store_all(func, outs, results)
    return kwargs["out"] if len(outs) == 1 else type(results)(outs)


def _store_all(func: Any, outs: list[Any], results: Any) -> None:
    for out, result in zip(outs, aten_schemas.leaves(results), strict=True):
        writes.store(func.__name__, out, result, resizable=True)
