"""Torch modules and functions as pure JAX functions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import torch

from shardviz._core.tensor import TensorLayout
from shardviz._core.types import Tree
from shardviz._inspect.read.objects import Found
from shardviz._torch.runtime.modules.jittable import JittableModule, unwrapped
from shardviz._torch.runtime.side_effects import run_pure
from shardviz._xla.progress import Progress
from shardviz._xla.torch_hooks import observed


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
