"""What an aten op writes and aliases, which torch tells only through private schemas."""

from functools import cache
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils import _pytree

map_only = _pytree.tree_map_only
leaves = _pytree.tree_leaves


def is_aten(func: Any) -> bool:
    return isinstance(func, OpOverload) and func.namespace == "aten"


def is_unresolved_write_or_view(func: Any) -> bool:
    """Whether this is such an op without its overload, as in `torch.ops.aten.add_(a, b)`."""
    if not isinstance(func, OpOverloadPacket):
        return False
    return func.__name__.endswith("_") or getattr(func, func.overloads()[0]).is_view


def name(op: Any) -> str:
    return op.overloadpacket.__name__


@cache
def written(op: Any) -> tuple[str, ...]:
    """The names of the arguments that the op changes."""
    return tuple(a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)


@cache
def outs(op: Any) -> tuple[str, ...]:
    return tuple(a.name for a in op._schema.arguments if a.is_out)


def by_name(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """All the arguments of a call, defaults included, in the schema's order."""
    return {
        a.name: args[position] if position < len(args) else kwargs.get(a.name, a.default_value)
        for position, a in enumerate(op._schema.arguments)
    }


@cache
def functional(op: Any) -> Any:
    """The op that returns what `op` writes, or None."""

    def inputs(overload: Any) -> list[str]:
        options = ("dtype", "layout", "device", "pin_memory", "memory_format")
        arguments = overload._schema.arguments
        return [str(a.type) for a in arguments if not a.is_out and a.name not in options]

    base = name(op)
    base = f"__{base[3:]}" if base.startswith("__i") else base.removesuffix("_")
    packet: Any = getattr(torch.ops.aten, base, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((o for o in overloads if not written(o) and inputs(o) == inputs(op)), None)


def is_composite(op: Any) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def run_composite(op: Any, args: Any, kwargs: Any) -> Any:
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def run_one_by_one(foreach_op: Any, args: Any, kwargs: Any) -> Any:
    """Runs torch's own fallback for a foreach op: a loop of ordinary ops."""
    return foreach_op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def decomposition(op: Any) -> Any:
    """A function that computes the op from simpler ones, or None."""
    return op.decompose if is_composite(op) else decomposition_table.get(op)
