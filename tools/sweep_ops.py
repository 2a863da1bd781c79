"""Compares torch's ops, compiled for JAX, with the CPU, on the samples of torch's own test suite.

They run as in a prepared model: with 64-bit types on, and with their checks of values collected.
With a pattern as its argument, it takes only those ops. It fails on a difference that torch's own
devices may not have.
"""

import contextlib
import itertools
import math
import random
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import shardviz  # noqa: F401  # before anything can import torchax

# isort: split
import jax
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree

from op_comparison import (
    as_arrays,
    fault,
    fault_of,
    float64_ops,
    is_another_tie,
    on_cpu,
    on_jax,
    with_checks,
)
from shardviz._torch.compat.jax_precision import x64

SAMPLES = {torch.float32: 10, torch.int64: 2, torch.bfloat16: 1, torch.float64: 1}
EDGES = [0, 0, 0, 1, -1, 0.5, 3, -3, 6], [0, 1], [0], [100, -100, 1, 0]
"""Each sample's floats are also drawn from each of these: ties, kinks, poles and overflows."""
NOT_FINITE = [math.nan, math.inf, -math.inf, -0.0, 1]
TAKES_NOT_FINITE = re.compile(
    r"^(is(nan|inf|posinf|neginf|finite|close)|nan(sum|mean|quantile|_to_num)|fmax|fmin|signbit)$"
)
LEFT_OUT = re.compile(
    r"^(masked\.|sparse|_[a-z]|jiterator|signal|torch\.ops|to_sparse|resize|item|.*lowrank)"
    r"|^special\.(bessel|cheb|herm|lagu|lege|modi|scaled|shift|spher|airy)|as_strided|linear_cross"
    r"|^(normal|bernoulli|multinomial|uniform|cauchy|exponential|geometric|log_normal)"
    r"|empty|rand|dropout|rrelu|fractional|multi_head|_backward"
)
NEEDS_ITS_OWN_VALUES = re.compile(
    "linalg|chol|^lu|svd|solve|inverse|det|qr|searchsorted|bucket|nuc"
)
TIES = {"kthvalue", "mode", "msort", "topk"}
"""torch doesn't say which of several equal values these take."""
ROUNDING = {
    *("digamma", "grid_sample", "grid_sampler_2d", "grid_sampler_3d", "layer_norm"),
    *("logcumsumexp", "native_layer_norm", "polygamma", "scaled_dot_product_attention"),
}
"""Rounding matters much to these for some values. They must still match in float64."""
SIGNS = {"eig", "eigh"}
"""An eigenvector's sign depends on the LAPACK library."""
FLOAT64_TOLERANCES = {"matrix_rank", "pinv", "pinverse"}
"""torch itself makes their tolerance a float64 tensor."""
WIDE = (torch.float64, torch.complex128)


def samples_of(info: Any) -> Iterator[Any]:
    for dtype, count in SAMPLES.items():
        if dtype in info.supported_dtypes("cpu"):
            has_gradient = info.supports_autograd and dtype is torch.float32
            found = info.sample_inputs("cpu", dtype, requires_grad=has_gradient)
            usual = [sample for sample in found if _is_usual(sample)]
            yield from random.Random(0).sample(usual, min(count, len(usual)))


def _is_usual(sample: Any) -> bool:
    tensors = filter(torch.is_tensor, _pytree.tree_leaves((sample.input, sample.args)))
    is_dense = all(tensor.numel() and tensor.layout is torch.strided for tensor in tensors)
    return is_dense and getattr(sample.input, "ndim", 1) and not sample.kwargs.get("dropout_p")


def faults_of(info: Any, op: Any, sample: Any) -> Iterator[tuple[str, str]]:
    """Each with the reason why it is allowed, if it is."""
    name = info.name.rpartition(".")[2]
    leaves, structure = _pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = list(filter(torch.is_tensor, leaves))

    @with_checks
    def function(*others: torch.Tensor) -> Any:
        rest = iter(others)
        own = [next(rest) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        first, args, kwargs = _pytree.tree_unflatten(own, structure)
        return op(first, *args, **kwargs)

    cases = []
    kinds = [None, *(() if NEEDS_ITS_OWN_VALUES.search(info.full_name) else EDGES)]
    for edges in kinds + ([NOT_FINITE] if TAKES_NOT_FINITE.search(info.name) else []):
        is_redrawn = [edges and (t.requires_grad or edges is NOT_FINITE) for t in tensors]
        pairs = zip(tensors, is_redrawn, strict=True)
        inputs = [_drawn(t, edges) if new and t.is_floating_point() else t for t, new in pairs]
        with contextlib.suppress(Exception):  # torch refuses some of the edges
            cases.append((inputs, on_cpu(function, inputs), edges))
    run = on_jax(function, [tensor.requires_grad for tensor in tensors])
    for inputs, expected, edges in cases:
        arrays = as_arrays(inputs, expected[1])
        outcome = run(*arrays)
        if words := fault(outcome, expected, ignores_undefined=edges is not None):
            where = f"{sample.summary()}, with values from {edges or 'the sample'}"
            yield f"{words}, for {where}", _reason(name, function, inputs, outcome, expected)
        is_narrow = not any(tensor.dtype in WIDE for tensor in (*inputs, *expected[0]))
        must_stay_narrow = is_narrow and edges is None and name not in FLOAT64_TOLERANCES
        if must_stay_narrow and (wide := float64_ops(run.trace(*arrays).jaxpr.jaxpr)):
            yield f"float64 from {sorted(wide)}, for {sample.summary()}", ""


def _reason(name: str, function: Any, inputs: list[Any], outcome: Any, expected: Any) -> str:
    if name in TIES and is_another_tie(inputs[0], outcome, expected):
        return "it takes another of several equal values"
    if name in ROUNDING and _matches_in_float64(function, inputs):
        return "it rounds otherwise, and matches in float64"
    if name in SIGNS and not fault_of(partial(_unsigned, function), *inputs):
        return "its vectors have other signs"
    return ""


def _matches_in_float64(function: Any, inputs: list[torch.Tensor]) -> bool:
    wide = [tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs]
    results, weights, grads = on_cpu(function, wide)
    outcome = on_jax(function, [tensor.requires_grad for tensor in wide])(*as_arrays(wide, weights))
    # At a pole the CPU has 1 / sin(n * pi) ** 2, which only rounding keeps finite.
    results, grads = (
        [t.where(t.abs() < 1e20, torch.inf) if t.is_floating_point() else t for t in tensors]
        for tensors in (results, grads)
    )
    return not fault(outcome, (results, weights, grads), ignores_undefined=True)


def _unsigned(function: Any, *inputs: torch.Tensor) -> list[torch.Tensor]:
    values, vectors, passed = function(*inputs)
    return [values, vectors * vectors[..., :1, :].sgn().conj(), passed]


def _drawn(tensor: torch.Tensor, values: list[float]) -> torch.Tensor:
    picks = torch.randint(len(values), tensor.shape)
    return torch.tensor(values, dtype=tensor.dtype)[picks].requires_grad_(tensor.requires_grad)


def verdict_on(info: Any) -> tuple[str, str]:
    verdict, reason = ("matches", ""), ""
    ops = itertools.cycle(filter(None, (info.op, info.method_variant)))  # they go other ways
    for op, sample in zip(ops, samples_of(info), strict=False):
        try:
            found = list(faults_of(info, op, sample))
        except Exception as error:
            verdict, found = ("raises", f"{type(error).__name__}: {error!s:.80}".split("\n")[0]), []
        for words, reason in found:
            if not reason:
                return "WRONG", words
    return ("differs as devices may", reason) if reason else verdict


def main(pattern: str = "") -> int:
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    for info in op_db:
        if re.search(pattern, info.full_name) and not LEFT_OUT.search(info.name):
            torch.manual_seed(0)
            with x64():
                verdict, detail = verdict_on(info)
            counts[verdict] += 1
            if detail:
                print(info.full_name, verdict, detail, flush=True)
            jax.clear_caches()
    print(dict(counts))
    return counts["WRONG"]


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
