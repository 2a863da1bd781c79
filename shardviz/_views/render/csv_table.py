"""Writes plain rows as CSV."""

import csv
import io
from collections.abc import Sequence
from typing import Any

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def csv_table(columns: Sequence[str], records: list[dict[str, Any]]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(columns)
    writer.writerows([_field(record[column]) for column in columns] for record in records)
    return buffer.getvalue()


def _field(value: Any) -> Any:
    if isinstance(value, tuple):
        value = " ".join(map(str, value))
    # An apostrophe keeps a spreadsheet from running a name as a formula.
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value
