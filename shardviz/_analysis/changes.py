"""What differs between two layouts."""

from dataclasses import dataclass

from shardviz._records.snapshot import Snapshot
from shardviz._records.tensor import TensorLayout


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
