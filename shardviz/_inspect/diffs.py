"""What differs between two layouts, or between the collectives of two programs."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from shardviz._core.program import Collective, Program
from shardviz._core.snapshot import Snapshot
from shardviz._core.tensor import TensorLayout


@dataclass(frozen=True)
class Change:
    """One tensor before and after. `before` is None if it was added, `after` if removed."""

    name: str
    kind: str
    """"added", "removed", "untied", "tied", "reshaped", "moved" or "cast"."""
    before: TensorLayout | None
    after: TensorLayout | None


def changes(before: Snapshot, after: Snapshot) -> list[Change]:
    found = []
    claimed: set[str] = set()
    for new in after.tensors:
        shared = [name for name in new.names if name in before.by_name]
        if not shared:
            found.append(Change(new.name, "added", None, new))
            continue
        firsts: dict[str, str] = {}
        for name in shared:
            firsts.setdefault(before.by_name[name].name, name)
        sources = list(firsts.values())
        for name in sources:
            old = before.by_name[name]
            untied = old.name in claimed
            kind = "tied" if name != sources[0] else "untied" if untied else _difference(old, new)
            claimed.add(old.name)
            found += [Change(name, kind, old, new)] if kind else []
    gone = (old for old in before.tensors if old.name not in claimed)
    return found + [Change(old.name, "removed", old, None) for old in gone]


def _difference(old: TensorLayout, new: TensorLayout) -> str:
    if old.shape != new.shape:
        return "reshaped"
    is_cut_alike = (old.cuts, old.strides) == (new.cuts, new.strides)
    if not (old.placement.lies_as(new.placement) and is_cut_alike and old.on_meta == new.on_meta):
        return "moved"
    return "cast" if old.dtype != new.dtype else ""


NO_MODULE = "(no module)"


@dataclass(frozen=True)
class TrafficChange:
    """The collectives that one module, or one line outside any module, causes on each side."""

    name: str
    before: tuple[Collective, ...]
    after: tuple[Collective, ...]

    @property
    def nbytes(self) -> tuple[int, int]:
        return sum(c.total_nbytes for c in self.before), sum(c.total_nbytes for c in self.after)


def traffic_changes(before: Program, after: Program) -> list[TrafficChange]:
    # The lines of two different functions differ whatever they do.
    by_line = before.title == after.title != "<lambda>"

    def by_site(program: Program) -> dict[str, list[Collective]]:
        sites = defaultdict(list)
        for each in program.collectives:
            site = each.module or (each.source if by_line and each.module is None else "")
            sites[site or NO_MODULE].append(replace(each, module=None, source="", seconds=None))
        return sites

    old, new = by_site(before), by_site(after)
    return [
        TrafficChange(site, tuple(old[site]), tuple(new[site]))
        for site in list(old | new)
        if Counter(old[site]) != Counter(new[site])
    ]


def peak_change(before: Program, after: Program) -> tuple[int, int] | None:
    """Both peaks, unless they are within a hundredth and on the same side of the limit."""
    old, new = before.footprint, after.footprint
    is_alike = abs(new.peak - old.peak) <= old.peak / 100 and old.is_over == new.is_over
    return None if is_alike else (old.peak, new.peak)
