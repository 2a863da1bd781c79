"""grad and its kin, and the table of what each transform does to a function's sharding."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from shardviz._api.layout import Layout
from shardviz._api.result import Result
from shardviz._core.autodiff_outcome import TRANSFORMS, Outcome
from shardviz._core.finding import Finding
from shardviz._core.remedies import CallCode
from shardviz._core.snapshot import Match, Snapshot, Variable, name_pattern
from shardviz._core.tensor import TensorLayout
from shardviz._core.types import Tree
from shardviz._inspect.findings.lost_sharding import lost_sharding
from shardviz._inspect.fixes import with_fixes
from shardviz._inspect.inspection import snapshot_of
from shardviz._inspect.read.leaves import require_finite
from shardviz._inspect.read.variables import parameter_names, variables_for
from shardviz._models.members import is_torch
from shardviz._sharding.autodiff_table import measure
from shardviz._sharding.derivatives import following_inputs, on_explicit_mesh
from shardviz._views.page import Page
from shardviz._views.pages.autodiff_page import autodiff_page, short_spec

Function = Callable[..., Any]
Argnums = int | Sequence[int]


def has_torch(tree: Tree) -> bool:
    return any(map(is_torch, jax.tree.leaves(tree)))


def _derivative(
    transform: Function, fun: Function, argnums: Argnums, has_aux: bool, **options: Any
) -> Function:
    def on_jax(function: Function) -> Function:
        return following_inputs(transform, function, argnums, has_aux, **options)

    for_arrays = on_jax(fun)

    @functools.wraps(fun, updated=())
    def differentiate(*args: Any, **kwargs: Any) -> Any:
        if not has_torch((args, kwargs)):
            return for_arrays(*args, **kwargs)
        from shardviz import interop

        return interop.wrap_jax_jit(fun, on_jax)(*args, **kwargs)

    return differentiate


def grad(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Function:
    """`jax.grad`, with each gradient sharded as its input is. It takes torchax tensors too.

    For an NNX model with random state, as dropout has, it is `nnx.grad`.
    """
    options = {"holomorphic": holomorphic, "allow_int": allow_int}
    return _derivative(jax.grad, fun, argnums, has_aux, **options)


def value_and_grad(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Function:
    """`jax.value_and_grad`, with each gradient sharded as its input is."""
    options = {"holomorphic": holomorphic, "allow_int": allow_int}
    return _derivative(jax.value_and_grad, fun, argnums, has_aux, **options)


def jacrev(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Function:
    """`jax.jacrev`, with the Jacobian's input dimensions sharded as the input is."""
    options = {"holomorphic": holomorphic, "allow_int": allow_int}
    return _derivative(jax.jacrev, fun, argnums, has_aux, **options)


def jacfwd(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Function:
    """`jax.jacfwd`, with the Jacobian's input dimensions sharded as the input is."""
    return _derivative(jax.jacfwd, fun, argnums, has_aux, holomorphic=holomorphic)


class AutodiffTable(Result):
    """Functions by transforms. `table[label, "grad"]` is where that result is placed.

    That is a TensorLayout, or a Layout where the result is a tree of several arrays. For a
    transform that doesn't apply, it raises KeyError with the reason.
    """

    __module__ = "shardviz"
    _COLUMNS = ("function", "transform", "name", "spec", "shard_nbytes", "lost", "reason")

    def __init__(
        self,
        source: Snapshot,
        outcomes: dict[str, dict[str, Outcome]],
        calls: dict[str, CallCode],
        jit: bool,
    ) -> None:
        self._source, self._outcomes, self._calls, self._jit = source, outcomes, calls, jit

    def __getitem__(self, key: tuple[str, str]) -> TensorLayout | Layout:
        label, transform = key
        if label not in self._outcomes or transform not in TRANSFORMS:
            raise KeyError(f"Index with one of {list(self._outcomes)}, then one of {TRANSFORMS}.")
        outcome = self._outcomes[label][transform]
        if outcome.result is None:
            raise KeyError(f"{transform} of {label} has no result. {outcome.explanation}")
        tensors = outcome.result.tensors
        return tensors[0] if len(tensors) == 1 else Layout(outcome.result)

    @property
    def findings(self) -> list[Finding]:
        return with_fixes(lost_sharding(self._outcomes, self._calls, self._source), self._source)

    def records(self) -> list[dict[str, Any]]:
        return [
            {
                "function": label,
                "transform": transform,
                "name": tensor.name if tensor else "",
                "spec": short_spec(tensor) if tensor else "",
                "shard_nbytes": tensor.shard_nbytes if tensor else 0,
                "lost": tensor is not None and tensor.name in outcome.lost,
                "reason": outcome.explanation,
            }
            for label, row in self._outcomes.items()
            for transform, outcome in row.items()
            for tensor in (outcome.result.tensors if outcome.result else [None])
        ]

    def _page(self, match: Match | None = None) -> Page:
        shown = [label for label in self._outcomes if name_pattern(match or "").search(label)]
        if not shown:
            raise ValueError(f"None of the functions {list(self._outcomes)} matches {match!r}.")
        return autodiff_page(self._source, self._outcomes, self.findings, self._jit, shown)


def autodiff(
    fn_or_dict_of_fns: Callable[..., Any] | Mapping[str, Callable[..., Any]],
    *args: Any,
    jit: bool = False,
) -> AutodiffTable:
    """Draws where results are placed under forward, vmap, grad, jacrev, jacfwd, jvp and vjp.

    Derivatives are taken with respect to the first argument. `grad` sums the result first, and
    `vmap` maps over a new, unsplit first dimension.

    Args:
        fn_or_dict_of_fns: A JAX or torch function, labelled by its name, or several by label.
        args: Arrays, torchax tensors or pytrees of them.
        jit: Whether to run each transform under `jax.jit`.
    """
    given = fn_or_dict_of_fns
    functions = given if isinstance(given, Mapping) else {getattr(given, "__name__", "f"): given}
    if not args or not functions or not all(map(callable, functions.values())):
        raise TypeError("autodiff takes a function or a dict of them, then their arguments.")
    require_finite(args)
    calls = {str(label): _call_of(function, args) for label, function in functions.items()}
    if has_torch(args):
        from shardviz import interop

        args = interop.jax_view(args)
        functions = {k: interop.jax_view(lambda *a, f=f: f(*a)) for k, f in functions.items()}
    with on_explicit_mesh(args):
        outcomes = {str(k): measure(f, args[0], args[1:], jit) for k, f in functions.items()}
    return AutodiffTable(snapshot_of(args[0]), outcomes, calls, jit)


def _call_of(function: Callable[..., Any], args: tuple[Any, ...]) -> CallCode:
    """Names the call by the user's variables, or else by stand-ins that the fix explains."""

    def named(value: object, stand_in: str, role: str) -> Variable:
        if type(value) in (bool, int, str, type(None)):
            return Variable("", repr(value))
        whole = (variable for variable in variables_for(value) if not variable.prefix)
        return next(whole, Variable("", stand_in, f"{stand_in} is {role}"))

    names = dict(enumerate(parameter_names(function))) if len(args) > 1 else {0: "x"}
    arguments = [named(a, names.get(n, f"arg{n}"), f"argument {n + 1}") for n, a in enumerate(args)]
    f = named(function, "f", "the function that you gave autodiff")
    return CallCode(
        f.code, tuple(a.code for a in arguments), tuple(v.meaning for v in (f, *arguments))
    )
