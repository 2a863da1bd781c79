"""Layouts for hardware that isn't here."""

from typing import Any

import jax

from shardviz._api.layout import Layout
from shardviz._api.mesh import Mesh, checked_sharder
from shardviz._core.dtypes import dtype_name
from shardviz._core.jobs import Job
from shardviz._core.parsing import axis_sizes
from shardviz._planner.layouts import usual_sharder
from shardviz._planner.planner import Planner, Terms
from shardviz._sharding.sharders.assignment import Sharder


def plan(
    model: Any,
    mesh: Any,
    sharder: Sharder | None = None,
    *,
    dtype: object = None,
    optimizer: Any = None,
    chip: str | int | None = None,
    job: Job | None = None,
    sample: Any = None,
) -> Layout:
    """How a model would be placed on a mesh, and what a job would take there. It needs no devices.

    Args:
        model: A torch module (meta or live), a pytree of shapes, an abstract Flax model, a
            transformers config, config.json, folder or hub name, a safetensors file or index, or
            a built-in name such as "llama-3.1-70b", "qwen3-32b" or "deepseek-v3".
        mesh: Axis sizes, as `{"data": 32, "model": 8}` or "data=32,model=8", or any mesh.
        sharder: By default the mesh's own, or Flax's annotations, or a ParallelSharder that takes
            an axis named "model", "tensor" or "tp" for tensor parallelism, "expert" or "ep" for
            experts, and "fsdp", "data" or the first other one for FSDP. It leaves "replica" out.
        dtype: Casts floating-point weights, as "bf16" does. With this or an optimizer, a config's
            quantisation is undone.
        optimizer: "adam", "sgd" or an optax transformation, which adds gradients and state.
        chip: A name such as "v5e" or "h100", or a size such as "24 GiB", to measure against. By
            default it is that of `Mesh.for_chip`.
        job: A `Training`, which implies Adam, or a `Serving`. The plan's `estimate` then tells
            whether it fits the chip, and how fast it runs.
        sample: For a job on a module of your own, what it is called with: a tensor, a tuple of
            arguments or a dict of keywords. Only the shapes are used.

    Example:
        sv.plan("llama-3.1-70b", {"data": 32, "model": 8}, chip="v5e", job=sv.Training(512, 8192))
    """
    if isinstance(mesh, Mesh):
        sharder = mesh._sharder if sharder is None else sharder
        chip = mesh._chip if chip is None else chip
    sizes = sizes_of(mesh)
    if sample is not None and job is None:
        raise ValueError("sample= is for estimating a job. Pass job= too, or leave it out.")
    terms = Terms(None if dtype is None else dtype_name(dtype), optimizer, chip, job).checked()
    planner = Planner(model, sample)
    if sharder is None:
        sharder = usual_sharder(planner.shapes(terms.dtype), sizes)
    return Layout(planner.plan(sizes, checked_sharder(sharder), terms))


def sizes_of(mesh: Any) -> dict[str, int]:
    mesh = mesh.jax_mesh if isinstance(mesh, Mesh) else mesh
    is_jax = isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh)
    return axis_sizes(mesh.shape if is_jax else mesh)
