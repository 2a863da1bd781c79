"""Keeps a model's tensors the same objects while they move, since a script may refer to them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from shardviz._compat import torch_internals
from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._inspect.read.leaves import leaves
from shardviz._sharding.slots import put
from shardviz._sharding.torch_conversion import StandIn, update_optimizers
from shardviz._torch.compat import aten_ops

_SUCCESSOR = "_shardviz_successor"


class _Replaced(StandIn):
    """One that torch can't swap, since a view or a graph holds it. It stands for its successor."""

    def current(self) -> torch.Tensor:
        return vars(self)[_SUCCESSOR]

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = aten_ops.map_items(_Replaced, _Replaced.current, (args, kwargs or {}))
        return func(*args, **kwargs)


class _ReplacedParameter(_Replaced, torch.nn.Parameter):
    pass


@contextlib.contextmanager
def kept(model: torch.nn.Module) -> Iterator[None]:
    """Each CPU tensor that the block replaces then takes the contents of its replacement."""
    olds = {leaf.name: leaf.value for leaf in leaves(model) if _is_replaceable(leaf.value)}
    yield
    if not olds:
        return
    with torch_internals.weak_references_dropped(model):
        swapped: dict[int, Any] = {}
        # Of tensors that have become one, the parameter is to last.
        moved = sorted(leaves(model), key=lambda leaf: leaf.kind == "parameter")
        news = {id(leaf.value): leaf for leaf in moved if leaf.name in olds}
        for name, new, *_ in news.values():
            if (old := olds[name]) is new:
                continue
            _refuse_earlier_graphs(old, name)
            if _swap(old, new):
                swapped[id(new)] = old
            else:
                is_parameter = isinstance(old, torch.nn.Parameter)
                old.__class__ = _ReplacedParameter if is_parameter else _Replaced
                vars(old)[_SUCCESSOR] = new
        for leaf in (leaf for leaf in leaves(model) if id(leaf.value) in swapped):
            put(leaf.slots, swapped[id(leaf.value)])
        update_optimizers(swapped)


def _is_replaceable(value: Any) -> bool:
    is_plain = type(value) is torch.Tensor and value.is_leaf
    return is_plain or (isinstance(value, torch.nn.Parameter) and not is_on_jax(value))


def _swap(old: torch.Tensor, new: Any) -> bool:
    try:
        with plain_torch():
            torch.utils.swap_tensors(old, new)
    except RuntimeError:
        return False
    torch_internals.carry_hooks(new, old)
    return True


def _refuse_earlier_graphs(old: torch.Tensor, name: str) -> None:
    def refuse(*_: object) -> None:
        raise RuntimeError(
            f"This result was computed from {name} before that moved to the mesh, so its gradient "
            "would be lost. Compute it again."
        )

    with plain_torch():
        if old.requires_grad:
            torch.autograd.graph.get_gradient_edge(old).node.register_prehook(refuse)
