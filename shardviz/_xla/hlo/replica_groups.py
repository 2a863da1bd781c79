"""Reads which devices take part in a collective, in each of the ways that XLA writes it."""

import math
import re

import numpy as np
from numpy.typing import NDArray

from shardviz._core.placement import DeviceMesh

_LISTED = re.compile(r"(?:replica_groups|source_target_pairs)=\{((?:\{[\d,]*\},? ?)*)\}")
_IOTA = re.compile(r"replica_groups=\[([\d,]+)\]<=(\[[\d,]+\](?:T\([\d,]+\))?)")
_MESH = re.compile(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}")
_AXIS = re.compile(r"'([^']*)'(?::\((\d+)\)(\d+))?")


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _order(text: str) -> NDArray[np.int64]:
    """A list of numbers, or "[4,2]T(1,0)": counting numbers in that shape, transposed."""
    if not text.startswith("["):
        return np.array(_numbers(text))
    shape, _, transposition = map(_numbers, text.partition("T"))
    return (
        np.arange(math.prod(shape))
        .reshape(shape)
        .transpose(transposition or range(len(shape)))
        .ravel()
    )


def device_groups(attributes: str, devices: int) -> list[list[int]]:
    """Positions in the program's device order. For a permute, each source with its target."""
    if match := _LISTED.search(attributes):
        groups = [_numbers(group) for group in re.findall(r"\{[\d,]*\}", match[1])]
        return groups or [list(range(devices))]
    if match := _IOTA.search(attributes):
        return _order(match[2]).reshape(_numbers(match[1])).tolist()
    if match := _MESH.search(attributes):
        sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", match[1])}
        order = _order(match[2]) if match[2] else np.arange(math.prod(sizes.values()))
        return _along(order, sizes, _AXIS.findall(match[3]))
    raise ValueError("no device groups found")


def _along(
    order: NDArray[np.int64], sizes: dict[str, int], axes: list[tuple[str, str, str]]
) -> list[list[int]]:
    """Groups along whole axes, or along 'x':(2)4, the 4 that follow a factor of 2 within x."""
    shape: list[int] = []
    position: dict[tuple[str, str], int] = {}
    for name, size in sizes.items():
        done = 1
        for before, length, key in sorted(
            (int(b or 1), int(n or size), b) for a, b, n in axes if a == name
        ):
            shape += [before // done, length]
            position[name, key], done = len(shape) - 1, before * length
        shape.append(size // done)
    inner = [position[name, before] for name, before, _ in axes]
    outer = [dim for dim in range(len(shape)) if dim not in inner]
    grouped = order.reshape(shape).transpose(outer + inner)
    return grouped.reshape(-1, math.prod(shape[dim] for dim in inner)).tolist()


def axes_of(groups: list[list[int]], mesh: DeviceMesh) -> tuple[str, ...]:
    """The mesh axes along which the devices of a group differ."""
    coordinates = np.unravel_index(np.array(groups), tuple(mesh.sizes.values()))
    return tuple(a for a, c in zip(mesh.sizes, coordinates, strict=True) if (c != c[:, :1]).any())
