"""Sums a recorded pass up, block by block.

A compiler fuses elementwise ops into their neighbours. So only what enters or leaves a matmul,
an attention or a block is taken to be stored, and all else is made from that when it is needed.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from shardviz._planner.passes.graph import Graph, Layer, Op, Value
from shardviz._planner.workload import Attention, Block, Bytes, Features, Matmul, Split, Workload


def summarised(
    graph: Graph, results: list[Value], examples: int, first_names: Mapping[str, str]
) -> Workload:
    """`first_names` gives each tensor's own name from any of its names."""
    layers: dict[Block, Counter[tuple[str, ...]]] = {}
    for layer in (layer for layer in graph.layers if layer.ops):
        summary, start = _Summary(layer, examples), f"{layer.name}."
        for name in (layer.name, *layer.twins):
            own = (
                f"{name}.{weight.removeprefix(start)}" if weight.startswith(start) else weight
                for weight in summary.weights
            )
            layers.setdefault(summary.block, Counter())[
                tuple(first_names[each] for each in own)
            ] += 1
    result = max(results, key=lambda value: value.nbytes, default=Value(0))
    rest = _Summary(graph.rest, examples, is_recomputed=False, result=result)
    weights = tuple(first_names[name] for name in rest.weights)
    return Workload(
        layers, rest.block, weights, (rest.split(result), result.nbytes / examples), 1, 2
    )


class _Summary:
    def __init__(
        self, layer: Layer, examples: int, is_recomputed: bool = True, result: Value | None = None
    ) -> None:
        self._ops, self._own, self._examples = layer.ops, set(layer.ops), examples
        heavy = [op for op in layer.ops if op.kind != "elementwise"]
        matmuls = [op for op in heavy if op.kind == "matmul"]
        self.weights = list(dict.fromkeys(op.inputs[1].weight for op in matmuls))
        given = _batched(v for op in layer.ops for v in op.inputs if v.made_by not in self._own)
        self._stored = dict.fromkeys(
            [*given, *_batched(v for op in heavy for v in (*op.inputs, op.output))]
        )
        self._read_whole = {op.inputs[0] for op in matmuls if op.flops}
        # The loss's share of the result is counted apart.
        needed = _batched(v for op in layer.ops for v in op.needs)
        needed = [v for v in needed if result is None or not self._follows(v, result)]

        fused, _ = self._sources(needed, self._stored.__contains__)
        saved = {"none": self._kept(fused, heavy), "unfused": self._kept(needed, layer.ops)}
        again: dict[str, set[Op]] = {}
        dots = {op.output for op in matmuls if not op.choices}
        for remat, checkpoints in {"dots": dots, "full": set()}.items():
            kept, again[remat] = self._sources(needed, checkpoints.__contains__)
            saved[remat] = self._bytes(kept, is_kept=True)
        if not is_recomputed:
            saved, again = dict.fromkeys(saved, saved["none"]), {}

        def remats(op: Op) -> tuple[str, ...]:
            return tuple(remat for remat, ops in again.items() if op in ops)

        sources = [op.inputs[0] for op in matmuls]
        self.block = Block(
            tuple(self._matmul(op, sources.index(op.inputs[0]), remats(op)) for op in matmuls),
            tuple(self._attention(op, remats(op)) for op in heavy if op.kind == "attention"),
            tuple(saved.items()),
            self._bytes(self._stored),
            self._bytes(self._most_live()),
            tuple(each._replace(elements=each.elements / examples) for each in layer.cache),
            layer.repeats,
        )

    def _follows(self, value: Value, result: Value) -> bool:
        """Whether it is made from the last matmul's output, as the result is."""
        last, _ = self._sources([result], self._stored.__contains__)
        own, _ = self._sources([value], self._stored.__contains__)
        return any(
            v in last and v.made_by in self._own and v.nbytes >= result.nbytes / 2 for v in own
        )

    def _sources(
        self, needed: Iterable[Value], is_kept: Callable[[Value], bool]
    ) -> tuple[list[Value], set[Op]]:
        """The kept values from which these can be made, and the ops that make them."""
        kept: dict[Value, None] = {}
        ops, pending = set(), list(needed)
        while pending:
            value = pending.pop()
            if value.made_by is None or value.made_by not in self._own or is_kept(value):
                kept[value] = None
            elif value.made_by not in ops:
                ops.add(value.made_by)
                pending += _batched(value.made_by.inputs)
        return list(kept), ops

    def split(self, value: Value, is_kept: bool = False) -> Split:
        weight, summed = value.features or ("", ())
        if value.made_by in self._own and weight in self.weights:
            return Features(self.weights.index(weight), summed)
        return "stream" if is_kept else "whole"

    def _kept(self, values: Iterable[Value], ops: Iterable[Op]) -> Bytes:
        """Without remat, a matmul's input is kept as the matmul read it."""
        sizes = [(self.split(v, v not in self._read_whole), v.nbytes) for v in values]
        sizes += [(self.split(op.output, True), op.extra_nbytes) for op in ops if op.needs]
        return self._summed(sizes)

    def _bytes(self, values: Iterable[Value], is_kept: bool = False) -> Bytes:
        return self._summed((self.split(value, is_kept), value.nbytes) for value in values)

    def _summed(self, sizes: Iterable[tuple[Split, float]]) -> Bytes:
        total: Counter[Split] = Counter()
        for split, nbytes in sizes:
            total[split] += nbytes / self._examples  # type: ignore[assignment]
        return tuple((+total).items())

    def _most_live(self) -> list[Value]:
        """The stored values that exist together when they take the most."""
        roots: dict[Value, set[Value]] = {value: {value} for value in self._stored}
        first, last = dict.fromkeys(self._stored, 0), dict.fromkeys(self._stored, 0)
        for step, op in enumerate(self._ops):
            read = set().union(*(roots.get(value, ()) for value in op.inputs))
            last |= dict.fromkeys(read, step)
            if op.output in self._stored:
                first[op.output] = last[op.output] = step
            else:
                roots[op.output] = read
        moments = ([v for v in first if first[v] <= step <= last[v]] for step in first.values())
        return max(moments, key=lambda live: sum(value.nbytes for value in live), default=[])

    def _matmul(self, op: Op, source: int, remats: tuple[str, ...]) -> Matmul:
        (x, weight), features = op.inputs, self.split(op.output)
        assert isinstance(features, Features)
        flops, read, written = (n / self._examples for n in (op.flops, x.nbytes, op.output.nbytes))
        gradients = (
            x.needs_grad and op.output.needs_grad,
            weight.needs_grad and op.output.needs_grad,
        )
        return Matmul(
            features, flops, source, self.split(x), read, written, *gradients, remats, op.choices
        )

    def _attention(self, op: Op, remats: tuple[str, ...]) -> Attention:
        flops = op.flops / self._examples, op.next_token_flops / self._examples
        return Attention(self.split(op.output), *flops, op.output.needs_grad, remats)


def _batched(values: Iterable[Value]) -> list[Value]:
    return list(dict.fromkeys(value for value in values if value.is_batched))
