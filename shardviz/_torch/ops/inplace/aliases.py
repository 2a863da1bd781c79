"""Shared memory for torchax tensors, whose arrays are immutable.

Tensors that torch would keep in one storage are linked to one Memory. A write replaces the Memory's
array, and every other linked tensor takes its part again when it is next read.
"""

import contextlib
import weakref
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from shardviz._compat import jax_internals, torchax_tensors
from shardviz._compat.torch_internals import storage_id
from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import (
    JaxTensor,
    is_on_jax,
    is_torchax_tensor,
    is_torchax_view,
    set_array,
    wrap,
)
from shardviz._sharding.arrays import Array
from shardviz._torch.compat import jax_precision, torchax_hooks
from shardviz._torch.ops import no_grad
from shardviz._torch.ops.inplace import resharding
from shardviz._torch.ops.windows import Window


@dataclass
class Memory:
    array: jax.Array
    version: int = 0
    refusal: str = ""
    """Why it can't be written, if it is a copy of what torch would have shared."""
    written_under: object = None
    """The transform that `array` belongs to, and so must all that is cut from it."""
    mirrors: list["_Mirror"] = field(default_factory=list)
    watchers: list[weakref.WeakMethod[Callable[[], None]]] = field(default_factory=list)
    """Each is called after every write, for as long as its object lives."""

    def assign(self, array: jax.Array) -> None:
        self.array, self.version = array, self.version + 1
        self.written_under = jax_internals.current_trace()
        for mirror in self.mirrors:
            mirror.close()
        self.mirrors.clear()
        for watcher in self.watchers:
            if tell := watcher():
                tell()


@dataclass
class _DerivedMemory:
    """A view that no strides describe, such as one at a traced offset or of another dtype."""

    tensor: JaxTensor
    read: Callable[[jax.Array], jax.Array]
    write_back: Callable[[jax.Array, jax.Array], jax.Array]
    """Makes the tensor's new array from its old one and the view's new one."""
    refusal: str = ""
    mirrors: list["_Mirror"] = field(default_factory=list)

    @property
    def array(self) -> jax.Array:
        return self.read(self.tensor.jax())

    @property
    def version(self) -> int:
        return link_of(self.tensor).memory.version

    @property
    def written_under(self) -> object:
        return link_of(self.tensor).memory.written_under

    def assign(self, array: jax.Array) -> None:
        write(self.tensor, self.write_back(self.tensor.jax(), array))


@dataclass
class _Mirror:
    """A NumPy array whose writes reach a window of the memory, until that is written otherwise."""

    window: Window
    buffer: bytearray
    given: Callable[[], Any]
    """A weak reference to the array over that buffer, which its own views keep alive."""
    checksum: int

    def close(self) -> None:
        if (given := self.given()) is not None:
            given.flags.writeable = False


@dataclass
class Link:
    memory: Memory | _DerivedMemory
    geometry: torch.Tensor
    """A meta tensor with the sizes, strides and offset that torch would give."""
    version: int = 0
    detached: bool = False
    """True if gradients don't pass through it, as with `detach()` and `.data`."""
    is_view: bool = True

    @property
    def window(self) -> Window:
        with plain_torch():
            return Window.of(self.geometry)


class _Links:
    """A tensor that is used outside the runtime keeps its own link, and the others' end with it."""

    def __init__(self) -> None:
        self.passing: Any = WeakIdKeyDictionary()

    def _place(self, tensor: Any) -> tuple[Any, object]:
        lasts = getattr(type(tensor), "keeps_aliases", False)
        return (vars(tensor), torchax_tensors.LINK) if lasts else (self.passing, tensor)

    def get(self, tensor: object) -> Link | None:
        holder, key = self._place(tensor)
        return holder.get(key)

    def pop(self, tensor: object) -> Link | None:
        holder, key = self._place(tensor)
        return holder.pop(key, None)

    def __contains__(self, tensor: object) -> bool:
        return self.get(tensor) is not None

    def __getitem__(self, tensor: object) -> Link:
        holder, key = self._place(tensor)
        return holder[key]

    def __setitem__(self, tensor: object, link: Link) -> None:
        holder, key = self._place(tensor)
        holder[key] = link


_links = _Links()


def link_of(tensor: JaxTensor) -> Link:
    if is_torchax_view(tensor):
        parent, index = torchax_tensors.sliced_from(tensor)
        outer = link_of(parent)
        with plain_torch():
            return _derived(outer, outer.geometry[index], tensor.jax())
    if tensor not in _links:
        _links[tensor] = _link_to_base(tensor) or _own_link(tensor.jax(), tensor.dtype)
    refresh(tensor)
    return _links[tensor]


def _own_link(array: jax.Array, dtype: torch.dtype, refusal: str = "") -> Link:
    with plain_torch(), torch.inference_mode(False):
        geometry = torch.empty(array.shape, dtype=dtype, device="meta")
    return Link(Memory(array, refusal=refusal), geometry, is_view=False)


def _link_to_base(tensor: JaxTensor) -> Link | None:
    """Links a view from before the block, provided it still shows what its base holds."""
    base, take_view = torchax_tensors.viewed_from(tensor)
    if not is_on_jax(base) or resharding.is_traced(tensor.jax(), base.jax()):
        return None
    outer, array = link_of(base), tensor.jax()
    try:
        with plain_torch():
            link = _derived(outer, take_view(outer.geometry), array)
    except RuntimeError:  # torchax allows views that torch doesn't
        return None
    with jax.ensure_compile_time_eval():
        part = link.window.read(resharding.on_auto_axes(link.memory.array))
        same = jnp.array_equal(part, resharding.on_devices_of(array, part), equal_nan=True)
    return link if same else None


def _derived(outer: Link, geometry: torch.Tensor, array: jax.Array) -> Link:
    if storage_id(geometry) != storage_id(outer.geometry):
        return _own_link(array, geometry.dtype)
    if geometry.dtype != outer.geometry.dtype or geometry.is_conj():
        return _own_link(array, geometry.dtype, "it shows another tensor's bits as another type")
    return replace(outer, geometry=geometry, version=outer.memory.version, is_view=True)


def view(
    tensor: JaxTensor, geometry: torch.Tensor, array: jax.Array, detached: bool = False
) -> JaxTensor:
    """A tensor of `array`, linked to `tensor` if `geometry` is a view of that one's."""
    outer = link_of(tensor)
    with plain_torch():
        link = _derived(outer, geometry, array)
    link.detached |= detached
    alias = torchax_tensors.wrap_strided(array, link.geometry, tensor)
    _links[alias] = link
    return alias


def derived(
    tensor: JaxTensor,
    read: Callable[[jax.Array], jax.Array],
    write_back: Callable[[jax.Array, jax.Array], jax.Array],
) -> JaxTensor:
    """A tensor of what `read` takes from this one, to which it stays linked."""
    memory = _DerivedMemory(tensor, read, write_back)
    alias = wrap(memory.array)
    _links[alias] = Link(memory, _own_link(alias.jax(), alias.dtype).geometry, memory.version)
    return alias


def picked(tensor: JaxTensor, index: tuple[Any, ...]) -> JaxTensor:
    """`tensor[index]`, linked to `tensor`, for an index of slices and traced integers."""
    return derived(tensor, lambda array: array[index], lambda old, new: old.at[index].set(new))


def with_strides_of(operand: object, result: JaxTensor) -> JaxTensor:
    """torch lays out an elementwise result in the order of its operand, and later views tell."""
    link = _links.get(operand) if is_torchax_tensor(operand) else None
    if link is None:
        return result
    with plain_torch():
        if link.geometry.is_contiguous():
            return result
        geometry = torch.empty_like(link.geometry, dtype=result.dtype)
        order = sorted(range(geometry.ndim), key=lambda dim: -geometry.stride()[dim])
        if geometry.is_contiguous():
            return result
    result = wrap(no_grad.stopped(result.jax()))
    back = [order.index(dim) for dim in range(len(order))]
    memory = _DerivedMemory(result, lambda a: a.transpose(order), lambda _, a: a.transpose(back))
    strided = torchax_tensors.wrap_strided(result.jax(), geometry, result)
    _links[strided] = Link(memory, geometry, is_view=False)
    return strided


def unwritable(tensor: JaxTensor, refusal: str) -> JaxTensor:
    _links[tensor] = _own_link(tensor.jax(), tensor.dtype, refusal)
    return tensor


def become(tensor: JaxTensor, other: JaxTensor) -> None:
    """Makes `tensor` one more name for what `other` shows."""
    link = replace(link_of(other), detached=False)
    torchax_tensors.restate(tensor, other.jax(), link.geometry)
    _links[tensor] = link


def refresh(tensor: JaxTensor) -> None:
    link = _links.get(tensor)
    if link and link.memory.mirrors:
        _take_numpys_writes(link.memory)
    if link and link.version != link.memory.version:
        precision = jax_precision.keeping([torchax_tensors.stored(tensor)])
        with jax_internals.under_trace(link.memory.written_under), precision:
            array = link.window.read(resharding.on_auto_axes(link.memory.array))
            array = resharding.laid_out_as(array, torchax_tensors.stored(tensor))
            torchax_tensors.store(tensor, jax.lax.stop_gradient(array) if link.detached else array)
        link.version = link.memory.version


def mirrored(tensor: JaxTensor, values: np.ndarray) -> np.ndarray:
    """`values`, a copy of the tensor's, as an array whose writes the tensor's next read takes."""
    link = link_of(tensor)
    buffer = bytearray(values.reshape(-1).view(np.uint8).data)
    given: np.ndarray = np.ndarray(values.shape, values.dtype, buffer)
    if link.memory.refusal or link.window.repeats_elements:
        given.flags.writeable = False
    else:
        mirror = _Mirror(link.window, buffer, weakref.ref(given), zlib.crc32(buffer))
        link.memory.mirrors.append(mirror)
    return given


def _take_numpys_writes(memory: Any) -> None:
    mirrors, memory.mirrors = memory.mirrors, []
    for mirror in mirrors:
        if (checksum := zlib.crc32(mirror.buffer)) != mirror.checksum:
            mirror.checksum, whole = checksum, memory.array
            values = np.ndarray(mirror.window.shape, whole.dtype, mirror.buffer).copy()
            with jax.core.eval_context(), jax_precision.keeping([whole]):
                new = mirror.window.write(whole, jnp.asarray(values))
                memory.assign(resharding.laid_out_as(new, whole))
    memory.mirrors = [mirror for mirror in mirrors if mirror.given() is not None]


def have_one_storage(a: JaxTensor, b: JaxTensor) -> bool:
    """Whether each is a window on the same memory."""
    return link_of(a).memory is link_of(b).memory


def is_view_of(tensor: JaxTensor, source: JaxTensor) -> bool:
    """Whether the tensor is a view of `source`, in any dtype."""
    if tensor is source or not is_view(tensor):
        return False
    memory = _links[tensor].memory
    is_derived = isinstance(memory, _DerivedMemory) and memory.tensor is source
    return is_derived or have_one_storage(tensor, source)


def require_writable(tensor: JaxTensor) -> None:
    link = link_of(tensor)
    refusal = link.memory.refusal or (
        "its elements share memory" if link.window.repeats_elements else ""
    )
    if refusal:
        raise RuntimeError(
            f"Can't write to {describe(tensor)}: {refusal}. Write to the tensor that it came "
            "from, or to a clone()."
        )


def write(tensor: JaxTensor, values: Array) -> None:
    """Gives a tensor, and all that share its memory, values of its own shape and dtype."""
    require_writable(tensor)
    link = link_of(tensor)
    memory, window = link.memory, link.window
    if 0 in window.shape:
        return
    values = resharding.laid_out_as(values, tensor.jax())
    if no_grad.is_active():
        values = unseen_by_grad(tensor.jax(), values)
    whole = resharding.on_auto_axes(memory.array)
    part = resharding.on_auto_axes(values)
    whole = resharding.laid_out_as(
        window.write(whole, resharding.on_devices_of(part, whole)), memory.array
    )
    if link.detached:
        whole = unseen_by_grad(memory.array, whole)
    memory.assign(whole)
    link.version = memory.version
    if not is_torchax_view(tensor):
        torchax_tensors.store(tensor, values)


def overwrite(tensor: JaxTensor, array: jax.Array) -> None:
    """Like `write`, and also outside the runtime, where a tensor has no aliases to update."""
    is_view = is_torchax_view(tensor)
    if torchax_hooks.is_hooked() and (is_view or tensor in _links) and array.shape == tensor.shape:
        write(tensor, array)
    else:
        set_array(tensor, array if is_view else resharding.laid_out_as(array, tensor.jax()))


def stop_gradient(tensor: torch.Tensor) -> None:
    """Cuts a new tensor off from what it was computed from. An alias stays linked."""
    if is_torchax_tensor(tensor):
        torchax_tensors.store(tensor, no_grad.stopped(tensor.jax()))
        if tensor in _links and _links[tensor].is_view:
            _links[tensor].detached = True


def unseen_by_grad(old: jax.Array, new: jax.Array) -> jax.Array:
    """As in torch, a write under `no_grad` or through `.data` leaves the gradient alone."""
    return _with_tangent_of(old, new) if resharding.is_traced(old, new) else new


@jax.custom_jvp
def _with_tangent_of(old: jax.Array, new: jax.Array) -> jax.Array:
    return new


_with_tangent_of.defjvp(lambda values, tangents: (values[1], tangents[0]))


def describe(tensor: JaxTensor) -> str:
    return f"a {str(tensor.dtype).removeprefix('torch.')} tensor of shape {tuple(tensor.shape)}"


@contextlib.contextmanager
def set_aside(tensors: list[JaxTensor]) -> Iterator[None]:
    """Within the block the tensors have no aliases, and what is written to them is then undone."""
    before = [(tensor, tensor.jax(), _links.pop(tensor)) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, array, link in before:
            torchax_tensors.store(tensor, array)
            _links.pop(tensor)
            if link:
                _links[tensor] = link


def make_lasting(tensor: JaxTensor, kind: type) -> None:
    """Gives a tensor a class that has `keeps_aliases`."""
    link, tensor.__class__ = _links.pop(tensor), kind
    if link:
        _links[tensor] = link


def known(tensor: JaxTensor) -> Link | None:
    """Its link, if it has ever had an alias."""
    return _links.get(tensor)


def is_view(tensor: JaxTensor) -> bool:
    return (link := _links.get(tensor)) is not None and link.is_view


def is_part(tensor: JaxTensor) -> bool:
    """Whether it is a view that shows less than its memory, or shows it in another order."""
    link = _links.get(tensor)
    return link is not None and not link.window.is_all_of(link.memory.array.size)


def rebind(tensor: JaxTensor, array: jax.Array) -> None:
    """Like `write`, for an array that is laid out rightly, while the old one may be deleted."""
    link = _links.get(tensor)
    if link and (link.is_view or not isinstance(link.memory, Memory)):
        write(tensor, array)
        return
    torchax_tensors.store(tensor, array)
    if link:
        link.memory.assign(array)
        link.version = link.memory.version


def unlink(tensor: JaxTensor) -> None:
    _links.pop(tensor)


def unlink_all() -> None:
    """Leaves every alias up to date, and as independent as torchax's own are."""
    try:
        for tensor in list(_links.passing):
            # Its memory may belong to a finished trace, or have been donated.
            with contextlib.suppress(jax.errors.UnexpectedTracerError, RuntimeError):
                refresh(tensor)
    finally:
        _links.passing.clear()
