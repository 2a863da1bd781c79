"""The tensors of a prepared model, and all that is computed from them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch

from shardviz._compat import torch_disguise, torchax_device, torchax_state, torchax_tensors
from shardviz._compat.aten_ops import Args, Kwargs
from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torch_subclasses import past_subclasses
from shardviz._compat.torchax_tensors import HOST_COPY, default_env, is_on_jax
from shardviz._place.torch_tensors import array_of, to_host
from shardviz._prepare import eager, host_copies
from shardviz._runtime.environment import keep_sharding
from shardviz._runtime.inplace import aliases, layouts, methods

HELD = "_shardviz_held"
"""Marks a tensor that a prepared model or its optimizer holds."""
IS_ONE = "_shardviz_is_one"
"""Marks the gradient with which a backward pass begins."""
IS_INNER = "_shardviz_is_inner"
"""Marks a result from which the same program computed others."""

_CPU, _JAX = torch.device("cpu"), torchax_device.DEVICE
_COMPUTED_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag"}
_OF_AUTOGRAD_OR_METADATA = {
    *("backward", "grad", "register_hook", "register_post_accumulate_grad_hook", "retain_grad"),
    *("requires_grad_", "detach_", "__set__", "__delete__", "__hash__", "__len__", "__dir__"),
    *("size", "numel", "nelement", "ndimension", "stride", "storage_offset", "element_size"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_inference", "is_conj", "is_neg"),
    *("_is_view", "_has_compatible_shallow_copy_type", "result_type"),
}
_READ_ON_HOST = {
    *("cpu", "cuda", "item", "equal", "allclose", "is_nonzero", "__contains__", "pin_memory"),
    *("__float__", "__int__", "__bool__", "__index__", "__complex__", "__array__"),
}
_aten = torch.ops.aten
_add = jax.jit(jnp.add)


def _mended(name: str) -> Callable[..., Any]:
    """A method that torchax defines badly, and the runtime mends."""

    def method(self: "Resident", *args: Any, **kwargs: Any) -> Any:
        if torchax_state.is_entered():
            return methods.ATTRIBUTES[name](self, *args, **kwargs)  # type: ignore[operator]
        return eager.call(Resident, by_name, (self, *args), kwargs)

    def by_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(tensor, name)(*args, **kwargs)

    by_name.__name__ = name
    return method


class Resident(torchax_tensors.watched_class(aliases.refresh, aliases.unlink)):  # type: ignore[misc]
    """A torchax tensor that needs no environment, and mixes with CPU tensors.

    Its `device` is the CPU, so that what a script makes to go with it stays an ordinary tensor.
    """

    keeps_aliases = True
    is_meta = False
    flatten, type_as, __setitem__ = map(_mended, ("flatten", "type_as", "__setitem__"))

    @classmethod
    def of(cls, array: jax.Array) -> "Resident":
        return cls(array, default_env())

    @classmethod
    def held(cls, array: jax.Array) -> "Resident":
        tensor = cls.of(array)
        setattr(tensor, HELD, True)
        return tensor

    @classmethod
    def adopt(cls, tensor: Any) -> "Resident":
        """Makes a torchax tensor one of these, in place."""
        if torchax_tensors.is_torchax_view(tensor):
            return cls.of(tensor.jax())
        aliases.make_lasting(tensor, cls)
        return tensor

    @property
    def device(self) -> torch.device:
        return _JAX if torchax_state.is_entered() else _CPU

    def detach(self) -> "Resident":
        return Resident.adopt(aliases.view(self, aliases.link_of(self).geometry, self.jax(), True))

    @property
    def data(self) -> "Resident":
        return self.detach()

    @data.setter
    def data(self, source: torch.Tensor) -> None:
        with keep_sharding():
            methods.set_data(self, source)

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """A model's tensors stay on the mesh, as do all that are sent to such a tensor's device."""
        if torchax_state.is_entered():
            return super().to(*args, **kwargs)
        given = (*args, kwargs.get("device"))
        place = next((v for v in given if isinstance(v, str | torch.device | torch.Tensor)), _CPU)
        stays = place is _CPU or is_on_jax(place) or str(place).startswith(("jax", _JAX.type))
        stays |= str(place) == "meta" and not self.ndim  # where torch's C++ takes gradients to be
        types = (getattr(v, "dtype", v) for v in (*args, kwargs.get("dtype")))
        dtype = next((each for each in types if isinstance(each, torch.dtype)), self.dtype)
        if not (stays or (HELD in vars(self) and str(getattr(place, "device", place)) == "cpu")):
            return self.cpu().to(*args, **kwargs)
        if dtype != self.dtype:
            return eager.call(Resident, torch.Tensor.to, (self, dtype), {})
        return self.clone() if kwargs.get("copy") else self

    def numpy(self, *, force: bool = False) -> Any:
        with plain_torch(), torch.no_grad():
            return array_of(eager.host_copy(self))

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Resident":
        twin = Resident.adopt(methods.ATTRIBUTES["__deepcopy__"](self, memo))  # type: ignore[operator]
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
        if name == "__iter__":
            return iter(args[0].unbind(0))
        if name in ("retain_grad", "register_hook") and IS_INNER in vars(args[0]):
            raise RuntimeError(
                f"{name} can't see this result's gradient, which stays inside the compiled "
                "program with what the model computes from it. Compute the rest outside the "
                "model: for logits, leave out labels=. Or register a hook inside its forward."
            )
        if name == "__set__" and func.__self__.__name__ == "grad" and type(args[1]) is torch.Tensor:
            args = args[0], cls.held(layouts.laid_out_as(array_of(args[1]), args[0].jax()))
        if is_stored or name in _OF_AUTOGRAD_OR_METADATA or torchax_state.is_entered():
            with past_subclasses():
                return func(*args, **kwargs)
        if name in _READ_ON_HOST:
            with torch.set_grad_enabled(torch.is_grad_enabled() and name in ("cpu", "cuda")):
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
        if op is _aten.ones_like.default and not args[0].ndim:
            one = cls.of(jnp.ones((), args[0].jax().dtype))
            setattr(one, IS_ONE, one.jax())
            return one
        is_sum = op in (_aten.add_.Tensor, _aten.add.Tensor) and not kwargs and is_on_jax(args[1])
        if is_sum and jax.typeof(args[0].jax()) == jax.typeof(args[1].jax()):
            total = layouts.laid_out_as(_add(args[0].jax(), args[1].jax()), args[0].jax())
            if op is _aten.add.Tensor:
                return cls.held(total)
            aliases.rebind(args[0], total)
            return args[0]
        with torch.no_grad():
            return eager.call(cls, op, args, kwargs or {})
