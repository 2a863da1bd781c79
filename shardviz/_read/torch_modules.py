"""The parts of a torch module, named as in its state_dict."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from shardviz._compat import torch_internals
from shardviz._read.leaves import Node, leaves


def module_children(node: Node) -> Iterator[Node]:
    module = node.value
    if torch_internals.is_torchax_jittable(module):
        yield from _jittable_children(node)
        return
    module = wrapped_module(module)
    parameters, buffers, children = torch_internals.module_stores(module)
    attributes = vars(module)
    plain = [key for key in torch_internals.plain_attributes(module) if _may_hold(attributes[key])]
    prefix = f"{node.name}." if node.name else ""
    for store, keys, kind in (
        (parameters, parameters, "parameter"),
        (buffers, buffers, "buffer"),
        (children, children, ""),
        (attributes, plain, "attribute"),
    ):
        for key in keys:
            yield Node(prefix + key, store[key], kind, partial(store.__setitem__, key))


def _may_hold(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or (
        isinstance(value, list | tuple | dict) and len(value) > 0
    )


def _jittable_children(node: Node) -> Iterator[Node]:
    """torchax's JittableModule runs on its own dicts of tensors, which users reassign."""
    wrapper = node.value
    stores = (vars(wrapper)["params"], vars(wrapper)["buffers"])
    inner = leaves(wrapper._model)
    homes = {id(leaf.value): (s, leaf.name) for leaf in inner for s in stores if leaf.name in s}

    def put(leaf: Node, tensor: Any) -> None:
        if leaf.put:
            leaf.put(tensor)
        for store in stores:
            if leaf.name in store:
                store[leaf.name] = tensor

    for leaf in inner:
        store, key = homes.get(id(leaf.value), ({}, ""))
        child = node.child(leaf.name, store.get(key, leaf.value), partial(put, leaf))
        yield child._replace(kind=leaf.kind)


def wrapped_module(module: Any) -> Any:
    """The model inside a wrapper that only compiles it."""
    is_ours = getattr(type(module), "_only_compiles", False)  # interop.JittableModule
    return module._model if is_ours or torch_internals.is_torchax_jittable(module) else module
