"""JAX's transforms for torch functions, and JAX functions in torch's autograd.

Under each, random ops draw fresh values on every call. Options refer to the function's own
arguments and results, as they do in JAX.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import torch
from jax.sharding import PartitionSpec

from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._core.types import Tree
from shardviz._sharding.static_values import partition
from shardviz._sharding.torch_conversion import to_host
from shardviz._torch.compat.torchax_state import Key, next_key
from shardviz._torch.runtime.crossing import (
    Function,
    call_jax,
    call_torch,
    flatten,
    jax_view,
    stops_nowhere,
    torch_view,
)
from shardviz._torch.runtime.environment import running_torch
from shardviz._torch.runtime.jit import call_and_write, jit, run_pure
from shardviz._torch.runtime.modules.jittable import JittableModule


def j2t_autograd(fn: Function, call_jax: Function = call_jax) -> Function:
    """A JAX function as a torch function whose backward pass is `jax.vjp`'s.

    Arguments and results can be any pytrees. Call `backward` inside the torchax environment.
    """

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Tree:
        wanted, with_inputs = partition((args, kwargs), _requires_grad, stops_nowhere)
        with_outputs: Callable[[Sequence[Any]], Tree]

        def differentiable_part(*arrays: jax.Array) -> list[jax.Array]:
            nonlocal with_outputs
            args, kwargs = jax_view(with_inputs(arrays))
            outputs, with_outputs = partition(fn(*args, **kwargs), _is_inexact, stops_nowhere)
            return outputs

        with running_torch():
            tensors = _Vjp.apply(call_jax, differentiable_part, *wanted)
        return call_jax(lambda: with_outputs(tensors))  # converts the other results

    return call


class _Vjp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call_jax: Function, function: Function, *tensors: torch.Tensor) -> Any:
        ctx.call_jax, ctx.on_jax = call_jax, list(map(is_on_jax, tensors))
        outputs, ctx.pullback = call_jax(functools.partial(jax.vjp, function), *tensors)
        ctx.outputs = jax.eval_shape(lambda arrays: arrays, jax_view(outputs))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        def pull(pullback: Function, grads: Sequence[jax.Array | None]) -> tuple[jax.Array, ...]:
            pairs = zip(grads, ctx.outputs, strict=True)
            return pullback(
                [jax.numpy.zeros(y.shape, y.dtype) if g is None else g for g, y in pairs]
            )

        pairs = zip(ctx.call_jax(pull, ctx.pullback, grads), ctx.on_jax, strict=True)
        return None, None, *(grad if on_jax else to_host(grad.jax()) for grad, on_jax in pairs)


def _requires_grad(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _is_inexact(value: object) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.numpy.inexact)


Options = Mapping[str, Any] | None


def jax_jit(
    torch_function: Function,
    kwargs_for_jax_jit: Options = None,
    fix_for_buffer_donation: bool = False,
) -> Function:
    """`jax.jit`. As in torchax, `fix_for_buffer_donation` has no effect.

    Tensors that the function closes over become constants: pass weights as arguments.
    """
    if not isinstance(torch_function, torch.nn.Module):
        return jit(torch_function, kwargs_for_jax_jit or {})
    if kwargs_for_jax_jit:
        raise TypeError(
            "jax_jit would freeze this module's weights into the program. To compile a module "
            "with options, use JittableModule(module, extra_jit_args)."
        )
    return JittableModule(torch_function)


def jax_value_and_grad(
    torch_function: Function, kwargs_for_value_and_grad: Options = None
) -> Function:
    """`jax.value_and_grad`."""
    options = dict(kwargs_for_value_and_grad or {})
    has_aux = options.pop("has_aux", False)

    def transformed(key: Key, /, *args: Any, **kwargs: Any) -> Any:
        def loss(*args: Any, **kwargs: Any) -> Any:
            result, writes = run_pure(torch_function, key, args, kwargs)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError("With has_aux, the function must return a pair: (loss, aux).")
            return result[0] if has_aux else result, (result[1] if has_aux else None, writes)

        differentiated = jax.value_and_grad(loss, has_aux=True, **options)
        (value, (aux, writes)), grads = differentiated(*args, **kwargs)
        return ((value, aux) if has_aux else value, grads), writes

    return _for_torch(transformed, torch_function)


def gradient_checkpoint(torch_function: Function, kwargs: Options = None) -> Function:
    """`jax.checkpoint`. The backward pass sees the same random values as the forward pass."""
    options = kwargs or {}

    def transformed(key: Key, /, *args: Any, **kwargs: Any) -> Any:
        def pure(*args: Any, **kwargs: Any) -> Any:
            return run_pure(torch_function, key, args, kwargs)

        return jax.checkpoint(pure, **options)(*args, **kwargs)

    return _for_torch(transformed, torch_function)


def jax_shard_map(torch_function: Function, kwargs_for_jax_shard_map: Options = None) -> Function:
    """`jax.shard_map`. Random values differ along the mesh axes that `out_specs` names."""
    options = dict(kwargs_for_jax_shard_map or {})
    if "out_specs" not in options:
        raise TypeError("jax_shard_map needs options: {'mesh':, 'in_specs':, 'out_specs':}.")
    axes = tuple(sorted({*jax.tree.leaves([[*s] for s in jax.tree.leaves(options["out_specs"])])}))
    write_specs = jax.tree.map(
        lambda spec: PartitionSpec() if spec is None else spec,
        options.get("in_specs"),
        is_leaf=lambda spec: spec is None,
    )
    options["out_specs"] = (options["out_specs"], write_specs)

    def transformed(key: Key, /, *args: Any) -> Any:
        _, structure = flatten(args)

        def local_key() -> jax.Array:
            return jax.random.fold_in(key(), jax.lax.axis_index(axes)) if axes else key()

        def local(*args: Any) -> Any:
            result, writes = run_pure(torch_function, local_key, args, {})
            return result, structure.unflatten(writes)

        result, writes = jax.shard_map(local, **options)(*args)
        return result, structure.flatten_up_to(writes)

    return _for_torch(transformed, torch_function)


def fori_loop(
    lower: Any, upper: Any, body_fun: Function, init_val: Any, *, unroll: int | bool | None = None
) -> Any:
    """`jax.lax.fori_loop`. Each iteration draws its own random values."""
    key = next_key()

    def body(i: jax.Array, carry: Any) -> Any:
        return run_pure(body_fun, lambda: jax.random.fold_in(key, i), (i, carry), {})[0]

    return call_jax(jax.lax.fori_loop, lower, upper, torch_view(body), init_val, unroll=unroll)


def wrap_jax_jit(
    torch_function: Function, jax_jit_func: Function = jax.jit, kwargs_for_jax: Options = None
) -> Function:
    """Applies any JAX transform, such as `jax.vmap`, to a torch function."""
    ours: dict[Function, Function] = {
        jax.jit: jax_jit,
        jax.value_and_grad: jax_value_and_grad,
        jax.checkpoint: gradient_checkpoint,
        jax.shard_map: jax_shard_map,
    }
    if jax_jit_func in ours:
        return ours[jax_jit_func](torch_function, kwargs_for_jax)

    @torch.enable_grad()  # as under the four above, so that a `no_grad` inside it can be seen
    def function(*args: Any, **kwargs: Any) -> Any:
        return call_torch(torch_function, *args, **kwargs)

    functools.update_wrapper(function, torch_function, updated=())
    return torch_view(jax_jit_func(function, **(kwargs_for_jax or {})))


def _for_torch(transformed: Function, original: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        key = next_key()
        return call_and_write(functools.partial(transformed, lambda: key), args, kwargs)

    return functools.update_wrapper(call, original, updated=())
