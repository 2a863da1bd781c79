"""Reads counts as people type them: "4,096", "2**12", "2^12" or "4k", where k is 1,024."""

import operator
import re
from typing import Any

_COUNT = re.compile(
    r"([1-9]\d{0,2}(?:,\d{3})+|0|[1-9][\d_]{0,14})(?:\s*(?:\*\*|\^)\s*(\d\d?)|\s*([km]))?", re.ASCII
)
_UNITS = {None: 1, "k": 2**10, "m": 2**20}


def parse_count(text: str) -> int | None:
    if not (found := _COUNT.fullmatch(text.strip().lower())):
        return None
    digits, power, unit = found.groups()
    return int(re.sub("[,_]", "", digits)) ** int(power or 1) * _UNITS[unit]


def checked_count(value: Any, name: str, most: int = 2**31) -> int:
    """From a whole number, or its text."""
    number: Any = parse_count(value) if isinstance(value, str) else value
    if isinstance(number, bool) or not hasattr(number, "__index__") or not 1 <= number <= most:
        raise ValueError(
            f"{name} is a whole number from 1 to {most:,}, such as 4096 or 4k, not {value!r:.40}."
        )
    return operator.index(number)
