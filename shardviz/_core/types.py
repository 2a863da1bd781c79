"""Types that many modules share."""

from typing import Any, Literal

Shape = tuple[int, ...]

Tree = Any
"""Any nest of lists, tuples, dicts and the other classes that JAX knows as pytrees."""

Kind = Literal[
    "",  # the object doesn't tell, as a plain dict doesn't
    "parameter",
    "buffer",
    "attribute",
    "activation",
    "gradient",
    "optimizer state",
    "master copy",
    "cache",
    "gathered",  # FSDP2 holds it beside a weight's shard
    "old output",  # only the notebook's `Out` holds it
    "unreached",  # no variable does
]
"""What a tensor is to its model."""

TRAINING_KINDS: tuple[Kind, ...] = ("gradient", "optimizer state", "master copy")
"""What training keeps for each parameter."""
UNTRAINED_KINDS: tuple[Kind, ...] = ("buffer", "attribute")
LOOSE_KINDS: tuple[Kind, ...] = ("gathered", "old output", "unreached")
"""What takes memory, but can't be moved, and so isn't judged."""
