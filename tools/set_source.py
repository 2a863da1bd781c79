"""Stamps a repository's address into the notebooks and the README's badges.

python tools/set_source.py https://github.com/OWNER/REPOSITORY [--ref main]

An empty address ("") removes it again.
"""

import argparse
import re
from pathlib import Path
from urllib.parse import quote

import nbformat

ROOT = Path(__file__).parent.parent
ADDRESS = re.compile(r"https://(?P<host>[\w.-]+(:\d+)?)/(?P<path>[\w.~/-]+?)(\.git)?/?", re.ASCII)
SOURCE = re.compile(r'^SOURCE = "[^"]*"', re.MULTILINE)
BADGES = re.compile(r"(?<=<!-- badges -->\n).*?(?=<!-- /badges -->)", re.DOTALL)
FIRST_NOTEBOOK = "notebooks/00_quickstart.ipynb"


def badges(address: re.Match[str], ref: str) -> str:
    """Colab opens notebooks only from GitHub, and Binder from any git host."""
    binder, colab = "https://mybinder.org", "https://colab.research.google.com"
    lines = []
    if address["host"] == "github.com":
        repository = f"gh/{address['path']}"
        link = f"{colab}/github/{address['path']}/blob/{ref}/{FIRST_NOTEBOOK}"
        lines.append(f"[![Open in Colab]({colab}/assets/colab-badge.svg)]({link})\n")
    else:
        repository = f"git/{quote(address[0], safe='')}"
    link = f"{binder}/v2/{repository}/{quote(ref, safe='')}?labpath={FIRST_NOTEBOOK}"
    lines.append(f"[![Open in Binder]({binder}/badge_logo.svg)]({link})\n")
    return "".join(lines)


def stamped_notebook(path: Path, source: str) -> str:
    notebook = nbformat.read(path, as_version=4)
    first = next((cell for cell in notebook.cells if cell.cell_type == "code"), None)
    if first is None or not SOURCE.search(first.source):
        raise ValueError(f'The first code cell of {path.name} has no line SOURCE = "...".')
    first.source = SOURCE.sub(f'SOURCE = "{source}"', first.source)
    return nbformat.writes(notebook) + "\n"


def stamp(root: Path, url: str, ref: str) -> None:
    """Changes no file unless all of them can be stamped."""
    address = ADDRESS.fullmatch(url)
    if url and not address:
        raise ValueError(f"Give an address such as https://HOST/OWNER/REPOSITORY, not {url!r}.")
    if not re.fullmatch(r"[\w./-]+", ref, re.ASCII):
        raise ValueError(f"--ref takes a branch, tag or commit, not {ref!r}.")
    readme = root / "README.md"
    text = readme.read_text(encoding="utf-8")
    if not BADGES.search(text):
        raise ValueError("README.md needs the lines <!-- badges --> and <!-- /badges -->.")

    source = f"git+{url.rstrip('/')}@{ref}" if address else ""
    files = {path: stamped_notebook(path, source) for path in root.glob("notebooks/*.ipynb")}
    files[readme] = BADGES.sub(badges(address, ref) if address else "", text)
    for path, content in files.items():
        path.write_text(content, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("address", help='the https address of the repository, or "" to remove it')
    parser.add_argument("--ref", default="main", help="a branch, tag or commit (default: main)")
    arguments = parser.parse_args()
    try:
        stamp(ROOT, arguments.address, arguments.ref)
    except ValueError as error:
        parser.error(str(error))
