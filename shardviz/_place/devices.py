"""Chooses the devices that meshes are made of."""

import operator

import jax

from shardviz._compat import jax_internals
from shardviz._records import words

MAX_EMULATED = 2048

_emulating = False


def ensure_devices(n: int, *, emulate: bool = False) -> list[jax.Device]:
    """Returns `n` accelerators if there are that many, else `n` emulated CPUs, and says which.

    Call it before anything else uses JAX. Calling it again is harmless. JAX may have more
    devices than `n`; it then says how many, and returns the first `n`.

    Args:
        n: How many devices are needed.
        emulate: Use CPUs even where there are enough accelerators.
    """
    global _emulating
    if isinstance(n, bool) or not hasattr(n, "__index__") or not 1 <= n <= MAX_EMULATED:
        raise ValueError(
            f"ensure_devices takes a whole number from 1 to {MAX_EMULATED}, not {n!r}."
        )
    n = operator.index(n)
    if not jax_internals.backend_started():
        jax_internals.request_cpu_devices(n)
    accelerators = [device for device in jax.devices() if device.platform != "cpu"]
    kind = accelerators[0].device_kind if accelerators else ""
    if len(accelerators) >= n and not (emulate or _emulating):
        _report(len(accelerators), f"{kind} device", n)
        return accelerators[:n]

    cpus = jax.devices("cpu")
    if len(cpus) < n:
        raise RuntimeError(
            f"JAX has already started with {words.count(len(cpus), 'CPU device')}, and can't add "
            f"more. Restart the kernel (or Python), and call shardviz.ensure_devices({n}) before "
            "anything else uses JAX."
        )
    beside = ""
    if accelerators:
        _emulating = True
        # New arrays must start beside the mesh, not on the accelerator.
        jax.config.update("jax_default_device", cpus[0])
        beside = f", beside {words.count(len(accelerators), f'idle {kind} device')}"
    _report(len(cpus), "emulated CPU device", n, beside)
    return cpus[:n]


def _report(count: int, noun: str, asked: int, beside: str = "") -> None:
    more = (
        f" That is more than the {asked} asked for: fsdp_mesh() takes all of them, and a smaller "
        "mesh takes the first."
    )
    print(f"Using {words.count(count, noun)}{beside}.{more * (count > asked)}")


def mesh_devices() -> list[jax.Device]:
    """All devices of the platform that `ensure_devices` chose, or of JAX's default one."""
    return jax.devices("cpu") if _emulating else jax.devices()
