"""The same values and functions, seen from torch or from JAX."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchax
from torchax.ops import mappings

from shardviz._compat import torch_internals, transformers_trees
from shardviz._place import arrays
from shardviz._place.torch_tensors import array_of, is_on_jax, jax_dtype
from shardviz.interop._running import running_torch


def jax_view(t: Any) -> Any:
    """A pytree with its tensors, dtypes and functions as JAX's. Only CPU tensors are copied."""
    return map_leaves(jax_view_elem, t)


def torch_view(t: Any) -> Any:
    """A pytree with its arrays, dtypes and functions as torch's. Nothing is copied or moved."""
    return map_leaves(torch_view_elem, t)


def call_jax(jax_func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a JAX function with torch values, and returns torch values."""
    args, kwargs = jax_view(args), _each(jax_view, kwargs)
    return torch_view(jax_func(*args, **kwargs))


def call_torch(torch_func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a torch function or module with JAX values, and returns JAX values."""
    args, kwargs = torch_view(args), _each(torch_view, kwargs)
    with running_torch():
        return jax_view(torch_func(*args, **kwargs))


def jax_view_elem(v: Any) -> Any:
    """`jax_view` of one value that is not a container."""
    if isinstance(v, torch.Tensor):
        return array_of(v) if is_on_jax(v) else _from_host(v)
    if isinstance(v, torch.dtype):
        return jax_dtype(v)
    if isinstance(v, _JaxFunction):
        return v.__wrapped__
    return _TorchFunction(v) if _is_function(v) and not isinstance(v, _TorchFunction) else v


def torch_view_elem(v: Any) -> Any:
    """`torch_view` of one value that is not a container."""
    if isinstance(v, jax.Array) and v.dtype in mappings.JAX_DTYPE_TO_TORCH:  # not a PRNG key
        return torchax.tensor.Tensor(v, torchax.default_env())
    if isinstance(v, np.dtype | type(jnp.float32)) or (
        isinstance(v, type) and issubclass(v, np.generic)
    ):
        return mappings.j2t_dtype(np.dtype(v))
    if isinstance(v, _TorchFunction):
        return v.__wrapped__
    return _JaxFunction(v) if _is_function(v) and not isinstance(v, _JaxFunction) else v


def flatten(tree: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, which also opens transformers' outputs and caches."""

    def visit(node: Any) -> bool:
        transformers_trees.register(type(node))  # type: ignore[arg-type]
        if transformers_trees.is_cache(node):
            flatten(vars(node))
        return is_leaf(node)

    return jax.tree.flatten(tree, visit)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    values, structure = flatten(tree)
    return structure.unflatten(map(function, values))


def _each(view: Callable[[Any], Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: view(value) for name, value in kwargs.items()}  # a pytree would sort them


def _from_host(tensor: torch.Tensor) -> jax.Array:
    with torch_internals.plain_torch():
        if tensor.is_meta:
            raise ValueError(
                f"A {tuple(tensor.shape)} tensor is on the meta device, so it has no data. Make "
                "the model with Mesh.initialize_model_sharded or Mesh.load_pretrained."
            )
        name, host = f"A {tuple(tensor.shape)} tensor", array_of(tensor)
    if problem := arrays.narrowing_problem(name, host):
        raise ValueError(f"{name} can't go to JAX: {problem}.")
    return jnp.array(np.array(host, jax.dtypes.canonicalize_dtype(host.dtype)))


def _is_function(value: Any) -> bool:
    # A mesh is callable, as a decorator.
    return callable(value) and not isinstance(value, type | torch.nn.Module | jax.sharding.Mesh)


class _Function:
    """Two views of one function are equal, so that a static argument compiles once."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and other.__wrapped__ == self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__) if isinstance(self.__wrapped__, Hashable) else 0


class _JaxFunction(_Function):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_jax(self.__wrapped__, *args, **kwargs)


class _TorchFunction(_Function):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_torch(self.__wrapped__, *args, **kwargs)
