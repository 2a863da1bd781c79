"""grad and its kin, for JAX and torchax tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from shardviz._core.types import Tree
from shardviz._models.members import is_torch
from shardviz._sharding.derivatives import following_inputs

Function = Callable[..., Any]
Argnums = int | Sequence[int]


def has_torch(tree: Tree) -> bool:
    return any(map(is_torch, jax.tree.leaves(tree)))


def _derivative(
    transform: Function, fun: Function, argnums: Argnums, has_aux: bool, **options: Any
) -> Function:
    def on_jax(function: Function) -> Function:
        return following_inputs(transform, function, argnums, has_aux, **options)

    for_arrays = on_jax(fun)

    @functools.wraps(fun, updated=())
    def differentiate(*args: Any, **kwargs: Any) -> Any:
        if not has_torch((args, kwargs)):
            return for_arrays(*args, **kwargs)
        from shardviz import interop

        return interop.wrap_jax_jit(fun, on_jax)(*args, **kwargs)

    return differentiate


def grad(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Function:
    """`jax.grad`, with each gradient sharded as its input is. It takes torchax tensors too.

    For an NNX model with random state, as dropout has, it is `nnx.grad`.
    """
    options = {"holomorphic": holomorphic, "allow_int": allow_int}
    return _derivative(jax.grad, fun, argnums, has_aux, **options)


def value_and_grad(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Function:
    """`jax.value_and_grad`, with each gradient sharded as its input is."""
    options = {"holomorphic": holomorphic, "allow_int": allow_int}
    return _derivative(jax.value_and_grad, fun, argnums, has_aux, **options)


def jacrev(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Function:
    """`jax.jacrev`, with the Jacobian's input dimensions sharded as the input is."""
    options = {"holomorphic": holomorphic, "allow_int": allow_int}
    return _derivative(jax.jacrev, fun, argnums, has_aux, **options)


def jacfwd(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Function:
    """`jax.jacfwd`, with the Jacobian's input dimensions sharded as the input is."""
    return _derivative(jax.jacfwd, fun, argnums, has_aux, holomorphic=holomorphic)
