"""The finding that a transform has lost its input's sharding."""

from collections.abc import Iterator, Mapping

from shardviz._records import remedies, words
from shardviz._records.finding import Finding
from shardviz._records.outcome import Outcome


def lost_sharding(outcomes: Mapping[str, Mapping[str, Outcome]]) -> Iterator[Finding]:
    lost = {
        f"{transform} of {label}": max(outcome.result.by_name[n].shard_nbytes for n in outcome.lost)
        for label, row in outcomes.items()
        for transform, outcome in row.items()
        if outcome.result and outcome.lost
    }
    if lost:
        nbytes = max(lost.values())
        yield Finding.of(
            "lost-sharding",
            "warning",
            tuple(lost),
            nbytes,
            f"The input's sharding is lost in {words.count(len(lost), 'cell')}.",
            "A result that doesn't depend on the split input is built whole, up to "
            f"{words.size(nbytes)} on a device here. See {words.some(list(lost))}.",
            remedies.SplitDerivatives(traced=False),
        )
