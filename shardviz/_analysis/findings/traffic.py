"""Findings about what a compiled program moves."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardviz._analysis.findings import ranked
from shardviz._analysis.findings.declared import followers
from shardviz._analysis.findings.wording import call, finding, is_tiny, quoted, subject
from shardviz._analysis.folding import folded_names
from shardviz._records import words
from shardviz._records.communication import Collective, Program
from shardviz._records.finding import Finding
from shardviz._records.placement import spec_code

_TINY_BYTES = 2**10


class _Site(NamedTuple):
    name: str


def traffic_findings(program: Program) -> list[Finding]:
    checks = (_regathered, _batch_unsplit, _replicated_gradients, _attention_gathers)
    return ranked(found for check in checks for found in check(program))


def site_of(collective: Collective) -> str:
    return collective.module or collective.source or "unattributed"


def _about(code: str, collectives: Sequence[Collective], message: str, fix: str) -> Finding:
    names = tuple(dict.fromkeys(map(site_of, sorted(collectives, key=lambda c: -c.total_nbytes))))
    nbytes = sum(collective.total_nbytes for collective in collectives)
    sites = words.some([group.label for group in folded_names(list(map(_Site, names)))], 2)
    cost = f" Each device receives {words.size(nbytes)}. See {sites}."
    return Finding(code, "warning", names, nbytes, message + cost, fix)


def _batch(program: Program) -> tuple[int, tuple[str, ...]]:
    """The size of the first split input's first dimension, and the axes that split it."""
    split = (t for t in program.inputs.tensors if t.shape and t.splits[0] > 1)
    return next(((t.shape[0], t.placement.spec[0]) for t in split), (0, ()))


def _keep_batch_split(axes: tuple[str, ...]) -> str:
    named = quoted(axes[0]) if len(axes) == 1 else f"({', '.join(map(quoted, axes))})"
    return f"mesh.keep_batch_split(model, {named})"


def _regathered(program: Program) -> Iterator[Finding]:
    wasted = [g for g in program.gathers if g.split_again and g.collective.nbytes > _TINY_BYTES]
    if not wasted:
        return
    largest = max(wasted, key=lambda gather: gather.collective.nbytes)
    message = (
        f"{subject(wasted, 'is', 'are')} gathered only to be split again. The compiler found no "
        "direct way from one layout to the next."
    )
    spec, (_, batch_axes) = spec_code(largest.split_again or ()), _batch(program)
    fix = (
        f"x = jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh.jax_mesh, {spec}))"
        "  # keep this layout, or move one axis at a time"
    )
    if largest.collective.module is not None and batch_axes:
        fix = _keep_batch_split(batch_axes)
    yield _about("regathered", [gather.collective for gather in wasted], message, fix)


def _batch_unsplit(program: Program) -> Iterator[Finding]:
    size, axes = _batch(program)
    # Where the sequence is as long as the batch, a table of positions looks like a whole batch.
    ambiguous = any(size in tensor.shape[1:] for tensor in program.inputs.tensors)
    lost = [
        tensor
        for tensor in program.activations.tensors
        if tensor.kind == "activation" and len(tensor.shape) > 1 and tensor.shape[0] == size
        if tensor.placement.mesh and tensor.splits[0] == 1 and not is_tiny(tensor)
        if not ambiguous or {*axes} & {*sum(tensor.placement.spec, ())}
    ]
    if lost:
        nbytes = sum(tensor.shard_nbytes for tensor in lost)
        message = (
            f"{subject(lost, 'has', 'have', 'activation')} lost the batch's split over "
            f"{' and '.join(axes)}. Each device works on every example, {words.size(nbytes)} in "
            "all, and activations move instead of weights."
        )
        yield finding("batch-unsplit", "warning", lost, nbytes, message, _keep_batch_split(axes))


def _replicated_gradients(program: Program) -> Iterator[Finding]:
    pairs = followers(program.gradients) if program.gradients else []
    if pairs := [(g, parameter) for g, parameter in pairs if g.copies > parameter.copies]:
        gradients = [gradient for gradient, _ in pairs]
        extra = sum(g.shard_nbytes - parameter.shard_nbytes for g, parameter in pairs)
        message = (
            f"{subject(pairs, 'comes', 'come', 'gradient')} out replicated. With a bare jax.grad, "
            f"a device holds {words.size(extra)} more than if they were split like the parameters."
        )
        fix = "grad = sv.grad  # in place of jax.grad; see it with sv.trace(..., grad=sv.grad)"
        yield finding("replicated-gradients", "warning", gradients, extra, message, fix)


def _attention_gathers(program: Program) -> Iterator[Finding]:
    prefixes = tuple(f"{name}." for name in program.attention_modules)
    inside = [
        gather.collective
        for gather in program.gathers
        if not gather.of_input and f"{gather.collective.module}.".startswith(prefixes)
    ]
    if not inside:
        return
    axes = max(inside, key=lambda collective: collective.nbytes).axes
    _, batch_axes = _batch(program)
    message = (
        f"Attention gathers activations {words.count(len(inside), 'time')}. With whole heads and "
        "whole examples on each device, it needs none."
    )
    others = [axis for axis in axes if axis not in batch_axes]
    fix = _keep_batch_split(batch_axes) if batch_axes else ""
    if others or not fix:
        sharder = call("sv.ParallelSharder", tensor=next(reversed(others), None))
        fix = f"model = mesh.shard_model(model, {sharder})"
    yield _about("attention-gather", inside, message, fix)
