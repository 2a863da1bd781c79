"""A plan as Python that makes it again, and that sets its job up."""

import json
import math
from collections.abc import Mapping, Sequence

from shardviz._core import words
from shardviz._core.jobs import Training
from shardviz._core.types import dtype_name
from shardviz._core.words import quoted
from shardviz._inspect.fixes.literals import sizes_code
from shardviz._planner.planner import Planner, Terms


def plan_code(
    planner: Planner,
    sizes: Mapping[str, int],
    sharder: Sequence[str],
    terms: Terms,
    imports: Sequence[str] = (),
    model: str = "model",
) -> str:
    """`sharder` is the lines that set that variable. It all runs without the devices."""
    model = model if planner.name is None else quoted(planner.name)
    options = terms._asdict() | {"dtype": terms.dtype and dtype_name(terms.dtype), "job": None}
    given = "".join(f", {key}={json.dumps(value)}" for key, value in options.items() if value)
    if terms.job:
        given += ", job=job" + (", sample=sample" if planner.has_sample else "")
    setting_up = _set_up(planner, sizes, terms) if terms.job else []
    uses_torch = any("torch." in line for line in setting_up)
    lines = ["import shardviz as sv", *imports, *(["import torch"] if uses_torch else []), ""]
    lines += [*sharder, *([f"job = sv.{terms.job!r}"] if terms.job else [])]
    lines.append(f"plan = sv.plan({model}, {sizes_code(sizes.items())}, sharder{given})")
    return "\n".join(lines + setting_up)


def _set_up(planner: Planner, sizes: Mapping[str, int], terms: Terms) -> list[str]:
    if planner.is_quantised(terms):
        return ["# shardviz can't run quantised weights, so there is no set_up for this plan."]
    job, devices = terms.job, words.count(math.prod(sizes.values()), "device")
    body = [f"mesh = sv.Mesh({sizes_code(sizes.items())}, sharder)"]
    dtype = terms.dtype and dtype_name(terms.dtype)
    if planner.name is not None:
        body.append(
            f"model = mesh.load_pretrained(checkpoint{f', dtype={quoted(dtype)}' if dtype else ''})"
        )
    elif dtype and planner.is_torch:
        body += [
            "for weight in model.parameters():",
            f"    weight.data = weight.data.to(torch.{dtype})",
        ]
    if not planner.is_torch:
        body.append("return mesh.shard_model(model)")
    elif isinstance(job, Training):
        is_sgd = str(terms.optimizer).strip().lower() == "sgd"
        body.append(f"optimizer = torch.optim.{'SGD' if is_sgd else 'AdamW'}(model.parameters())")
        if (count := job.microbatches or 1) > 1:
            body.append(
                f"# Each step takes {count} microbatches of {job.batch // count:,} sequences."
            )
        options = f"remat={quoted(job.remat or 'none')}" + (
            ", master_copy=True" if not is_sgd else ""
        )
        body.append(f"return mesh.prepare(model.train(), optimizer, {options})")
    else:
        if getattr(job, "cache_dtype", None):
            body.append("# Unlike this plan's, a prepared model's KV cache has the weights' dtype.")
        body.append("return mesh.prepare(model.eval())")
    takes = "model" if planner.name is None else "checkpoint"
    return [
        "",
        "",
        f"def set_up({takes}):  # to be called on the {devices}",
        *(f"    {line}" for line in body),
    ]
