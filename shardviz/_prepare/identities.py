"""Keeps a model's parameters the same objects while they move, since a script may refer to them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from shardviz._compat import aten_ops, torch_internals
from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._place.slots import put
from shardviz._place.torch_tensors import update_optimizers
from shardviz._read.leaves import leaves

_SUCCESSOR = "_shardviz_successor"


class _Replaced(torch.nn.Parameter):
    """One that torch can't swap, since a view or a graph holds it. It stands for its successor."""

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = aten_ops.map_items(cls, lambda p: vars(p)[_SUCCESSOR], (args, kwargs or {}))
        return func(*args, **kwargs)


@contextlib.contextmanager
def kept(model: torch.nn.Module) -> Iterator[None]:
    """Each CPU parameter that the block replaces then takes the contents of its replacement."""
    olds = {name: p for name, p in model.named_parameters() if not is_on_jax(p)}
    yield
    if not olds:
        return
    with torch_internals.weak_references_dropped(model):
        swapped: dict[int, Any] = {}
        for name, new in model.named_parameters():
            if name not in olds or olds[name] is new:
                continue
            if _swap(olds[name], new):
                swapped[id(new)] = olds[name]
            else:
                _stand_for(olds[name], new, name)
        for leaf in (leaf for leaf in leaves(model) if id(leaf.value) in swapped):
            put(leaf.slots, swapped[id(leaf.value)])
        update_optimizers(swapped)


def _swap(old: torch.Tensor, new: Any) -> bool:
    try:
        with plain_torch():
            torch.utils.swap_tensors(old, new)
    except RuntimeError:
        return False
    torch_internals.carry_hooks(new, old)
    return True


def _stand_for(old: torch.Tensor, new: torch.Tensor, name: str) -> None:
    def refuse(*_: object) -> None:
        raise RuntimeError(
            f"This result was computed from {name} before that moved to the mesh, so its gradient "
            "would be lost. Compute it again."
        )

    with plain_torch():
        if old.requires_grad:
            torch.autograd.graph.get_gradient_edge(old).node.register_prehook(refuse)
    old.__class__ = _Replaced
    vars(old)[_SUCCESSOR] = new
