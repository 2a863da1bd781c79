"""Keeps a model's tensors the same objects while they move, and finds those that share memory."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import combinations
from typing import Any

import torch

from shardviz._compat import torch_internals
from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import is_on_host, is_on_jax
from shardviz._inspect.read.leaves import leaves
from shardviz._models.members import Member
from shardviz._sharding.moving import put
from shardviz._sharding.torch_conversion import StandIn, update_optimizers
from shardviz._torch.compat import aten_ops
from shardviz._torch.ops.inplace import aliases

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
            f"This result was computed from {name} before prepare moved it to the mesh, so its "
            "gradient would be lost. Compute it again."
        )

    with plain_torch():
        if old.requires_grad:
            torch.autograd.graph.get_gradient_edge(old).node.register_prehook(refuse)


def _memory_key(tensor: Any) -> Hashable:
    """A key that is equal for views of one tensor."""
    if is_on_jax(tensor):
        return id(link.memory if (link := aliases.known(tensor)) else tensor)
    return torch_internals.storage_id(tensor) if is_on_host(tensor) else id(tensor)


def is_any_shared(tensors: Sequence[Any], among: Sequence[Any]) -> bool:
    """Whether one of the first shares its memory with another object of the second."""
    owners = {_memory_key(tensor): tensor for tensor in tensors}
    return any(owners.get(_memory_key(other), other) is not other for other in among)


def detached_twins(model: torch.nn.Module) -> list[tuple[Member, str]]:
    """The CPU tensors that are a parameter's `.data`, each with that parameter's name.

    Raises for any others that overlap, since moving the model would part them.
    """
    by_memory: dict[Hashable, dict[int, Member]] = defaultdict(dict)
    for leaf in sorted(leaves(model), key=lambda leaf: leaf.kind != "parameter"):
        if is_on_host(leaf.value) and leaf.value.numel():
            by_memory[_memory_key(leaf.value)].setdefault(id(leaf.value), leaf)
    twins = []
    for group in by_memory.values():
        for first, second in combinations(group.values(), 2):
            a, b = first.value, second.value
            if _window(a) == _window(b) and first.kind == "parameter" != second.kind:
                twins.append((second, first.name))
            elif _would_part(a, b):
                raise ValueError(
                    f"{first.name} and {second.name} are two tensors with the same memory, which "
                    "they can't share on a mesh. To tie them, set both to one object, or take the "
                    "view inside forward. Otherwise clone() one."
                )
    return twins


def _window(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _would_part(a: torch.Tensor, b: torch.Tensor) -> bool:
    if _window(a) == _window(b):
        return a.requires_grad or b.requires_grad  # else they rightly become one tensor
    if _end(a) <= b.data_ptr() or _end(b) <= a.data_ptr():
        return False
    if a.itemsize != b.itemsize:
        return True
    with plain_torch():  # the chunks of a fused weight may interleave, and yet be apart
        marks = torch.zeros(a.untyped_storage().nbytes() // a.itemsize, dtype=torch.bool)
        marks.as_strided(a.shape, a.stride(), a.storage_offset()).fill_(True)
        return bool(marks.as_strided(b.shape, b.stride(), b.storage_offset()).any())


def _end(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize
