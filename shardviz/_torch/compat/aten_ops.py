"""What an aten op takes, writes and aliases, which torch tells only through private schemas."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils import _pytree

Op = OpOverload
Args = Sequence[Any]
Kwargs = Mapping[str, Any]
Arguments = dict[str, Any]
"""All the arguments of a call by name, in the schema's order."""
Item = TypeVar("Item")

CAST = torch.ops.aten._to_copy.default

# A schema gives their defaults as bare integers, which the op wouldn't take back.
_ENUMS = ("dtype", "layout", "memory_format")
_WRITING_OPERATOR = re.compile("__(setitem|i(add|sub|mul|(true|floor)?div|mod|pow|and|x?or))__")


def is_aten(func: object) -> bool:
    return isinstance(func, OpOverload) and func.namespace == "aten"


def is_unresolved(func: object) -> bool:
    """Whether this is an aten op without its overload, as in `torch.ops.aten.add(a, b)`."""
    return isinstance(func, OpOverloadPacket) and func._qualified_op_name.startswith("aten::")


def is_unresolved_write_or_view(func: object) -> bool:
    """Whether this is such an op without its overload, as in `torch.ops.aten.add_(a, b)`."""
    if not isinstance(func, OpOverloadPacket):
        return False
    return func.__name__.endswith("_") or getattr(func, func.overloads()[0]).is_view


def name(op: Op) -> str:
    """`add_` for every overload of aten's add_. Other libraries' ops keep their prefix."""
    return op._schema.name.removeprefix("aten::")


def family(op: Op) -> str:
    """`add` for both add and add_."""
    return name(op).removesuffix("_")


def writes_to_first(func: object) -> bool:
    """Whether a function, a method or an op changes its first argument, to go by its name."""
    own = getattr(func, "__name__", "").partition(".")[0]
    return bool(_WRITING_OPERATOR.fullmatch(own)) or (own.endswith("_") and not own.endswith("__"))


def written_by(func: object, args: Args, kwargs: Kwargs) -> Any:
    """The tensor or tensors that a call of any torch function writes to, or None."""
    first = args[0] if args else next(iter(kwargs.values()), None)
    return first if writes_to_first(func) or kwargs.get("inplace") else kwargs.get("out")


def is_view(op: Op) -> bool:
    return op.is_view or torch.Tag.inplace_view in op.tags


def is_random(op: Op) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


@cache
def is_elementwise(op: Op) -> bool:
    return torch.Tag.pointwise in op.tags or op is CAST


def is_plain(op: Op) -> bool:
    """Whether it has one result and changes nothing."""
    return len(op._schema.returns) == 1 and not op._schema.is_mutable


@cache
def written(op: Op) -> tuple[str, ...]:
    """The names of the arguments that the schema says the op changes."""
    return tuple(a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)


def changed_by(op: Op, arguments: Arguments) -> list[str]:
    """The names of the arguments that this call changes."""
    names = list(written(op))
    if name(op) == "native_batch_norm" and arguments["training"]:  # its schema doesn't say so
        names += ["running_mean", "running_var"]
    return [argument for argument in names if arguments[argument] is not None]


@cache
def outs(op: Op) -> tuple[str, ...]:
    return tuple(a.name for a in op._schema.arguments if a.is_out)


def bind(op: Op, args: Args, kwargs: Kwargs) -> Arguments:
    return {
        a.name: args[position] if position < len(args) else kwargs.get(a.name, a.default_value)
        for position, a in enumerate(op._schema.arguments)
        if position < len(args) or a.name in kwargs or a.name not in _ENUMS
    }


def invoke(op: Op, arguments: Arguments) -> Any:
    positional = [a.name for a in op._schema.arguments if not a.kwarg_only]
    leading = [arguments[first] for first in positional[:1] if first in arguments]
    # The first goes by position because it is often called `self`.
    return op(*leading, **{k: v for k, v in arguments.items() if k not in positional[:1]})


def map_items(kind: type[Item], function: Callable[[Item], Any], value: Any) -> Any:
    """Applies a function to every item of one kind among an op's arguments or results."""
    return _pytree.tree_map_only(kind, function, value)


def tensors_in(value: Any, but: Sequence[torch.Tensor] = ()) -> list[torch.Tensor]:
    """The tensors among an op's arguments or results."""
    tensors = (leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor))
    return [tensor for tensor in tensors if not any(tensor is other for other in but)]


@cache
def functional(op: Op) -> Op | None:
    """The op that returns what `op` writes."""

    def inputs(overload: Op) -> list[str]:
        options = (*_ENUMS, "device", "pin_memory")
        arguments = overload._schema.arguments
        return [str(a.type) for a in arguments if not a.is_out and a.name not in options]

    base = f"__{name(op)[3:]}" if name(op).startswith("__i") else family(op)
    packet = getattr(torch.ops.aten, base, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((o for o in overloads if not written(o) and inputs(o) == inputs(op)), None)


def is_composite(op: Op) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def run_composite(op: Op, args: Args, kwargs: Kwargs) -> Any:
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def run_one_by_one(foreach_op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Runs torch's own fallback for a foreach op: a loop of ordinary ops."""
    return foreach_op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def decomposition(op: Op) -> Callable[..., Any] | None:
    """A function that computes the op from simpler ones."""
    return op.decompose if is_composite(op) else decomposition_table.get(op)
