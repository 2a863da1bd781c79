"""What the import contract can't see."""

import ast
import re
import tomllib

from packaging.requirements import Requirement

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


def test_the_manual_describes_every_package():
    manual = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    packages = [path.parent.name for path in PACKAGE.glob("*/__init__.py")]
    assert [name for name in packages if f"| `{name}` |" not in manual] == []


def test_torchax_is_held_below_its_next_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    (torchax,) = (r for r in map(Requirement, project["dependencies"]) if r.name == "torchax")
    assert list(torchax.specifier.filter(["0.0.13", "0.0.14", "0.1"])) == ["0.0.13"]
