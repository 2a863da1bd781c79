"""Findings about what a compiled program moves."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardviz._analysis.findings.declared import followers
from shardviz._analysis.findings.wording import finding, is_tiny, subject, use_strategy
from shardviz._analysis.fixes import with_fixes
from shardviz._analysis.folding import folded_names
from shardviz._records import remedies, words
from shardviz._records.communication import Collective, Program
from shardviz._records.finding import Finding
from shardviz._records.remedies import Remedy

_TINY_BYTES = 2**10


class _Site(NamedTuple):
    name: str


def traffic_findings(program: Program) -> list[Finding]:
    checks = (_regathered, _batch_unsplit, _replicated_gradients, _attention_gathers)
    return with_fixes((found for check in checks for found in check(program)), program.inputs)


def site_of(collective: Collective) -> str:
    return collective.module or collective.source or "unattributed"


def _about(
    code: str, collectives: Sequence[Collective], headline: str, detail: str, remedy: Remedy
) -> Finding:
    names = tuple(dict.fromkeys(map(site_of, sorted(collectives, key=lambda c: -c.total_nbytes))))
    nbytes = sum(collective.total_nbytes for collective in collectives)
    sites = words.some([group.label for group in folded_names(list(map(_Site, names)))], 2)
    cost = f" Each device receives {words.size(nbytes)}. See {sites}."
    return Finding.of(code, "warning", names, nbytes, headline, detail + cost, remedy)


def _batch(program: Program) -> tuple[int, tuple[str, ...]]:
    """The size of the first split input's first dimension, and the axes that split it."""
    split = (t for t in program.inputs.tensors if t.shape and t.splits[0] > 1)
    return next(((t.shape[0], t.placement.spec[0]) for t in split), (0, ()))


def _regathered(program: Program) -> Iterator[Finding]:
    wasted = [g for g in program.gathers if g.split_again and g.collective.nbytes > _TINY_BYTES]
    if not wasted:
        return
    largest = max(wasted, key=lambda gather: gather.collective.nbytes)
    _, batch_axes = _batch(program)
    in_module = largest.collective.module is not None and batch_axes
    yield _about(
        "regathered",
        [gather.collective for gather in wasted],
        f"{subject(wasted, 'is', 'are')} gathered only to be split again.",
        "The compiler found no direct way from one layout to the next.",
        remedies.KeepBatchSplit(batch_axes)
        if in_module
        else remedies.Constrain(largest.split_again or ()),
    )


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
        yield finding(
            "batch-unsplit",
            "warning",
            lost,
            nbytes,
            f"{subject(lost, 'has', 'have', 'activation')} lost the batch's split over "
            f"{' and '.join(axes)}.",
            f"Each device works on every example, {words.size(nbytes)} in all, and activations "
            "move instead of weights.",
            remedies.KeepBatchSplit(axes),
        )


def _replicated_gradients(program: Program) -> Iterator[Finding]:
    pairs = followers(program.gradients) if program.gradients else []
    if pairs := [(g, parameter) for g, parameter in pairs if g.copies > parameter.copies]:
        gradients = [gradient for gradient, _ in pairs]
        extra = sum(g.shard_nbytes - parameter.shard_nbytes for g, parameter in pairs)
        yield finding(
            "replicated-gradients",
            "warning",
            gradients,
            extra,
            f"{subject(pairs, 'comes', 'come', 'gradient')} out replicated.",
            f"With a bare jax.grad, a device holds {words.size(extra)} more than if they were "
            "split like the parameters.",
            remedies.SplitDerivatives(traced=True),
        )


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
    others = [axis for axis in axes if axis not in batch_axes]
    yield _about(
        "attention-gather",
        inside,
        f"Attention gathers activations {words.count(len(inside), 'time')}.",
        "With whole heads and whole examples on each device, it needs none.",
        use_strategy(tensor=next(reversed(others), None))
        if others or not batch_axes
        else remedies.KeepBatchSplit(batch_axes),
    )
