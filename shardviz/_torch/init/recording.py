"""Runs a constructor on Deferred tensors, turning each op into a formula."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardviz._compat import torch_modes
from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._torch.compat import aten_ops
from shardviz._torch.compat.aten_ops import Arguments, Op
from shardviz._torch.init import draws, formulas
from shardviz._torch.init.deferred import Deferred, Storage
from shardviz._torch.init.evaluation import Evaluator
from shardviz._torch.init.formulas import Call, Computed, Constant, Draw, Node, Unreproducible, View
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


_META, _CPU = torch.device("meta"), torch.device("cpu")


@contextlib.contextmanager
def recording(evaluator: Evaluator) -> Iterator[None]:
    with (
        torch_modes.trunc_normal_as(Deferred, _trunc_normal),
        _Undispatched(),
        _Recorder(evaluator),
    ):
        yield


def _trunc_normal(tensor: Deferred, mean: Any, std: Any, a: Any, b: Any, generator: Any) -> None:
    mean, std, a, b = map(float, (mean, std, a, b))
    found = draws.truncated_normal(mean, std, a, b) if std > 0 and a <= b else None
    if found is None:
        raise Unreproducible(f"trunc_normal_({mean=}, {std=}, {a=}, {b=}) has nothing to draw from")
    with plain_torch():
        tensor.write(Draw(tensor.twin, *found, draws.next_key(generator)))


class _Undispatched(TorchFunctionMode):
    """What never reaches the dispatcher: `tensor.data = other`, and a device that torch lacks."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch_modes.is_data_setter(func):
            kwargs = {k: _on_cpu(v) if k == "device" else v for k, v in (kwargs or {}).items()}
            return func(*(map(_on_cpu, args) if func is torch.Tensor.to else args), **kwargs)
        tensor, data = args
        with plain_torch():
            if not isinstance(tensor, Deferred):
                return func(tensor, data.on_host(".data =") if isinstance(data, Deferred) else data)
            if not isinstance(data, Deferred):
                data = Deferred.holding(_node(data), _twin(data), tensor.shared.evaluator)
            return tensor.become(data)


def _on_cpu(value: Any) -> Any:
    """The mesh decides where tensors go, whatever device the constructor names."""
    return _CPU if isinstance(value, str | torch.device) and str(value) != "meta" else value


class _Recorder(torch_modes.DispatchMode):
    def __init__(self, evaluator: Evaluator) -> None:
        super().__init__()
        self._evaluator = evaluator

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with plain_torch():
            try:
                return self._record(op, aten_ops.bind(op, args, kwargs or {}))
            except Unreproducible as error:
                if error.op is op:
                    raise
                raise Unreproducible(f"{op}: {error}") from None

    def _record(self, op: Op, given: Arguments) -> Any:
        tensors = aten_ops.tensors_in(list(given.values()))
        changed = aten_ops.changed_by(op, given)
        if any(map(is_on_jax, tensors)):
            raise Unreproducible("it uses a tensor that is on JAX already")
        if (given.get("device") or next((t.device for t in tensors), None)) == _META:
            return aten_ops.invoke(op, aten_ops.map_items(Deferred, _twin, given))
        if aten_ops.family(op) == "lift_fresh" and not isinstance(tensors[0], Deferred):
            twin = torch.empty(tensors[0].shape, dtype=tensors[0].dtype, device=_META)
            return Deferred(twin, Storage(tensors[0], self._evaluator))
        if aten_ops.is_view(op):
            return (
                self._view(op, given)
                if isinstance(tensors[0], Deferred)
                else aten_ops.invoke(op, given)
            )
        if "device" in given:
            given["device"] = _CPU
        if not all(isinstance(given[name], Deferred) for name in changed):
            return self._run_now(op, given, changed)

        twins = aten_ops.map_items(torch.Tensor, _twin, given)
        found = None
        if aten_ops.is_random(op):
            found = draws.recognise(aten_ops.family(op), given)
        if found and changed == ["self"]:  # the commonest op, and its meta kernel is slow
            returned = twins["self"]
            trial = {"self": torch.empty(1, dtype=returned.dtype), "generator": torch.Generator()}
            aten_ops.invoke(op, given | trial)  # torch's own checks of the parameters
        else:
            try:
                returned = aten_ops.invoke(
                    op, twins | {"device": _META} if "device" in given else twins
                )
            except (RuntimeError, NotImplementedError):
                # The result depends on the data, as with item and nonzero, or the call is wrong.
                return self._run_now(op, given, changed)
        written = [twins[name] for name in changed]
        results = written + aten_ops.tensors_in(returned, but=written)
        if not results:
            return self._run_now(op, given, changed)
        if any(result.layout != torch.strided for result in results):
            raise Unreproducible("it makes a sparse tensor")
        nodes: list[Node]
        if found and not results[0].is_complex():
            nodes = [Draw(results[0], *found, draws.next_key(given.get("generator")))]
        else:
            nodes = _formulas(op, given, changed, results)
        made = {}
        for name, twin, node in zip(changed, written, nodes, strict=False):
            made[id(twin)] = self._store(given[name], node, twin)
        for twin, node in list(zip(results, nodes, strict=True))[len(changed) :]:
            made[id(twin)] = Deferred.holding(node, twin, self._evaluator)
        return aten_ops.map_items(torch.Tensor, lambda twin: made[id(twin)], returned)

    def _store(self, tensor: Deferred, node: Node, like: torch.Tensor) -> Deferred:
        if node.shape == tensor.shape:
            tensor.write(node)
        else:  # an `out` argument is resized
            tensor.become(Deferred.holding(node, like, self._evaluator))
        return tensor

    def _view(self, op: Op, given: Arguments) -> Any:
        source, name = next(iter(given.values())), aten_ops.family(op)
        if name == "set":
            other = given.get("source")
            if len(given) != 2 or not isinstance(other, Deferred):
                raise Unreproducible("it points a tensor at memory from elsewhere")
            source.become(other)
            return source
        twins = aten_ops.map_items(torch.Tensor, _twin, given)
        returned = aten_ops.invoke(op, twins)
        if aten_ops.changed_by(op, given):
            if name.startswith("resize") and returned.numel() > source.numel():
                if source.numel():
                    raise Unreproducible("it enlarges a tensor that has contents")
                blank = formulas.zeros(returned.shape, returned.dtype)
                return self._store(source, blank, returned)
            source.become(source.view_as_twin(returned))
            return source
        if isinstance(returned, torch.Tensor) and (
            returned.dtype != source.dtype or returned.is_conj()
        ):
            # The same memory under another type: a copy, which is right while neither changes.
            node = Computed(returned, Call(op, aten_ops.map_items(torch.Tensor, _node, given)))
            copy = Deferred.holding(node, torch.empty(node.shape, device=_META), self._evaluator)
            source.shared.frozen_by = copy.shared.frozen_by = op
            return copy
        return aten_ops.map_items(torch.Tensor, source.view_as_twin, returned)

    def _run_now(self, op: Op, given: Arguments, changed: list[str]) -> Any:
        """Does the op for real, on the host."""
        originals: dict[int, torch.Tensor] = {}

        def fetch(tensor: torch.Tensor) -> torch.Tensor:
            value = tensor.on_host(op) if isinstance(tensor, Deferred) else tensor
            originals[id(value)] = tensor
            return value

        def defer(value: torch.Tensor) -> torch.Tensor:
            if id(value) in originals:
                return originals[id(value)]
            if value.layout != torch.strided:
                raise Unreproducible("it makes a sparse tensor")
            return Deferred.holding(Constant(value), value.contiguous(), self._evaluator)

        values = aten_ops.map_items(torch.Tensor, fetch, given)
        returned = aten_ops.invoke(op, values)
        for value in aten_ops.tensors_in([values[name] for name in changed]):
            if isinstance(tensor := originals[id(value)], Deferred):
                self._store(tensor, Constant(value), value)
        return aten_ops.map_items(torch.Tensor, defer, returned)


def _formulas(op: Op, given: Arguments, changed: list[str], results: list[Any]) -> list[Node]:
    seed = None
    if aten_ops.is_random(op):
        seed = int(draws.next_key(given.get("generator"))[0])
        given = {name: value for name, value in given.items() if name != "generator"}
    arguments = aten_ops.map_items(torch.Tensor, _node, given)
    for name, result in zip(changed, results, strict=False):
        if name == "out" or aten_ops.family(op) in (
            "copy",
            "fill",
        ):  # what it held is never computed
            arguments[name] = formulas.zeros(result.shape, result.dtype)
    call = Call(op, arguments, changed, seed)
    if simpler := simplify(call, results[0]):
        return [simpler]
    return [Computed(result, call, index) for index, result in enumerate(results)]


def _twin(tensor: torch.Tensor) -> torch.Tensor:
    """A meta tensor that an op is free to reshape."""
    if isinstance(tensor, Deferred):
        return tensor.twin.detach()
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=_META)


def _node(tensor: torch.Tensor) -> Node:
    if isinstance(tensor, Deferred):
        return tensor.read()
    return formulas.zeros(tensor.shape, tensor.dtype) if tensor.is_meta else Constant(tensor.cpu())
