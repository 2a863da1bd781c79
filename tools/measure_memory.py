"""Compiles the jobs of tests/compiled_jobs.py for TPUs, and records their memory.

Run it with `make tpu-memory`. Given numbers, it compiles only those jobs.
"""

import json
import sys

import jax

import shardviz as sv
from compiled_jobs import FIGURES, JOBS, Job
from reference_step import step_and_arguments
from shardviz._models.configs import meta_model


def of_reference(job: Job, mesh: sv.Mesh) -> dict[str, int]:
    step, shapes = step_and_arguments(job.config, mesh.jax_mesh, job.batch, job.sequence, job.remat)
    try:
        memory = step.lower(*shapes).compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        trace = sv.trace(step, *shapes)  # which reads a refused program's buffers
        return {"peak": trace.peak_nbytes, "most": trace.peak_nbytes, "fits": False}
    most = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    return {"peak": memory.peak_memory_in_bytes, "most": most, "fits": True}


def of_prepared(job: Job, mesh: sv.Mesh) -> dict[str, int]:
    """Adam's state is no part of that program, and is placed beside it."""
    model = mesh.prepare(meta_model(job.config, dtype="bfloat16").train(), remat=job.remat)
    tokens = jax.ShapeDtypeStruct((job.batch, job.sequence), "int32")
    trace = sv.trace(model, tokens, labels=tokens, grad=True)
    plan = sv.plan(job.config, mesh, optimizer="adam")
    kinds = ("optimizer state", "master copy")
    state = sum(tensor.shard_nbytes for tensor in plan.values() if tensor.kind in kinds)
    footprint = trace._program.footprint
    peak, most = (nbytes + state for nbytes in (max(footprint.timeline), footprint.peak))
    return {"peak": min(peak, most), "most": most, "fits": most <= footprint.limit}


for job in [JOBS[int(number)] for number in sys.argv[1:]] or JOBS:
    mesh = sv.Mesh.for_chip(job.chip, job.sizes, all_layers=True)
    found = (of_reference if job.step == "reference" else of_prepared)(job, mesh)
    print(job, found, flush=True)
    known = (json.loads(FIGURES.read_text()) if FIGURES.exists() else {}) | {str(job): found}
    lines = (
        f" {json.dumps(key)}: {json.dumps(known[key])}" for key in map(str, JOBS) if key in known
    )
    FIGURES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
