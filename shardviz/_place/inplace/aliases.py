"""Shared memory for torchax tensors, whose arrays are immutable.

Tensors that torch would keep in one storage are linked to one Memory. A write replaces the Memory's
array, and every other linked tensor takes its part again when it is next read.
"""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.utils.weak import WeakIdKeyDictionary

from shardviz._compat import torchax_hooks
from shardviz._compat.torch_internals import is_torchax_view, plain_torch, storage_id
from shardviz._place.inplace import layouts
from shardviz._place.inplace.windows import Window
from shardviz._place.torch_tensors import is_on_jax


@dataclass
class Memory:
    array: Any
    version: int = 0
    refusal: str = ""
    """Why it can't be written, if it is a copy of what torch would have shared."""


@dataclass
class Link:
    memory: Memory
    geometry: torch.Tensor
    """A meta tensor with the sizes, strides and offset that torch would give."""
    version: int = 0
    detached: bool = False

    @property
    def window(self) -> Window:
        with plain_torch():
            geometry = self.geometry
            return Window(tuple(geometry.shape), geometry.stride(), int(geometry.storage_offset()))


_links: Any = WeakIdKeyDictionary()


def link_of(tensor: Any) -> Link:
    if is_torchax_view(tensor):
        parent, index = torchax_hooks.sliced_from(tensor)
        outer = link_of(parent)
        with plain_torch():
            return _derived(outer, outer.geometry[index], tensor.jax())
    if tensor not in _links:
        _links[tensor] = _link_to_base(tensor) or _own_link(tensor.jax(), tensor.dtype)
    refresh(tensor)
    return _links[tensor]


def _own_link(array: Any, dtype: torch.dtype, refusal: str = "") -> Link:
    with plain_torch(), torch.inference_mode(False):
        geometry = torch.empty(array.shape, dtype=dtype, device="meta")
    return Link(Memory(array, refusal=refusal), geometry)


def _link_to_base(tensor: Any) -> Link | None:
    """Links a view from before the block, provided it still shows what its base holds."""
    base, take_view = torchax_hooks.viewed_from(tensor)
    if not is_on_jax(base) or layouts.is_traced(tensor.jax(), base.jax()):
        return None
    outer, array = link_of(base), tensor.jax()
    try:
        with plain_torch():
            link = _derived(outer, take_view(outer.geometry), array)
    except RuntimeError:  # torchax allows views that torch doesn't
        return None
    with jax.ensure_compile_time_eval():
        part = link.window.read(layouts.on_auto_axes(link.memory.array))
        same = jnp.array_equal(part, layouts.beside(array, part), equal_nan=True)
    return link if same else None


def _derived(outer: Link, geometry: torch.Tensor, array: Any) -> Link:
    if storage_id(geometry) != storage_id(outer.geometry):
        return _own_link(array, geometry.dtype)
    if geometry.dtype != outer.geometry.dtype or geometry.is_conj():
        return _own_link(array, geometry.dtype, "it shows another tensor's bits as another type")
    return replace(outer, geometry=geometry, version=outer.memory.version)


def view(tensor: Any, geometry: torch.Tensor, array: Any, detached: bool = False) -> Any:
    """A tensor of `array`, linked to `tensor` if `geometry` is a view of that one's."""
    outer = link_of(tensor)
    with plain_torch():
        link = _derived(outer, geometry, array)
    link.detached |= detached
    alias = torchax_hooks.wrap_view(tensor, array, link.geometry)
    _links[alias] = link
    return alias


def unwritable(tensor: Any, refusal: str) -> Any:
    _links[tensor] = _own_link(tensor.jax(), tensor.dtype, refusal)
    return tensor


def become(tensor: Any, other: Any) -> None:
    """Makes `tensor` one more name for what `other` shows."""
    link = replace(link_of(other), detached=False)
    torchax_hooks.restate(tensor, other.jax(), link.geometry)
    _links[tensor] = link


def refresh(tensor: Any) -> None:
    link = _links.get(tensor)
    if link and link.version != link.memory.version:
        array = link.window.read(layouts.on_auto_axes(link.memory.array))
        array = layouts.like(array, torchax_hooks.stored(tensor))
        torchax_hooks.store(tensor, jax.lax.stop_gradient(array) if link.detached else array)
        link.version = link.memory.version


def write(tensor: Any, values: Any) -> None:
    """Gives a tensor, and all that share its memory, values of its own shape and dtype."""
    link = link_of(tensor)
    memory, window = link.memory, link.window
    refusal = memory.refusal or (window.repeats_elements and "its elements share memory")
    if refusal:
        raise RuntimeError(
            f"Can't write to {describe(tensor)}: {refusal}. Write to the tensor that it came "
            "from, or to a clone()."
        )
    if 0 in window.shape:
        return
    values = layouts.like(values, tensor.jax())
    whole = layouts.on_auto_axes(memory.array)
    part = layouts.on_auto_axes(values)
    whole = layouts.like(window.write(whole, layouts.beside(part, whole)), memory.array)
    if link.detached and layouts.is_traced(memory.array):
        whole = _unseen_by_grad(memory.array, whole)
    memory.array = whole
    link.version = memory.version = memory.version + 1
    if not is_torchax_view(tensor):
        torchax_hooks.store(tensor, values)


@jax.custom_jvp
def _unseen_by_grad(old: Any, new: Any) -> Any:
    """As in torch, a write through `detach()` or `.data` leaves the base's gradient alone."""
    return new


_unseen_by_grad.defjvp(lambda values, tangents: (values[1], tangents[0]))


def describe(tensor: Any) -> str:
    return f"a {str(tensor.dtype).removeprefix('torch.')} tensor of shape {tuple(tensor.shape)}"


def unlink(tensor: Any) -> None:
    _links.pop(tensor, None)


def unlink_all() -> None:
    """Leaves every alias up to date, and as independent as torchax's own are."""
    try:
        for tensor in list(_links):
            # Its memory may belong to a finished trace, or have been donated.
            with contextlib.suppress(jax.errors.UnexpectedTracerError, RuntimeError):
                refresh(tensor)
    finally:
        _links.clear()
