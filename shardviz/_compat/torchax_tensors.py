"""torchax's tensors and views. torchax is imported only when one has to be made."""

import sys
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, TypeGuard

import jax
import torch

from shardviz._compat import torch_modes
from shardviz._compat.jax_internals import outside_all_contexts
from shardviz._compat.torch_modes import plain_torch

if TYPE_CHECKING:

    class JaxTensor(torch.Tensor):
        """A torchax Tensor or View, for which torchax has no type."""

        def jax(self) -> jax.Array: ...

else:
    JaxTensor = torch.Tensor


LINK, HOST_COPY = "_shardviz_link", "_shardviz_host_copy"
BASE, VIEWS = "_shardviz_base", "_shardviz_views"
"""Attributes that belong to a tensor's array, and so pass to no copy."""
NARROWED = "_shardviz_narrowed"
"""Marks a tensor that had 64 bits before JAX stored it in 32."""


def _is_torchax(value: object, module: str, name: str) -> bool:
    # No torchax object can exist before torchax is imported. type() because JittableModule
    # answers isinstance with the class that it wraps.
    loaded = sys.modules.get(module)
    return loaded is not None and issubclass(type(value), getattr(loaded, name))


def is_torchax_tensor(value: object) -> TypeGuard[JaxTensor]:
    return _is_torchax(value, "torchax.tensor", "Tensor")


def is_torchax_view(value: object) -> TypeGuard[JaxTensor]:
    return _is_torchax(value, "torchax.view", "View")


def is_on_jax(value: object) -> TypeGuard[JaxTensor]:
    return is_torchax_tensor(value) or is_torchax_view(value)


def is_on_host(value: Any) -> TypeGuard[torch.Tensor]:
    """Whether it is an ordinary dense tensor or parameter on the CPU."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    with plain_torch():
        return value.is_cpu and value.layout is torch.strided and not value.is_quantized


def jittable_parts(module: object) -> tuple[torch.nn.Module, list[dict[str, Any]]] | None:
    """For torchax's own JittableModule, the model and the dicts of tensors that it runs on."""
    if not _is_torchax(module, "torchax.interop", "JittableModule"):
        return None
    return vars(module)["_modules"]["_model"], [vars(module)["params"], vars(module)["buffers"]]


def torch_dtype(dtype: Any) -> torch.dtype | None:
    """None for what torch lacks, such as the dtype of a PRNG key."""
    from torchax.ops.mappings import JAX_DTYPE_TO_TORCH

    return JAX_DTYPE_TO_TORCH.get(dtype)


@cache
def default_env() -> Any:
    """torchax makes a random key with it, which under a transform would be a tracer for good."""
    import torchax

    with outside_all_contexts():
        return torchax.default_env()


def watched_class(before_read: Callable[[Any], None], before_rebind: Callable[[Any], None]) -> Any:
    """A subclass of torchax's Tensor that tells when its array is read or replaced."""
    import torchax

    class Watched(torchax.tensor.Tensor):
        @property
        def _elem(self) -> jax.Array:
            before_read(self)
            return stored(self)

        @_elem.setter
        def _elem(self, array: jax.Array) -> None:
            before_rebind(self)
            store(self, array)

    return Watched


def wrap(array: jax.Array, requires_grad: bool = False) -> JaxTensor:
    import torchax

    return torchax.tensor.Tensor(array, default_env(), requires_grad)


def wrap_strided(array: jax.Array, geometry: torch.Tensor, base: torch.Tensor) -> JaxTensor:
    """A view of `base` with true strides, from which torch knows when `reshape` has to copy."""
    import torchax

    with plain_torch(), torch.inference_mode(base.is_inference()):
        tensor = torch_modes.dataless(torchax.tensor.Tensor, geometry, "meta")
    tensor.__init__(array, default_env())
    return tensor


def set_array(tensor: Any, array: jax.Array) -> None:
    """Points a tensor at another array. A View writes it into its source."""
    if is_torchax_view(tensor):
        tensor.update(array)  # type: ignore[attr-defined]
    else:
        tensor._elem = array


def stored(tensor: JaxTensor) -> jax.Array:
    """The tensor's array, read past any hook."""
    return vars(tensor)["_elem"]


def arrays_of(tensors: list[JaxTensor]) -> list[jax.Array]:
    """`.jax()` of many that keep their own links, of which only the linked can be out of date."""
    pairs = zip(tensors, map(vars, tensors), strict=True)
    return [tensor.jax() if LINK in own else own["_elem"] for tensor, own in pairs]


def store(tensor: JaxTensor, array: jax.Array) -> None:
    vars(tensor)["_elem"] = array
    vars(tensor).pop(HOST_COPY, None)


def restate(tensor: JaxTensor, array: jax.Array, geometry: torch.Tensor) -> None:
    """Stores an array of another shape or dtype, which torchax alone hides from `size()`."""
    restated = wrap_strided(array, geometry, tensor)
    with plain_torch():
        torch_modes.set_data(tensor, restated)
    store(tensor, array)


def added_attributes(tensor: JaxTensor) -> dict[str, Any]:
    """What others have set on a tensor, such as torch's mark of a parameter."""
    own = ("_elem", "_env", "parent", "view_info", LINK, HOST_COPY, BASE, VIEWS)
    return {name: value for name, value in vars(tensor).items() if name not in own}


_NOT_THE_USERS = frozenset(
    {"_elem", "_env", "parent", "view_info", "_is_param", "_is_buffer", "_is_hf_initialized"}
    | {LINK, HOST_COPY, BASE, VIEWS, NARROWED}
    | {f"_shardviz_{name}" for name in ("held", "note", "is_inner", "is_one")}
    | {"persistent", "_dynamo_static_input_type"}  # of a Buffer, and of a state in a KV cache
)


def users_attributes(tensors: list[Any]) -> dict[int, dict[str, Any]]:
    """By their numbers, what a script has set on the tensors that have any such attribute."""
    return {
        number: {name: value for name, value in own.items() if name not in _NOT_THE_USERS}
        for number, tensor in enumerate(tensors)
        if not _NOT_THE_USERS.issuperset(own := getattr(tensor, "__dict__", {}))
        and isinstance(tensor, torch.Tensor)
    }


def stand_in(tensor: object, array: jax.Array) -> JaxTensor:
    """A tensor of a traced array, which passes for a parameter if `tensor` is one."""
    traced = wrap(array)
    if isinstance(tensor, torch.nn.Parameter):
        vars(traced)["_is_param"] = True
    return traced


def view_source(view: Any) -> tuple[jax.Array, list[Any]]:
    """The array behind a View, and the index expressions that lead from it to the View."""
    return view.source_jax(), [step.slices for step in view.get_transformation_chain()]


def sliced_from(view: Any) -> tuple[JaxTensor, Any]:
    """The tensor and the index that made a View."""
    return view.parent, view.view_info.slices


def viewed_from(
    tensor: JaxTensor,
) -> tuple[torch.Tensor | None, Callable[[torch.Tensor], torch.Tensor]]:
    """The base that autograd recorded for a view, and a function to view it again."""
    with plain_torch():
        return tensor._base, tensor._view_func_unsafe
