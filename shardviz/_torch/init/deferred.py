"""A tensor that has a formula in place of data."""

import copy
from typing import Any, Self

import torch

from shardviz._compat import torch_modes
from shardviz._compat.torch_modes import plain_torch
from shardviz._torch.compat import aten_ops
from shardviz._torch.compat.aten_ops import Op
from shardviz._torch.init import formulas
from shardviz._torch.init.evaluation import Evaluator
from shardviz._torch.init.formulas import Node, Unreproducible
from shardviz._torch.ops.windows import Window


class Storage:
    """What a tensor and its views share."""

    def __init__(self, contents: Node | torch.Tensor, evaluator: Evaluator) -> None:
        self.contents, self.evaluator = contents, evaluator
        self.frozen_by: object = None

    @property
    def node(self) -> Node:
        # Until it is written, a tensor made by from_numpy follows the array.
        return (
            self.contents if isinstance(self.contents, Node) else formulas.Constant(self.contents)
        )


class Deferred(torch.Tensor):
    """It claims to be on the CPU, because initialisers skip meta tensors."""

    # Slots, because the tensor that replaces this one inherits its __dict__.
    __slots__ = ("shared", "twin")
    shared: Storage
    twin: torch.Tensor  # a meta tensor of the same geometry
    __torch_function__ = torch_modes.NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: type[Self], twin: torch.Tensor, shared: Storage) -> Self:
        self = torch_modes.dataless(cls, twin, "cpu")
        self.twin, self.shared = twin, shared
        return self

    @classmethod
    def holding(cls, node: Node, like: torch.Tensor, evaluator: Evaluator) -> Self:
        window = Window(node.shape, like.stride())
        twin = torch.empty_strided(node.shape, window.strides, dtype=node.dtype, device="meta")
        if not window.is_all_of(node.size):
            node = formulas.write(formulas.zeros((window.end,), node.dtype), window, node)
        return cls(twin, Storage(node, evaluator))

    def view_as_twin(self, twin: torch.Tensor) -> "Deferred":
        view = Deferred(twin, self.shared)
        torch_modes.share_storage(view, self)
        return view

    def become(self, other: "Deferred") -> None:
        torch_modes.set_data(self, other)
        self.twin, self.shared = other.twin, other.shared

    def read(self) -> Node:
        return formulas.read(self.shared.node, Window.of(self.twin))

    def write(self, value: Node) -> None:
        if self.shared.frozen_by:
            raise Unreproducible(f"it writes to memory that {self.shared.frozen_by} reinterprets")
        self.shared.contents = formulas.write(self.shared.node, Window.of(self.twin), value)

    def on_host(self, op: object) -> torch.Tensor:
        with plain_torch():
            return self.shared.evaluator.on_host(self.read(), op)

    @classmethod
    def __torch_dispatch__(cls, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """A tensor that the constructor kept outside the model becomes a read-only CPU tensor."""
        given = aten_ops.bind(op, args, kwargs or {})
        if any(isinstance(given[name], cls) for name in aten_ops.changed_by(op, given)):
            raise RuntimeError(
                f"{op} can't change a tensor that initialize_model_sharded found no place for. "
                "Register it as a buffer or parameter of the model."
            )
        return aten_ops.invoke(op, aten_ops.map_items(cls, lambda t: t.on_host(op), given))

    # The rest read memory without going through the dispatcher.

    def item(self) -> Any:
        return self.on_host("item").item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.numel() != 1 or self.is_floating_point():
            raise TypeError("only integer tensors of a single element can be converted to an index")
        return int(self.item())

    def tolist(self) -> Any:
        return self.on_host("tolist").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        with plain_torch():
            array = self.on_host("numpy").numpy()
        array.flags.writeable = False  # a write to this copy would be lost
        return array

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.on_host("pickling").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Deferred":
        with plain_torch():
            if id(self.shared) not in memo:
                shared = Storage(self.shared.node, self.shared.evaluator)
                memo[id(self.shared)] = Deferred(self.twin, shared)
            twin = memo[id(self.shared)].view_as_twin(self.twin)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin.requires_grad_(self.requires_grad)
