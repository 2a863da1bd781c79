"""Traces a prepared model as it would run, and a model that is given by its name or its config."""

from dataclasses import replace
from typing import Any

import jax
import torch

from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._core.errors import ShardingError
from shardviz._core.program import Gather, Program
from shardviz._inspect.inspection import inspect
from shardviz._models.members import is_tensor
from shardviz._planner.blueprints import blueprint, described_model
from shardviz._planner.layouts import usual_sharder
from shardviz._sharding.static_values import partition
from shardviz._torch.compat import jax_precision
from shardviz._torch.ops import known_shardings
from shardviz._torch.prepare.install import install, placement_on
from shardviz._torch.prepare.placer import Placer, batch_shardings, example_count
from shardviz._xla.compiling import Function, Request
from shardviz._xla.shapes import placed, shape_of
from shardviz._xla.torch_models import trace_module


def trace_prepared(
    model: torch.nn.Module, method: str | Function, request: Request, own: Placer
) -> Program:
    mesh, found = request.mesh or own.mesh, inspect(model)
    placement = placement_on(mesh, request.sharder or own.sharder)
    is_placed = request.mesh is None and not own.is_absent
    shapes, given = partition(jax.tree.map(shape_of, (request.args, request.kwargs)), is_tensor)
    pairs = zip(shapes, batch_shardings(placement.axes, shapes), strict=True)
    args, kwargs = given(shape if shape.sharding else placed(shape, to) for shape, to in pairs)
    shardings = placement.followers(found, "gradient")

    def grad(loss: Function, **options: Any) -> Function:
        def gradients(parameters: dict[str, jax.Array]) -> Any:
            grads, rest = jax.grad(loss, **options)(parameters)
            return jax.lax.with_sharding_constraint(grads, {n: shardings[n] for n in grads}), rest

        return gradients

    request = replace(
        request,
        args=args,
        kwargs=kwargs,
        grad=grad if request.grad is jax.grad else request.grad,
        mesh=mesh,
        sharder=None if is_placed else placement.sharder,
        may_scale=request.may_scale
        or (request.mesh is None and own.is_absent and not own.all_layers),
        keeps_result=True,
    )
    arrays = (tensor.value.jax() for tensor in found.found if is_on_jax(tensor.value))
    with known_shardings.assuming_axes(placement.axes), jax_precision.keeping(arrays):
        program = trace_module(model, method, request)

    def is_planned(gather: Gather) -> bool:
        """A recomputed block's input is kept sharded over the tensor axis, and gathered for use."""
        work, axes = gather.work, gather.collective.axes
        return bool(work and work.is_asked_for and axes == placement.axes.tensor)

    gathers = (replace(each, work=None) if is_planned(each) else each for each in program.gathers)
    return replace(program, gathers=tuple(gathers), keeps_batch_split=True)


def trace_named(source: Any, request: Request) -> Program:
    mesh = request.mesh
    if mesh is None or not (request.args or request.kwargs):
        raise TypeError(
            "A model's name or config needs a batch and a mesh, as in sv.trace(name, "
            'jax.ShapeDtypeStruct((8, 2048), "int32"), mesh=sv.Mesh.for_chip("v5e", {"data": 8})).'
        )
    title, model = described_model(source)
    sizes = {str(axis): size for axis, size in mesh.shape.items()}
    placement = placement_on(mesh, request.sharder or usual_sharder(blueprint(model), sizes))
    axes, inputs = placement.axes, jax.tree.leaves((request.args, request.kwargs))
    examples = example_count([value for value in inputs if is_tensor(value)])
    if (axes.dividing(axes.batch, examples) or ()) != axes.batch:
        parts = mesh.size // (sizes[axes.tensor[0]] if axes.tensor else 1)
        raise ShardingError(
            f"A batch of {examples} doesn't divide over the {parts} devices of "
            f"{' × '.join(axes.batch)}. Give it a multiple of {parts} examples."
        )
    install(model.train(request.grad is not None), placement, "none")
    program = trace_prepared(model, "forward", request, placement)
    return replace(program, title=title or program.title)
