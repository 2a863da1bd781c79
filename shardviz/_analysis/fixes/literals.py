"""Specs, meshes and sharders as Python source that needs no import but `sv`."""

import fnmatch
import glob
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from shardviz._analysis.folding import Fold, fold
from shardviz._records import words
from shardviz._records.placement import DeviceMesh, Spec
from shardviz._records.remedies import Uses
from shardviz._records.words import quoted

_MOST_MERGED = 200
_MOST_LISTED = 32  # devices


class _Name(NamedTuple):
    name: str


def axes_code(axes: Sequence[str]) -> str:
    listed = ", ".join(map(quoted, axes))
    return f"({listed})" if len(axes) > 1 else listed or "None"


def tuple_code(spec: Spec) -> str:
    """Such as ("data", None), which `sv.move` takes for a PartitionSpec."""
    return f"({', '.join(map(axes_code, spec))}{',' * (len(spec) == 1)})" if any(spec) else "()"


def sizes_code(sizes: Iterable[tuple[str, int]]) -> str:
    return "{" + ", ".join(f"{quoted(axis)}: {size}" for axis, size in sizes) + "}"


def mesh_code(mesh: DeviceMesh) -> str:
    """Its sizes, if those give the same mesh. Otherwise it needs `jax` and `numpy`."""
    ids = [number for _, number in mesh.devices]
    is_usual = ids == list(range(len(ids))) or len(ids) > _MOST_LISTED
    if (is_usual and not mesh.explicit) or not mesh.platform:
        return sizes_code(mesh.axes)
    all_devices = f"jax.devices({quoted(mesh.platform)})"
    by_id = f"[*map({{d.id: d for d in {all_devices}}}.get, {ids})]"
    devices = f"{all_devices}[:{len(ids)}]" if is_usual else by_id
    arguments = [
        f"numpy.reshape({devices}, {[*mesh.sizes.values()]})",
        f"[{', '.join(map(quoted, mesh.sizes))}]",
    ]
    if mesh.explicit:
        kinds = ("Explicit" if axis in mesh.explicit else "Auto" for axis in mesh.sizes)
        arguments.append(f"axis_types=({''.join(f'jax.sharding.AxisType.{k},' for k in kinds)})")
    return f"jax.sharding.Mesh({', '.join(arguments)})"


def strategy_code(uses: Uses, zero: int = 3) -> str:
    options = [f"{use}={quoted(axis)}" for use, axis in uses] + [f"zero={zero}"] * (zero != 3)
    return f"sv.ParallelSharder({', '.join(options)})"


def commented(code: str, *remarks: str) -> str:
    comment = words.printable("; ".join(filter(None, remarks)))
    return f"{code}  # {comment}" if comment else code


def patterns(specs: Mapping[str, Spec], all_names: Sequence[str]) -> dict[str, Spec]:
    """The same mapping, with globs that take in many layers and no other of `all_names`."""
    sections = fold(list(map(_Name, specs)), lambda item: specs[item.name])
    rules = {
        pattern: specs[group.items[0].name]
        for section in sections
        for group in section.folds
        for pattern in _globs(group, all_names)
    }
    # A weight's gradient and state end in its name, so one glob can often stand for them all.
    for pattern in sorted(rules, key=len) if len(rules) <= _MOST_MERGED else ():
        longer = [other for other in rules if other.endswith(f".{pattern}")]
        if pattern in rules and longer:
            spec, wide = rules[pattern], f"*{pattern}"
            if all(specs.get(name) == spec for name in fnmatch.filter(all_names, wide)):
                rules = {
                    wide if p == pattern else p: s for p, s in rules.items() if p not in longer
                }
    return rules


def _globs(group: Fold[_Name], all_names: Sequence[str]) -> list[str]:
    def starred(name: str) -> str:
        parts = zip(name.split("."), group.template, strict=True)
        return ".".join(glob.escape(word) if isinstance(t, str) else "*" for word, t in parts)

    globs = list(dict.fromkeys(starred(item.name) for item in group.items))
    is_shorter = len(globs) < len(group.items)
    if is_shorter and sum(len(fnmatch.filter(all_names, g)) for g in globs) == len(group.items):
        return globs
    return [glob.escape(item.name) for item in group.items]
