"""Enters torch's ops in a graph."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import flop_registry

from shardviz._compat.torch_modes import is_in_custom_forward
from shardviz._models.compat import transformers_experts
from shardviz._planner.compat.torch_fakes import flattened, storage_key
from shardviz._planner.passes.graph import ExpertSizes, Graph, Rule, Value

_MOST_OPS = 8_000
_RULES: dict[str, Rule] = {
    **dict.fromkeys(("add", "sub", "rsub", "neg", "sum", "mean", "cat", "stack"), "linear"),
    **dict.fromkeys(("_to_copy", "clone", "copy", "constant_pad_nd", "repeat", "roll"), "linear"),
    **dict.fromkeys(("index", "gather", "masked_fill", "where", "flip", "avg_pool2d"), "linear"),
    **dict.fromkeys(("mul", "div"), "multiply"),
    **dict.fromkeys(("silu", "gelu", "mish"), "activation"),
}
_MATMULS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "mv": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
"""The position of each one's first factor."""


class TorchGraph(Graph):
    def __init__(self) -> None:
        super().__init__()
        self._values: dict[int, tuple[torch.Tensor, Value]] = {}
        self._count = 0

    def has_gradients(self) -> bool:
        return torch.is_grad_enabled() or is_in_custom_forward()

    def bind(self, tensor: torch.Tensor, value: Value) -> torch.Tensor:
        base = self._values.get(storage_key(tensor), (tensor,))[0]
        self._values[storage_key(tensor)] = base, value
        return tensor

    def value(self, tensor: torch.Tensor) -> Value:
        return self._values.get(storage_key(tensor), (None, Value(0)))[1]

    def on_op(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        tensors, outputs = _tensors((args, kwargs)), _tensors(result)
        name = op.overloadpacket.__name__
        is_write = name.endswith("_")
        if not outputs or not (is_write or storage_key(outputs[0]) not in self._values):
            return  # a view
        self._count += 1
        if self._count > _MOST_OPS:
            raise RuntimeError(f"it takes more than {_MOST_OPS:,} ops")
        is_made_anew = name.startswith("new_") or name.endswith("_like")
        inputs = [Value(0, self.value(tensors[0]).is_batched)] if is_made_anew else []
        inputs = inputs or list(map(self.value, tensors))
        if heavy := not is_made_anew and self._heavy(name, op, args, kwargs, result):
            self.bind(outputs.pop(0), heavy)
        for output in outputs:
            rule, nbytes = (
                _RULES.get(name.rstrip("_"), "nonlinear"),
                output.untyped_storage().nbytes(),
            )
            self.bind(output, self.elementwise(rule, inputs, nbytes, output.is_floating_point()))

    def _heavy(self, name: str, op: Any, args: Any, kwargs: Any, result: Any) -> Value | None:
        """The value of an op that multiplies, or None for another."""
        tensors, output = _tensors(args), _tensors(result)[0]
        weights = [t for t in tensors if self.value(t).weight and t.ndim > 1]
        batched = [t for t in tensors if self.value(t).is_batched]
        if name in _MATMULS and batched:
            a, b, *_ = args[_MATMULS[name] :]
            return self._matmul(a, b, output, name == "_grouped_mm")
        if not (weights and batched):
            return None
        x, weight = self.value(batched[0]), self.value(weights[0])
        if name == "embedding":
            return self.matmul(x, weight, [0], output.nbytes, 0)
        if name == "convolution":
            flops = flop_registry[op.overloadpacket](*args, **kwargs, out_val=result)
            return self.matmul(x, weight, [0 if args[6] else 1], output.nbytes, flops)
        if "rnn" in name:
            rows = math.prod(batched[0].shape[:-1])
            gates = [
                self.matmul(x, self.value(w), [1], rows * len(w) * w.itemsize, 2 * rows * w.numel())
                for w in weights
            ]
            return self.elementwise("activation", gates, output.nbytes)
        return None

    def _matmul(self, a: Any, b: Any, output: torch.Tensor, is_routed: bool) -> Value:
        flops, (first, second) = 2 * output.numel() * a.shape[-1], map(self.value, (a, b))
        for x, weight, factor, dim in (
            (first, second, b, max(0, b.ndim - 2)),
            (second, first, a, -1),
        ):
            if weight.weight:
                base = self._values[storage_key(factor)][0]
                strides = [(base.stride(i), i) for i in range(base.ndim) if base.shape[i] > 1]
                summed = [i for stride, i in strides if stride == factor.stride(dim)]
                return self.matmul(x, weight, summed, output.nbytes, flops, int(is_routed))
        return self.pairwise(first, second, output.nbytes, flops)

    def attend(self, q: Any, k: Any, v: Any, is_causal: bool, window: int | None = None) -> Any:
        result = q.new_empty((*q.shape[:-1], v.shape[-1]))
        value = self.attention(
            [self.value(tensor) for tensor in (q, k, v)],
            result.nbytes,
            heads=math.prod(q.shape[:-2]),
            queries=q.shape[-2],
            keys=k.shape[-2],
            features=q.shape[-1] + v.shape[-1],
            is_causal=is_causal,
            window=window,
        )
        return self.bind(result, value)

    def route(self, module: Any, x: torch.Tensor, chosen: Any, *_: object, **__: object) -> Any:
        """Stands in for the forward pass of transformers' stacked experts."""
        up, down = (getattr(module, name) for name in transformers_experts.weight_names(module))
        summed = 1 if module.is_transposed else 2
        sizes = ExpertSizes(x.shape[-1], up.shape[3 - summed], down.shape[summed], summed)
        rows, choices = x.numel() // x.shape[-1], chosen.shape[-1]
        mixed = self.experts(self.value(x), self.value(up), self.value(down), rows, choices, sizes)
        return self.bind(torch.empty_like(x), mixed)


class AttentionWatcher(TorchFunctionMode):
    """Takes attention for one kernel, before torch takes it apart."""

    def __init__(self, graph: TorchGraph) -> None:
        super().__init__()
        self._graph = graph

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not functional.scaled_dot_product_attention:
            return function(*args, **(kwargs or {}))
        names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        q, k, v = map(given.get, names[:3])
        return self._graph.attend(q, k, v, bool(given.get("is_causal")))


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [value for value in flattened(tree) if isinstance(value, torch.Tensor)]
