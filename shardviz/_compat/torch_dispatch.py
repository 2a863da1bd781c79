"""What recording aten ops needs from torch's dispatcher, all of it private."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
_DATA: Any = vars(torch._C.TensorBase)["data"]


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes seconds


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Suspends torchax and any other mode, but lets new ones be entered."""
    depth = torch._C._len_torch_function_stack()
    suspended = [torch._C._pop_torch_function_stack() for _ in range(depth)]
    try:
        with _disable_current_modes():
            yield
    finally:
        for mode in reversed(suspended):
            torch._C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def trunc_normal_as(kind: type, replacement: Callable[..., None]) -> Iterator[None]:
    """Replaces trunc_normal_ for one kind of tensor. Torch's loops until the data is in range."""
    original = torch.nn.init._no_grad_trunc_normal_

    def choose(tensor: Any, mean: Any, std: Any, a: Any, b: Any, generator: Any = None) -> Any:
        if not isinstance(tensor, kind):
            return original(tensor, mean, std, a, b, generator)
        replacement(tensor, mean, std, a, b, generator)
        return tensor

    torch.nn.init._no_grad_trunc_normal_ = choose
    try:
        yield
    finally:
        torch.nn.init._no_grad_trunc_normal_ = original


def dataless(cls: Any, like: torch.Tensor) -> Any:
    return torch.Tensor._make_wrapper_subclass(
        cls,
        like.shape,
        like.stride(),
        like.storage_offset(),
        dtype=like.dtype,
        device=torch.device("cpu"),
    )


def is_refused_subclass(error: RuntimeError) -> bool:
    """Whether Tensor._make_subclass refused a dataless tensor, as later versions of torch do."""
    return str(error).startswith("Creating a new Tensor subclass")


def share_storage(view: torch.Tensor, source: torch.Tensor) -> None:
    torch._functionalize_unsafe_set(view, source)


def is_data_setter(function: Any) -> bool:
    return getattr(function, "__self__", None) is _DATA and function.__name__ == "__set__"


def set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    with torch._C._DisableTorchDispatch():
        _DATA.__set__(tensor, data)


def op_name(op: Any) -> str:
    """`add` for every overload of aten's add and add_. Other libraries' ops keep their prefix."""
    return op._schema.name.removeprefix("aten::").removesuffix("_")


def is_view(op: Any) -> bool:
    return op.is_view or torch.Tag.inplace_view in op.tags


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def is_plain(op: Any) -> bool:
    """Whether it has one result and changes nothing."""
    return len(op._schema.returns) == 1 and not op._schema.is_mutable


def bind(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All the arguments by name, in the schema's order."""
    return {
        argument.name: args[i]
        if i < len(args)
        else kwargs.get(argument.name, argument.default_value)
        for i, argument in enumerate(op._schema.arguments)
        if i < len(args) or argument.name in kwargs or not _is_enum(argument)
    }


def _is_enum(argument: Any) -> bool:
    # A schema gives their defaults as bare integers, which the op wouldn't take back.
    return argument.name in ("dtype", "layout", "memory_format")


def invoke(op: Any, arguments: Mapping[str, Any]) -> Any:
    positional = [a.name for a in op._schema.arguments if not a.kwarg_only]
    leading = [arguments[name] for name in positional[:1] if name in arguments]
    # The first goes by position because it is often called `self`.
    return op(*leading, **{k: v for k, v in arguments.items() if k not in positional[:1]})


def changed_by(op: Any, arguments: Mapping[str, Any]) -> list[str]:
    names = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    if op_name(op) == "native_batch_norm" and arguments["training"]:  # its schema doesn't say so
        names += ["running_mean", "running_var"]
    return [name for name in names if arguments[name] is not None]


def map_items(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """Applies a function to every item of one kind among an op's arguments or results."""
    if isinstance(value, dict):
        return {key: map_items(kind, function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_items(kind, function, item) for item in value)
    return function(value) if isinstance(value, kind) else value


def new_tensors(value: Any, known: Sequence[Any]) -> list[Any]:
    found: list[Any] = []
    map_items(torch.Tensor, found.append, value)
    return [tensor for tensor in found if not any(tensor is other for other in known)]
