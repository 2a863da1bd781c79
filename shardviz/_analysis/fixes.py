"""Turns a finding's remedy into Python. No other module writes a fix."""

import fnmatch
import glob
import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import assert_never

from shardviz._analysis.folding import Fold, fold
from shardviz._records import remedies
from shardviz._records.finding import SEVERITIES, Finding
from shardviz._records.placement import Spec, spec_code
from shardviz._records.snapshot import Snapshot
from shardviz._records.tensor import TensorLayout
from shardviz._records.words import quoted


def with_fixes(
    found: Iterable[Finding], snapshot: Snapshot, earlier: Snapshot | None = None
) -> list[Finding]:
    """The findings with their code, the worst first. `earlier` may know a mesh that is now lost."""
    has_mesh = any(len(mesh) > 1 for each in (snapshot, earlier) if each for mesh in each.meshes)
    fixed = (replace(f, fix=_code(f.remedy, snapshot, has_mesh)) if f.remedy else f for f in found)
    return sorted(fixed, key=lambda finding: (SEVERITIES.index(finding.severity), -finding.nbytes))


def _code(remedy: remedies.Remedy, snapshot: Snapshot, has_mesh: bool) -> str:
    match remedy:
        case remedies.Shard():
            return f"model = {'mesh' if has_mesh else 'sv.Mesh.fsdp_mesh()'}.shard_model(model)"
        case remedies.Respec(specs):
            return f"model = mesh.shard_model(model, {_rules(dict(specs), snapshot)})"
        case remedies.UseStrategy(uses):
            return f"model = mesh.shard_model(model, {_strategy(uses)})"
        case remedies.FollowAnnotations():
            return "model = sv.Mesh(mesh.jax_mesh).shard_model(model)"
        case remedies.FollowParameters(kind):
            name = "grads" if kind == "gradient" else "opt_state"
            put = "sv.interop.call_jax(jax.device_put, " if snapshot.torch else "jax.device_put("
            return (
                f"{name} = {put}{name}, sv.shardings_like({name}, params))"
                "  # or give these to jit as out_shardings"
            )
        case remedies.Retie():
            return "model.tie_weights()"
        case remedies.UseResult():
            return "model = result  # what the donating function returned"
        case remedies.Initialize():
            if snapshot.torch:
                return "model = mesh.initialize_model_sharded(type(model), init_args)"
            return "model = jax.jit(init, out_shardings=shardings)()"
        case remedies.PlanAgain(sizes, uses):
            return f"mesh, sharder = {json.dumps(dict(sizes))}, {_strategy(uses)}  # and plan again"
        case remedies.KeepBatchSplit(axes):
            named = quoted(axes[0]) if len(axes) == 1 else f"({', '.join(map(quoted, axes))})"
            return f"mesh.keep_batch_split(model, {named})"
        case remedies.Constrain(spec):
            sharding = f"jax.NamedSharding(mesh.jax_mesh, {spec_code(spec)})"
            return (
                f"x = jax.lax.with_sharding_constraint(x, {sharding})"
                "  # keep this layout, or move one axis at a time"
            )
        case remedies.SplitDerivatives(traced):
            if traced:
                see = "see it with sv.trace(..., grad=sv.grad)"
                return f"grad = sv.grad  # in place of jax.grad; {see}"
            return "grads = sv.grad(f)(x)  # likewise sv.value_and_grad, sv.jacrev and sv.jacfwd"
        case _:
            assert_never(remedy)


def _strategy(uses: remedies.Uses) -> str:
    return f"sv.ParallelSharder({', '.join(f'{use}={quoted(axis)}' for use, axis in uses)})"


def _rules(specs: Mapping[str, Spec], snapshot: Snapshot) -> str:
    """A sharder that gives these tensors these specs, and leaves the others theirs."""
    tensors = [snapshot.by_name[name] for name in specs]
    rules = {
        pattern: specs[group.items[0].name]
        for section in fold(tensors, lambda tensor: specs[tensor.name])
        for group in section.folds
        for pattern in _globs(group, snapshot.by_name)
    }
    body = ", ".join(f"{quoted(pattern)}: {spec_code(spec)}" for pattern, spec in rules.items())
    return f"sv.RuleSharder({{{body}}}, default=None)"


def _globs(group: Fold[TensorLayout], everything: Mapping[str, TensorLayout]) -> list[str]:
    """Globs with * for the layers, if that takes in no other tensor; or else each name."""

    def starred(name: str) -> str:
        parts = zip(name.split("."), group.template, strict=True)
        return ".".join(glob.escape(word) if isinstance(t, str) else "*" for word, t in parts)

    globs = list(dict.fromkeys(starred(tensor.name) for tensor in group.items))
    if sum(len(fnmatch.filter(everything, g)) for g in globs) == len(group.items) > len(globs):
        return globs
    return [glob.escape(tensor.name) for tensor in group.items]
