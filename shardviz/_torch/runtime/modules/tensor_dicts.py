"""The `params` and `buffers` of a JittableModule: ordinary dicts that follow the model."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import torch

from shardviz._torch.runtime.modules.module_state import State, Tensors


class _Buffers(dict[str, Any]):
    """A dict, as in torchax, that is also the method which it hides."""

    model: torch.nn.Module

    def __call__(self, recurse: bool = True) -> Iterator[torch.Tensor]:
        return self.model.buffers(recurse)


def _split(buffers: _Buffers) -> tuple[Any, Any]:
    names = tuple(sorted(buffers))
    return [(jax.tree_util.DictKey(name), buffers[name]) for name in names], names


def _join(names: Any, values: Any) -> Any:
    """A plain dict, so that a step which is fed its own result compiles once."""
    return dict(zip(names, values, strict=True))


jax.tree_util.register_pytree_with_keys(_Buffers, _split, _join)


class TensorDicts:
    """Hands out the dicts, and moves what users put in them into the model.

    `params` must be a plain dict to match optimizer state and shardings as a pytree, so it can't
    report writes. They are found by comparing it with a copy.
    """

    _copy: Tensors

    def __init__(self, model: torch.nn.Module, merge_ties: bool) -> None:
        self._model, self.merge_ties = model, merge_ties
        self._forget()

    def current(self) -> tuple[Tensors, Tensors]:
        self.flush()
        params, buffers = State(self._model, self.merge_ties).split()
        if (_ids(params), _ids(buffers)) != (_ids(self._params), _ids(self._buffers)):
            self._hand_out(params, buffers)
        return self._params, self._buffers

    def assign(self, tensors: Mapping[str, Any]) -> None:
        self.flush()
        State(self._model, self.merge_ties).assign(tensors)
        self._forget()

    def flush(self) -> None:
        held = self._params | self._buffers
        changed = {name: new for name, new in held.items() if new is not self._copy.get(name)}
        if changed:
            self._copy = held  # first, so that a bad item raises only once
            State(self._model, self.merge_ties).assign(changed)

    def _forget(self) -> None:
        self._hand_out({}, {})

    def _hand_out(self, params: Tensors, buffers: Tensors) -> None:
        self._params, self._buffers, self._copy = params, _Buffers(buffers), params | buffers
        self._buffers.model = self._model


def _ids(tensors: Tensors) -> dict[str, int]:
    return {name: id(tensor) for name, tensor in tensors.items()}
