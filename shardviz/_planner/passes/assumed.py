"""The pass of a model that has only weights, guessed from their names and shapes."""

import math
import re
from collections.abc import Mapping

from shardviz._core.tensor import TensorLayout
from shardviz._core.types import is_float
from shardviz._models.roles import Role
from shardviz._models.structure import Structure
from shardviz._planner.passes.graph import Graph, Value
from shardviz._planner.passes.samples import EXAMPLES, Pass, Stand
from shardviz._planner.workload import Cached

_CHOICES = 2
_LAYER = re.compile(r"(.*?(?:^|[._])\d+)\.")
_IN_ORDER = ("vocabulary", "table", "whole", "query", "key", "fused", "out", "up", "down", "")


def guess(
    structure: Structure, stands: Mapping[str, Stand], tokens: int, itemsize: int, is_serving: bool
) -> Pass:
    layers: dict[str, list[TensorLayout]] = {}
    for tensor in structure.tensors:
        stacked = structure.stack_dims.get(tensor.name, 0)
        is_matrix = len(tensor.shape) - stacked > 1 and 0 not in tensor.shape
        if is_matrix and tensor.kind in ("parameter", "") and "bool" not in tensor.dtype:
            found = _LAYER.match(tensor.name)
            unnumbered = " stack" if stacked else ""
            layers.setdefault(found[1] if found else unnumbered, []).append(tensor)
    guesser = _Guesser(structure, stands, tokens, itemsize, is_serving)
    outside = layers.pop("", [])
    tables = [t for t in outside if guesser.is_table(t)]
    heads = [t for t in outside if t not in tables]
    x = Value(EXAMPLES * tokens * 4, True)
    for table in tables:
        x = guesser.look_up(Value(x.nbytes, True), table)
    for name, tensors in layers.items():
        guesser.enter(name).repeats = guesser.depth(tensors[0])
        x = guesser.through(x, tensors)
        guesser.leave()
    is_tied = not any(guesser.role(t).part == "vocabulary" or "head" in t.name for t in heads)
    for tensor in heads + [t for t in tables if is_tied and guesser.role(t).part == "vocabulary"]:
        x = guesser.multiply(x, tensor, is_reversed=tensor in tables)
    said = "each matrix multiplies every token once"
    said += f", and each token goes to {_CHOICES} experts" * guesser.has_experts
    attention = (
        "Attention is taken to be causal." if guesser.attends else "No attention is counted."
    )
    return Pass(guesser, [x], (f"It is assumed that {said}. {attention}",))


class _Guesser(Graph):
    has_experts = attends = False

    def __init__(
        self,
        structure: Structure,
        stands: Mapping[str, Stand],
        tokens: int,
        itemsize: int,
        is_serving: bool,
    ) -> None:
        super().__init__()
        self._structure, self._stands, self._is_serving = structure, stands, is_serving
        self._tokens, self._rows, self._itemsize = tokens, EXAMPLES * tokens, itemsize

    def role(self, tensor: TensorLayout) -> Role:
        role, last = self._structure.roles.get(tensor.name), len(tensor.shape) - 1
        return role if isinstance(role, Role) else Role("", "", last, last - 1)

    def is_table(self, tensor: TensorLayout) -> bool:
        return self.role(tensor).part in ("vocabulary", "table") and "head" not in tensor.name

    def depth(self, tensor: TensorLayout) -> int:
        """How many layers a stack holds."""
        stacked = self._structure.stack_dims.get(tensor.name, 0) - self.role(tensor).expert
        return math.prod(tensor.shape[: max(0, stacked)])

    def _weight(self, tensor: TensorLayout) -> Value:
        is_trained = self._stands[tensor.name].is_trained and is_float(tensor.dtype)
        return Value(tensor.nbytes, False, is_trained, tensor.name)

    def look_up(self, ids: Value, table: TensorLayout) -> Value:
        nbytes = self._rows * table.shape[-1] * self._itemsize
        return self.matmul(ids, self._weight(table), [0], nbytes, 0)

    def multiply(self, x: Value, tensor: TensorLayout, is_reversed: bool = False) -> Value:
        role, rows = self.role(tensor), self._rows
        summed = role.out_dim if is_reversed else role.in_dim
        elements = math.prod(tensor.shape) / self.depth(tensor)
        choices = _CHOICES if role.expert and len(tensor.shape) > 2 else 0
        if choices:
            self.has_experts, rows, elements = True, rows * choices, elements / tensor.shape[-3]
        read = self.elementwise("nonlinear", [x], rows * tensor.shape[summed] * self._itemsize)
        nbytes = rows * elements / tensor.shape[summed] * self._itemsize
        return self.matmul(
            read, self._weight(tensor), [summed], nbytes, 2 * rows * elements, choices
        )

    def through(self, stream: Value, tensors: list[TensorLayout]) -> Value:
        """The first weights of attention and MLP read the stream, and the last their results."""
        wide: list[Value] = []
        for tensor in sorted(tensors, key=lambda t: _IN_ORDER.index(self.role(t).part)):
            part = self.role(tensor).part
            if part in ("query", "key", "fused", "up", "whole"):
                wide.append(self.multiply(stream, tensor))
                continue
            x = self.elementwise("nonlinear", wide, wide[0].nbytes) if wide else stream
            if part == "out" and wide:
                x = self._attended(wide, tensor)
            result, wide = self.multiply(x, tensor), []
            stream = self.elementwise("linear", [stream, result], result.nbytes)
        return self.elementwise("nonlinear", wide, wide[0].nbytes) if wide else stream

    def _attended(self, inputs: list[Value], out: TensorLayout) -> Value:
        self.attends, width = True, out.shape[self.role(out).in_dim]
        heads, nbytes = self.role(out).query_heads or 1, self._rows * width * self._itemsize
        if self._is_serving:
            kept = (sum(value.nbytes for value in inputs) - nbytes) / self._itemsize
            own = max(1, round(heads * kept / (2 * self._rows * width)))
            self.current.cache.append(Cached(kept, self._itemsize, own))
        sizes = {"heads": EXAMPLES * heads, "features": 2 * width // heads}
        return self.attention(
            inputs, nbytes, **sizes, queries=self._tokens, keys=self._tokens, is_causal=True
        )
