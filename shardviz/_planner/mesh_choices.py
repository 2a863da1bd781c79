"""The meshes that there are to choose from, as axis sizes."""

import math
from collections.abc import Mapping

from shardviz._core.parsing import axis_uses

Sizes = dict[str, int]


def factorisations(sizes: Mapping[str, int]) -> list[Sizes]:
    """Each data × model mesh of as many devices, under the axis names that `sizes` uses."""
    uses, devices = axis_uses(sizes), math.prod(sizes.values())
    first = uses.get("fsdp", "data")
    others = [axis for axis in sizes if axis != first]
    second = uses.get("tensor", others[0] if len(others) == 1 and len(uses) == 1 else "model")
    return [{first: devices // n, second: n} for n in range(1, devices + 1) if devices % n == 0]


def resized(sizes: Mapping[str, int], devices: int) -> Sizes:
    """The mesh on another number of devices. The fsdp axis takes up the difference."""
    elastic, new = axis_uses(sizes).get("fsdp", next(iter(sizes))), dict(sizes)
    for axis in sizes:
        if axis != elastic:
            new[axis] = math.gcd(sizes[axis], devices)
            devices //= new[axis]
    return new | {elastic: devices}
