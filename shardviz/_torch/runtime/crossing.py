"""The same values and functions, seen from torch or from JAX."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from shardviz._compat import torchax_tensors
from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import is_on_jax, wrap
from shardviz._core.types import Tree
from shardviz._sharding import arrays
from shardviz._sharding.torch_conversion import array_of, jax_dtype, to_host
from shardviz._torch.compat import jax_precision, transformers_trees
from shardviz._torch.ops import no_grad
from shardviz._torch.runtime.environment import running_torch

Function = Callable[..., Any]


def jax_view(t: Tree) -> Tree:
    """A pytree with its tensors, dtypes and functions as JAX's. Only CPU tensors are copied."""
    return map_leaves(jax_view_elem, t)


def torch_view(t: Tree) -> Tree:
    """A pytree with its arrays, dtypes and functions as torch's. Nothing is copied or moved."""
    return map_leaves(torch_view_elem, t)


def call_jax(jax_func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a JAX function with torch values, and returns torch values."""
    args, kwargs = jax_view(args), _each(jax_view, kwargs)
    return results_for_torch(jax_func(*args, **kwargs))


def call_torch(torch_func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a torch function or module with JAX values, and returns JAX values."""
    args, kwargs = torch_view(args), _each(torch_view, kwargs)
    with running_torch():
        return jax_view(torch_func(*args, **kwargs))


def results_for_torch(results: Tree) -> Tree:
    """`torch_view` of what a JAX function returned, which `no_grad` covers as it does an op's."""
    return map_leaves(lambda value: torch_view_elem(no_grad.stopped(value)), results)


def jax_view_elem(v: Any) -> Any:
    """`jax_view` of one value that is not a container."""
    if isinstance(v, torch.Tensor):
        return _narrowed(v.jax()) if is_on_jax(v) else _from_host(v)
    if isinstance(v, torch.dtype):
        return jax_dtype(v)
    if isinstance(v, _JaxFunction):
        return v.__wrapped__
    return _TorchFunction(v) if _is_function(v) and not isinstance(v, _TorchFunction) else v


def torch_view_elem(v: Any) -> Any:
    """`torch_view` of one value that is not a container."""
    if isinstance(v, jax.Array) and torchax_tensors.torch_dtype(v.dtype):  # not a PRNG key
        return wrap(v)
    if isinstance(v, np.dtype | type(jnp.float32)) or (
        isinstance(v, type) and issubclass(v, np.generic)
    ):
        if dtype := torchax_tensors.torch_dtype(np.dtype(v)):
            return dtype
        raise RuntimeError(f"torch has no dtype for {np.dtype(v)}.")
    if isinstance(v, _TorchFunction):
        return v.__wrapped__
    return _JaxFunction(v) if _is_function(v) and not isinstance(v, _JaxFunction) else v


def stops_nowhere(node: object) -> bool:
    """An `is_leaf` that is always false. It makes transformers' outputs and caches pytrees."""
    transformers_trees.register(type(node))  # type: ignore[arg-type]
    if transformers_trees.is_cache(node):
        jax.tree.leaves(vars(node), stops_nowhere)
    return False


def stops_at_caches(node: object) -> bool:
    """Like `stops_nowhere`, but a cache is one leaf, so that it can be updated in place."""
    return stops_nowhere(node) or transformers_trees.is_cache(node)


def flatten(tree: Tree) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, which opens transformers' outputs and takes a cache for one leaf."""
    return jax.tree.flatten(tree, stops_at_caches)


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    return jax.tree.map(function, tree, is_leaf=stops_nowhere)


def _each(view: Callable[[Any], Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: view(value) for name, value in kwargs.items()}  # a pytree would sort them


def _narrowed(array: jax.Array) -> jax.Array:
    """A prepared model keeps 64 bits, which JAX would cut off here without a look at the values."""
    is_traced = isinstance(array, jax.core.Tracer)
    if not jax_precision.is_wide(array) or jax_precision.is_x64() or is_traced:
        return array
    stored, name = jax.dtypes.canonicalize_dtype(array.dtype), f"A {array.shape} tensor"
    with jax.core.eval_context():
        if problem := arrays.narrowing_problem(name, array_of(to_host(array))):
            raise ValueError(f"{name} can't go to JAX: {problem}.")
        with jax_precision.x64():
            return array.astype(stored)


def _from_host(tensor: torch.Tensor) -> jax.Array:
    with plain_torch():
        if tensor.is_meta:
            raise ValueError(
                f"A {tuple(tensor.shape)} tensor is on the meta device, so it has no data. Make "
                "the model with Mesh.initialize_model_sharded or Mesh.load_pretrained."
            )
        name, host = f"A {tuple(tensor.shape)} tensor", array_of(tensor)
    if problem := arrays.narrowing_problem(name, host):
        raise ValueError(f"{name} can't go to JAX: {problem}.")
    return jnp.array(np.array(host, jax.dtypes.canonicalize_dtype(host.dtype)))


def _is_function(value: object) -> bool:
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
