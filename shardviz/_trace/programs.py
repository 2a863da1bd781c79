"""Compiles a call from shapes alone, and records what it would move."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from shardviz._compat import hlo_dump
from shardviz._model.inspection import inspect, snapshot_of
from shardviz._place import models
from shardviz._read.hlo import read_collectives
from shardviz._read.jax_arrays import read_mesh
from shardviz._read.leaves import leaves
from shardviz._read.members import is_module, is_tensor, is_torch, is_torch_module
from shardviz._records import words
from shardviz._records.communication import Program
from shardviz._records.errors import warn
from shardviz._records.snapshot import Snapshot
from shardviz._records.types import Tree
from shardviz._sharders.asking import Sharder
from shardviz._trace.shapes import Arguments, placed, shape_of, widest_mesh

if TYPE_CHECKING:
    import torch

Function = Callable[..., Any]


@dataclass(frozen=True)
class Request:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad: Function | None
    mesh: Mesh | None
    sharder: Sharder | None


def trace_call(function: Function, request: Request) -> Program:
    """A model's weights become arguments, wherever it stands, so that their layout counts."""
    owner: Any = getattr(function, "__self__", None)
    if is_module(function):
        model, method, args = function, "__call__", request.args
    elif is_module(owner):
        model, method, args = owner, function.__name__, request.args
    elif request.args and is_torch_module(request.args[0]):
        return _trace_module(request.args[0], function, replace(request, args=request.args[1:]))
    else:
        return _trace_function(function, getattr(function, "__name__", "function"), request)

    def call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(model, method)(*args, **kwargs)

    if is_torch_module(model):
        return _trace_module(
            model, "forward" if method in ("__call__", "forward") else call, request
        )
    return _trace_function(call, type(model).__name__, replace(request, args=(model, *args)))


def _trace_function(function: Function, title: str, request: Request) -> Program:
    args = request.args
    if any(is_torch(leaf.value) for leaf in leaves((args, request.kwargs))):
        from shardviz._trace.torch_calls import pure_function

        function = pure_function(function)
    if request.mesh and request.sharder and args:
        first = models.shard_model(jax.tree.map(shape_of, args[0]), request.mesh, request.sharder)
        args = (first, *args[1:])
    return _compile(title, function, replace(request, args=args))


def _trace_module(model: "torch.nn.Module", method: str | Function, request: Request) -> Program:
    from shardviz._trace.torch_calls import ModuleCall, is_trainable

    inspection = found, structure, snapshot = inspect(model, may_be_empty=True)
    shapes = [shape_of(tensor.value) for tensor in found]
    if request.mesh and request.sharder:
        shardings = models.destinations(inspection, request.mesh, request.sharder).shardings
        shapes = list(map(placed, shapes, shardings))
    elif found and not snapshot.meshes:
        raise ValueError(
            f"This {snapshot.title} is on no device. Shard it first, or pass mesh= and sharder= "
            "to trace it as if it were."
        )
    parameters: dict[str, Any] = {}
    others: dict[str, Any] = {}
    for tensor, shape in zip(found, shapes, strict=True):
        (parameters if is_trainable(tensor) else others)[tensor.layout.name] = shape
    call = ModuleCall(model, method)
    with call.progress:
        with_state = replace(request, args=(parameters, others, *request.args))
        program = _compile(snapshot.title, call, with_state, list(call.modules))
        call.progress.update(2 * len(call.modules) - call.progress.n)
    return replace(
        program,
        inputs=snapshot_of(
            jax.tree.map(shape_of, (request.args, request.kwargs)), may_be_empty=True
        ),
        activations=Snapshot(f"{snapshot.title} activations", tuple(call.outputs.values())),
        attention_modules=tuple(
            filter(None, structure.facts.head_sizes | structure.facts.head_counts)
        ),
    )


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value") or "input"


def _floats(tree: Tree) -> dict[str, jax.Array]:
    """What can be differentiated by: not counters, keys or flags."""
    named = ((_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree))
    floats = {n: x for n, x in named if is_tensor(x) and jnp.issubdtype(x.dtype, jnp.inexact)}
    if not floats:
        raise ValueError(
            "There is nothing to differentiate by: grad=True needs trainable parameters in a "
            "module, or floating-point arrays in a function's first argument."
        )
    return floats


def _warn_of_constants(traced: Any, title: str) -> None:
    shardings = (getattr(constant, "sharding", None) for constant in traced.jaxpr.consts)
    if split := sum(not sharding.is_fully_replicated for sharding in shardings if sharding):
        warn(
            f"{title} closes over {words.count(split, 'sharded array')}, which jit builds into the "
            "program as constants, whatever their layout. Pass the model or weights as arguments."
        )


def _loss(result: Tree) -> jax.Array:
    """The sum of the first floating-point array, which is the loss of a model that has one."""
    for array in jax.tree.leaves(result):
        if jnp.issubdtype(jnp.result_type(array), jnp.floating):
            return jnp.sum(array)
    raise TypeError("grad=True needs a floating-point result to differentiate.")


def _compile(
    title: str, function: Function, request: Request, modules: Sequence[str] = ()
) -> Program:
    arguments = Arguments(request.args, request.kwargs, request.mesh)

    def program(tensors: list[jax.Array]) -> tuple[Any, Any]:
        """The outputs and the gradients."""
        args, kwargs = arguments.given(tensors)
        if request.grad is None:
            return function(*args, **kwargs), None

        def loss(floats: dict[str, Any]) -> tuple[Any, Any]:
            first = jax.tree.map_with_path(lambda path, x: floats.get(_name(path), x), args[0])
            value = _loss(function(first, *args[1:], **kwargs))
            return value, value

        return request.grad(loss, has_aux=True)(_floats(args[0]))[::-1]

    with jax.set_mesh(arguments.mesh) if arguments.mesh else contextlib.nullcontext():
        traced = hlo_dump.trace_afresh(program, arguments.shapes)
        lowered = traced.lower()
        compiled, text = hlo_dump.compile_with_dump(lowered)
    _warn_of_constants(traced, title)
    shardings = jax.tree.leaves(compiled.output_shardings)
    results, structure = jax.tree.flatten(lowered.out_info)
    outputs, gradients = jax.tree.unflatten(structure, map(placed, results, shardings))

    jax_mesh = arguments.mesh or widest_mesh(shardings)
    mesh = read_mesh(jax_mesh) if jax_mesh else None
    shardings += [shape.sharding for shape in arguments.shapes if shape.sharding]
    devices = {device for sharding in shardings for device in sharding.device_set}
    if len(devices) > 1 and not (mesh and text):
        cause = "XLA wrote no dump of it" if mesh else "its inputs need a NamedSharding"
        raise ValueError(f"Can't read the collectives of {title}: {cause}.")
    collectives, gathers = read_collectives(text, mesh, modules) if text and mesh else ((), ())
    args, kwargs = arguments.given(arguments.shapes)
    return Program(
        title,
        next((device.platform for device in devices), jax.default_backend()),
        mesh,
        tuple(collectives),
        tuple(gathers),
        inputs=snapshot_of((args, kwargs), may_be_empty=True),
        activations=replace(
            snapshot_of({"output": outputs}, may_be_empty=True), title=f"{title} output"
        ),
        gradients=snapshot_of({"params": _floats(args[0]), "grads": gradients})
        if request.grad
        else None,
    )
