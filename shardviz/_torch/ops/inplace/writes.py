"""Indexing and writes. A write is checked as torch would, computed out of place, and stored."""

import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import JaxTensor, is_on_jax, wrap
from shardviz._core.types import Shape
from shardviz._sharding.arrays import Array
from shardviz._sharding.torch_conversion import array_of
from shardviz._torch.compat import aten_ops, torchax_hooks, torchax_state
from shardviz._torch.compat.aten_ops import Args, Arguments, Kwargs, Op
from shardviz._torch.compat.torchax_hooks import LeftToTorch
from shardviz._torch.ops import checks
from shardviz._torch.ops.inplace import aliases, resharding


def values_of(source: object) -> Array:
    """A tensor, array or number as a JAX or NumPy array."""
    if isinstance(source, torch.Tensor):
        return array_of(source)
    return source if isinstance(source, jax.Array) else np.asarray(source)


def check_broadcast(source: Shape, shape: Shape) -> None:
    pairs = zip(reversed(source), reversed(shape), strict=False)
    if len(source) > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
        raise RuntimeError(
            f"Can't write values of shape {source} to a tensor of shape {shape}: they don't "
            "broadcast to it. Reshape them, or write to a slice."
        )


def copy(tensor: JaxTensor, values: Array) -> None:
    """Broadcasts and casts a JAX or NumPy array into a tensor."""
    old = tensor.jax()
    check_broadcast(values.shape, old.shape)
    if not isinstance(values, jax.Array):
        values = np.broadcast_to(values.astype(old.dtype, copy=False), old.shape)
    elif values.shape == old.shape:
        # A buffer of its own, so that donating one of the two doesn't delete the other.
        values = jnp.array(resharding.laid_out_as(values, old), old.dtype)
    else:
        near = resharding.on_auto_axes(old)
        values = resharding.on_devices_of(values.astype(old.dtype), near)
        values = jnp.broadcast_to(values, old.shape)
    aliases.write(tensor, values)


def check(op: Op, args: Args, kwargs: Kwargs) -> None:
    """Raises where torch would, by running an in-place op on meta tensors."""
    destination = args[0]

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        # Without x64, JAX's int32 stands for int64. torchax also promotes floats more than torch.
        dtype = torch.int64 if tensor.dtype == torch.int32 else tensor.dtype
        if dtype.is_floating_point and destination.dtype.is_floating_point:
            dtype = destination.dtype
        return torch.empty(tensor.shape, dtype=dtype, device="meta")

    with plain_torch():
        meta_args, meta_kwargs = aten_ops.map_items(torch.Tensor, stand_in, (args, kwargs))
        try:
            op(*meta_args, **meta_kwargs)
        except NotImplementedError:
            pass  # The result's shape and dtype are checked in any case.
        except (RuntimeError, ValueError, AssertionError) as error:
            name = aten_ops.name(op)
            raise RuntimeError(f"{name} on {aliases.describe(destination)}: {error}") from None
    _check_source(op, aten_ops.bind(op, args, kwargs))


def _check_source(op: Op, arguments: Arguments) -> None:
    """What meta tensors let pass, and JAX would broadcast without a word."""
    tensor = arguments["self"]
    if not ({"index", "dim", "source"} <= arguments.keys() and tensor.ndim):
        return
    wanted = list(tensor.shape)
    wanted[arguments["dim"]] = array_of(arguments["index"]).size
    if list(arguments["source"].shape) != wanted:
        where = f"{aten_ops.name(op)} on {aliases.describe(tensor)}"
        raise RuntimeError(f"{where}: the source must have the shape {tuple(wanted)}.")


def operands(destination: JaxTensor, arguments: Any) -> Any:
    """The arguments, with every tensor on the destination's devices."""
    near = resharding.on_auto_axes(destination.jax())

    def bring(tensor: torch.Tensor) -> torch.Tensor:
        if not is_on_jax(tensor) and not tensor.ndim:
            return tensor  # a scalar, which takes no part in type promotion
        return wrap(resharding.on_devices_of(resharding.on_auto_axes(array_of(tensor)), near))

    return aten_ops.map_items(torch.Tensor, bring, arguments)


def compute(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """What an in-place or out= aten op would write."""
    twin = aten_ops.functional(op)
    if twin is not None:
        try:
            return torchax_hooks.lower(twin, args, kwargs)
        except LeftToTorch:
            decomposition = aten_ops.decomposition(twin)
        if decomposition is not None:
            with torchax_state.environment():
                return decomposition(*args, **kwargs)
    if op is torch.ops.aten.embedding_renorm_.default:  # torchax's returns what it would write
        return torchax_hooks.lower(op, (wrap(args[0].jax()), *args[1:]), kwargs)
    raise NotImplementedError(
        f"torchax can't compute {op}. Compute the values another way, and copy_ them in."
    )


def store(name: str, tensor: JaxTensor, result: torch.Tensor, resizable: bool = False) -> None:
    """Makes `result` the values of `tensor`. An out= tensor is `resizable` if it is empty."""
    old, values = tensor.jax(), array_of(result)
    with plain_torch():
        castable = torch.can_cast(result.dtype, tensor.dtype)
    if not castable:
        raise RuntimeError(
            f"{name} on {aliases.describe(tensor)}: the result type {result.dtype} can't be cast "
            "to it. Use the op that returns a new tensor."
        )
    values = values.astype(old.dtype)
    if values.shape == old.shape:
        aliases.write(tensor, values)
    elif resizable and not old.size:
        aliases.become(tensor, wrap(resharding.laid_out_as(values, old)))
    else:
        raise RuntimeError(
            f"{name} on {aliases.describe(tensor)}: the result has the shape {values.shape}. Use "
            "the op that returns a new tensor."
        )


def get(tensor: JaxTensor, index: Any) -> JaxTensor:
    basic, advanced = _split(index)
    link = aliases.link_of(tensor)
    with plain_torch():
        geometry = link.geometry[basic]
    array = tensor.jax()[basic]
    if advanced is None:
        return aliases.view(tensor, geometry, array)
    checks.require_valid_index("tensor[index]", advanced, array.shape)
    if all(entry.shape == () and entry.dtype != np.bool_ for entry in _arrays_in(advanced)):
        return aliases.picked(aliases.view(tensor, geometry, array), advanced)
    return wrap(array[_on_devices_of(advanced, array)])


def assign(tensor: JaxTensor, index: Any, value: Any) -> None:
    basic, advanced = _split(index)
    target = get(tensor, basic)
    values = values_of(value)
    while values.ndim and values.shape[0] == 1:  # torch drops these before it broadcasts
        values = values.reshape(values.shape[1:])
    if advanced is None:
        copy(target, values)
    else:
        put(target, advanced, values)


def put(tensor: JaxTensor, index: tuple[Any, ...], values: Array, accumulate: bool = False) -> None:
    old = resharding.on_auto_axes(tensor.jax())
    checks.require_valid_index("tensor[index] = value", index, old.shape)
    if not resharding.is_traced(*index):
        on_host = tuple(np.asarray(i) if hasattr(i, "shape") else i for i in index)
        check_broadcast(values.shape, np.broadcast_to(False, old.shape)[on_host].shape)
    index, values = (
        _on_devices_of(index, old),
        resharding.on_devices_of(values.astype(old.dtype), old),
    )
    mask = index[0]
    if len(index) == 1 and getattr(mask, "dtype", None) == np.bool_ and _fills(mask, values, old):
        # This form has a static shape, so it also works on a traced mask.
        mask = mask.reshape(mask.shape + (1,) * (old.ndim - mask.ndim))
        new = jnp.where(mask, old + values if accumulate else values, old)
    else:
        new = old.at[index].add(values) if accumulate else old.at[index].set(values)
    aliases.write(tensor, new)


def _arrays_in(index: Iterable[Any]) -> list[Array]:
    return [entry for entry in index if hasattr(entry, "shape")]


def _fills(mask: Array, values: Array, old: jax.Array) -> bool:
    return mask.shape == old.shape[: mask.ndim] and values.ndim <= old.ndim - mask.ndim


def _on_devices_of(index: tuple[Any, ...], array: jax.Array) -> tuple[Any, ...]:
    return tuple(resharding.on_devices_of(i, array) if hasattr(i, "sharding") else i for i in index)


def _split(index: Any) -> tuple[tuple[Any, ...], tuple[Any, ...] | None]:
    """The index of a view, and what is left to gather from that view, in the order torch uses."""
    if isinstance(index, list) and not all(isinstance(i, int | np.integer) for i in index):
        index = tuple(index)
    entries = [_entry(entry) for entry in (index if isinstance(index, tuple) else (index,))]
    if not _arrays_in(entries):
        return tuple(entries), None
    basic: list[Any] = []
    advanced: list[Any] = []
    for entry in entries:
        if hasattr(entry, "shape"):
            basic += [slice(None)] * (entry.ndim if entry.dtype == np.bool_ else 1)
            advanced.append(entry)
        else:
            basic.append(entry)
            advanced += [] if isinstance(entry, int) else [... if entry is ... else slice(None)]
    return tuple(basic), tuple(advanced)


def _entry(entry: Any) -> Any:
    if isinstance(entry, slice):
        bounds = (entry.start, entry.stop, entry.step)
        return slice(*(None if bound is None else operator.index(bound) for bound in bounds))
    if isinstance(entry, torch.Tensor):
        entry = array_of(entry)
        if entry.dtype == np.uint8:  # torch's old kind of mask
            entry = entry != 0
    elif isinstance(entry, list | tuple | range | bool):
        entry = np.asarray(entry, int if entry in ([], (), range(0)) else None)
    if getattr(entry, "shape", None) == () and entry.dtype != np.bool_:
        return entry if resharding.is_traced(entry) else operator.index(entry)
    return entry
