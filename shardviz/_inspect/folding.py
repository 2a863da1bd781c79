"""Folds repeated layers, so that 30 layers of 9 tensors become a few rows."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from shardviz._core import words
from shardviz._core.snapshot import Named

_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})", re.DOTALL)
_LAYER_STEM = re.compile(r"|(layers?|blocks?|h)_", re.IGNORECASE)
# fc1 and fc2 are different things; Dense_0 to Dense_3 begin to look like a series.
_SERIES_LENGTH = 4
_MAX_SIBLINGS = 4


T = TypeVar("T", bound=Named)

Series = tuple[str, int]
"""A numbered part of a name: its stem, and the digits that its numbers are padded to."""
Template = tuple[str | Series, ...]


@dataclass
class Fold(Generic[T]):
    """Items that are alike in all but the numbers, or one word, of their names."""

    template: Template
    items: list[T] = field(default_factory=list)
    numbers: list[tuple[int, ...]] = field(default_factory=list)
    siblings: dict[int, list[str]] = field(default_factory=dict)
    """The words that stand at one position of the template, such as k_proj and v_proj."""
    usual: "Fold[T] | None" = None
    """For a minority, the fold that it differs from."""

    def choices(self) -> list[list[str] | tuple[Series, list[int]]]:
        """For each part of the name, its words, or its series and numbers."""
        numbers = (sorted(set(column)) for column in zip(*self.numbers, strict=True))
        return [
            self.siblings.get(i, [part]) if isinstance(part, str) else (part, next(numbers))
            for i, part in enumerate(self.template)
        ]

    def parts(self) -> list[str]:
        """The folded name, such as ["layers", "0–29", "{k,v}_proj", "weight"]."""

        def numbered(series: Series, numbers: list[int]) -> str:
            written = words.ranges(numbers, series[1])
            # "0,2.weight" would read as two names.
            return series[0] + (f"{{{written}}}" if "," in written else written)

        return [_braces(c) if isinstance(c, list) else numbered(*c) for c in self.choices()]

    @property
    def label(self) -> str:
        return ".".join(self.parts())

    @property
    def gaps(self) -> int:
        """How many names the label suggests that are not in this fold."""
        named = math.prod(len(c if isinstance(c, list) else c[1]) for c in self.choices())
        return named - len(self.items)


@dataclass
class Section(Generic[T]):
    """The folds of one stack of layers, or with no prefix, of what comes between stacks."""

    prefix: Template
    folds: list[Fold[T]]

    @property
    def layers(self) -> list[int]:
        return sorted({n[0] for fold in self.folds for n in fold.numbers}) if self.prefix else []

    @property
    def label(self) -> str:
        return Fold(self.prefix, numbers=[(layer,) for layer in self.layers]).label


def fold(
    items: Sequence[T], likeness: Callable[[T], Hashable], in_order: bool = False
) -> list[Section[T]]:
    """Groups items with like names and equal `likeness`, in order of first appearance.

    With `in_order`, siblings are joined only if they follow one another.
    """
    variants: dict[Template, dict[Hashable, Fold[T]]] = defaultdict(dict)
    for item, (template, numbers) in zip(items, _templates(i.name for i in items), strict=True):
        found, key = variants[template], likeness(item)
        if key not in found:
            found[key] = Fold(template)
        found[key].items.append(item)
        found[key].numbers.append(numbers)

    stacks: dict[Template, list[tuple[Hashable, Fold[T]]]] = defaultdict(list)
    for template, found in variants.items():
        usual = max(found.values(), key=lambda f: len(f.items))
        if 2 * len(usual.items) >= sum(len(f.items) for f in found.values()):
            for other in found.values():
                other.usual = None if other is usual else usual
        stacks[_prefix(template) or template].extend(found.items())

    grouped: list[tuple[Template, list[tuple[Hashable, Fold[T]]]]] = []
    for prefix, folds in stacks.items():
        if len(prefix) < len(folds[0][1].template) and any(_spans_layers(f) for _, f in folds):
            grouped.append((prefix, folds))
            continue
        if not grouped or grouped[-1][0]:
            grouped.append(((), []))
        grouped[-1][1].extend(sorted(folds, key=lambda pair: pair[1].numbers[0]))
    return [
        Section(
            prefix,
            _merge_siblings(folds, len(prefix), in_order) if prefix else [f for _, f in folds],
        )
        for prefix, folds in grouped
    ]


def folded_names(items: Sequence[T]) -> list[Fold[T]]:
    """Groups items by their names alone, for a sentence or an error."""
    return [each for section in fold(items, lambda _: None) for each in section.folds]


def _spans_layers(each: Fold[T]) -> bool:
    return any(numbers[0] != each.numbers[0][0] for numbers in each.numbers)


def _prefix(template: Template) -> Template:
    """The template up to its first number."""
    return next((template[: i + 1] for i, p in enumerate(template) if not isinstance(p, str)), ())


def _templates(names: Iterable[str]) -> Iterable[tuple[Template, tuple[int, ...]]]:
    split = [name.split(".") for name in names]
    series: dict[str, dict[str, str]] = defaultdict(dict)
    for part in {part for parts in split for part in parts}:
        if match := _NUMBERED.fullmatch(part):
            series[match[1]][part] = match[2]
    stems: dict[str, Series] = {}
    values: dict[str, int] = {}
    for stem, members in series.items():
        if len(members) >= _SERIES_LENGTH or _LAYER_STEM.fullmatch(stem):
            width = min(map(len, members.values()))
            for part, digits in members.items():
                if f"{int(digits):0{width}}" == digits:
                    stems[part], values[part] = (stem, width), int(digits)
    for parts in split:
        yield tuple(map(stems.get, parts, parts)), tuple([values[p] for p in parts if p in values])


def _merge_siblings(
    folds: list[tuple[Hashable, Fold[T]]], start: int, in_order: bool
) -> list[Fold[T]]:
    """Joins like folds whose names differ in one word, as k_proj and v_proj do."""
    merged: list[Fold[T]] = []
    open_to: dict[Hashable, Fold[T]] = {}
    for likeness, each in folds:
        template, numbers = each.template, tuple(each.numbers)
        keys = {
            i: (likeness, numbers, each.usual is None, template[:i], template[i + 1 :], ending)
            for i, word in enumerate(template)
            if i >= start and isinstance(word, str) and (ending := _ending(word))
        }
        for i, key in keys.items():
            host = open_to.get(key)
            if host and host.siblings.keys() <= {i}:
                siblings = host.siblings.setdefault(i, [str(host.template[i])])
                if len(siblings) < _MAX_SIBLINGS:
                    siblings.append(str(template[i]))
                    host.items += each.items
                    break
        else:
            merged.append(each)
            if in_order:
                open_to.clear()
            open_to.update(dict.fromkeys(keys.values(), each))
    return merged


def _ending(word: str) -> str:
    return word[word.rfind("_") :] if "_" in word else ""


def _braces(siblings: list[str]) -> str:
    if len(siblings) == 1:
        return siblings[0]
    first = siblings[0]
    endings = (first[i:] for i, letter in enumerate(first) if letter == "_")
    suffix = next(ending for ending in endings if all(w.endswith(ending) for w in siblings))
    return "{" + ",".join(word.removesuffix(suffix) for word in siblings) + "}" + suffix
