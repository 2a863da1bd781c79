"""Replaces a value in the module that holds it."""

from collections.abc import Iterable
from typing import Any

from shardviz._compat import flax_internals
from shardviz._models.members import Slot


def put(slots: Iterable[Slot], value: object) -> None:
    for slot in slots:
        if isinstance(slot.holder, tuple):
            items = list(_latest_holder(slot))
            items[slot.key] = value
            put(slot.outer, getattr(slot.holder, "_make", type(slot.holder))(items))
        elif isinstance(slot.holder, list | dict):
            slot.holder[slot.key] = value
        else:
            flax_internals.set_nnx_value(slot.holder, value)


def _latest_holder(slot: Slot) -> Any:
    """A tuple is replaced whole, so an earlier `put` may have left a new one in its place."""
    if not isinstance(slot.holder, tuple):
        return slot.holder
    outer = slot.outer[0]
    try:
        holder = _latest_holder(outer)
        is_variable = flax_internals.is_nnx_variable(holder)
        latest = flax_internals.nnx_value(holder) if is_variable else holder[outer.key]
    except LookupError:  # the module has dropped it since
        return slot.holder
    is_alike = type(latest) is type(slot.holder) and len(latest) == len(slot.holder)
    return latest if is_alike else slot.holder
