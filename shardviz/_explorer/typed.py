"""Reads and writes what people type into the explorer."""

import math
import re
from collections.abc import Mapping

from shardviz._records.counts import parse_count
from shardviz._records.placement import MAX_RANK
from shardviz._records.types import Shape
from shardviz._records.words import quoted

_TIMES = re.compile(r"[x×]|(?<!\*)\*(?!\*)")
_POWER = re.compile(r"\s*(\*\*|\^)\s*")


def shape(text: str) -> Shape:
    """Such as "1,024 × 4,096" or "(8, 128)". With a sign for times, commas group digits."""
    bare = _POWER.sub(r"\1", text.lower().strip(" ()[],"))
    sizes = [
        parse_count(part) for part in re.split(_TIMES if _TIMES.search(bare) else r"[\s,]+", bare)
    ]
    known = tuple(size for size in sizes if size is not None)
    if not len(sizes) == len(known) <= MAX_RANK or math.prod(filter(None, known)) >= 2**56:
        raise ValueError(f"{text!r:.60} is not a workable shape; write it as 1024 × 4096.")
    return known


def mesh_text(sizes: Mapping[str, int]) -> str:
    names = (name if name.isidentifier() else quoted(name) for name in sizes)
    return ", ".join(f"{name}={size}" for name, size in zip(names, sizes.values(), strict=True))
