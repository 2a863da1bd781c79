"""Makes a JAX mesh from axis sizes."""

import math
from collections.abc import Mapping

import jax
from jax.sharding import AxisType, Mesh

from shardviz._place.devices import mesh_devices


def make_mesh(sizes: Mapping[str, int]) -> Mesh:
    needed, devices = math.prod(sizes.values()), mesh_devices()
    if needed > len(devices):
        raise ValueError(
            f"The mesh {sizes} needs {needed} devices, and JAX has {len(devices)}. Restart the "
            f"kernel and call shardviz.ensure_devices({needed}) first."
        )
    # Auto axes, because slice writes and gathers in torchax raise under Explicit ones.
    kinds = (AxisType.Auto,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), kinds, devices=devices[:needed])
