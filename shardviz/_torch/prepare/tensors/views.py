"""Views among the tensors on a mesh, outside a compiled program, and their gradients.

The values follow by themselves, as aliases. Autograd knows of no views among tensors on the mesh,
so after a write, the base and its other views each get a new node.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch

from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import BASE, VIEWS, is_on_jax
from shardviz._torch.ops.inplace import aliases
from shardviz._torch.ops.windows import Window
from shardviz._torch.prepare.tensors import autograd_nodes


class TracedView(NamedTuple):
    """A result of a compiled call that shows the memory of an argument or of another result."""

    result: int
    owner: int
    """The owner's position among the arguments and then the results."""
    window: Window
    is_detached: bool

    def linked(self, result: Any, owner: Any) -> Any:
        """The result as such a view. The owner is contiguous, as it was in the trace."""
        shape, strides, offset = self.window
        if not is_on_jax(owner):
            return owner.detach().as_strided(shape, strides, owner.storage_offset() + offset)
        whole = aliases.link_of(owner).geometry
        with plain_torch():
            geometry = whole.as_strided(shape, strides, int(whole.storage_offset()) + offset)
        view = type(result).adopt(aliases.view(owner, geometry, result.jax()))
        if torch.is_grad_enabled() and not self.is_detached:
            join(view, owner)
        return view


def among(arguments: list[Any], results: list[Any]) -> list[TracedView]:
    """Those of a trace, given its tensors."""
    owners: dict[int, int] = {}
    tensors = [*arguments, *results]
    links = {n: link for n, t in enumerate(tensors) if is_on_jax(t) and (link := aliases.known(t))}
    for number, link in sorted(links.items(), key=lambda item: item[1].detached):
        memory = link.memory
        if isinstance(memory, aliases.Memory) and link.window.is_all_of(memory.array.size):
            owners.setdefault(id(memory), number)
    return [
        TracedView(number - len(arguments), owners[id(link.memory)], link.window, link.detached)
        for number, link in links.items()
        if number >= len(arguments) and owners.get(id(link.memory), number) != number
    ]


def join(view: Any, source: Any) -> None:
    """Notes that `view` shows the memory of `source`."""
    base = vars(view)[BASE] = vars(source).get(BASE, source)
    vars(base).setdefault(VIEWS, weakref.WeakValueDictionary())[id(view)] = view


def require_writable(tensor: Any) -> None:
    """Raises if autograd couldn't record a write to the tensor."""
    base = vars(tensor).get(BASE, tensor)
    if base.is_leaf and base.requires_grad:
        what = "a leaf Variable" if base is tensor else "a view of a leaf Variable"
        raise RuntimeError(f"{what} that requires grad is being used in an in-place operation.")
    aliases.require_writable(tensor)
    if not all(aliases.have_one_storage(view, base) for view in _views_of(base)):
        raise RuntimeError(
            f"Can't write to {aliases.describe(tensor)} while it shares its memory with a tensor "
            "of another dtype, and a gradient is needed. Write to a clone()."
        )


def after_write(tensor: Any) -> None:
    """Renews the nodes of the tensor's base and other views, once its own write is recorded."""
    base = vars(tensor).get(BASE, tensor)
    if not (views := _views_of(base)):
        return
    memory = aliases.link_of(base).memory.array
    shape, dtype, whole = memory.shape, memory.dtype, aliases.link_of(base).window

    def spread(values: jax.Array) -> jax.Array:
        return whole.write(jnp.zeros(shape, dtype), values)

    if tensor is not base:
        window = aliases.link_of(tensor).window
        _renew(base, tensor, lambda old, new: whole.read(window.write(spread(old), new)))
    for view in (view for view in views if view is not tensor):
        part = aliases.link_of(view).window
        _renew(view, base, lambda _, new, part=part: part.read(spread(new)))


def _views_of(base: Any) -> list[Any]:
    return list(vars(base).get(VIEWS, {}).values())


def _renew(tensor: Any, source: Any, linear: Callable[..., jax.Array]) -> None:
    """Records that the tensor is now a linear function of what it was and of `source`."""
    types = [(each.jax().shape, each.jax().dtype) for each in (tensor, source)]

    def pullback(grads: autograd_nodes.Gradients) -> Any:
        zeros = (jnp.zeros(*each) for each in types)
        return jax.vjp(linear, *zeros)[1](*autograd_nodes.cotangents(grads))

    with torch.enable_grad():
        autograd_nodes.record(type(tensor).of, [tensor], pullback, [tensor, source])
