"""Every patch of another library is in the registry, and the manual lists the registry."""

import re

import pytest

from shardviz._compat import patches
from support import ROOT, run_python


@pytest.mark.parametrize(
    ("heading", "registry"),
    [("Patches that last", patches.LastingPatch), ("Patches during a call", patches.ScopedPatch)],
)
def test_the_manual_has_a_row_for_each_patch_and_no_other(heading, registry):
    manual = (ROOT / "docs/side-effects.md").read_text(encoding="utf-8")
    section = manual.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(.+?)`", section, re.M) == [patch.value for patch in registry]


def test_no_code_of_ours_is_in_another_library_but_through_the_registry():
    printed = run_python("""
        import functools, sys, types
        import shardviz as sv, torch, torch.nn.attention.bias, transformers.integrations.moe
        from shardviz._compat import patches

        def is_ours(value):
            inner = {property: "fset", functools.partial: "func"}.get(type(value), "__func__")
            if type(value) in (property, functools.partial, classmethod, staticmethod):
                return is_ours(getattr(value, inner))
            if type(value) is types.FunctionType:
                return value.__globals__.get("__name__", "").startswith("shardviz.")
            return type(value).__module__.startswith("shardviz.")

        def changed():
            for name, module in list(sys.modules.items()):
                if name.partition(".")[0] in ("torch", "torchax", "jax", "transformers"):
                    classes = [v for v in vars(module).values() if issubclass(type(v), type)]
                    for owner in (module, *classes):
                        yield from ((owner, k) for k, v in list(vars(owner).items()) if is_ours(v))

        sv.ensure_devices(2)
        sv.Mesh.fsdp_mesh().prepare(torch.nn.Linear(2, 2))(torch.ones(2, 2))
        with sv.keep_sharding():
            found = {(id(owner), name): (owner, name) for owner, name in changed()}
        found = {key: each for key, each in found.items() if each[1] != "__loader__"}
        print(len(found) > 20, [found[key] for key in found.keys() - patches.made.keys()])
    """)
    assert printed.endswith("True []\n")


@pytest.mark.parametrize("owner", [{"a": 1}, type("Own", (), {"a": 1}), type("Heir", (), {})])
def test_a_patch_is_undone_after_an_error(owner):
    own = owner if isinstance(owner, dict) else vars(owner)
    before = dict(own)
    patch = patches.applied(patches.ScopedPatch.MASKS, owner, "a", 2)
    with pytest.raises(ValueError, match="2"), patch:
        raise ValueError(own["a"])
    assert dict(own) == before
