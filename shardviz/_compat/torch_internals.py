"""What torch's modules and tensors keep privately."""

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType
from typing import Any

import torch

from shardviz._compat import patches
from shardviz._compat.patches import LastingPatch

_MODULE_INTERNALS = frozenset({*vars(torch.nn.Module()), "_module_parameters"})  # the last is DDP's


STORES = ("_parameters", "_buffers", "_modules")


def module_stores(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The dicts that hold a module's own parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules


def plain_attributes(module: torch.nn.Module) -> list[str]:
    return [key for key in vars(module) if key not in _MODULE_INTERNALS]


def tensor_count(storage: Any) -> int:
    """How many tensors use it."""
    return torch._C._storage_Use_Count(storage._cdata) - 1  # the storage's own object counts too


def storage_id(tensor: torch.Tensor) -> int:
    """Identifies a storage, on the meta device too, where every data pointer is 0."""
    return tensor.untyped_storage()._cdata


def version(tensor: torch.Tensor) -> int:
    """It counts the writes to a tensor, unless that was made under inference_mode."""
    with torch._C.DisableTorchFunction():
        return 0 if tensor.is_inference() else tensor._version


def carry_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    """The same tables, so that the hooks' handles still remove them."""
    with torch._C.DisableTorchFunction():
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if hooks := getattr(source, name):
                setattr(target, name, hooks)


@contextlib.contextmanager
def weak_references_dropped(model: torch.nn.Module) -> Iterator[None]:
    """A recurrent layer has some to its weights, which can't be swapped while it does."""
    recurrent = [module for module in model.modules() if isinstance(module, torch.nn.RNNBase)]
    for module in recurrent:
        module._flat_weight_refs = []
    try:
        yield
    finally:
        for module in recurrent:
            module._init_flat_weights()


@contextlib.contextmanager
def weak_references_moved(
    modules: list[torch.nn.Module], stand_ins: dict[int, Any]
) -> Iterator[None]:
    """A recurrent layer would take its weights' stand-ins for new weights, and list them anew."""
    recurrent = {m: m._flat_weight_refs for m in modules if isinstance(m, torch.nn.RNNBase)}
    try:
        for module, references in recurrent.items():
            module._flat_weight_refs = [
                weakref.ref(stand_ins[id(each())]) if each and id(each()) in stand_ins else each
                for each in references
            ]
        yield
    finally:
        for module, references in recurrent.items():
            module._flat_weight_refs = references


def remove_forward_hooks(module: torch.nn.Module, kind: type) -> None:
    for key, hook in list(module._forward_hooks.items()):
        if isinstance(hook, kind):
            del module._forward_hooks[key]


class WatchedModule(torch.nn.Module):
    """A module that is told before anyone, torch included, looks up its parameters."""

    __slots__ = ()

    def _before_parameters_are_read(self) -> None:
        raise NotImplementedError

    @property
    def _parameters(self) -> dict[str, torch.nn.Parameter | None]:  # type: ignore[override]
        self._before_parameters_are_read()
        return vars(self)["_parameters"]


def any_optimizer_was_made() -> bool:
    """torch marks the `step` of each optimizer class when it first makes an instance."""

    def was_made(cls: type[torch.optim.Optimizer]) -> bool:
        return hasattr(cls.step, "hooked") or any(map(was_made, cls.__subclasses__()))

    return was_made(torch.optim.Optimizer)


IS_ALL_TRUE = torch._is_all_true, torch.Tensor._is_all_true
"""With which torch.distributions and transformers check arguments."""
PACK_SEQUENCE, PAD_SEQUENCE = torch._pack_padded_sequence, torch._pad_packed_sequence
GROUPED_MM = torch._grouped_mm
"""What `functional.grouped_mm` calls. torch 2.9 has only this."""


class FunctionContext(torch.autograd.function.FunctionCtx):
    """The `ctx` of an autograd.Function, outside torch's graph."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad

    @property
    def saved_tensors(self) -> tuple[torch.Tensor, ...]:
        return vars(self).get("to_save", ())

    def is_constant(self, tensor: torch.Tensor) -> bool:
        return any(each is tensor for each in vars(self).get("non_differentiable", ()))

    def is_dirty(self, tensor: torch.Tensor) -> bool:
        return any(each is tensor for each in vars(self).get("dirty_tensors", ()))


def hook_table() -> dict[int, Any]:
    return OrderedDict()  # a handle needs a weak reference to it


def gradient_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    with torch._C.DisableTorchFunction():
        return tensor._backward_hooks or {}


MODULE_CALL = torch.nn.Module._call_impl.__code__
"""The code that runs a module's hooks around its `forward`."""
_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
HOOK_ATTRIBUTES = tuple(f"_{name}" for name in _HOOKS)


def hook_tables(module: torch.nn.Module) -> list[dict[int, Any]]:
    """Those of a module, and those for all modules. The last four are of backward hooks."""
    home = torch.nn.modules.module
    pairs = ((vars(module)[f"_{name}"], getattr(home, f"_global_{name}")) for name in _HOOKS)
    return [table for pair in pairs for table in pair]


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return any(hook_tables(module)[4:])


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks)


OWN_TABLES = _MODULE_INTERNALS - {*STORES, "training"}


def own_tables(module: torch.nn.Module) -> list[Any]:
    """What torch keeps on every module, apart from its tensors and children."""
    return [vars(module).get(name) for name in OWN_TABLES]


def settable_stores(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """Where a tensor that is no parameter goes when it is set as an attribute."""
    return vars(module), module._buffers


def replace_step(optimizer: torch.optim.Optimizer, step: Callable[..., Any]) -> None:
    """Gives an optimizer another `step(optimizer, closure)`, as hooks and schedulers expect it."""

    def noted(self: Any, closure: Any = None) -> Any:
        self._opt_called = True
        return step(self, closure)

    hooked = torch.optim.Optimizer.profile_hook_step(noted)
    if hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        hooked._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    optimizer.step = MethodType(hooked, optimizer)  # type: ignore[method-assign]


def unfuse(optimizer: Any) -> None:
    """Turns `fused` off, and with it the promise to GradScaler that the step unscales and skips."""
    for group in optimizer.param_groups:
        group.update({"fused": False} if group.get("fused") else {})
    if not vars(optimizer).pop("_step_supports_amp_scaling", False):
        return
    # In the middle of a step, the scaler has already taken that promise.
    scale, found_inf = (getattr(optimizer, name, None) for name in ("grad_scale", "found_inf"))
    if found_inf is not None:
        optimizer.grad_scale = optimizer.found_inf = None
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            if found_inf:
                parameter.grad = None
            elif scale is not None and parameter.grad is not None:
                parameter.grad.div_(scale)


def wrap_clipping(norm: Callable[..., Any], scale: Callable[..., Any]) -> None:
    """Wraps the two halves of `clip_grad_norm_`, each of which gets torch's own first."""
    module = torch.nn.utils.clip_grad
    for name, ours in (("_get_total_norm", norm), ("_clip_grads_with_norm_", scale)):
        wrapped = partial(ours, getattr(module, name))
        patches.apply(LastingPatch.GRADIENT_CLIPPING, module, name, wrapped)


def own_step(optimizer: torch.optim.Optimizer, closure: Any) -> Any:
    """The step of the optimizer's class, without the hooks that `replace_step` has run."""
    step = type(optimizer).step
    step = step.__wrapped__ if hasattr(step, "hooked") else step  # type: ignore[attr-defined]
    return step(optimizer) if closure is None else step(optimizer, closure)
