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
    "old output",  # only the notebook's `Out` holds it
    "unreached",  # no variable does
]
"""What a tensor is to its model."""

TRAINING_KINDS: tuple[Kind, ...] = ("gradient", "optimizer state", "master copy")
"""What training keeps for each parameter."""
UNTRAINED_KINDS: tuple[Kind, ...] = ("buffer", "attribute")
LOOSE_KINDS: tuple[Kind, ...] = ("old output", "unreached")
