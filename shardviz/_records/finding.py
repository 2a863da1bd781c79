"""Something that is wrong with a layout, or worth knowing about it."""

from dataclasses import dataclass
from typing import Literal

from shardviz._records import words

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


@dataclass(frozen=True, repr=False)
class Finding:
    """One problem, for all the tensors that have it. docs/findings.md lists the codes."""

    code: str
    severity: Severity
    names: tuple[str, ...]
    """Largest first."""
    nbytes: int
    """What it costs; the message says how."""
    message: str
    fix: str
    """Python to paste. It calls what was shown `model`, and its `shardviz.Mesh` `mesh`."""

    def __str__(self) -> str:
        message, fix = map(words.printable, (self.message, self.fix))
        return f"{self.severity} [{self.code}] {message}\n    Fix: {fix}"

    def __repr__(self) -> str:
        return f"<{self.severity} {self.code}: {words.count(len(self.names), 'tensor')}>"
