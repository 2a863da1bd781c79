"""Shardings as XLA writes them, and what a collective does to one."""

import math
import re
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from shardviz._core.placement import UNKNOWN, DeviceMesh, Placement
from shardviz._inspect.read.jax_arrays import with_axis_names
from shardviz._xla.hlo.parser import MESH, axes_of, device_order, groups_along

_TILED = re.compile(r"devices=\[([\d,]+)\](?:<=(\[[\d,]+\](?:T\([\d,]+\))?)|([\d,]+))")
_NAMED = re.compile(rf"\{{{MESH}(?:, \[(.*?)\])?[,}}]")
_WHOLE = re.compile(
    r"(?:\{(?:mesh\[.*\](?:, device_ids=\(.*\))?, )?(replicated|manual|unreduced)\})?"
)

Groups = NDArray[np.int64]
"""A row of positions in the mesh for each group of devices."""


@lru_cache(maxsize=4096)
def read_placement(sharding: str, rank: int, mesh: DeviceMesh) -> Placement:
    """Inside a shard_map, this tells only of the axes that are left to the compiler."""
    if device := re.search(r"maximal.*device\w*=(\d+)", sharding):
        holders = np.full((1,) * (rank + 1), mesh.ids[int(device[1])])
        return Placement.of_holders(holders, mesh.platform)
    if whole := _WHOLE.fullmatch(sharding):
        unreduced = tuple(mesh.sizes) if whole[1] == "unreduced" else ()
        return Placement(mesh, ((),) * rank, unreduced=unreduced)
    positions = _tiled(sharding, rank)
    if positions is None:
        raise ValueError(
            f"Can't read XLA's sharding {sharding:.200}. Use a version of JAX that "
            "shardviz is tested with."
        )
    placement = _placement(positions.reshape(*positions.shape[:rank], -1), mesh)
    terms = positions.reshape(-1, positions.shape[-1]).tolist()
    return replace(placement, unreduced=axes_of(terms, mesh))


def _tiled(sharding: str, rank: int) -> NDArray[np.int64] | None:
    """Positions in the mesh: by tile in each dimension, then by copy, and last by term of a sum."""
    if tiled := _TILED.search(sharding):
        sizes = [int(size) for size in tiled[1].split(",")]
        positions = device_order(tiled[2] or tiled[3]).reshape(sizes)
        subgroups = re.findall(r"\w+", sharding.partition("last_tile_dims=")[2])
        if "unreduced" in subgroups:
            return np.moveaxis(positions, rank + subgroups.index("unreduced"), -1)
        return positions[..., np.newaxis]
    if named := _NAMED.match(sharding):  # as newer versions of XLA write it
        dims = re.findall(r"\{(.*?)\}", named[3] or "") or [""] * rank
        summed = "".join(re.findall(r"unreduced=\w*\{(.*?)\}", sharding))
        sizes = [len(groups_along(named[1], named[2], axes)[0]) for axes in (*dims, summed)]
        groups = np.array(groups_along(named[1], named[2], ",".join((*dims, summed))))
        return np.moveaxis(groups.reshape(-1, *sizes), 0, -2)
    return None


def _placement(positions: NDArray[np.int64], mesh: DeviceMesh) -> Placement:
    holders = np.sort(mesh.id_array.ravel()[positions])
    return _named(Placement.of_holders(holders, mesh.platform), mesh)


_named = lru_cache(maxsize=4096)(with_axis_names)


@dataclass(frozen=True, eq=False)
class Tiling:
    """Which tile each device has. A method gives None if its move makes no tiling of this one."""

    splits: tuple[int, ...]
    tiles: NDArray[np.int64]
    """For each position in the mesh, its tile's position in each dimension."""

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(placement: Placement, mesh: DeviceMesh) -> "Tiling | None":
        if placement.device_count != len(mesh):
            return None
        places = np.array(list(np.ndindex(placement.holders.shape)))
        by_id = places[np.argsort(placement.holders.ravel()), :-1]
        return Tiling(placement.splits, by_id[np.argsort(np.argsort(mesh.id_array.ravel()))])

    def placement(self, mesh: DeviceMesh) -> Placement:
        strides = [math.prod(self.splits[dim + 1 :]) for dim in range(len(self.splits))]
        numbers = self.tiles @ np.array(strides, dtype=np.int64)
        if len({*np.bincount(numbers, minlength=math.prod(self.splits))}) > 1:
            return UNKNOWN
        return _placement(np.argsort(numbers).reshape(*self.splits, -1), mesh)

    def coarser(self, dim: int, factor: int) -> "Tiling | None":
        """Before each device sliced its tile into so many parts, and kept one."""
        if self.splits[dim] % factor:
            return None
        return self._with(dim, self.splits[dim] // factor, self.tiles[:, dim] // factor)

    def joined(self, dim: int, groups: Groups) -> "Tiling | None":
        """After the devices of each group have put their tiles end to end."""
        size = groups.shape[1]
        if (self.tiles[groups, dim] % size != np.arange(size)).any():
            return None
        return self.coarser(dim, size)

    def cut(self, dim: int, groups: Groups) -> "Tiling":
        """After each device of a group has taken the part that its place in the group says."""
        size = groups.shape[1]
        column = self.tiles[:, dim] * size
        column[groups] += np.arange(size)
        return self._with(dim, self.splits[dim] * size, column)

    def permuted(self, pairs: Groups) -> "Tiling | None":
        if len(pairs) < len(self.tiles):
            return None
        tiles = self.tiles.copy()
        tiles[pairs[:, 1]] = self.tiles[pairs[:, 0]]
        return Tiling(self.splits, tiles)

    def _with(self, dim: int, parts: int, column: NDArray[np.int64]) -> "Tiling":
        tiles = self.tiles.copy()
        tiles[:, dim] = column
        return Tiling((*self.splits[:dim], parts, *self.splits[dim + 1 :]), tiles)
