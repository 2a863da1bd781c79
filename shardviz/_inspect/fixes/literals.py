"""Specs, meshes, sharders and tensors' names, as short Python that needs no import but `sv`."""

import fnmatch
import glob
import itertools
import re
import string
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shardviz._core import words
from shardviz._core.placement import DeviceMesh, Spec
from shardviz._core.remedies import Uses
from shardviz._core.words import quoted
from shardviz._inspect.folding import Fold, fold

_MOST_LISTED = 32  # devices


def axes_code(axes: Sequence[str]) -> str:
    listed = ", ".join(map(quoted, axes))
    return f"({listed})" if len(axes) > 1 else listed or "None"


def tuple_code(spec: Spec) -> str:
    """The spec as a tuple such as ("data", None), which `sv.move` takes for a PartitionSpec."""
    if not any(spec):
        return "()"
    entries = ", ".join(map(axes_code, spec))
    return f"({entries},)" if len(spec) == 1 else f"({entries})"


def sizes_code(sizes: Iterable[tuple[str, int]]) -> str:
    return "{" + ", ".join(f"{quoted(axis)}: {size}" for axis, size in sizes) + "}"


def mesh_code(mesh: DeviceMesh) -> str:
    """The mesh's sizes if those give the same mesh, or else code that needs `jax` and `numpy`."""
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
    options = [f"{use}={quoted(axis)}" for use, axis in uses]
    if zero != 3:
        options.append(f"zero={zero}")
    return f"sv.ParallelSharder({', '.join(options)})"


def commented(code: str, *remarks: str) -> str:
    comment = words.printable("; ".join(filter(None, remarks)))
    return f"{code}  # {comment}" if comment else code


_SHORT_ENOUGH = 120
_MOST_SHORTENED = 400
_LAST_DIGIT = re.compile(r"(.*?)(\d)(?!\d)(.*)", re.DOTALL)


class _Name(NamedTuple):
    name: str


class Globs:
    """No glob takes in a name that is to have another spec, or is to be left alone.

    Args:
        wanted: The spec for each name that a glob has to take in.
        all_names: Those that a glob could take in.
        settled: The specs of names that it may take in, since they have that spec already.
    """

    def __init__(
        self, wanted: Mapping[str, Spec], all_names: Sequence[str], settled: Mapping[str, Spec] = {}
    ) -> None:
        self._wanted, self._all_names = wanted, all_names
        self._allowed = {name: _plain(spec) for name, spec in {**settled, **wanted}.items()}

    def by_layer(self) -> dict[str, Spec]:
        """Whole names, with wildcards only for the numbers of layers."""
        return self._rules(self._folds())

    def shortest(self) -> dict[str, Spec]:
        """Where those are long, with more wildcards. The first glob that fits a name counts."""
        folds = self._folds()
        rules = self._rules(folds)
        if sum(map(len, rules)) <= _SHORT_ENOUGH or len(rules) > _MOST_SHORTENED:
            return rules
        left, short = set(self._all_names), {}
        # The exceptions come first, so that a wider glob can follow for the rest.
        for pattern, spec in self._rules(sorted(folds, key=lambda each: len(each.items))).items():
            if any(map(_matcher(pattern), left & self._wanted.keys())):
                wider = sorted(_wider(pattern), key=len)
                best = next((each for each in wider if self._is_safe(each, spec, left)), pattern)
                best = next((g for g in _with_teens(best) if self._is_safe(g, spec, left)), best)
                short[best] = spec
                left = set(itertools.filterfalse(_matcher(best), left))
        return short

    def _folds(self) -> list[Fold[_Name]]:
        sections = fold(list(map(_Name, self._wanted)), lambda item: self._wanted[item.name])
        return [each for section in sections for each in section.folds]

    def _rules(self, folds: list[Fold[_Name]]) -> dict[str, Spec]:
        return {
            g: self._wanted[each.items[0].name] for each in folds for g in self._for_layers(each)
        }

    def _is_safe(self, pattern: str, spec: Spec, names: Iterable[str]) -> bool:
        matched = filter(_matcher(pattern), names)
        return all(self._allowed.get(name) == _plain(spec) for name in matched)

    def _for_layers(self, group: Fold[_Name]) -> list[str]:
        def starred(name: str) -> str:
            parts = zip(name.split("."), group.template, strict=True)
            return ".".join(glob.escape(word) if isinstance(t, str) else "*" for word, t in parts)

        names = [item.name for item in group.items]
        starred_names, spec = list(dict.fromkeys(map(starred, names))), self._wanted[names[0]]
        are_safe = (self._is_safe(each, spec, self._all_names) for each in starred_names)
        return (
            starred_names if len(starred_names) < len(names) and all(are_safe) else _by_tens(names)
        )


def _plain(spec: Spec) -> Spec:
    """A replicated tensor of any rank takes the empty spec."""
    return spec if any(spec) else ()


def _matcher(pattern: str) -> Callable[[str], object]:
    return re.compile(fnmatch.translate(pattern)).match


def _by_tens(names: list[str]) -> list[str]:
    """Globs such as "layers.1[024].w", for names that differ in their first number's last digit."""
    digits: dict[tuple[str, str], str] = {}
    for name in names:
        found = _LAST_DIGIT.match(name)
        before, digit, after = found.groups() if found else (name, "", "")
        digits[before, after] = digits.get((before, after), "") + digit
    return [
        glob.escape(before) + _any_of(own) + glob.escape(after)
        for (before, after), own in digits.items()
    ]


def _any_of(digits: str) -> str:
    if len(digits) > 3 and digits in string.digits:
        return f"[{digits[0]}-{digits[-1]}]"
    return f"[{digits}]" if len(digits) > 1 else digits


def _with_teens(pattern: str) -> list[str]:
    """For "*.1.attn.q.*", the globs that also take in layers 10 to 19, the shortest first."""
    if not (found := re.fullmatch(r"(.*\.\d)\.(.+)", pattern)):
        return []
    parts = found[2].split(".")
    starts = (start for start in reversed(range(len(parts))) if parts[start] != "*")
    return [f"{found[1]}*.{'.'.join(parts[start:])}" for start in starts]


def _wider(pattern: str) -> Iterator[str]:
    """Globs that keep one run of its parts, and perhaps its first part."""
    parts = pattern.split(".")
    for start in range(len(parts)):
        for stop in range(start + 1, len(parts) + 1):
            if "*" not in (parts[start], parts[stop - 1]):
                run = ".".join(parts[start:stop]) + (".*" if stop < len(parts) else "")
                yield f"*.{run}" if start else f"*{run}"
                if start > 1:
                    yield f"{parts[0]}.*.{run}"
