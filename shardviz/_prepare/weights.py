"""A module's tensors and settings, read anew only when something in it has changed."""

import operator
from collections.abc import Hashable
from itertools import chain
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import torch

from shardviz._compat import torch_internals
from shardviz._prepare.placement import Placer
from shardviz._prepare.surroundings import Surroundings
from shardviz._runtime.modules.settings import settings
from shardviz._runtime.modules.state import LENDING, State


class Held(NamedTuple):
    names: list[str]
    tensors: list[Any]
    shardings: list[jax.sharding.Sharding]
    gradient_shardings: list[jax.sharding.Sharding]
    version: int
    """Equal for equal settings and layouts."""


class Weights:
    def __init__(self, module: torch.nn.Module, root: torch.nn.Module, placement: Placer) -> None:
        self._module, self._root, self._placement = module, root, placement
        self._tables: list[dict[Any, Any]] = []
        self._lists: list[list[Any]] = []
        self.around = Surroundings(torch.nn.Module())
        self._seen: list[Any] = [None]
        self._versions: dict[Hashable, int] = {}
        self._held = Held([], [], [], [], 0)

    def current(self) -> tuple[Held, list[jax.Array]]:
        """It runs on every call, so it only compares the module's attributes by identity."""
        with LENDING:
            values = self._values()
            if len(values) != len(self._seen) or not all(map(operator.is_, values, self._seen)):
                self._read()
            arrays = [tensor.jax() for tensor in self._held.tensors]
            if [array.sharding for array in arrays] != self._held.shardings:
                self._read()
                arrays = [tensor.jax() for tensor in self._held.tensors]
            return self._held, arrays

    def accept_changes(self) -> None:
        """A counter that tracing itself advances would otherwise make every call trace."""
        with LENDING:
            if any(map(operator.is_not, self._values(), self._seen)):
                self._read(self._held.version)

    def _values(self) -> list[Any]:
        own = chain.from_iterable(map(dict.values, self._tables))
        return [*own, *chain(*self._lists), *self.around.values()]

    def _read(self, version: int | None = None) -> None:
        found = self._placement.settle(self._root)
        of_gradient = self._placement.followers(found, "gradient")
        by_tensor = {id(t.value): of_gradient.get(t.layout.name) for t in found.found}
        params, buffers = State(self._module).split()
        tensors: list[Any] = [*params.values(), *buffers.values()]
        shardings = [tensor.jax().sharding for tensor in tensors]
        names = [*params, *buffers]
        self.around = Surroundings(self._module)
        key = settings(self._module), self.around.state(), *names, *shardings
        version = self._versions.setdefault(
            key, len(self._versions) if version is None else version
        )
        followers = [by_tensor.get(id(t)) or own for t, own in zip(tensors, shardings, strict=True)]
        self._held = Held(names, tensors, shardings, followers, version)

        tables: dict[int, Any] = {}
        self._lists = []
        for module in self._module.modules():
            own: list[Any] = [vars(module), *torch_internals.module_stores(module)]
            own += torch_internals.forward_hook_tables(module)
            for value in map(vars(module).get, torch_internals.plain_attributes(module)):
                if isinstance(value, list):
                    self._lists.append(value)
                elif not (callable(value) or isinstance(value, torch.Tensor)):
                    own.append(value if isinstance(value, dict) else getattr(value, "__dict__", {}))
            tables |= {id(table): table for table in own if type(table) is not MappingProxyType}
        self._tables = list(tables.values())
        self._seen = self._values()
