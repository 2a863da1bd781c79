"""JAX's derivatives, with results that are sharded as their inputs are."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from shardviz._compat import flax_internals, jax_internals
from shardviz._core.placement import full_spec
from shardviz._core.types import Tree
from shardviz._inspect.inspection import inspect
from shardviz._inspect.pairing import Parameters
from shardviz._inspect.read.leaves import require_finite
from shardviz._sharding.compat.traced_layouts import laid_out_like
from shardviz._sharding.sharders.specs import entries

_FOR_NNX: dict[object, str] = {jax.grad: "grad", jax.value_and_grad: "value_and_grad"}


def following_inputs(
    transform: Callable[..., Any],
    fun: Callable[..., Any],
    argnums: int | Sequence[int],
    has_aux: bool,
    **options: Any,
) -> Callable[..., Any]:
    """`transform(fun)`, where each derivative is sharded like its input."""
    transformed = transform(fun, argnums, has_aux=has_aux, **options)

    @functools.wraps(fun)
    def differentiate(*args: Any, **kwargs: Any) -> Any:
        chosen = [args[i] for i in jax.tree.leaves(argnums) if i < len(args)]
        if transform in _FOR_NNX and not options["allow_int"] and _has_nnx_state(args):
            nnx = sys.modules["flax.nnx"]
            chosen = [
                nnx.state(x, nnx.Param) if flax_internals.is_nnx_object(x) else x for x in chosen
            ]
            inputs = jax.tree.leaves(chosen)
            of_nnx = getattr(nnx, _FOR_NNX[transform])(
                fun, argnums=argnums, has_aux=has_aux, **options
            )
            result = of_nnx(*args, **kwargs)
        else:
            with on_explicit_mesh(args):
                inputs, result = jax.tree.leaves(chosen), transformed(*args, **kwargs)

        def follow(derivatives: Any) -> Any:
            # A Jacobian has the inputs' structure once for each output.
            leaves, structure = jax.tree.flatten(derivatives)
            placed = (
                _split_as_input(leaf, inputs[i % len(inputs)]) for i, leaf in enumerate(leaves)
            )
            return jax.tree.unflatten(structure, placed)

        if transform is jax.value_and_grad:
            return result[0], follow(result[1])
        return (follow(result[0]), result[1]) if has_aux else follow(result)

    return differentiate


def on_explicit_mesh(args: Sequence[Any]) -> contextlib.AbstractContextManager[object]:
    """Under Explicit axes, JAX makes tangents on the current mesh, so this sets the arguments'."""
    if jax_internals.is_transforming() or not jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    meshes = (getattr(getattr(a, "sharding", None), "mesh", None) for a in jax.tree.leaves(args))
    explicit = next((mesh for mesh in meshes if mesh is not None and mesh.explicit_axes), None)
    return jax.set_mesh(explicit) if explicit else contextlib.nullcontext()


def _has_nnx_state(args: Sequence[Any]) -> bool:
    """Whether an NNX model among them has keys or counters, which JAX's own transforms refuse."""
    if "flax.nnx" not in sys.modules:
        return False
    models = filter(
        flax_internals.is_nnx_object, jax.tree.leaves(args, flax_internals.is_nnx_object)
    )
    arrays = (leaf for leaf in jax.tree.leaves(list(models)) if hasattr(leaf, "dtype"))
    return any(not jax.dtypes.issubdtype(array.dtype, jnp.inexact) for array in arrays)


def _split_as_input(derivative: jax.Array, x: object) -> jax.Array:
    """The derivative, with its last dimensions sharded as `x` is."""
    if not isinstance(x, jax.Array) or derivative.dtype == jax.dtypes.float0:
        return derivative
    if isinstance(x, jax.core.Tracer):
        typed = jax.typeof(x).sharding
        if typed.mesh.explicit_axes and not typed.mesh.manual_axes:
            with jax.sharding.use_abstract_mesh(typed.mesh):
                return jax.sharding.reshard(
                    derivative, with_leading_dims(typed, derivative.ndim - x.ndim)
                )
        if not jax_internals.compiler_chooses_layout(x):
            return derivative
        return laid_out_like(derivative, jnp.broadcast_to(x, derivative.shape))
    sharding = x.sharding
    if not isinstance(sharding, NamedSharding):
        return derivative
    sharding = with_leading_dims(sharding, derivative.ndim - x.ndim)
    if isinstance(derivative, jax.core.Tracer) and not sharding.mesh.explicit_axes:
        return jax.lax.with_sharding_constraint(derivative, sharding)
    return jax.device_put(derivative, sharding)


def with_leading_dims(sharding: NamedSharding, dims: int) -> NamedSharding:
    """The sharding of an array that has more dimensions in front, which aren't sharded."""
    return sharding.update(
        spec=PartitionSpec(*[None] * dims, *entries(full_spec(sharding.spec, 0)))
    )


def shardings_like(tree: Tree, params: Any) -> Tree:
    """A sharding for each leaf of gradients or optimizer state, to pass as `out_shardings`.

    A leaf gets the sharding of the parameter with its shape whose name ends as its own does. The
    others, such as Adam's count, are replicated.

    Args:
        tree: Arrays or shapes, as from `jax.eval_shape(optimizer.init, params)`.
        params: A sharded tree or model.
    """
    require_finite(tree)
    known = []
    for tensor in inspect(params).found:
        if tensor.layout.placement.mesh is None:
            raise ValueError(
                f"{tensor.layout.name} has no sharding to follow: it is {tensor.layout.placement}. "
                "Shard the parameters first, and call shardings_like outside jit."
            )
        sharding = tensor.array.sharding
        is_bare = tensor.value is params
        known += [
            ("" if is_bare else n, tensor.layout.shape, sharding) for n in tensor.layout.names
        ]
    parameters = Parameters(known)
    widest = max((sharding for *_, sharding in known), key=lambda s: s.num_devices)
    whole = NamedSharding(widest.mesh, PartitionSpec()) if hasattr(widest, "mesh") else widest

    def sharding_of(path: Any, leaf: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        shape = tuple(getattr(leaf, "shape", ()))
        unboxed = name.removesuffix(".value").removesuffix(".raw_value")  # Flax's boxes
        return parameters.owner_of(name, shape) or parameters.owner_of(unboxed, shape) or whole

    return jax.tree.map_with_path(sharding_of, tree)
