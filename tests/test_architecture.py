"""What the import contract can't see."""

import ast
import re

from support import ROOT

PACKAGE = ROOT / "shardviz"
TREES = {path: ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}
NAMED_TUPLE_METHODS = {"_replace", "_asdict", "_make", "_fields"}


def is_private(name):
    return re.match(r"_[^_]", name) is not None


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
            yield node.attr


def private_uses(tree, ours):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in ours:
            if getattr(node.value, "id", "") != "aten":  # an op's name may start with _
                yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = (
                f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names
            )
            foreign = (path for path in paths if not path.startswith("shardviz"))
            yield from (path for path in foreign if any(map(is_private, path.split("."))))


def test_only_compat_uses_the_private_names_of_other_libraries():
    outside = {
        path: tree for path, tree in TREES.items() if "compat" not in str(path.relative_to(ROOT))
    }
    ours = {name for tree in outside.values() for name in defined_names(tree)} | NAMED_TUPLE_METHODS
    assert {"_elem", "jax._src.core"} <= {n for t in TREES.values() for n in private_uses(t, ours)}
    assert [(p.name, n) for p, tree in outside.items() for n in private_uses(tree, ours)] == []


def test_no_two_classes_share_a_name():
    classes = [n.name for t in TREES.values() for n in t.body if isinstance(n, ast.ClassDef)]
    assert {name for name in classes if classes.count(name) > 1 and not is_private(name)} == set()


def test_the_manual_describes_every_folder():
    manual = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    folders = [path.parent.relative_to(PACKAGE) for path in PACKAGE.glob("*/**/__init__.py")]
    named = [folder for folder in folders if folder.name != "compat"]
    assert [folder for folder in named if f"| `{folder}` |" not in manual] == []
