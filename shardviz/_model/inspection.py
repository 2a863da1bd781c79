"""Reads an object, and adds what its modules say about its tensors."""

from collections import OrderedDict
from dataclasses import replace
from typing import NamedTuple

from shardviz._model.facts import model_facts
from shardviz._model.structure import Structure
from shardviz._read.devices import idle_device_count
from shardviz._read.leaves import Modules
from shardviz._read.members import is_tensor, is_torch
from shardviz._read.objects import Found, find
from shardviz._records.bulk import collector_paused
from shardviz._records.snapshot import Snapshot


class Inspection(NamedTuple):
    found: list[Found]
    structure: Structure
    snapshot: Snapshot


def snapshot_of(obj: object, may_be_empty: bool = False) -> Snapshot:
    return inspect(obj, gradients=True, may_be_empty=may_be_empty).snapshot


@collector_paused()
def inspect(obj: object, gradients: bool = False, may_be_empty: bool = False) -> Inspection:
    modules: Modules = {}
    found = find(obj, modules, gradients)
    if not found and not may_be_empty:
        raise ValueError(f"Found no tensors in this {type(obj).__name__}. {_advice(obj)}")
    firsts = [tensor.leaves[0] for tensor in found]
    owners = {m.name: m.name.removeprefix(m.state_prefix) for m in firsts if m.state_prefix}
    facts = replace(model_facts(modules), state_owners=owners)
    structure = Structure([tensor.layout for tensor in found], facts)
    tensors = structure.described_tensors()
    if tensors is not structure.tensors:
        found = [Found(layout, old.leaves) for layout, old in zip(tensors, found, strict=True)]
    snapshot = Snapshot(
        _title(obj),
        tuple(tensors),
        idle_devices=idle_device_count(tensors),
        torch=any(is_torch(first.value) for first in firsts),
    )
    return Inspection(found, structure, snapshot)


def _title(obj: object) -> str:
    if is_tensor(obj):
        return "Tensor" if is_torch(obj) else "Array"
    if type(obj) in (dict, list, tuple, OrderedDict):
        return "Tensors"
    return obj.__class__.__name__  # not type(): a wrapper may pass for the model in it


def _advice(obj: object) -> str:
    if isinstance(obj, type):
        return f"Pass an instance of {obj.__name__}, not the class."
    if hasattr(obj, "init") and hasattr(obj, "apply"):
        return "A Flax linen module holds no variables: pass what its `init` returns."
    if hasattr(obj, "__next__"):
        return "Pass the model itself, or `dict(model.named_parameters())`."
    if isinstance(obj, str) or hasattr(obj, "__fspath__"):
        return "To open a saved layout, use `shardviz.load(path)`."
    return "Pass a torch or Flax model, an array, or a pytree of arrays."
