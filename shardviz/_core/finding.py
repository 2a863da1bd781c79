"""Something that is wrong with a layout, or worth knowing about it."""

from dataclasses import dataclass, field
from typing import Literal, Self

from shardviz._core import words
from shardviz._core.remedies import Remedy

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
    """Python to paste, or nothing if no code can fix it."""
    headline: str = field(default="", kw_only=True, compare=False)
    """The message's first sentence, which a view sets in bold."""
    detail: str = field(default="", kw_only=True, compare=False)
    remedy: Remedy | None = field(default=None, kw_only=True, compare=False)
    """What `fix` does."""

    @classmethod
    def of(
        cls,
        code: str,
        severity: Severity,
        names: tuple[str, ...],
        nbytes: int,
        headline: str,
        detail: str,
        remedy: Remedy | None,
    ) -> Self:
        """A finding whose `fix` is still to be written."""
        message = f"{headline} {detail}"
        return cls(
            code,
            severity,
            names,
            nbytes,
            message,
            "",
            headline=headline,
            detail=detail,
            remedy=remedy,
        )

    def __str__(self) -> str:
        message, fix = map(words.printable, (self.message, self.fix))
        return f"{self.severity} [{self.code}] {message}" + (fix and f"\n    Fix: {fix}")

    def __repr__(self) -> str:
        return f"<{self.severity} {self.code}: {words.count(len(self.names), 'tensor')}>"
