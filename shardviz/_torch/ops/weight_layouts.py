"""The shardings of a module's weights, for lowerings that need them while those are traced."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType

import jax
import torch
from jax.sharding import NamedSharding

from shardviz._compat.torchax_tensors import is_torchax_tensor
from shardviz._models.members import Member

_known: ContextVar[Mapping[tuple[int, str], NamedSharding]] = ContextVar(
    "weight layouts", default=MappingProxyType({})
)


def sharding_of_stack(tensor: object) -> NamedSharding | None:
    """The sharding of a stack of matrices, which a traced one doesn't tell by itself."""
    array = tensor.jax() if is_torchax_tensor(tensor) else None
    if array is None or array.ndim != 3 or isinstance(array, jax.core.Tracer):
        return None
    return array.sharding if isinstance(array.sharding, NamedSharding) else None


@contextlib.contextmanager
def assumed(layouts: Iterable[tuple[Member, object]]) -> Iterator[None]:
    """Takes each of a module's tensors to have this sharding, unless an outer block has said."""
    own = {
        (id(slot.holder), slot.key): sharding
        for member, sharding in layouts
        if isinstance(sharding, NamedSharding)
        for slot in member.slots
    }
    token = _known.set({**own, **_known.get()})
    try:
        yield
    finally:
        _known.reset(token)


def of_parameter(module: torch.nn.Module, name: str) -> NamedSharding | None:
    """A guess, since a caller may pass weights with other shardings. It affects only speed."""
    holders = (id(part) for part in vars(module).values() if isinstance(part, dict))
    known = _known.get()
    return next((known[holder, name] for holder in holders if (holder, name) in known), None)
