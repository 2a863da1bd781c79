"""Torch modules and functions as pure JAX functions, whose ops are marked with their module."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import torch

from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._core.tensor import TensorLayout
from shardviz._core.types import Tree
from shardviz._inspect.read.jax_arrays import read_array
from shardviz._inspect.read.leaves import leaves
from shardviz._inspect.read.objects import Found
from shardviz._torch.runtime.jit import run_pure
from shardviz._torch.runtime.modules.jittable import JittableModule, uncompiled, unwrapped
from shardviz._xla.compiling import Progress
from shardviz._xla.hlo.origin import SCOPE
from shardviz._xla.traced_values import inspect_layout

ROOT_OUTPUT = "output"


@contextlib.contextmanager
def observed(
    modules: dict[str, torch.nn.Module],
    outputs: dict[str, TensorLayout],
    on_progress: Callable[[], object],
) -> Iterator[None]:
    """Fills `outputs` in running order. Their placements arrive when the program is compiled."""
    scopes: list[Any] = []

    def enter(number: int, *_: object) -> None:
        scope = jax.named_scope(f"{SCOPE}{number}")
        scope.__enter__()
        scopes.append(scope)  # only now, since Ctrl-C may come between the two

    def leave(name: str, _module: torch.nn.Module, _args: object, output: Tree) -> None:
        tensors = (leaf.value for leaf in leaves(output) if is_on_jax(leaf.value))
        # A loss comes first among a transformers model's outputs, but has no layout to speak of.
        array = min((tensor.jax() for tensor in tensors), key=lambda a: not a.ndim, default=None)
        if array is not None and name not in outputs:
            outputs[name] = read_array(name, array, "activation")
            inspect_layout(outputs[name], array, partial(outputs.__setitem__, name))
            on_progress()
        scopes.pop().__exit__(None, None, None)

    root = ROOT_OUTPUT if ROOT_OUTPUT not in modules else f"({ROOT_OUTPUT})"

    def leave_all() -> None:  # torch runs no hook after Ctrl-C
        while scopes:
            scopes.pop().__exit__(None, None, None)

    with contextlib.ExitStack() as undo:
        undo.callback(leave_all)
        for number, (name, module) in enumerate(modules.items()):
            undo.enter_context(uncompiled(module))
            undo.enter_context(
                module.register_forward_pre_hook(partial(enter, number), prepend=True)
            )
            undo.enter_context(
                module.register_forward_hook(partial(leave, name or root), always_call=True)
            )
        yield


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Tree, Tree]:
    """The result, and what the function wrote to its arguments."""
    return run_pure(function, lambda: jax.random.key(0), args, kwargs)


def pure_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: _call(function, *args, **kwargs)


class ModuleCall:
    """Calls a module as `call(parameters, others, *args, **kwargs)`, with arrays by name."""

    def __init__(
        self, model: torch.nn.Module, method: str | Callable[..., Any], progress: Progress
    ) -> None:
        model = unwrapped(model)
        self.modules = dict(model.named_modules())
        self.outputs: dict[str, TensorLayout] = {}
        self._call = partial(JittableModule(model).functional_call, method)
        self._progress = progress

    def __call__(self, parameters: Tree, others: Tree, /, *args: Any, **kwargs: Any) -> Any:
        def advance() -> None:
            self._progress.stage("Tracing", len(self.outputs) / len(self.modules))

        with observed(self.modules, self.outputs, advance):
            return _call(self._call, parameters, others, *args, **kwargs)


def is_trainable(tensor: Found) -> bool:
    return tensor.layout.kind == "parameter" and tensor.value.requires_grad
