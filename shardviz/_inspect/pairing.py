"""Finds the parameter that a gradient or an optimizer's tensor belongs to."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from shardviz._core.snapshot import Snapshot
from shardviz._core.tensor import TensorLayout
from shardviz._core.types import LOOSE_KINDS, TRAINING_KINDS, Shape

T = TypeVar("T")

_GRADIENT = re.compile(r"(^|\.)grad(ient)?s?($|\.)")
# A loose array, as in {"x": x, "x_grad": ..., "grad(f)(x)": ...}, has no path to go by.
_LOOSE_GRADIENT = re.compile(r"(?<![a-z])grad(ient)?s?(?![a-z])", re.IGNORECASE)


def _endings(name: str) -> Iterator[str]:
    """ "a.b.c", "b.c", "c"."""
    while name:
        yield name
        name = name.partition(".")[2]


class Parameters(Generic[T]):
    """Looks parameters up by shape and by the longest ending that two names share."""

    def __init__(self, parameters: Iterable[tuple[str, Shape, T]]) -> None:
        self._whole: dict[tuple[str, Shape], T] = {}
        self._partial: dict[tuple[str, Shape], list[T]] = {}
        for name, shape, parameter in parameters:
            self._whole[name, shape] = parameter
            for ending in _endings(name):
                self._partial.setdefault((ending, shape), []).append(parameter)

    def owner_of(self, name: str, shape: Shape) -> T | None:
        for key in ((ending, shape) for ending in (*_endings(name), "")):
            if key in self._whole:
                return self._whole[key]
            if len(self._partial.get(key, ())) == 1:
                return self._partial[key][0]
        return None


def is_gradient(tensor: TensorLayout) -> bool:
    name = tensor.name
    if "rad" not in name or tensor.kind == "gradient":
        return tensor.kind == "gradient"
    return bool((_GRADIENT if "." in name or tensor.kind else _LOOSE_GRADIENT).search(name))


def parameter_of(snapshot: Snapshot) -> dict[str, TensorLayout]:
    """By name, the parameter of each gradient and of each tensor of optimizer state."""
    if "parameters" not in snapshot.memo:
        snapshot.memo["parameters"] = _pair(snapshot.tensors)
    return snapshot.memo["parameters"]


def _pair(tensors: Sequence[TensorLayout]) -> dict[str, TensorLayout]:
    following = {t.name: t for t in tensors if t.kind in TRAINING_KINDS or is_gradient(t)}
    if not following:
        return {}
    others = [t for t in tensors if t.name not in following and t.kind not in LOOSE_KINDS]
    parameters = Parameters((name, t.shape, t) for t in others for name in t.names)
    loose = {t.name: t for t in others if "." not in t.name}

    def owner(tensor: TensorLayout) -> TensorLayout | None:
        if named := parameters.owner_of(tensor.name.removesuffix(".grad"), tensor.shape):
            return named
        if len(others) == 1:
            return others[0] if others[0].shape == tensor.shape else None
        if "." in tensor.name:
            return None
        mentioned = (loose.get(word) for word in reversed(re.split(r"[\W_]+", tensor.name)))
        alike = [t for t in loose.values() if t.shape == tensor.shape]
        agreed = alike[:1] if len({t.placement for t in alike}) == 1 else []
        return next((t for t in (*mentioned, *agreed) if t and t.shape == tensor.shape), None)

    return {name: parameter for name, t in following.items() if (parameter := owner(t))}
