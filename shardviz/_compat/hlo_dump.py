"""Gets at a program just after XLA has partitioned it, which only a debug dump offers.

The final HLO of a CPU misleads: bfloat16 has become float32, and collectives have been merged.
"""

import contextlib
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

_MIN_TIME = "jax_persistent_cache_min_compile_time_secs"


def trace_afresh(function: Callable[..., Any], *args: Any) -> Any:
    """Under a name that no cache has seen, since a cache hit writes no dump."""

    def unique(*args: Any) -> Any:
        return function(*args)

    unique.__name__ = f"traced_{uuid.uuid4().hex}"
    return jax.jit(unique, keep_unused=True).trace(*args)


@contextlib.contextmanager
def _nothing_cached() -> Iterator[None]:
    before = jax.config.values[_MIN_TIME]
    jax.config.update(_MIN_TIME, float("inf"))
    try:
        yield
    finally:
        jax.config.update(_MIN_TIME, before)


def compile_with_dump(lowered: Any) -> tuple[Any, str | None]:
    """The executable and the partitioned HLO, which a program for one device doesn't have."""
    with tempfile.TemporaryDirectory() as folder, _nothing_cached():
        options = {
            "xla_dump_to": folder,
            "xla_dump_hlo_as_text": True,
            "xla_dump_hlo_pass_re": "spmd-partition.*",
            # It will never run, so its machine code needn't be good.
            "xla_backend_optimization_level": 0,
        }
        compiled = lowered.compile(compiler_options=options)
        dumps = sorted(Path(folder).glob("*after_*spmd-partitioning.before*"))
        return compiled, dumps[-1].read_text(errors="replace") if dumps else None
