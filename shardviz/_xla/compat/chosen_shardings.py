"""Asks the compiler where a traced value will be placed.

`jax.debug.inspect_array_sharding` turns the answer into a PartitionSpec, and fails the whole
compilation if there is none, as when two heads are spread over an axis of four. This is the same
op, lowered as if there were no mesh, so that the answer comes back without axis names.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax._src import debugging, dispatch
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_inspect = Primitive("shardviz_inspect_sharding")
_inspect.multiple_results = True
dispatch.prim_requires_devices_during_lowering.add(_inspect)


def when_chosen(value: jax.Array, callback: Callable[[jax.sharding.Sharding], None]) -> None:
    _inspect.bind(value, callback=callback)


def _lower(context: Any, value: Any, *, callback: Any) -> Any:
    module = context.module_context
    if getattr(module.axis_context, "abstract_mesh", None) is not None:
        module = module.replace(
            axis_context=dataclasses.replace(module.axis_context, abstract_mesh=None)
        )
    lower = debugging._inspect_sharding_lowering_rule
    return lower(context.replace(module_context=module), value, callback=callback)


def _on_primal(operands: Any, _: Any, **params: Any) -> tuple[Any, list[Any]]:
    return _inspect.bind(*operands, **params), []


_inspect.def_impl(debugging.inspect_sharding_p.impl)
_inspect.def_effectful_abstract_eval(debugging.inspect_sharding_p.abstract_eval)
mlir.register_lowering(_inspect, _lower)
ad.primitive_jvps[_inspect] = _on_primal
batching.fancy_primitive_batchers[_inspect] = lambda _axis, *args, **params: _on_primal(
    *args, **params
)
