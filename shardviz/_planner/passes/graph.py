"""Records a forward pass as a graph, in the same terms for any framework."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from shardviz._planner.workload import Cached

Rule = Literal["linear", "multiply", "activation", "nonlinear"]
"""What an elementwise op's gradient needs: nothing, the other factors, or its inputs."""
_STATISTICS_BYTES = 128 * 4
"""A flash kernel keeps a number for each head and query, which a TPU pads to a row."""


@dataclass(eq=False)
class Value:
    nbytes: float
    is_batched: bool = False
    needs_grad: bool = False
    weight: str = ""
    """The weight that it is, perhaps cast or rescaled."""
    features: tuple[str, tuple[int, ...]] | None = None
    made_by: "Op | None" = None


@dataclass(eq=False)
class Op:
    kind: Literal["matmul", "attention", "elementwise"]
    inputs: Sequence[Value]
    output: Value
    needs: Sequence[Value]
    """What its gradient reads."""
    flops: float = 0
    next_token_flops: float = 0
    choices: int = 0
    extra_nbytes: float = 0
    """What it keeps for its gradient, of its own making."""


@dataclass(eq=False)
class Layer:
    """One run of a block, or all that runs outside them."""

    name: str
    ops: list[Op] = field(default_factory=list)
    cache: list[Cached] = field(default_factory=list)
    repeats: int = 1
    twins: list[str] = field(default_factory=list)
    """The names of the blocks that were not run, because they would have done the same."""


class Graph:
    def __init__(self) -> None:
        self.rest = self.current = Layer("")
        self.layers: list[Layer] = []

    def has_gradients(self) -> bool:
        """Whether the op that is being recorded passes any."""
        return True

    def enter(self, name: str) -> Layer:
        self.current = Layer(name)
        self.layers.append(self.current)
        return self.current

    def leave(self) -> None:
        self.current = self.rest

    def _made(self, op: Op, is_float: bool = True) -> Value:
        value = op.output
        value.is_batched = any(each.is_batched for each in op.inputs)
        value.needs_grad = (
            is_float and self.has_gradients() and any(each.needs_grad for each in op.inputs)
        )
        if value.is_batched:
            value.made_by = op
            op.needs = [each for each in op.needs if each.is_batched and value.needs_grad]
            self.current.ops.append(op)
        return value

    def elementwise(
        self, rule: Rule, inputs: Sequence[Value], nbytes: float, is_float: bool = True
    ) -> Value:
        """Any op that a compiler would fuse with its neighbours."""
        by_size = sorted(inputs, key=lambda value: -value.nbytes)
        output = Value(nbytes, features=next((v.features for v in by_size if v.features), None))
        if by_size and by_size[0].features is None and by_size[0].is_batched:
            output.features = None
        if not any(value.is_batched for value in inputs):
            output.weight = next((value.weight for value in by_size if value.weight), "")
        needs = [] if rule == "linear" else _factors(inputs) if rule == "multiply" else inputs
        extra = 2 * nbytes if rule == "activation" else 0  # such as a sigmoid, and its derivative
        return self._made(Op("elementwise", inputs, output, needs, extra_nbytes=extra), is_float)

    def matmul(
        self,
        x: Value,
        weight: Value,
        summed: Iterable[int],
        nbytes: float,
        flops: float,
        choices: int = 0,
    ) -> Value:
        """With no FLOPs, it is a lookup."""
        output = Value(nbytes, features=(weight.weight, tuple(summed)))
        needs = [x] if weight.needs_grad else []
        return self._made(Op("matmul", (x, weight), output, needs, flops, choices=choices))

    def pairwise(self, first: Value, second: Value, nbytes: float, flops: float) -> Value:
        """A matmul of two activations, as in attention that is written out."""
        output, inputs = Value(nbytes, features=first.features or second.features), (first, second)
        return self._made(Op("attention", inputs, output, _factors(inputs), flops))

    def attention(
        self,
        inputs: Sequence[Value],
        nbytes: float,
        *,
        heads: int,
        queries: int,
        keys: int,
        features: int,
        is_causal: bool,
        window: int | None = None,
    ) -> Value:
        """A fused kernel. `heads` is for all examples, and `features` for a key and its value."""
        seen = min(keys, window or keys)
        pairs: float = queries * seen
        if is_causal:
            pairs -= min(seen, queries) * (min(seen, queries) - 1) / 2
        output, each = Value(nbytes, features=inputs[0].features), 2 * heads * features
        op = Op("attention", inputs, output, [*inputs, output], each * pairs, each * seen)
        op.extra_nbytes = heads * queries * _STATISTICS_BYTES
        return self._made(op)

    def experts(
        self, x: Value, up: Value, down: Value, rows: int, choices: int, sizes: "ExpertSizes"
    ) -> Value:
        """Each of `rows` tokens goes through `choices` of a stack of MLPs."""
        count, item = rows * choices, x.nbytes / (rows * sizes.width)
        sent = self.elementwise("linear", [x], x.nbytes * choices)
        sent.features = up.weight, (0, 1, 2)
        flops = 2 * count * sizes.width * sizes.up
        wide = self.matmul(sent, up, [sizes.summed], count * sizes.up * item, flops, choices)
        hidden = self.elementwise("activation", [wide], count * sizes.hidden * item)
        flops = 2 * count * sizes.hidden * sizes.width
        results = self.matmul(hidden, down, [sizes.summed], x.nbytes * choices, flops, choices)
        mixed = self.elementwise("nonlinear", [results], x.nbytes)
        mixed.features = None
        return mixed


@dataclass(frozen=True)
class ExpertSizes:
    width: int
    up: int
    hidden: int
    summed: int
    """The dimension of each stack that its matmul sums over."""


def _factors(inputs: Sequence[Value]) -> list[Value]:
    others = (inputs[:i] + inputs[i + 1 :] for i in range(len(inputs)))  # type: ignore[operator]
    return [v for v, rest in zip(inputs, others, strict=True) if any(o.needs_grad for o in rest)]
