"""What one example costs a model, in terms that hold on any mesh."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple


class Features(NamedTuple):
    """Marks an activation whose features come from a weight, and so are sharded like it."""

    weight: int
    """Its position among the block's weights."""
    summed: tuple[int, ...]
    """The weight's dimensions that the matmul sums over."""


Split = Features | Literal["whole", "stream"]
"""How the tensor axis shards an activation. One of the stream is sharded only while it is kept."""
Bytes = tuple[tuple[Split, float], ...]


class Matmul(NamedTuple):
    """An activation times a weight, or a lookup in one."""

    features: Features
    flops: float
    source: int
    """Equal for matmuls of the same input."""
    input: Split
    input_nbytes: float
    output_nbytes: float
    input_gradient: bool
    weight_gradient: bool
    is_recomputed: tuple[str, ...]
    """The kinds of remat that run it again."""
    choices: int
    """For a stack of experts, how many each token goes to. Otherwise 0."""


class Attention(NamedTuple):
    """A matmul of two activations."""

    split: Split
    flops: float
    next_token_flops: float
    has_gradient: bool
    is_recomputed: tuple[str, ...]


class Cached(NamedTuple):
    """A tensor in the cache of one sequence."""

    elements: float
    itemsize: int
    heads: int
    """0 for what is no key or value, and so keeps its dtype and isn't sharded."""


@dataclass(frozen=True)
class Block:
    """The work of layers that are alike, or of all that lies outside the layers."""

    matmuls: tuple[Matmul, ...]
    attention: tuple[Attention, ...]
    saved: tuple[tuple[str, Bytes], ...]
    """What the backward pass is handed under each remat, and under "unfused"."""
    stored: Bytes
    """All that passes through memory in a forward pass."""
    live: Bytes
    """The most of that at one time."""
    cache: tuple[Cached, ...] = ()
    repeats: int = 1
    """How many layers a scan runs with each stack of weights."""


@dataclass(frozen=True)
class Workload:
    layers: Mapping[Block, Counter[tuple[str, ...]]]
    """For each kind of layer, the weights that it runs with, and how often."""
    rest: Block
    rest_weights: tuple[str, ...]
    result: tuple[Split, float]
    """The model's largest result, such as the logits."""
    tokens: int
    """In one example."""
    itemsize: int
    """Of the activations."""
    is_prepared: bool = False
    makes_last_logits: bool = False
    assumptions: tuple[str, ...] = ()

    @cached_property
    def flops(self) -> dict[str, float]:
        """The model's own, for an example's "forward" pass, its "training" or its "next token"."""
        total = dict.fromkeys(("forward", "training", "next token"), 0.0)
        counts = {block: each.total() * block.repeats for block, each in self.layers.items()}
        for block, count in (*counts.items(), (self.rest, 1)):
            for matmul in block.matmuls:
                flops = count * matmul.flops
                total["forward"] += flops
                total["training"] += flops * (1 + matmul.input_gradient + matmul.weight_gradient)
                total["next token"] += flops / self.positions(block)
            for each in block.attention:
                total["forward"] += count * each.flops
                total["training"] += count * each.flops * (3 if each.has_gradient else 1)
                total["next token"] += count * each.next_token_flops
        return total

    def renamed(self, names: Mapping[str, str]) -> "Workload":
        """With other weights in place of its own."""

        def own(weights: tuple[str, ...]) -> tuple[str, ...]:
            return tuple([names[weight] for weight in weights])

        layers: dict[Block, Counter[tuple[str, ...]]] = {block: Counter() for block in self.layers}
        for block, instances in self.layers.items():
            for weights, count in instances.items():
                layers[block][own(weights)] += count
        return replace(self, layers=layers, rest_weights=own(self.rest_weights))

    def positions(self, block: Block) -> int:
        """For how many of an example's tokens the block's matmuls run."""
        return 1 if block is self.rest and self.makes_last_logits else self.tokens
