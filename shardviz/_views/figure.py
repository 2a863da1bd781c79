"""Renders a page as a matplotlib figure."""

import io

import matplotlib
from matplotlib.figure import Figure

from shardviz._views.drawing import (
    Box,
    Font,
    arrange,
    fill,
    flow,
    label,
    on_top,
    side_by_side,
    stacked,
    stripes,
    to_figure,
)
from shardviz._views.legend import INK
from shardviz._views.page import (
    Bar,
    Beside,
    Block,
    Cell,
    Grid,
    Line,
    Notice,
    Page,
    Span,
    Stack,
    Table,
    Timeline,
    Verdict,
)

_MUTED = Font(8, "#666d78")
_FONTS = {
    "": Font(),
    "strong": Font(bold=True),
    "muted": _MUTED,
    "code": Font(8.5, mono=True),
    "axis": Font(7),
    "warning": Font(7.5, "#7a4300"),
    "note": Font(7.5, "#24507f"),
    "good": Font(7.5, "#1c5e2e"),
}
_CHIPS = {"axis": "#e9ebef", "warning": "#fdebc8", "note": "#dfeaf8", "good": "#dcf1e1"}
_SEVERITY_COLORS = {"error": "#d9453a", "warning": "#e08a00", "note": "#8fa1ba"}
_WIDTH = 640
_SMALL_WIDTH = 84


def figure(page: Page) -> Figure:
    title = label(page.title, Font(12, bold=True))
    header = stacked([title, label(" · ".join(page.summary), _MUTED)], 1)
    return to_figure(stacked([header, *map(_block, page.blocks)], 9))


def image(page: Page, file_format: str) -> bytes:
    buffer = io.BytesIO()
    # No date and no random ids, so that the same page gives the same bytes.
    with matplotlib.rc_context({"svg.hashsalt": "shardviz"}):
        metadata = {"Date": None} if file_format == "svg" else None
        figure(page).savefig(buffer, format=file_format, metadata=metadata)
    return buffer.getvalue()


def _block(block: Block) -> Box:
    match block:
        case Line():
            return flow((box for span in block.spans for box in _words(span)), 420, 3, True)
        case Grid():
            return _grid(block)
        case Bar():
            width = 0.8 * block.width
            parts = side_by_side(
                fill(max(0.5, share * width), 7, color) for share, color in block.parts
            )
            marker = [(block.limit * width, -2, fill(1.2, 11, INK))] if block.limit else []
            track = arrange([(0, 0, fill(width, 7, "#e9ebef")), (0, 0, parts), *marker])
            return side_by_side([track, label(block.text, Font())], 4, centered=True)
        case Timeline():
            width, height, step = 380, 56, 380 / len(block.columns)
            placed = [
                (i * step, (1 - share) * height, fill(step + 0.3, share * height, color))
                for i, (share, color) in enumerate(block.columns)
            ]
            placed += [(0, (1 - block.limit) * height, fill(width, 0.8, INK))] * bool(block.limit)
            chart = side_by_side([arrange(placed), label(block.top, Font())], 4)
            return stacked([chart, _block(block.legend)], 3)
        case Notice():
            headline = Line.of(Span(block.headline, "strong"), block.detail)
            fix = Line.of(Span("Fix", "muted"), Span(block.fix, "code"))
            body = stacked([_block(headline), _block(fix) if block.fix else Box()], 2)
            return side_by_side([fill(2, body.height, _SEVERITY_COLORS[block.severity]), body], 6)
        case Verdict():
            large = Font(13, bold=True)
            figures = (stacked([label(a, large), label(b, _MUTED)]) for a, b in block.figures)
            body = stacked([side_by_side(figures, 22), _block(Line.of(block.remark))], 4)
            color = "#35a052" if block.is_good else _SEVERITY_COLORS["error"]
            return side_by_side([fill(3, body.height, color), body], 8)
        case Stack():
            return stacked(map(_block, block.blocks), 3)
        case Beside():
            return flow(map(_block, block.blocks), _WIDTH + 120, 16)
        case Table():
            return _table(block)


def _words(span: Span) -> list[Box]:
    """The span, in pieces between which a line may break."""
    whole = label(span.text, _FONTS[span.style])
    if span.style in _CHIPS:
        return [on_top(fill(whole.width + 6, whole.height + 1, _CHIPS[span.style]), whole)]
    if whole.width < 200:
        return [whole]
    return [label(word, _FONTS[span.style]) for word in span.text.split(" ")]


def _grid(grid: Grid) -> Box:
    small = grid.size == "small"
    panels = []
    for panel in grid.panels:
        down, across = len(panel.rows), len(panel.rows[0])
        font = Font((5.5 if down > 4 else 7) if small else 8, bold=not small)
        texts = [[_cell_text(cell, font) for cell in row] for row in panel.rows]
        if small:
            width = (_SMALL_WIDTH + 2) / min(8, len(grid.panels)) - 2
            size = (width + 0.7) / across - 0.7, max(1.25 * font.size, 16 / down)
        elif grid.size == "dots":
            size = 8, 8
        else:
            widest = max(text.width for row in texts for text in row) + 10
            tallest = max(text.height for row in texts for text in row) + 9
            size = max(widest, 200 / across / len(grid.panels) * (grid.size == "large")), tallest
        gap = 0.7 if small or grid.size == "dots" else 1.5
        rows = (
            side_by_side((_cell(cell, text, *size) for cell, text in zip(*pair, strict=True)), gap)
            for pair in zip(panel.rows, texts, strict=True)
        )
        panels.append(stacked([label(panel.caption, _MUTED), stacked(rows, gap)], 1))
    directions = [f"{name} {way}" for name, way in ((grid.down, "↓"), (grid.across, "→")) if name]
    body = flow(panels, _SMALL_WIDTH + 1, 2) if small else flow(panels, _WIDTH, 8)
    footnote = label(grid.footnote, _MUTED._replace(size=7))
    return stacked([label(", ".join(directions), _MUTED), body, footnote], 2)


def _cell_text(cell: Cell, font: Font) -> Box:
    captions = (label(line, Font(7)) for line in cell.caption.splitlines())
    return stacked([label(cell.label, font), *captions], centered=True)


def _cell(cell: Cell, text: Box, width: float, height: float) -> Box:
    if cell.hollow:
        back = fill(width, height, "white", "#999999")
    elif len(cell.colors) > 1:
        back = stripes(width, height, cell.colors)
    else:
        back = fill(width, height, cell.colors[0])
    if cell.accent:
        back = arrange([(0, 0, back), (0, 0, fill(width, 3, cell.accent))])
    return on_top(back, text)


def _table(table: Table) -> Box:
    # A list of cells is aligned into columns; a box spans them.
    entries: list[list[Box] | Box] = [[label(column.title, _MUTED) for column in table.columns]]
    for group in table.groups:
        entries += [_block(group.heading)] if group.heading else []
        for row in () if group.collapsed else group.rows:
            first, *rest = map(_block, row.cells)
            entries.append([arrange([(10 * bool(group.heading), 0, first)]), *rest])
            entries += [_block(row.detail)] if row.open and row.detail else []
    aligned = [entry for entry in entries if isinstance(entry, list)]
    widths = [max(box.width for box in column) for column in zip(*aligned, strict=True)]

    def line(cells: list[Box]) -> Box:
        padded = (
            Box(width, cell.height, arrange([(c.numeric * (width - cell.width), 0, cell)]).marks)
            for cell, width, c in zip(cells, widths, table.columns, strict=True)
        )
        return side_by_side(padded, 12, centered=True)

    lines = [line(entry) if isinstance(entry, list) else entry for entry in entries]
    rule = fill(max(box.width for box in lines), 0.7, "#dfe2e6")
    return stacked((box for each in lines for box in (each, rule)), 3)
