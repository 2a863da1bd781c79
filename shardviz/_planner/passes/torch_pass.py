"""Runs a copy of a torch model on shapes, and each kind of layer only once."""

import copy
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import torch

from shardviz._inspect.read.leaves import leaves
from shardviz._models.blocks import blocks_of, settings_of
from shardviz._models.compat import transformers_facts
from shardviz._models.members import Member, is_tensor
from shardviz._planner.compat import transformers_passes
from shardviz._planner.compat.torch_fakes import (
    OpWatcher,
    faked,
    flattened,
    map_tensors,
    with_attention,
)
from shardviz._planner.passes.graph import Layer, Value
from shardviz._planner.passes.samples import Pass, SampleCall, Stand
from shardviz._planner.passes.torch_ops import AttentionWatcher, TorchGraph
from shardviz._planner.workload import Cached

_WRITTEN_OUT = (
    "This model's attention is written out, so it stores a score for every pair of positions."
)


_BATCH_SECOND = (
    "A layer has batch_first=False, but the input's first dimension is taken for the examples. "
    "Unless the model transposes it, the estimate is wrong."
)


def follow(model: torch.nn.Module, stands: Mapping[str, Stand], call: SampleCall) -> Pass:
    graph, own = TorchGraph(), leaves(model)
    ours = (vars(module).get("forward") for module in model.modules())
    prepared = {id(each): None for each in ours if type(each).__module__.startswith("shardviz.")}
    with faked():
        memo: dict[int, Any] = dict(prepared)
        for leaf in own:
            if isinstance(leaf.value, torch.Tensor) and id(leaf.value) not in memo:
                memo[id(leaf.value)] = _weight(graph, leaf, stands.get(leaf.name))
        twin = copy.deepcopy(model, memo).train(not call.is_serving)
        transformers_passes.drop_nothing_at_random(twin)
        is_written_out = _hand_over(twin, graph, call.is_serving)
        args, kwargs = _inputs(graph, call)
        if inner := transformers_passes.inner_model(twin):
            kwargs = transformers_passes.options_for(inner, call.is_serving) | kwargs
        with AttentionWatcher(graph), OpWatcher(graph.on_op):
            result = twin(*args, **kwargs)
    tensors = (each for each in flattened(result) if isinstance(each, torch.Tensor))
    results = [graph.value(tensor) for tensor in tensors if tensor.is_floating_point()]
    is_turned = any(getattr(module, "batch_first", True) is False for module in model.modules())
    return Pass(
        graph,
        results,
        ((_WRITTEN_OUT,) if is_written_out else ()) + ((_BATCH_SECOND,) if is_turned else ()),
        bool(prepared),
        kwargs.get("logits_to_keep") == 1,
    )


def _weight(graph: TorchGraph, leaf: Member, stand: Stand | None) -> torch.Tensor:
    if stand is None:  # a built-in model lists no buffers
        return torch.empty(leaf.value.shape, dtype=leaf.value.dtype)
    tensor = torch.empty(stand.shape, dtype=getattr(torch, stand.dtype))
    tensor = torch.nn.Parameter(tensor, False) if leaf.kind == "parameter" else tensor
    return graph.bind(tensor, Value(tensor.nbytes, False, stand.is_trained, leaf.name))


def _inputs(graph: TorchGraph, call: SampleCall) -> tuple[Any, Any]:
    def fake(value: Any) -> Any:
        if not is_tensor(value):
            return value
        dtype = (
            "int64" if "int" in value.dtype.name and "u" not in value.dtype.name else value.dtype
        )
        tensor = torch.empty(value.shape, dtype=getattr(torch, str(dtype)))
        return graph.bind(tensor, Value(tensor.nbytes, value.shape[:1] == (call.examples,)))

    return call.given(fake)


def _hand_over(model: torch.nn.Module, graph: TorchGraph, is_serving: bool) -> bool:
    for module in model.modules():
        if vars(module).get("forward", True) is None:
            del vars(module)["forward"]
        if transformers_passes.is_experts(module):
            vars(module)["forward"] = partial(graph.route, module)
        elif isinstance(module, torch.nn.MultiheadAttention):
            vars(module)["forward"] = partial(with_attention, graph.attend, module.forward)
    names, once = {id(module): name for name, module in model.named_modules()}, _Once(graph)
    for block in dict.fromkeys(blocks_of(model)):
        weights = tuple((p.shape, graph.value(p).needs_grad) for p in block.parameters())
        shared = (graph.value(p).weight for p in block.parameters())
        tied = tuple(name for name in shared if not name.startswith(f"{names[id(block)]}."))
        kind = weights, tied, settings_of(block)
        vars(block)["forward"] = partial(once.run, names[id(block)], kind, block.forward)
    return transformers_passes.hand_over_attention(model, graph.attend, always=is_serving)


class _Once:
    def __init__(self, graph: TorchGraph) -> None:
        self._graph = graph
        self._seen: dict[Hashable, tuple[Layer, Any]] = {}

    def run(
        self, name: str, kind: Hashable, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        graph, given = self._graph, flattened((args, kwargs))
        if graph.current is not graph.rest:
            return forward(*args, **kwargs)
        tensors = (each for each in given if isinstance(each, torch.Tensor))
        key = kind, tuple((t.shape, t.dtype, graph.value(t).needs_grad) for t in tensors)
        if key in self._seen:
            layer, result = self._seen[key]
            layer.twins.append(name)
            return map_tensors(self._another, result)
        caches = list(filter(transformers_facts.is_cache_or_layer, given))
        before = [leaf.value for leaf in leaves(caches)]
        layer = graph.enter(name)
        result = forward(*args, **kwargs)
        graph.leave()
        for tensor in (leaf.value for leaf in leaves(caches)):
            if tensor.ndim > 1 and not any(tensor is each for each in before):
                heads = tensor.shape[1] if tensor.ndim == 4 else 0
                layer.cache.append(Cached(tensor.numel(), tensor.element_size(), heads))
        self._seen[key] = layer, result
        return result

    def _another(self, tensor: torch.Tensor) -> torch.Tensor:
        old, twin = self._graph.value(tensor), torch.empty(tensor.shape, dtype=tensor.dtype)
        return self._graph.bind(twin, Value(twin.nbytes, old.is_batched, old.needs_grad))
