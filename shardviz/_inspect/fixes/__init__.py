"""Turns a finding's remedy into Python. No other package writes a fix.

A fix runs as pasted. Beside `sv`, it uses only variables that were found where the user called, or
that its comment explains.
"""

from collections.abc import Iterable
from dataclasses import replace

from shardviz._core.finding import SEVERITIES, Finding
from shardviz._core.program import Program
from shardviz._core.remedies import ProgramRemedy, RankRemedy, Release
from shardviz._core.snapshot import ALL_ARRAYS, Snapshot
from shardviz._inspect.fixes.for_dtensors import RankFixes
from shardviz._inspect.fixes.for_layouts import LayoutFixes
from shardviz._inspect.fixes.for_programs import program_fix


def with_fixes(
    found: Iterable[Finding],
    snapshot: Snapshot,
    earlier: Snapshot | None = None,
    program: Program | None = None,
) -> list[Finding]:
    """The findings with their code, the worst first. `earlier` may know how tensors once were."""
    for_layout = LayoutFixes(snapshot, earlier)
    has_ranks = snapshot.has_ranks or bool(earlier and earlier.has_ranks)
    # Its names start with variables that only the program which saved it had.
    is_of_other_program = snapshot.title == ALL_ARRAYS and not snapshot.of_object

    def code(finding: Finding) -> str:
        if isinstance(finding.remedy, ProgramRemedy):
            return program_fix(finding.remedy, program)
        if finding.remedy is None or is_of_other_program:
            return ""
        is_for_ranks = has_ranks and not isinstance(finding.remedy, Release)
        if is_for_ranks or isinstance(finding.remedy, RankRemedy):
            return RankFixes(snapshot, earlier, for_layout).code(finding)
        return for_layout.code(finding.remedy, finding.names)

    fixed = (replace(finding, fix=code(finding)) for finding in found)
    return sorted(fixed, key=lambda finding: (SEVERITIES.index(finding.severity), -finding.nbytes))
