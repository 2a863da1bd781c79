"""Compiles a call from shapes alone, and records what it would move."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardviz._compat import hlo_dump
from shardviz._place import models
from shardviz._place.specs import Sharder, shapedtype
from shardviz._read.hlo import read_collectives
from shardviz._read.jax_arrays import read_mesh
from shardviz._read.leaves import is_tensor, is_torch, leaves
from shardviz._read.objects import inspect, read
from shardviz._records import words
from shardviz._records.communication import Program
from shardviz._records.snapshot import Snapshot

Function = Callable[..., Any]


def trace_function(
    function: Function,
    args: Any,
    kwargs: Any,
    grad: Function | None,
    mesh: Mesh | None,
    sharder: Sharder | None,
) -> Program:
    title = getattr(function, "__name__", type(function).__name__)
    if any(is_torch(leaf.value) for leaf in leaves((args, kwargs))):
        from shardviz._trace.torch_calls import pure_function

        function = pure_function(function)
    if mesh is not None and sharder is not None and args:
        shapes = jax.tree.map(_shape_of, args[0])
        args = (models.shard_model(shapes, mesh, sharder), *args[1:])
    return _compile(title, function, args, kwargs, grad, mesh)


def trace_module(
    model: Any,
    args: Any,
    kwargs: Any,
    grad: Function | None,
    mesh: Mesh | None,
    sharder: Sharder | None,
) -> Program:
    from shardviz._read.torch_modules import wrapped_module
    from shardviz._trace.torch_calls import ModuleCall, is_trainable

    reading = inspect(model)
    shapes = [_shape_of(tensor.value) for tensor in reading.found]
    if mesh is not None and sharder is not None:
        shardings = models.destinations(reading, mesh, sharder).shardings
        shapes = [_placed(*pair) for pair in zip(shapes, shardings, strict=True)]
    elif mesh is None and not reading.snapshot.meshes:
        raise ValueError(
            f"This {reading.snapshot.title} is on no device. Shard it first, or pass mesh= and "
            "sharder= to trace it as if it were."
        )
    parameters, others = (
        {
            t.layout.name: s
            for t, s in zip(reading.found, shapes, strict=True)
            if is_trainable(t) == trains
        }
        for trains in (True, False)
    )
    call = ModuleCall(wrapped_module(model))
    with call.progress:
        title, names = reading.snapshot.title, list(call.modules)
        program = _compile(title, call, (parameters, others, *args), kwargs, grad, mesh, names)
        call.progress.update(2 * len(names) - call.progress.n)
    return replace(
        program,
        inputs=_snapshot(jax.tree.map(_shape_of, (args, kwargs))),
        activations=Snapshot(f"{title} activations", tuple(call.outputs.values())),
        attention_modules=tuple(filter(None, reading.facts.head_sizes | reading.facts.head_counts)),
    )


def _shape_of(value: Any) -> Any:
    """A tensor's shape and dtype, with its sharding if it spans several devices."""
    if not is_tensor(value):
        return value
    if is_torch(value) and hasattr(value, "jax"):
        value = value.jax()
    dtype = (
        shapedtype((), str(value.dtype).removeprefix("torch.")).dtype
        if is_torch(value)
        else value.dtype
    )
    sharding = getattr(value, "sharding", None)
    spans = sharding is not None and (
        sharding.num_devices > 1 or isinstance(sharding, NamedSharding)
    )
    stored = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(tuple(value.shape), stored, sharding=sharding if spans else None)


def _placed(shape: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=sharding)


def _snapshot(tree: Any) -> Snapshot:
    return read(tree) if leaves(tree) else Snapshot("nothing", ())


def _mesh_of(shardings: Any) -> Mesh | None:
    meshes: list[Any] = [
        s.mesh for s in shardings if isinstance(s, NamedSharding) and not s.mesh.empty
    ]
    if not all(isinstance(mesh, Mesh) for mesh in meshes):
        raise ValueError("An AbstractMesh can't be compiled for. Emulate it with ensure_devices.")
    return max(meshes, key=lambda mesh: (mesh.size, len(mesh.shape)), default=None)


def _loss(result: Any) -> Any:
    """A result's own loss if it has one, or else the sum of its first floating-point array."""
    floats = [
        x for x in jax.tree.leaves(result) if jnp.issubdtype(jnp.result_type(x), jnp.floating)
    ]
    if not floats:
        raise TypeError("grad=True needs a floating-point result to differentiate.")
    return jnp.sum(floats[0])


def _compile(
    title: str,
    function: Function,
    args: Any,
    kwargs: Any,
    grad: Function | None,
    mesh: Mesh | None,
    modules: list[str] | None = None,
) -> Program:
    values, structure = jax.tree.flatten(jax.tree.map(_shape_of, (args, kwargs)))
    # Tensors are the program's arguments; flags and numbers stay Python values.
    shapes = {i: value for i, value in enumerate(values) if is_tensor(value)}
    mesh = mesh or _mesh_of(shape.sharding for shape in shapes.values())
    if mesh is not None:
        whole = NamedSharding(mesh, PartitionSpec())
        shapes = {i: _placed(shape, shape.sharding or whole) for i, shape in shapes.items()}

    def with_tensors(tensors: dict[int, Any]) -> Any:
        return jax.tree.unflatten(structure, (dict(enumerate(values)) | tensors).values())

    def program(tensors: dict[int, Any]) -> tuple[Any, Any]:
        args, kwargs = with_tensors(tensors)
        if grad is None:
            return function(*args, **kwargs), None

        def loss(first: Any) -> tuple[Any, Any]:
            value = _loss(function(first, *args[1:], **kwargs))
            return value, value

        return grad(loss, has_aux=True)(args[0])[::-1]

    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        lowered = hlo_dump.lower_afresh(program, shapes)
        compiled, text = hlo_dump.compile_with_dump(lowered)
    shardings = jax.tree.leaves(compiled.output_shardings)
    infos, out_structure = jax.tree.flatten(lowered.out_info)
    outputs, gradients = jax.tree.unflatten(out_structure, map(_placed, infos, shardings))
    mesh = mesh or _mesh_of(shardings)
    devices = {
        d
        for s in (*shardings, *(x.sharding for x in shapes.values() if x.sharding))
        for d in s.device_set
    }
    if len(devices) > 1 and (mesh is None or text is None):
        raise ValueError(
            f"Can't read this program's collectives on {words.count(len(devices), 'device')}: "
            + ("XLA wrote no dump of it." if mesh else "its inputs need a NamedSharding.")
        )
    named_mesh = read_mesh(mesh) if mesh else None
    collectives, gathers = (
        read_collectives(text, named_mesh, modules or ()) if text and named_mesh else ((), ())
    )
    placed_args, placed_kwargs = with_tensors(shapes)
    return Program(
        title,
        next((device.platform for device in devices), jax.default_backend()),
        named_mesh,
        tuple(collectives),
        tuple(gathers),
        inputs=_snapshot((placed_args, placed_kwargs)),
        activations=replace(_snapshot({"output": outputs}), title=f"{title} output"),
        gradients=read({"params": placed_args[0], "grads": gradients}) if grad else None,
    )
