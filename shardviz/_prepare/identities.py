"""Keeps a model's parameters the same objects while they move, since a script may refer to them."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import torch

from shardviz._compat import torch_internals
from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._place.slots import put
from shardviz._place.torch_tensors import update_optimizers
from shardviz._read.leaves import leaves
from shardviz._records import words
from shardviz._records.errors import warn


@contextlib.contextmanager
def kept(model: torch.nn.Module) -> Iterator[None]:
    """Each CPU parameter that the block replaces then takes the contents of its replacement."""
    olds = {name: p for name, p in model.named_parameters() if not is_on_jax(p)}
    yield
    if not olds:
        return
    with torch_internals.weak_references_dropped(model):
        swapped: dict[int, Any] = {
            id(new): olds.pop(name)
            for name, new in model.named_parameters()
            if name in olds and _swap(olds[name], new)
        }
        for leaf in (leaf for leaf in leaves(model) if id(leaf.value) in swapped):
            put(leaf.slots, swapped[id(leaf.value)])
        update_optimizers(swapped)
    holders = gc.get_referrers(*olds.values()) if olds else ()
    if any(isinstance(each, list | dict) and each is not olds for each in holders):
        warn(
            f"A view or an earlier result still uses {words.some(list(olds))}, so the model has "
            "got new objects for them. Take model.parameters() again where you have kept them."
        )


def _swap(old: torch.Tensor, new: Any) -> bool:
    try:
        with plain_torch():
            torch.utils.swap_tensors(old, new)
    except RuntimeError:
        return False
    torch_internals.carry_hooks(new, old)
    return True
