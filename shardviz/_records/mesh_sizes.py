"""Checks a mesh that is given as axis sizes."""

import math
import operator
from collections.abc import Mapping
from typing import Any

from shardviz._records.placement import MAX_DEVICES


def axis_sizes(mesh: Any) -> dict[str, int]:
    if not isinstance(mesh, Mapping) or not mesh:
        raise TypeError(
            f'A mesh is a jax Mesh or axis sizes such as {{"data": 2, "model": 4}}, not {mesh!r}.'
        )
    for name, size in mesh.items():
        if not isinstance(name, str) or not name:
            raise TypeError(f"A mesh axis is named by a string, not by {name!r}.")
        if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
            raise ValueError(f"The axis {name!r} has size {size!r}; give a whole number from 1 up.")
    sizes = {name: operator.index(size) for name, size in mesh.items()}
    if math.prod(sizes.values()) > MAX_DEVICES:
        raise ValueError(f"The mesh {sizes} is too large: the limit is {MAX_DEVICES:,} devices.")
    return sizes
