"""Formulas for tensors. A node never changes: a write makes a new one."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardviz._core.types import Shape
from shardviz._torch.compat.aten_ops import Op
from shardviz._torch.init.lowering import is_elementwise
from shardviz._torch.ops.distributions import Distribution
from shardviz._torch.ops.windows import Window, row_major

# Up to this many elements, CPU torch is quicker than compiling, and exact.
SMALL = 2**16
# Up to this many, an op that devices can't do in shards may be done on the host.
HOST_LIMIT = 2**20


class Unreproducible(Exception):
    """A step of the constructor can't be done in shards."""

    def __init__(self, message: str, op: object = None) -> None:
        super().__init__(message)
        self.op = op
        """The op that the message names, if any."""


class Node:
    def __init__(self, shape: Sequence[int], dtype: torch.dtype, *inputs: "Node") -> None:
        self.shape: Shape = tuple(shape)
        self.size = math.prod(shape)
        self.dtype, self.inputs = dtype, inputs
        fits = self.size <= max([SMALL, *(node.size for node in inputs)])
        self.on_host: bool = fits and all(node.on_host for node in inputs)
        self.depth: int = 1 + max((node.depth for node in inputs if not node.on_host), default=0)


class Constant(Node):
    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor.shape, tensor.dtype)
        self.tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
        self.on_host = True


class Draw(Node):
    def __init__(
        self,
        like: torch.Tensor,
        distribution: Distribution,
        parameters: Sequence[float],
        key: NDArray[np.uint32],
    ) -> None:
        super().__init__(like.shape, like.dtype)
        self.distribution, self.parameters, self.key = distribution, tuple(parameters), key
        self.on_host = False


class View(Node):
    def __init__(self, source: Node, window: Window) -> None:
        super().__init__(window.shape, source.dtype, source)
        self.source, self.window = source, window


class Write(Node):
    def __init__(self, base: Node, window: Window, value: Node) -> None:
        super().__init__(base.shape, base.dtype, base, value)
        self.base, self.window, self.value = base, window, value
        # A large piece that is on the host already would otherwise go whole to every device.
        self.on_host |= value.on_host and value.size > HOST_LIMIT


class Call(NamedTuple):
    """An aten op. Its results are the arguments that it changes, then the tensors that it makes."""

    op: Op
    arguments: dict[str, Any]
    changed: Sequence[str] = ()
    seed: int | None = None

    @property
    def inputs(self) -> list[Node]:
        values = (v if isinstance(v, list | tuple) else [v] for v in self.arguments.values())
        return [item for items in values for item in items if isinstance(item, Node)]


class Computed(Node):
    def __init__(self, like: torch.Tensor, call: Call, index: int = 0) -> None:
        super().__init__(like.shape, like.dtype, *call.inputs)
        self.call, self.index = call, index
        self.is_elementwise = is_elementwise(call.op)
        self.on_host |= not self.is_elementwise


def zeros(shape: Sequence[int], dtype: torch.dtype) -> Node:
    return broadcast(Constant(torch.zeros((), dtype=dtype)), tuple(shape))


def broadcast(node: Node, shape: Shape) -> Node:
    own = (1,) * (len(shape) - len(node.shape)) + node.shape
    strides = (0 if size == 1 else step for size, step in zip(own, row_major(own), strict=True))
    return read(node, Window(shape, tuple(strides)))


def read(node: Node, window: Window) -> Node:
    while isinstance(node, Write):
        if node.window == window:
            return node.value
        if node.window.offset < window.end and window.offset < node.window.end:
            break
        node = node.base
    if node.shape == window.shape and window.is_all_of(node.size):
        return node
    return View(node, window)


def write(base: Node, window: Window, value: Node) -> Node:
    if not window.size:
        return base
    if window.overlaps_itself():
        raise Unreproducible("it writes to a view whose elements share memory")
    if window.is_all_of(base.size):
        return value
    if window.size == base.size:
        base = zeros(base.shape, base.dtype)  # so that what is overwritten is never computed
    return Write(base, window, value)
