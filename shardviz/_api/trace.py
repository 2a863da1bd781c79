"""Trace, and the call that makes one."""

import dataclasses
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from typing import Any

import jax

from shardviz._analysis.costs import with_estimates
from shardviz._analysis.findings.traffic import traffic_findings
from shardviz._api.layout import Layout
from shardviz._api.mesh import Mesh
from shardviz._api.result import Result
from shardviz._read.members import is_module, is_torch_module
from shardviz._read.trees import require_finite
from shardviz._records.chips import chip_of
from shardviz._records.communication import Collective, Program
from shardviz._records.finding import Finding
from shardviz._records.snapshot import Match
from shardviz._sharders.asking import Sharder
from shardviz._trace.programs import Request, trace_call
from shardviz._views.page import Page
from shardviz._views.trace_page import trace_page


class Trace(Result):
    """What a compiled program moves between devices, and where its activations lie."""

    __module__ = "shardviz"
    _COLUMNS = tuple(each.name for each in dataclasses.fields(Collective))

    def __init__(self, program: Program) -> None:
        self._program = program

    @property
    def collectives(self) -> list[Collective]:
        """In program order, each with `kind`, `axes`, `nbytes`, `module`, `phase` and more."""
        return list(self._program.collectives)

    @property
    def nbytes(self) -> int:
        """The bytes of all collectives' results on one device, with loops multiplied out."""
        return sum(collective.total_nbytes for collective in self._program.collectives)

    @cached_property
    def activations(self) -> Layout:
        """Each module's output under the module's name, and the final one as "output"."""
        return Layout(self._program.activations, judged=False)

    @property
    def backend(self) -> str:
        return self._program.backend

    @cached_property
    def findings(self) -> list[Finding]:
        return traffic_findings(self._program)

    def records(self) -> list[dict[str, Any]]:
        return [asdict(collective) for collective in self._program.collectives]

    def _page(self, match: Match | None = None) -> Page:
        if match is not None and not self._program.has_name(match):
            raise ValueError(f"No module or source line of this trace matches {match!r}.")
        return trace_page(self._program, self.findings, match)


def trace(
    fn_or_model: Any,
    /,
    *args: Any,
    grad: bool | Callable[..., Any] = False,
    mesh: Any = None,
    sharder: Sharder | None = None,
    chip: str | None = None,
    **kwargs: Any,
) -> Trace:
    """Compiles a call without running it, and lists what it would move between devices.

    Args:
        fn_or_model: A JAX or torch function, or a torch or NNX module, which may have no data.
        args: Its arguments, as arrays, tensors or shapes. One without a sharding is replicated.
        grad: Adds the backward pass, for a module's parameters or a function's first argument. It
            differentiates the sum of the first floating-point result, with `jax.grad`, or with
            the transform given, such as `sv.grad`.
        mesh: With a sharder (its own or `sharder`), traces as if that had placed the module's
            tensors, or the function's first argument. The model itself doesn't change.
        sharder: See `mesh`.
        chip: A name such as "v5e", to estimate times for.
        kwargs: Passed on.

    Example:
        sv.trace(model, tokens, grad=True, chip="v5e")
    """
    if not callable(fn_or_model) or isinstance(fn_or_model, type):
        raise TypeError(f"trace takes a function or a torch module, not {fn_or_model!r:.60}.")
    require_finite((args, kwargs), is_torch_module)
    if mesh is None and sharder is not None:
        raise ValueError("sharder= needs mesh= too.")
    has_model = any(
        map(is_module, (fn_or_model, getattr(fn_or_model, "__self__", None), *args[:1]))
    )
    if grad and not (args or has_model):
        raise TypeError("grad=True differentiates by the first argument, and there is none.")
    hardware = None if chip is None else chip_of(chip)
    if hardware and not hardware.link:
        raise ValueError(f"Times need a chip's name, such as 'v5e', and not its size, {chip!r}.")
    jax_mesh = None
    if mesh is not None:
        mesh = mesh if isinstance(mesh, Mesh) else Mesh(mesh)
        jax_mesh = mesh.jax_mesh
        sharder = mesh._choose(sharder) if has_model or sharder is not None else None
    transform = grad if callable(grad) else jax.grad if grad else None
    program = trace_call(fn_or_model, Request(args, kwargs, transform, jax_mesh, sharder))
    return Trace(with_estimates(program, hardware) if hardware else program)
