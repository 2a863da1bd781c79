"""Torch modules and functions as pure JAX functions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import torch
from tqdm.auto import tqdm

from shardviz._read.objects import Found
from shardviz._records.tensor import TensorLayout
from shardviz._records.types import Tree
from shardviz._runtime.modules.jittable import JittableModule, unwrapped
from shardviz._runtime.side_effects import run_pure
from shardviz._trace.hooks import observed

_MANY_MODULES = 100


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Tree, Tree]:
    """The result, and what the function wrote to its arguments."""
    return run_pure(function, lambda: jax.random.key(0), args, kwargs)


def pure_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: _call(function, *args, **kwargs)


class ModuleCall:
    """Calls a module as `call(parameters, others, *args, **kwargs)`, with arrays by name."""

    def __init__(self, model: torch.nn.Module, method: str | Callable[..., Any]) -> None:
        model = unwrapped(model)
        self.modules = dict(model.named_modules())
        self.outputs: dict[str, TensorLayout] = {}
        self._call = partial(JittableModule(model).functional_call, method)
        self.progress = tqdm(
            desc="Tracing",
            total=2 * len(self.modules),  # compiling takes about as long again
            bar_format="{l_bar}{bar}| {elapsed}",
            disable=len(self.modules) < _MANY_MODULES,
        )

    def __call__(self, parameters: Tree, others: Tree, /, *args: Any, **kwargs: Any) -> Any:
        with observed(self.modules, self.outputs, self.progress.update):
            result = _call(self._call, parameters, others, *args, **kwargs)
        self.progress.set_description("Compiling")
        return result


def is_trainable(tensor: Found) -> bool:
    return tensor.layout.kind == "parameter" and tensor.value.requires_grad
