"""Ops that only fill or rearrange, said with constants, views and writes."""

from typing import Any

import torch

from shardviz._torch.compat import aten_ops
from shardviz._torch.init import formulas
from shardviz._torch.init.formulas import Call, Computed, Constant, Node, View
from shardviz._torch.ops.windows import Window, row_major

_FILLS = {"empty": 0, "empty_strided": 0, "zero": 0, "zeros": 0, "ones": 1}


def simplify(call: Call, like: torch.Tensor) -> Node | None:
    name, given, shape = aten_ops.family(call.op), call.arguments, tuple(like.shape)
    match name.removeprefix("new_").removesuffix("_like"):
        case stem if stem in _FILLS or stem == "full":
            value = torch.full((), given.get("fill_value", _FILLS.get(stem, 0)), dtype=like.dtype)
            return formulas.broadcast(Constant(value), shape)
        case "clone" | "_unsafe_view":
            return _reshape(given["self"], shape)
        case "copy" if given["src"].dtype == like.dtype:
            return formulas.broadcast(given["src"], shape)
        case "repeat":
            return _reshape(_repeat(given["self"], given["repeats"]), shape)
        case "cat" | "stack" if like.numel():
            return _join(given["tensors"], given["dim"] % like.ndim, name == "stack", like)
        case "index_put" if not given["accumulate"]:
            return _masked_fill(given["self"], given["indices"], given["values"], like)
    return None


def _reshape(node: Node, shape: tuple[int, ...]) -> Node:
    return formulas.read(node, Window(shape, row_major(shape)))


def _repeat(node: Node, repeats: list[int]) -> Node:
    shape = (1,) * (len(repeats) - len(node.shape)) + node.shape
    sizes = (size for pair in zip(repeats, shape, strict=True) for size in pair)
    strides = (stride for step in row_major(shape) for stride in (0, step))
    return View(node, Window(tuple(sizes), tuple(strides)))


def _join(parts: list[Node], dim: int, stacked: bool, like: torch.Tensor) -> Node:
    joined, strides, start = formulas.zeros(like.shape, like.dtype), row_major(tuple(like.shape)), 0
    for part in (part for part in parts if part.size):
        shape = (*part.shape[:dim], 1, *part.shape[dim:]) if stacked else part.shape
        window = Window(shape, strides, start * strides[dim])
        joined = formulas.write(joined, window, _reshape(_cast(part, like.dtype), shape))
        start += shape[dim]
    return joined


def _cast(node: Node, dtype: torch.dtype) -> Node:
    if node.dtype == dtype:
        return node
    like = torch.empty(node.shape, dtype=dtype, device="meta")
    return Computed(like, Call(aten_ops.CAST, {"self": node, "dtype": dtype}))


def _masked_fill(node: Node, indices: list[Any], value: Node, like: torch.Tensor) -> Node | None:
    """`tensor[mask] = number`"""
    mask = indices[0]
    if len(indices) > 1 or mask.dtype != torch.bool or value.size != 1:
        return None
    if mask.shape != node.shape[: len(mask.shape)]:
        return None
    mask = _reshape(mask, mask.shape + (1,) * (like.ndim - len(mask.shape)))
    arguments = {"self": node, "mask": mask, "value": _reshape(value, ())}
    return Computed(like, Call(torch.ops.aten.masked_fill.Tensor, arguments))
