"""Checks of values, such as an index's range, that torch makes while it runs an op.

A compiled program can't raise, so it returns whether each check passed and its caller raises.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from shardviz._compat import jax_internals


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
