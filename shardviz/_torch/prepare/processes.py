"""Keeps the processes of a mesh in step, and checks that they have the same values to shard."""

import contextlib
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import torch
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._core import words
from shardviz._core.errors import ShardingError
from shardviz._sharding import arrays
from shardviz._sharding.torch_conversion import array_of

_SAMPLES = 4096


def of_each_device(own: Any, devices: Collection[jax.Device]) -> np.ndarray:
    """What the process of each device passed. All of those must call it."""
    line = Mesh(np.array(sorted(devices, key=lambda device: device.id)), ("devices",))
    rows = np.broadcast_to(own, (len(devices), *np.shape(own)))
    placed = arrays.from_host(rows, NamedSharding(line, PartitionSpec("devices")))
    return multihost_utils.process_allgather(placed, tiled=True)


def is_first(mesh: Mesh) -> bool:
    return jax.process_index() == min(device.process_index for device in mesh.devices.flat)


@contextlib.contextmanager
def failing_together(mesh: Mesh, doing: str) -> Iterator[None]:
    """The processes leave the block together, and if one raises in it, so do the others."""

    def any_failed(has_failed: bool) -> bool:
        return mesh.is_multi_process and any(of_each_device(has_failed, mesh.devices.ravel()))

    try:
        yield
    except Exception:
        any_failed(True)
        raise
    if any_failed(False):
        raise RuntimeError(f"Another process failed to {doing}. Its own error says why.")


def require_same_weights(mesh: Mesh, tensors: Mapping[str, Any]) -> None:
    if names := _differing(mesh, tensors):
        raise ShardingError(
            f"The processes have different values for {words.some(names)}. Give each the same "
            "torch.manual_seed before it makes the model and any adapters."
        )


def require_same_batch(mesh: Mesh, inputs: list[Any]) -> None:
    named = {f"tensor {n + 1} (here {words.shape(x.shape)})": x for n, x in enumerate(inputs)}
    if names := _differing(mesh, named):
        raise ValueError(
            f"The processes passed different values for {words.some(names)}. Each must pass "
            "the whole batch, so use no DistributedSampler, and shuffle with the same seed."
        )


def require_same_seed(mesh: Mesh) -> None:
    if _differing(mesh, {"state": torch.get_rng_state()}):
        raise ValueError(
            "The processes have different random states, so their dropout, shuffles and samples "
            "would disagree. Give each the same torch.manual_seed."
        )


def _differing(mesh: Mesh, values: Mapping[str, Any]) -> list[str]:
    if not (mesh.is_multi_process and values):
        return []
    own = np.array([_fingerprint(value) for value in values.values()], np.uint32)
    everyones = of_each_device(own, mesh.devices.ravel())
    return [name for name, its in zip(values, everyones.T, strict=True) if len({*its}) > 1]


def _fingerprint(value: Any) -> int:
    """Of some of its values, if they are on the host."""
    if isinstance(value, torch.Tensor) and not (is_on_jax(value) or value.is_meta):
        value = array_of(value)
    if not isinstance(value, np.ndarray):
        return 0
    return zlib.crc32(value.flat[:: 1 + 2 * (value.size // _SAMPLES)].tobytes())
