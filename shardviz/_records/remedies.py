"""What to do about a finding. `_analysis/fixes.py` turns each into code."""

from dataclasses import dataclass

from shardviz._records.placement import Spec
from shardviz._records.types import Kind

Uses = tuple[tuple[str, str], ...]
"""The axis for each of "fsdp", "tensor" and "expert", as a ParallelSharder takes them."""


@dataclass(frozen=True)
class Shard:
    """Put the finding's tensors on the mesh."""


@dataclass(frozen=True)
class Respec:
    """Give these tensors these specs."""

    specs: tuple[tuple[str, Spec], ...]


@dataclass(frozen=True)
class UseStrategy:
    """Shard the model with a ParallelSharder."""

    uses: Uses


@dataclass(frozen=True)
class FollowAnnotations:
    """Lay the finding's tensors out as Flax declares."""


@dataclass(frozen=True)
class FollowParameters:
    """Lay the finding's tensors out as their parameters are."""

    kind: Kind


@dataclass(frozen=True)
class Retie:
    """Tie the finding's tensors as the config declares."""


@dataclass(frozen=True)
class UseResult:
    """Go on with what a donating function returned."""


@dataclass(frozen=True)
class Initialize:
    """Give the finding's tensors values, in their shards."""


@dataclass(frozen=True)
class PlanAgain:
    sizes: tuple[tuple[str, int], ...]
    uses: Uses


@dataclass(frozen=True)
class KeepBatchSplit:
    axes: tuple[str, ...]


@dataclass(frozen=True)
class Constrain:
    """Hold a value inside a function to this spec."""

    spec: Spec


@dataclass(frozen=True)
class SplitDerivatives:
    """Differentiate with shardviz's transforms in place of JAX's."""

    traced: bool


Remedy = (
    Shard
    | Respec
    | UseStrategy
    | FollowAnnotations
    | FollowParameters
    | Retie
    | UseResult
    | Initialize
    | PlanAgain
    | KeepBatchSplit
    | Constrain
    | SplitDerivatives
)
