"""The tensors of a prepared model, and all that is computed from them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from shardviz._compat import torchax_tensors
from shardviz._compat.torch_modes import not_overridden, past_subclasses
from shardviz._compat.torchax_tensors import HOST_COPY, default_env, is_on_jax
from shardviz._sharding.torch_conversion import array_of, to_host
from shardviz._torch.compat import (
    jax_precision,
    torch_disguise,
    torch_dynamo,
    torchax_device,
    torchax_state,
)
from shardviz._torch.compat.aten_ops import Args, Kwargs, tensors_in
from shardviz._torch.ops.inplace import aliases, methods, resharding
from shardviz._torch.prepare.tensors import eager, host_copies, host_views
from shardviz._torch.runtime.environment import keep_sharding

HELD = "_shardviz_held"
"""Marks a tensor that a prepared model or its optimizer holds."""
IS_ONE = "_shardviz_is_one"
"""Marks the gradient with which a backward pass begins."""
IS_INNER = "_shardviz_is_inner"
"""Marks a result from which the same program computed others."""

_CPU, _JAX = torch.device("cpu"), torchax_device.DEVICE
_COMPUTED_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag"}
_OF_AUTOGRAD_OR_METADATA = {
    *("register_hook", "register_post_accumulate_grad_hook", "retain_grad"),
    *("requires_grad_", "detach_", "__set__", "__delete__", "__hash__", "__len__", "__dir__"),
    *("size", "numel", "nelement", "ndimension", "stride", "storage_offset", "element_size"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_inference", "is_conj", "is_neg"),
    *("_is_view", "_has_compatible_shallow_copy_type", "result_type"),
}
_READ_ON_HOST = {
    *("cpu", "item", "equal", "allclose", "is_nonzero", "__contains__", "pin_memory"),
    *("__float__", "__int__", "__bool__", "__index__", "__complex__"),
}
_aten = torch.ops.aten
_add = jax.jit(jnp.add)


def _corrected(name: str) -> Callable[..., Any]:
    """A method that torchax defines badly, and the runtime fixes."""

    def method(self: "MeshTensor", *args: Any, **kwargs: Any) -> Any:
        if torchax_state.is_entered():
            with jax_precision.keeping([self.jax()]):
                return methods.ATTRIBUTES[name](self, *args, **kwargs)  # type: ignore[operator]
        return eager.call(MeshTensor, by_name, (self, *args), kwargs)

    def by_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(tensor, name)(*args, **kwargs)

    by_name.__name__ = name
    return method


def _refuse_to_leave(device: str) -> None:
    raise RuntimeError(
        f"A prepared model is on its mesh, and moving it to {device} would take it off. Leave out "
        "the move. For transformers' Trainer, which makes it, pass use_cpu=True in the "
        "TrainingArguments: the model still runs on the mesh. To copy a tensor, call .cpu() first."
    )


class MeshTensor(torchax_tensors.watched_class(aliases.refresh, aliases.unlink)):  # type: ignore[misc]
    """A torchax tensor that needs no environment, and mixes with CPU tensors.

    Its `device` is the CPU, so that what a script makes to go with it stays an ordinary tensor.
    """

    keeps_aliases = True
    is_meta = False
    flatten, type_as, __setitem__ = map(_corrected, ("flatten", "type_as", "__setitem__"))

    @classmethod
    def of(cls, array: jax.Array) -> "MeshTensor":
        return cls(array, default_env())

    @classmethod
    def held(cls, array: jax.Array) -> "MeshTensor":
        tensor = cls.of(array)
        setattr(tensor, HELD, True)
        return tensor

    @classmethod
    def adopt(cls, tensor: Any) -> "MeshTensor":
        """Makes a torchax tensor one of these, in place."""
        if torchax_tensors.is_torchax_view(tensor):
            return cls.of(tensor.jax())
        aliases.make_lasting(tensor, cls)
        return tensor

    @property
    def device(self) -> torch.device:
        return _JAX if torchax_state.is_entered() else _CPU

    def detach(self) -> "MeshTensor":
        return MeshTensor.adopt(
            aliases.view(self, aliases.link_of(self).geometry, self.jax(), True)
        )

    @property
    def data(self) -> "MeshTensor":
        return self.detach()

    @data.setter
    def data(self, source: torch.Tensor) -> None:
        with jax_precision.x64(), keep_sharding():
            methods.set_data(self, source)
        host_views.follow(source, self)

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """A model's tensors stay on the mesh, as do all that are sent to such a tensor's device."""
        if torchax_state.is_entered():
            return super().to(*args, **kwargs)
        given = (*args, kwargs.get("device"))
        given = tuple(f"cuda:{v}" if type(v) is int else v for v in given)
        place = next((v for v in given if isinstance(v, str | torch.device | torch.Tensor)), _CPU)
        stays = place is _CPU or is_on_jax(place) or str(place).startswith(("jax", _JAX.type))
        stays |= str(place) == "meta" and not self.ndim  # where torch's C++ takes gradients to be
        types = (getattr(v, "dtype", v) for v in (*args, kwargs.get("dtype")))
        dtype = next((each for each in types if isinstance(each, torch.dtype)), self.dtype)
        device = str(getattr(place, "device", place))
        if HELD in vars(self) and not (stays or device.startswith(("cpu", "meta"))):
            _refuse_to_leave(device)
        if not (stays or (HELD in vars(self) and device.startswith("cpu"))):
            return self.cpu().to(*args, **kwargs)
        if dtype != self.dtype:
            return eager.call(MeshTensor, torch.Tensor.to, (self, dtype), {})
        return self.clone() if kwargs.get("copy") else self

    def cuda(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if HELD in vars(self):
            _refuse_to_leave("cuda")
        return self.cpu().cuda(*args, **kwargs)

    def numpy(self, *, force: bool = False) -> Any:
        return aliases.mirrored(self, array_of(to_host(self.jax())))  # type: ignore[arg-type]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.numpy(), dtype, copy=copy)

    def tolist(self) -> Any:
        return array_of(to_host(self.jax())).tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> "MeshTensor":
        with jax_precision.x64():
            twin = MeshTensor.adopt(methods.ATTRIBUTES["__deepcopy__"](self, memo))  # type: ignore[operator]
        twin.grad = self.grad.clone() if self.is_leaf and self.grad is not None else None
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a CPU tensor, which opens without shardviz."""
        host = host_copies.of(self.jax()).requires_grad_(self.requires_grad)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return (
            torch.nn.Parameter(host, self.requires_grad) if is_parameter else host
        ).__reduce_ex__(protocol)

    def data_ptr(self) -> int:
        """That of a copy on the host, which is how safetensors reads a tensor."""
        array, start = host_copies.lies_in(self)
        setattr(self, HOST_COPY, host := host_copies.of(array))
        address = torch_disguise.Address(host.data_ptr() + start)
        address.storage = id(array) + start
        return address

    def untyped_storage(self) -> Any:
        array, _ = host_copies.lies_in(self)
        return host_copies.StorageMark(id(array), array.nbytes)

    def __repr__(self) -> str:
        array = self.jax()
        if isinstance(array, jax.core.Tracer) or not (
            array.is_fully_addressable or array.ndim == 0
        ):
            return f"tensor({jax.typeof(array)})"
        return repr(to_host(array))

    __str__ = __repr__

    def __format__(self, spec: str) -> str:
        return format(to_host(self.jax()), spec)

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Args = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_stored = name == "__get__" and func.__self__.__name__ not in _COMPUTED_PROPERTIES
        if func in (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            _require_outer(name, args[1] if func is torch.autograd.grad else kwargs["inputs"])
            return not_overridden(func)(*args, **kwargs)
        if func is torch.ones_like and not args[0].ndim and kwargs.keys() <= {"memory_format"}:
            return _one_like(args[0])
        if func in (torch.detach, torch.Tensor.detach):
            return args[0].detach()
        if name in ("view_as", "reshape_as", "expand_as"):  # which take only a shape from it
            other = args[1] if args[1:] else kwargs["other"]
            return getattr(args[0], name.removesuffix("_as"))(other.shape)
        if name == "__iter__":
            return iter(args[0].unbind(0))
        if name in ("retain_grad", "register_hook"):
            _require_outer(name, args[0])
        if name == "__set__" and func.__self__.__name__ == "grad" and type(args[1]) is torch.Tensor:
            args = args[0], _beside(args[0], args[1])
        if name == "__get__" and func.__self__.__name__ == "grad":
            with past_subclasses():
                return gradient_of(args[0])
        if is_stored or name in _OF_AUTOGRAD_OR_METADATA or torchax_state.is_entered():
            with past_subclasses():
                return func(*args, **kwargs)
        if name in _READ_ON_HOST:
            with torch.set_grad_enabled(torch.is_grad_enabled() and name == "cpu"):
                return eager.on_host(func, args, kwargs)
        return eager.call(cls, func, args, kwargs)

    @classmethod
    def __torch_dispatch__(
        cls, op: Any, _: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        """Autograd's own calls. It makes those that are taken here for every parameter."""
        if op is torch.ops.prim.device.default:
            return torch.device("privateuseone", 0)
        if op is _aten.detach.default:
            return cls.held(args[0].jax())  # it becomes a parameter's gradient
        is_sum = op in (_aten.add_.Tensor, _aten.add.Tensor) and not kwargs
        if is_sum and all(map(is_on_jax, args)) and _are_alike(*args):
            with jax_precision.x64():
                total = resharding.laid_out_as(_add(args[0].jax(), args[1].jax()), args[0].jax())
            if op is _aten.add.Tensor:
                return cls.held(total)
            aliases.rebind(args[0], total)
            return args[0]
        with torch.no_grad():
            return eager.call(cls, op, args, kwargs or {})


torch_dynamo.skip_methods(MeshTensor)


def _one_like(scalar: Any) -> MeshTensor:
    """The gradient with which torch begins a backward pass."""
    with jax_precision.x64():
        one = MeshTensor.of(jnp.ones((), scalar.jax().dtype))
    setattr(one, IS_ONE, one.jax())
    return one


def _require_outer(name: str, tensors: Any) -> None:
    if any(IS_INNER in vars(tensor) for tensor in tensors_in(tensors)):
        raise RuntimeError(
            f"{name} can't see this result's gradient, which stays inside the compiled program "
            "with what the model computes from it. Compute the rest outside the model: for "
            "logits, leave out labels=. Or take the tensor with a forward hook."
        )


def gradient_of(tensor: Any) -> Any:
    """The tensor's gradient, moved to the mesh if need be. Call it within `past_subclasses`."""
    if type(grad := tensor.grad) is torch.Tensor and is_on_jax(tensor):
        grad = tensor.grad = _beside(tensor, grad)
    return grad


def _beside(tensor: Any, gradient: torch.Tensor) -> MeshTensor:
    with jax_precision.x64():
        return MeshTensor.held(resharding.laid_out_as(array_of(gradient.to_dense()), tensor.jax()))


def _are_alike(a: Any, b: Any) -> bool:
    return (a.jax().shape, a.jax().dtype) == (b.jax().shape, b.jax().dtype)
