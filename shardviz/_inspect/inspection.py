"""Reads an object, and adds what its modules say about its tensors."""

from collections import OrderedDict
from dataclasses import replace
from typing import NamedTuple

from shardviz._core.snapshot import ALL_ARRAYS, Snapshot
from shardviz._inspect.gc_pause import collector_paused
from shardviz._inspect.read.devices import device_usage, idle_device_count
from shardviz._inspect.read.leaves import Modules, leaves
from shardviz._inspect.read.live import live_tensors
from shardviz._inspect.read.objects import Found, found_among
from shardviz._models.compat import transformers_facts
from shardviz._models.facts import model_facts
from shardviz._models.members import is_tensor, is_torch, is_torch_optimizer
from shardviz._models.structure import Structure


class Inspection(NamedTuple):
    found: list[Found]
    structure: Structure
    snapshot: Snapshot


def snapshot_of(obj: object, may_be_empty: bool = False) -> Snapshot:
    return inspect(obj, everything=True, may_be_empty=may_be_empty).snapshot


@collector_paused()
def inspect(
    obj: object, gradients: bool = False, everything: bool = False, may_be_empty: bool = False
) -> Inspection:
    """`gradients` adds each parameter's `.grad`, and `everything` a torch optimizer's state too."""
    modules: Modules = {}
    found = found_among(leaves(obj, modules, optimizers=everything), gradients or everything)
    if not found and not may_be_empty:
        raise ValueError(f"Found no tensors in this {type(obj).__name__}. {_advice(obj)}")
    return _described(_title(obj), found, modules)


@collector_paused()
def inspect_devices() -> Inspection:
    """All that is on the devices now."""
    modules: Modules = {}
    found, variables = live_tensors(modules)
    inspection = _described(ALL_ARRAYS, found, modules)
    snapshot = replace(inspection.snapshot, usage=device_usage(), variables=variables)
    return inspection._replace(snapshot=snapshot)


def _described(title: str, found: list[Found], modules: Modules) -> Inspection:
    if modules and any(tensor.layout.placement.is_on_ranks for tensor in found):
        from shardviz._inspect.read.dtensor_modules import with_module_facts

        found = with_module_facts(found, modules)
    firsts = [tensor.leaves[0] for tensor in found]
    states = (m for m in firsts if m.state_prefix and m.name.startswith(m.state_prefix))
    owners = {m.name: m.name.removeprefix(m.state_prefix) for m in states}
    facts = replace(model_facts(modules), state_owners=owners)
    structure = Structure([tensor.layout for tensor in found if tensor.parameter is None], facts)
    if (described := structure.described_tensors()) is not structure.tensors:
        by_name = {layout.name: layout for layout in described}
        found = [Found(by_name.get(layout.name, layout), members) for layout, members in found]
    tensors = tuple(tensor.layout for tensor in found)
    snapshot = Snapshot(
        title,
        tensors,
        idle_devices=idle_device_count(tensors),
        torch=any(is_torch(first.value) for first in firsts),
        of_object=True,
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
    if is_torch_optimizer(obj):
        return "An optimizer has no state until its first step, and plain SGD never has any."
    if transformers_facts.is_cache_or_layer(obj):
        return "A KV cache is empty until the model has run with it."
    if hasattr(obj, "__next__"):
        return "Pass the model itself, or `dict(model.named_parameters())`."
    if isinstance(obj, str) or hasattr(obj, "__fspath__"):
        return "To open a saved layout or a distributed checkpoint, use `shardviz.load(path)`."
    return "Pass a torch or Flax model, an array, or a pytree of arrays."
