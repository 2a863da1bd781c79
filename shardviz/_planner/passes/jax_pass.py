"""Follows an NNX model through its jaxpr."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend import core

from shardviz._compat import flax_internals, jax_internals
from shardviz._inspect.read.leaves import Modules, leaves
from shardviz._models.members import Member, is_tensor
from shardviz._planner.passes.graph import Graph, Rule, Value
from shardviz._planner.passes.samples import Pass, SampleCall, Stand

_SCOPE = "shardviz_block_"
_VIEWS = ("reshape", "squeeze", "broadcast_in_dim", "sharding_constraint", "copy", "name")
_RULES: dict[str, Rule] = {
    **dict.fromkeys(("add", "add_any", "sub", "neg", "reduce_sum", "concatenate", "pad"), "linear"),
    **dict.fromkeys(("convert_element_type", "slice", "split", "select_n", "gather"), "linear"),
    **dict.fromkeys(("mul", "div"), "multiply"),
}
_WRITTEN_OUT = "Matmuls of two activations, such as attention's scores, are taken to be stored."


class _Array(NamedTuple):
    value: Value
    dims: tuple[int | None, ...] = ()
    """For a weight, which of its own dimensions each of these is."""


def follow(model: Any, stands: Mapping[str, Stand], call: SampleCall) -> Pass:
    copy, modules = nnx.clone(model), Modules()
    (copy.eval if call.is_serving else copy.train)()
    held = [leaf for leaf in leaves(copy, modules) if leaf.slots]
    _compute_as_cast(list(modules.values()), held, stands)
    numbered = [name for name in modules if re.fullmatch(r"(\D[^.]*\.)*\d+", name)]
    blocks = [name for name in numbered if callable(modules[name])]
    for number, name in enumerate(blocks):
        _mark(modules[name], f"{_SCOPE}{number}")
    graph_def, state = nnx.split(copy)
    names = {id(leaf.value): leaf.name for leaf in held}
    values, structure = jax.tree.flatten(state)
    named = [names.get(id(value), "") for value in values]
    inputs, inputs_structure = jax.tree.flatten((call.args, call.kwargs))

    def forward(arrays: list[Any], tensors: list[Any]) -> Any:
        given = iter(tensors)
        args, kwargs = jax.tree.unflatten(
            inputs_structure, (next(given) if is_tensor(x) else x for x in inputs)
        )
        return flax_internals.merged(graph_def, jax.tree.unflatten(structure, arrays))(
            *args, **kwargs
        )

    def shape_of(name: str, value: Any) -> Any:
        is_cast = name and jnp.issubdtype(value.dtype, jnp.floating)
        return jax.ShapeDtypeStruct(value.shape, stands[name].dtype if is_cast else value.dtype)

    tensors = list(filter(is_tensor, inputs))
    program = jax.make_jaxpr(forward)(list(map(shape_of, named, values)), tensors).jaxpr
    arrays = [
        _Array(
            Value(_nbytes(v), False, bool(n) and stands[n].is_trained, n), (*range(v.aval.ndim),)
        )
        for n, v in zip(named, program.invars, strict=False)
    ]
    for variable in program.invars[len(named) :]:
        arrays.append(_Array(Value(_nbytes(variable), variable.aval.shape[:1] == (call.examples,))))
    reader = _Reader(blocks)
    results = [array.value for array in reader.read(program, arrays, is_outermost=True)]
    ops = (op for layer in (*reader.layers, reader.rest) for op in layer.ops)
    return Pass(
        reader, results, (_WRITTEN_OUT,) if any(op.kind == "attention" for op in ops) else ()
    )


def _compute_as_cast(modules: list[Any], held: list[Member], stands: Mapping[str, Stand]) -> None:
    """A layer's `dtype` is fixed when it is made, and `nnx.Embed` takes it from its weight.

    If the model computes in its weights' dtype throughout, it is taken to follow a cast of them.
    """
    weights = (leaf for leaf in held if leaf.kind == "parameter" and leaf.value.ndim > 1)
    casts = {(jnp.dtype(leaf.value.dtype), stands[leaf.name].dtype) for leaf in weights}
    typed = [m for m in modules if isinstance(vars(m).get("dtype"), type | jnp.dtype)]
    if len(casts) != 1:
        return
    ((old, new),) = casts
    if all(jnp.dtype(module.dtype) == old for module in typed):
        for module in typed:
            object.__setattr__(module, "dtype", jnp.dtype(new))


def _mark(module: Any, scope: str) -> None:
    own: Any = type(module)
    marked = {"__call__": jax.named_scope(scope)(own.__call__)}
    object.__setattr__(module, "__class__", type(own)(own.__name__, (own,), marked))


def _nbytes(variable: Any) -> int:
    return variable.aval.size * variable.aval.dtype.itemsize


class _Reader(Graph):
    def __init__(self, blocks: list[str]) -> None:
        super().__init__()
        self._blocks = blocks

    def read(
        self, program: Any, given: Sequence[_Array], is_outermost: bool = False
    ) -> list[_Array]:
        known = dict(zip(program.invars, given, strict=True))

        def array(variable: Any) -> _Array:
            is_known = not isinstance(variable, core.Literal) and variable in known
            return known[variable] if is_known else _Array(Value(0))

        for equation in program.eqns:
            scope = re.search(rf"{_SCOPE}(\d+)", str(equation.source_info.name_stack))
            if scope and self._blocks[int(scope[1])] != self.current.name:
                self.enter(self._blocks[int(scope[1])])
            elif is_outermost and not scope:
                self.leave()
            made = self._equation(equation, list(map(array, equation.invars)))
            known.update(zip(equation.outvars, made, strict=True))
        return list(map(array, program.outvars))

    def _equation(self, equation: Any, given: list[_Array]) -> list[_Array]:
        name, options = equation.primitive.name, equation.params
        inner = jax_internals.inner_programs(equation)
        if name == "scan":
            return self._scan(equation, inner[0], given)
        if name in ("while", "pallas_call"):
            raise RuntimeError(f"the work of a {name} can't be counted")
        if name == "cond":
            return self.read(max(inner, key=lambda branch: len(branch.eqns)), given[1:])
        if len(inner) == 1 and len(inner[0].invars) == len(given) and "scatter" not in name:
            return self.read(inner[0], given)
        if name in ("dot_general", "conv_general_dilated", "ragged_dot_general"):
            return [_Array(self._multiplied(equation, given))]
        first = given[0] if given else _Array(Value(0))
        if name == "gather" and first.value.weight and given[1].value.is_batched:
            nbytes = _nbytes(equation.outvars[0])
            return [_Array(self.matmul(given[1].value, first.value, [0], nbytes, 0))]
        if name == "transpose":
            order = options["permutation"]
            return [first._replace(dims=tuple(first.dims[i] for i in order if first.dims))]
        if name in _VIEWS:
            is_same = equation.invars[0].aval.shape == equation.outvars[0].aval.shape
            return [first if is_same else _Array(first.value)]
        values = [each.value for each in given]
        made = []
        for output in equation.outvars:
            is_float = jnp.issubdtype(output.aval.dtype, jnp.floating) and name != "stop_gradient"
            value = self.elementwise(
                _RULES.get(name, "nonlinear"), values, _nbytes(output), is_float
            )
            made.append(_Array(value, first.dims if len(first.dims) == output.aval.ndim else ()))
        return made

    def _multiplied(self, equation: Any, given: list[_Array]) -> Value:
        name, options, output = equation.primitive.name, equation.params, equation.outvars[0]
        shapes = [variable.aval.shape for variable in equation.invars]
        if name == "conv_general_dilated":
            kernel = options["dimension_numbers"].rhs_spec
            summed, terms = ((), kernel[1:2]), math.prod(shapes[1]) // shapes[1][kernel[0]]
        else:
            ragged = options.get("ragged_dot_dimension_numbers")
            summed = (ragged.dot_dimension_numbers if ragged else options["dimension_numbers"])[0]
            terms = math.prod(shapes[0][dim] for dim in summed[0])
        flops, is_routed = 2 * output.aval.size * terms, name == "ragged_dot_general"
        for side in (1, 0):
            weight, x = given[side], given[1 - side].value
            if weight.value.weight:
                dims = (weight.dims[dim] for dim in summed[side] if weight.dims)
                own = [dim for dim in dims if dim is not None]
                return self.matmul(x, weight.value, own, _nbytes(output), flops, int(is_routed))
        return self.pairwise(given[0].value, given[1].value, _nbytes(output), flops)

    def _scan(self, equation: Any, body: Any, given: list[_Array]) -> list[_Array]:
        """A scan over a stack of weights is as many layers. Any other repeats its work."""
        length, outer = equation.params["length"], self.current
        inside = []
        for array, variable, own in zip(given, equation.invars, body.invars, strict=True):
            if variable.aval.shape != own.aval.shape:
                whole = array.value
                part = Value(
                    whole.nbytes / length, whole.is_batched, whole.needs_grad, whole.weight
                )
                array = _Array(part, array.dims[1:])
            elif array.value.is_batched and jnp.issubdtype(own.aval.dtype, jnp.floating):
                # From the second round on, what is carried depends on the weights.
                is_trained = any(each.value.needs_grad for each in given)
                array = _Array(replace(array.value, needs_grad=is_trained))
            inside.append(array)
        self.enter(f"{outer.name} scan").repeats = length * outer.repeats
        results = self.read(body, inside)
        self.current = outer
        values = (array.value for array in results)
        pairs = zip(values, equation.outvars, strict=True)
        return [_Array(Value(_nbytes(v), own.is_batched, own.needs_grad)) for own, v in pairs]
