"""Which devices JAX has."""

from collections.abc import Sequence

import jax

from shardviz._compat import jax_internals
from shardviz._records.snapshot import DeviceUsage
from shardviz._records.tensor import TensorLayout


def default_device_count() -> int:
    """How many devices there are of the platform on which new arrays start."""
    default = jax.config.values["jax_default_device"]
    return len(jax.devices(getattr(default, "platform", default)))


def idle_device_count(tensors: Sequence[TensorLayout]) -> int:
    """How many devices hold nothing, if no tensor spans several."""
    if any(tensor.placement.device_count > 1 or tensor.abstract for tensor in tensors):
        return 0
    used = {t.placement.mesh.devices[0] for t in tensors if t.placement.mesh}
    if not used or not jax_internals.backend_started():
        return 0
    devices = jax.devices("cpu" if min(used)[0] == "cpu" else None)
    return len({(device.platform, device.id) for device in devices} - used)


def device_usage() -> tuple[DeviceUsage, ...]:
    """From each of this process's devices that reports its memory, as a CPU doesn't."""
    devices = jax.local_devices() if jax_internals.backend_started() else []
    reports = (((device.platform, device.id), device.memory_stats() or {}) for device in devices)
    return tuple(
        DeviceUsage(device, int(stats["bytes_in_use"]), int(stats["bytes_limit"]))
        for device, stats in reports
        if "bytes_in_use" in stats and stats.get("bytes_limit")
    )
