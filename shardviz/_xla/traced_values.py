"""Reads the layouts of traced values, which exist only once the compiler has chosen them."""

import contextvars
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax

from shardviz._compat import jax_internals
from shardviz._core.placement import UNKNOWN
from shardviz._core.tensor import TensorLayout
from shardviz._inspect.read.jax_arrays import read_mesh, read_sharding, with_axis_names
from shardviz._inspect.read.objects import Found
from shardviz._xla.compat.chosen_shardings import when_chosen


def when_compiled(found: list[Found], then: Callable[[tuple[TensorLayout, ...]], None]) -> None:
    """Calls `then` once every layout is known: at once, or under jit during compilation."""
    layouts = [tensor.layout for tensor in found]
    traced = {
        i: tensor.array for i, tensor in enumerate(found) if tensor.layout.placement == UNKNOWN
    }
    traced = {i: value for i, value in traced.items() if isinstance(value, jax.core.Tracer)}
    if not traced:
        then(tuple(layouts))
        return
    waiting = set(traced)
    lock = threading.Lock()
    # The compiler calls back on its own threads, which don't know the notebook's current cell.
    context = contextvars.copy_context()

    def receive(i: int, layout: TensorLayout) -> None:
        with lock:
            if i in waiting:
                layouts[i] = layout
                waiting.remove(i)
                if not waiting:
                    context.run(then, tuple(layouts))

    for i, tracer in traced.items():
        inspect_layout(layouts[i], tracer, partial(receive, i))


def inspect_layout(
    layout: TensorLayout, tracer: jax.Array, then: Callable[[TensorLayout], None]
) -> None:
    """Calls `then` with the layout of a traced value, once the compiler has chosen it."""
    shape = jax_internals.unbatched(tracer).shape
    if shape != tracer.shape:
        layout = replace(layout, shape=shape, note="the whole batch under vmap")
    abstract_mesh = jax.typeof(tracer).sharding.mesh

    def receive(sharding: jax.sharding.Sharding) -> None:
        placement = read_sharding(sharding, len(shape))
        if (
            placement.mesh
            and not placement.mesh.named
            and abstract_mesh.size == len(placement.mesh)
        ):
            ids = [device.id for device in jax_internals.device_order(sharding)]
            mesh = replace(read_mesh(abstract_mesh), ids=ids, platform=placement.mesh.platform)
            placement = with_axis_names(placement, mesh)
        then(replace(layout, placement=placement))

    when_chosen(tracer, receive)
