"""Marks a torch module's operations with its name, and asks where its output will be placed."""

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
from shardviz._torch.runtime.modules.jittable import uncompiled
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
