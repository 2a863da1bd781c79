"""Describes the public names, signatures and flags, in the form that tests/releases/ pins.

python tests/public_api.py > tests/releases/VERSION.json
"""

import argparse
import inspect
import json
import re

import ipywidgets
import numpy as np

import shardviz as sv
from shardviz import interop
from shardviz._api.cli import _parser
from support import ROOT

# Users get these from calls, and may rely on the attributes that docs/api.md lists.
RESULTS = ("AutodiffTable", "Diff", "Layout", "Trace", "TensorLayout")


def spelled(default):
    """In the same way on every JAX."""
    return getattr(default, "__name__", repr(default).replace("PartitionSpec(", "P("))


def signature(function):
    """Each parameter as [name, kind], and its default if it has one."""
    return [
        [p.name, p.kind.name] + ([] if p.default is p.empty else [spelled(p.default)])
        for p in inspect.signature(function).parameters.values()
    ]


def members(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("shardviz")]
    names = {name for base in own for name in vars(base)}
    special = {"__call__", "__enter__", "__getitem__", "__bool__", "__iter__", "__len__"}
    special |= {"__init__"} if cls.__name__ not in RESULTS else set()
    return sorted(name for name in names if not name.startswith("_") or name in special)


def flags():
    (commands,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        f"shardviz {command} {name}": [action.required, repr(action.default)]
        for command, parser in commands.choices.items()
        for action in parser._actions
        for name in action.option_strings or [action.dest]
    }


def instances():
    sv.ensure_devices(2, emulate=True)
    mesh = sv.Mesh({"x": 2})
    x = mesh.shard_model(np.ones(2, "float32"))
    with sv.watch(x) as watched:
        pass
    diff, trace = sv.diff(x, np.ones(2)), sv.trace(lambda x: x.sum(), x)
    job, explorer = sv.Training(2, 8), sv.explore()
    ranking = sv.search({"w": np.ones((8, 8), "float32")}, job, chip="v5e", devices=1)
    return {
        "Mesh()": mesh,
        "ParallelSharder()": sv.ParallelSharder(),
        "RuleSharder()": sv.RuleSharder({}),
        "SingleAxisSharder()": sv.SingleAxisSharder("x", 2),
        "watch()": watched,
        "diff()": diff,
        "change": diff.changes[0],
        "collective": trace.collectives[0],
        "finding": diff.findings[0],
        "tile": sv.layout(x)["tensor"].tiles()[0]._asdict(),
        "layout record": sv.layout(x).records()[0],
        "diff record": diff.records()[0],
        "trace record": trace.records()[0],
        "ranking record": ranking.records()[0],
        "Training()": job,
        "Serving()": sv.Serving(2, 8),
        "search()": dict.fromkeys(dir(ranking)),
        "ranking entry": dict.fromkeys(dir(ranking[0])),
        "estimate": dict.fromkeys(dir(ranking[0].estimate)),
        "buffer": trace.buffers[0],
        "explore()": dict.fromkeys(k for k in dir(explorer) if k not in dir(ipywidgets.VBox)),
    }


def promised(described):
    """Without the attributes that the manual doesn't name."""
    manual = " ".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
    named = {*re.findall(r"[`.](\w+)[`(]", manual)}

    def is_promised(key):
        owner, _, member = key.rpartition(".")
        return owner in ("", "interop") or "record" in owner or member in named or "__" in member

    return {key: value for key, value in described.items() if is_promised(key)}


def describe():
    """Maps each public thing to its signature, or to null if it is not called."""
    found = {}
    for prefix, module in (("", sv), ("interop.", interop)):
        for name in module.__all__:
            value = getattr(module, name)
            found[prefix + name] = None if isinstance(value, type) else signature(value)
            for key in members(value) if isinstance(value, type) else ():
                member = getattr(value, key)
                found[f"{prefix}{name}.{key}"] = signature(member) if callable(member) else None
    for label, value in instances().items():
        keys = value if isinstance(value, dict) else vars(value)
        found |= {f"{label}.{key}": None for key in keys if not key.startswith("_")}
    return found | flags()


if __name__ == "__main__":
    import contextlib
    import io

    with contextlib.redirect_stdout(io.StringIO()):
        described = promised(describe())
    print("{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in described.items()))
    print("}")
