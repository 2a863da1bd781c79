"""The values that torch's CPU kernels refuse, where JAX would clamp, drop or wrap around.

A compiled program can't raise, so it returns whether each check passed and its caller raises.
"""

import contextlib
import inspect
import math
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from shardviz._compat import jax_internals
from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._core.types import Shape
from shardviz._sharding.arrays import Array
from shardviz._sharding.torch_conversion import array_of
from shardviz._torch.compat import aten_ops
from shardviz._torch.compat.aten_ops import Args, Arguments, Kwargs, Op


class Check(NamedTuple):
    passed: Any
    error: type[Exception]
    message: str


_collector: ContextVar[tuple[object, list[Check]] | None] = ContextVar("checks", default=None)


def require(condition: Any, error: type[Exception], message: str) -> None:
    """Raises unless all of a boolean array is true: now, or after the program that is being traced.

    Inside a transform that collects no checks, such as interop's, a traced condition passes.
    """
    if not isinstance(condition, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            if not condition.all():
                raise error(message)
        return
    trace, checks = _collector.get() or (None, [])
    if trace is jax_internals.current_trace():
        checks.append(Check(jnp.all(condition), error, message))


@contextlib.contextmanager
def collected() -> Iterator[list[Check]]:
    """Gathers the checks that are made directly under the current transform."""
    checks: list[Check] = []
    token = _collector.set((jax_internals.current_trace(), checks))
    try:
        yield checks
    finally:
        _collector.reset(token)


def made_by(function: Callable[..., Any], *types: Any) -> list[Check]:
    """The checks that a function makes on arrays of these types."""
    made: list[Check] = []

    def run(*arrays: Any) -> None:
        with collected() as own:
            function(*arrays)
        made.extend(own)

    jax.eval_shape(run, *types)
    return made


Rule = Callable[[str, Arguments], None]
"""Takes an op's name and its arguments, with arrays in place of tensors."""

_CHECKING_HELPERS = ("shardviz.", "torchax.", "torch.utils.", "torch._", "transformers.utils.")


class OutOfRangeError(IndexError, RuntimeError):
    """torch raises one or the other for a bad index, depending on the op and the dimension."""


class CheckError(ValueError, RuntimeError):
    """A library's own check has failed. Which of the two it would have raised isn't known."""


def check(op: Op, args: Args, kwargs: Kwargs) -> None:
    """Raises where the CPU would for these values: now, or after the program that is traced."""
    if (rule := _rule_for(op)) and any(map(is_on_jax, aten_ops.tensors_in(args))):
        arguments = aten_ops.map_items(torch.Tensor, array_of, aten_ops.bind(op, args, kwargs))
        rule(aten_ops.name(op).lstrip("_").removesuffix("_forward"), arguments)


def require_in_range(
    name: str, index: Array, size: int, *, lowest: int = 0, ignored: int | None = None
) -> None:
    """Requires `lowest <= index < size` of every index other than `ignored`."""
    message = (
        f"{name}: an index is out of bounds for size {size}, which allows {lowest} to {size - 1}."
    )
    _require(_is_in_range, (index,), OutOfRangeError, message, bounds=(lowest, size, ignored))


def require_rows(ids: Array, count: int) -> None:
    """Checks an embedding's ids. The message is torch's own, which people search for."""
    message = "index out of range in self"
    _require(_is_in_range, (ids,), IndexError, message, bounds=(0, count, None))


def require_valid_index(name: str, index: tuple[Any, ...], shape: Shape) -> None:
    """Checks the integer arrays in `tensor[index]`, whose other entries are slices and masks."""
    arrays = [entry for entry in index if hasattr(entry, "shape")]
    if not all(array.size for array in arrays):  # nothing is read
        return
    rank, dim = sum(map(_dims_indexed, index)), 0
    if rank > len(shape):
        raise IndexError(f"{name}: too many indices for a tensor of shape {shape}.")
    for entry in index:
        if hasattr(entry, "shape") and jnp.issubdtype(entry.dtype, jnp.integer):
            require_in_range(name, entry, shape[dim], lowest=-shape[dim])
        dim += len(shape) - rank if entry is ... else _dims_indexed(entry)


def require_all_true(condition: Array) -> None:
    """Stands in for the checks of arguments in torch.distributions, transformers and others."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__", "")
        if module != "torch" and not module.startswith(_CHECKING_HELPERS):
            code = frame.f_code
            where = f"{code.co_name} ({code.co_filename}:{line})"
            require(condition, CheckError, f"A check of values failed in {where}.")
            return


def _dims_indexed(entry: Any) -> int:
    if entry is ...:
        return 0
    return entry.ndim if getattr(entry, "dtype", None) == np.bool_ else 1


def _require(
    test: Callable[..., Any],
    values: tuple[Any, ...],
    error: type[Exception],
    message: str,
    **options: Any,
) -> None:
    if any(isinstance(value, jax.core.Tracer) for value in values):
        condition = _jitted(test, *options)(*map(jax.lax.stop_gradient, values), **options)
    elif any(isinstance(value, jax.Array) for value in values):
        with jax.ensure_compile_time_eval():  # so that a constant is checked under any transform
            condition = _jitted(test, *options)(*values, **options)
    else:  # on the host, before JAX can narrow them
        condition = test(*map(np.asarray, values), **options)
    require(condition, error, message)


@cache
def _jitted(test: Callable[..., Any], *static: str) -> Callable[..., jax.Array]:
    """A check then costs one equation in a trace, and one program when it runs eagerly."""
    return jax.jit(test, static_argnames=static)


def _is_in_range(index: Any, bounds: tuple[int, int, int | None]) -> Any:
    lowest, size, ignored = bounds
    if index.dtype.itemsize < 4:  # the bounds might not fit
        index = index.astype(np.int32)
    is_valid = (index >= lowest) & (index < size)
    return (is_valid if ignored is None else is_valid | (index == ignored)).all()


def _is_nonzero(x: Any) -> Any:
    return (x != 0).all()


def _is_zero(x: Any) -> Any:
    return (x == 0).all()


def _is_not_negative(x: Any) -> Any:
    return (x >= 0).all()


def _is_probability(x: Any) -> Any:
    return ((x >= 0) & (x <= 1)).all()


def _is_distribution(weights: Any) -> Any:
    return ((weights >= 0) & (weights < np.inf)).all() & (weights > 0).any(-1).all()


def _are_offsets(offsets: Any, count: int) -> Any:
    return (offsets[:1] == 0).all() & (offsets <= count).all()


def _fits_source(mask: Any, most: int) -> Any:
    return mask.sum() <= most


def _along_dim(name: str, arguments: Arguments, wraps: bool = False) -> None:
    shape, dim = arguments["self"].shape or (1,), arguments["dim"]
    if not -len(shape) <= dim < len(shape):
        raise IndexError(f"{name}: dimension {dim} is out of range for the shape {shape}.")
    require_in_range(name, arguments["index"], shape[dim], lowest=-shape[dim] if wraps else 0)


def _flat(name: str, arguments: Arguments) -> None:
    size = arguments["self"].size
    require_in_range(name, arguments["index"], size, lowest=-size)


def _indexed(name: str, arguments: Arguments) -> None:
    index = tuple(slice(None) if entry is None else entry for entry in arguments["indices"])
    require_valid_index(name, index, arguments["self"].shape)


def _rows(name: str, arguments: Arguments) -> None:
    table = arguments["weight" if "weight" in arguments else "self"]
    require_in_range(name, arguments["indices"], len(table))


def _bags(name: str, arguments: Arguments) -> None:
    _rows(name, arguments)
    count = len(arguments["indices"])
    message = f"{name}: offsets must start at 0, and not exceed the input's length of {count}."
    _require(_are_offsets, (arguments["offsets"],), OutOfRangeError, message, count=count)


def _labels(name: str, arguments: Arguments, lowest: int = 0) -> None:
    shape: Shape = arguments["self"].shape or (1,)
    classes, ignored = shape[1] if len(shape) > 1 else shape[0], arguments.get("ignore_index")
    require_in_range(name, arguments["target"], classes, lowest=lowest, ignored=ignored)


def _unpooled(name: str, arguments: Arguments) -> None:
    require_in_range(name, arguments["indices"], math.prod(arguments["output_size"]))


def _masked_source(name: str, arguments: Arguments) -> None:
    mask, size = arguments["mask"], arguments["source"].size
    if mask.size:
        repeats = math.prod(np.broadcast_shapes(mask.shape, arguments["self"].shape)) // mask.size
        message = f"{name}: the mask selects more than the source's {size} elements."
        _require(_fits_source, (mask,), RuntimeError, message, most=size // max(repeats, 1))


def _divisor(name: str, arguments: Arguments) -> None:
    operands = arguments["self"], arguments["other"]
    if not jnp.issubdtype(jnp.result_type(*operands), jnp.inexact):
        message = f"ZeroDivisionError: {name} divides an integer by zero."
        _require(_is_nonzero, operands[1:], RuntimeError, message)


def _rounded_divisor(name: str, arguments: Arguments) -> None:
    if arguments.get("rounding_mode"):
        _divisor(name, arguments)


def _factorized(_: str, arguments: Arguments) -> None:
    message = f"{arguments['api_name']}: the matrix is singular, or isn't positive-definite."
    _require(_is_zero, (arguments["info"],), torch.linalg.LinAlgError, message)


def _asserted(_: str, arguments: Arguments) -> None:
    message = arguments.get("assert_msg") or "torch._assert_async was given a zero."
    _require(_is_nonzero, (arguments["self"],), RuntimeError, message)


def _values(test: Callable[..., Any], requirement: str, *names: str) -> Rule:
    """A rule for those of the named arguments that an overload has."""

    def rule(name: str, arguments: Arguments) -> None:
        for value in (arguments[each] for each in names if each in arguments):
            _require(test, (value,), RuntimeError, f"{name}: {requirement}.")

    return rule


def _bernoulli(name: str, arguments: Arguments) -> None:
    p = arguments["p" if "p" in arguments else "self"]
    _require(_is_probability, (p,), RuntimeError, f"{name}: p must be between 0 and 1.")


_RULES: dict[str, Rule] = {
    "embedding_renorm": _rows,
    "_embedding_bag": _bags,
    "_embedding_bag_forward_only": _bags,
    "gather": _along_dim,
    "scatter": _along_dim,
    "scatter_add": _along_dim,
    "scatter_reduce": _along_dim,
    "index_select": _along_dim,
    "index_add": _along_dim,
    "index_copy": _along_dim,
    "index_reduce": _along_dim,
    "index_fill": partial(_along_dim, wraps=True),
    "take": _flat,
    "put": _flat,
    "index": _indexed,
    "index_put": _indexed,
    "nll_loss_forward": _labels,
    "nll_loss2d_forward": _labels,
    "multi_margin_loss": _labels,
    "multilabel_margin_loss_forward": partial(_labels, lowest=-1),
    "max_unpool2d": _unpooled,
    "max_unpool3d": _unpooled,
    "masked_scatter": _masked_source,
    "div": _rounded_divisor,
    "floor_divide": _divisor,
    "remainder": _divisor,
    "fmod": _divisor,
    "_linalg_check_errors": _factorized,
    "_assert_async": _asserted,
    "bernoulli": _bernoulli,
    "binary_cross_entropy": _values(
        _is_probability, "the input and the target must be between 0 and 1", "self", "target"
    ),
    "multinomial": _values(
        _is_distribution, "probabilities must be finite, not negative, and not all 0", "self"
    ),
    "normal": _values(_is_not_negative, "std must not be negative", "std"),
    "poisson": _values(_is_not_negative, "the rate must not be negative", "self"),
    "bincount": _values(_is_not_negative, "the input must not be negative", "self"),
}
"""By an op's name, which also covers its in-place and `out=` forms."""


@cache
def _rule_for(op: Op) -> Rule | None:
    if op is torch.ops.aten.index_put_.default:  # `indexing.put` checks it, as it does `x[i] = v`
        return None
    return _RULES.get(aten_ops.family(op))
