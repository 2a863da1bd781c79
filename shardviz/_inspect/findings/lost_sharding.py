"""The finding that a transform has lost its input's sharding."""

from collections.abc import Iterator, Mapping

from shardviz._core import remedies, words
from shardviz._core.autodiff_outcome import Outcome
from shardviz._core.finding import Finding
from shardviz._core.snapshot import Snapshot
from shardviz._inspect.folding import folded_names

# For each transform, the call that keeps its result split, the most often wanted first.
_CURED_BY = {"grad": "grad", "vjp": "grad", "jacrev": "jacrev", "jacfwd": "jacfwd"}


def lost_sharding(
    outcomes: Mapping[str, Mapping[str, Outcome]],
    calls: Mapping[str, remedies.CallCode],
    source: Snapshot,
) -> Iterator[Finding]:
    lost = {
        (transform, label): [outcome.result.by_name[name] for name in outcome.lost]
        for label, row in outcomes.items()
        for transform, outcome in row.items()
        if outcome.result and outcome.lost
    }
    if not lost:
        return
    cells = [f"{transform} of {label}" for transform, label in lost]
    nbytes = max(tensor.shard_nbytes for tensors in lost.values() for tensor in tensors)
    cures = ((call, label) for name, call in _CURED_BY.items() for t, label in lost if t == name)
    cure, label = next(cures, ("forward", next(iter(lost))[1]))
    named = [tensor for tensor in next(iter(lost.values())) if tensor.name != "tensor"]
    arrays = words.some([group.label for group in folded_names(named)])
    yield Finding.of(
        "lost-sharding",
        "warning",
        tuple(cells),
        nbytes,
        f"The input's sharding is lost in {words.count(len(lost), 'cell')}.",
        "A result that doesn't depend on the sharded input is replicated, up to "
        f"{words.size(nbytes)} on a device here. See {words.some(cells)}."
        + (arrays and f" The first loses it for {arrays}."),
        remedies.SplitResult(cure, calls[label], any(mesh.explicit for mesh in source.meshes)),
    )
