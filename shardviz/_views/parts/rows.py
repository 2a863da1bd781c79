"""Turns folds of tensors into table rows. Every view that lists tensors uses these."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from shardviz._core import words
from shardviz._core.tensor import TensorLayout
from shardviz._inspect.folding import Fold, Section, T
from shardviz._views.page import Block, Group, Line, NamePattern, Row, Span, muted
from shardviz._views.parts.grids import split_over

MAX_ROWS = 300
_MAX_LISTED_NAMES = 200


def shape_line(tensor: TensorLayout) -> Line:
    """A shape with its axes, such as "576 [model] × 576 [data] bf16"."""
    parts: list[Span | str] = []
    for dim, size in enumerate(tensor.shape):
        parts += [f"× {size}" if dim else str(size), Span(split_over(tensor, dim), "axis")]
    return Line.of(*(parts or ["scalar"]), Span(words.dtype(tensor.dtype), "muted"))


def literal_names(names: Sequence[str]) -> tuple[NamePattern, ...]:
    return ([list(names[:_MAX_LISTED_NAMES])],) if names else ()


def name_patterns(fold: Fold[T]) -> tuple[NamePattern, ...]:
    """The fold's names, compactly, for the filter."""
    if fold.gaps and (len(fold.items) <= _MAX_LISTED_NAMES or fold.gaps > len(fold.items)):
        return literal_names([item.name for item in fold.items])
    pattern: NamePattern = []
    for choice in fold.choices():
        if isinstance(choice, list):
            pattern.append([*choice])
        else:
            (stem, digits), numbers = choice
            pattern.append([(stem, first, last, digits) for first, last in words.runs(numbers)])
    return (pattern,)


def grouped_rows(
    sections: list[Section[T]],
    make_row: Callable[[Fold[T], str], Row],
    importance: Callable[[Fold[T]], tuple[int, ...]],
) -> tuple[tuple[Group, ...], list[Block]]:
    """A group for each section, and a note if only the most important rows are drawn."""
    folds = [fold for section in sections for fold in section.folds]
    left_out = sorted(folds, key=importance, reverse=True)[MAX_ROWS:]
    skipped = set(map(id, left_out))
    groups = []
    for section in sections:
        layers, start, rows = section.layers, len(section.prefix), []
        for fold in section.folds:
            if id(fold) in skipped:
                continue
            parts = fold.parts()
            in_all = bool(start) and len({n[0] for n in fold.numbers}) == len(layers)
            # A row that is in only some layers says which, from the stack's own name on.
            own = start if in_all else max(0, start - 2)
            prefix = "".join(f"{part}." for part in parts[:own])
            row = make_row(fold, ".".join(parts[own:]))
            rows.append(replace(row, prefix=prefix, names=name_patterns(fold) + row.names))
        if rows:
            groups.append(Group(_heading(section) if start else None, tuple(rows)))
    if not left_out:
        return tuple(groups), []
    tensors = words.count(sum(len(fold.items) for fold in left_out), "tensor")
    note = f"{len(left_out):,} smaller rows ({tensors}) are left out; narrow the view with match=."
    return tuple(groups), [muted(note)]


def _heading(section: Section[T]) -> Line:
    layers = len(section.layers)
    alike = all(
        not fold.gaps and len({n[0] for n in fold.numbers}) == layers for fold in section.folds
    )
    remark = f"{layers:,} identical layers" if alike else f"{layers:,} layers, not all alike"
    return Line.of(Span(section.label, "strong"), Span(remark, "muted"))


def left_out_by_match(shown: int, count: int, noun: str) -> list[Block]:
    if shown == count:
        return []
    rows = f"{shown:,} of {words.count(count, noun)} {'matches' if shown == 1 else 'match'}"
    return [muted(f"{rows}. The figures and findings above are for all of them.")]
