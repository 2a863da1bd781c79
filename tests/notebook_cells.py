"""Runs a notebook's cells without a kernel."""

import ast

import nbformat

from support import ROOT

NOTEBOOKS = {path.name.partition("_")[0]: path for path in sorted(ROOT.glob("notebooks/*.ipynb"))}


class Notebook:
    """A notebook's cells and their variables, which are its attributes. It needs no kernel."""

    def __init__(self, number):
        cells = nbformat.read(NOTEBOOKS[number], as_version=4).cells
        self.cells = [cell.source for cell in cells if cell.cell_type == "code"]
        self.try_it = cells[-1].source.partition("## Try it")[2]
        self.variables = {"__name__": "__main__"}

    def __getattr__(self, name):
        return self.variables[name]

    def run(self, source):
        """Runs code as a cell. If it ends in an expression, returns the value and shows it."""
        body, value = ast.parse(source).body, None
        last = body.pop() if isinstance(body[-1], ast.Expr) else None
        exec(compile(ast.Module(body, []), "<cell>", "exec"), self.variables)
        if last:
            value = eval(compile(ast.Expression(last.value), "<cell>", "eval"), self.variables)
            print(repr(value))
        return value

    def index(self, piece):
        [index] = (i for i, cell in enumerate(self.cells) if piece in cell)
        return index

    def run_from(self, piece, replacement=None, until=None):
        """Runs the cell that holds `piece`, changed if there is a replacement, and those below."""
        first, last = self.index(piece), self.index(until) + 1 if until else None
        self.run(self.cells[first].replace(piece, replacement or piece))
        for cell in self.cells[first + 1 : last]:
            self.run(cell)

    def quote(self, code):
        """Code that the exercises give, so that a test can't drift from the text."""
        assert f"`{code}`" in self.try_it
        return code
