"""Turns what the user wants traced into a pure function, and has it compiled."""

import contextlib
import sys
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jax

from shardviz._compat import tpu_compiler
from shardviz._place import models
from shardviz._read.leaves import Modules, leaves
from shardviz._read.members import is_module, is_torch, is_torch_module
from shardviz._read.variables import parameter_names
from shardviz._records.communication import Program
from shardviz._records.types import Tree
from shardviz._trace.compiling import Function, Request, compile_call
from shardviz._trace.nnx_modules import ModuleNames
from shardviz._trace.progress import Progress
from shardviz._trace.shapes import Arguments, shape_of

if TYPE_CHECKING:
    from shardviz._prepare.placement import Placer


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
        named = replace(request, names=parameter_names(function))
        return _trace_function(function, getattr(function, "__name__", "function"), named)

    def call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(model, method)(*args, **kwargs)

    if is_torch_module(model):
        return _trace_module(
            model, "forward" if method in ("__call__", "forward") else call, request
        )
    return _trace_function(
        call, type(model).__name__, replace(request, args=(model, *args), names=("",))
    )


def _trace_function(function: Function, title: str, request: Request) -> Program:
    args = request.args
    modules: Modules = {}
    if request.mesh and request.sharder and args:
        mesh, sharder = request.mesh, request.sharder

        def for_state(name: str, shape: Any) -> Any:
            return sharder(name, shape) if shape.shape else jax.P()  # a count of steps

        def place(number: int, arg: Any) -> Any:
            shapes = jax.tree.map(shape_of, arg)
            return models.shard_model(shapes, mesh, for_state if number else sharder)

        # Nothing can lie on chips that aren't here, so an optimizer is placed as its model is.
        is_absent = tpu_compiler.is_absent(mesh.devices.flat[0])
        placed = (
            place(number, arg) if not number or (is_absent and is_module(arg)) else arg
            for number, arg in enumerate(args)
        )
        request = replace(request, args=tuple(placed))
    is_slow = Arguments(request.args, request.kwargs, request.mesh).platform == "tpu"
    with Progress(shown=is_slow) as progress:
        compiled = partial(compile_call, title, request=request, progress=progress)
        if any(is_torch(leaf.value) for leaf in leaves((args, request.kwargs), modules)):
            from shardviz._trace.torch_calls import pure_function

            return compiled(pure_function(function))
        if modules:
            names = ModuleNames()
            # A mark can make two modules unlike where the function needs them alike, to stack them.
            with contextlib.suppress(_FunctionFailed):
                return compiled(_with_updates(function, names), modules=lambda: names.names)
        return compiled(_with_updates(function))


class _FunctionFailed(Exception):
    pass


def _with_updates(function: Function, names: ModuleNames | None = None) -> Function:
    """Also returns what the function changed in its arguments, as an NNX step does in its model."""

    def call(*args: Any, **kwargs: Any) -> tuple[Tree, Tree]:
        before = jax.tree.leaves((args, kwargs))
        if names is None:
            result = function(*args, **kwargs)
        else:
            try:
                with names.marking((args, kwargs)):
                    result = function(*args, **kwargs)
            except (ValueError, TypeError) as error:
                raise _FunctionFailed from error
        old = set(map(id, before))
        after = jax.tree.leaves((args, kwargs))
        return result, [x for x in after if isinstance(x, jax.Array) and id(x) not in old]

    return call


def placement_of(model: Any) -> "Placer | None":
    """That of a model which has been prepared."""
    preparing = sys.modules.get("shardviz._prepare.models")
    return preparing.placement_of(model) if preparing and is_torch_module(model) else None


def _trace_module(model: Any, method: str | Function, request: Request) -> Program:
    from shardviz._trace.torch_modules import trace_module

    if placement := placement_of(model):
        from shardviz._trace.prepared_models import trace_prepared

        return trace_prepared(model, method, request, placement)
    return trace_module(model, method, request)
