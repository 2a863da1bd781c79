"""Compares torch's ops, compiled for JAX, with the CPU, on the samples of torch's own test suite.

With a pattern as its argument, it takes only those ops. It fails on a difference that isn't listed.
"""

import contextlib
import itertools
import random
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import shardviz  # noqa: F401  # before anything can import torchax

# isort: split
import jax
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree

from op_comparison import as_arrays, fault, on_cpu, on_jax

SAMPLES = {torch.float32: 10, torch.int64: 2, torch.bfloat16: 1}
EDGES = [0, 0, 0, 1, -1, 0.5, 3, -3, 6], [0, 1], [0], [100, -100, 1, 0]
"""Each sample's floats are also drawn from each of these: ties, kinks, poles and overflows."""
LEFT_OUT = re.compile(
    r"^(masked\.|sparse|_[a-z]|jiterator|signal|torch\.ops|to_sparse|resize|item|.*lowrank)"
    r"|^special\.(bessel|cheb|herm|lagu|lege|modi|scaled|shift|spher|airy)|as_strided|linear_cross"
    r"|^(normal|bernoulli|multinomial|uniform|cauchy|exponential|geometric|log_normal)"
    r"|empty|rand|dropout|rrelu|fractional|multi_head|_backward"
)
NEEDS_ITS_OWN_VALUES = re.compile(
    "linalg|chol|^lu|svd|solve|inverse|det|qr|searchsorted|bucket|nuc"
)
AT_EDGES = r".*values from \["
KNOWN = [
    (
        "it takes another of several equal values, or shares their gradient otherwise",
        rf"result: other integers|gradient{AT_EDGES}",
        "kthvalue mode median nanmedian msort topk clamp cdist pdist embedding_bag scatter_reduce",
    ),
    ("an index occurs twice", "gradient", "max_unpool1d max_unpool2d max_unpool3d"),
    (
        "it takes the other slope at a kink",
        f"gradient{AT_EDGES}",
        "multi_margin_loss multilabel_margin_loss polar "
        "grid_sample grid_sampler_2d grid_sampler_3d",
    ),
    ("its vectors have other signs, or its matrix isn't as it assumes", "", "svd eigh pinv"),
    (
        "it rounds otherwise, where that matters much",
        f"{AT_EDGES}|.*bfloat16",
        "layer_norm native_layer_norm batch_norm native_batch_norm scaled_dot_product_attention "
        "i0 polygamma digamma linspace erfcx grid_sample grid_sampler_2d grid_sampler_3d",
    ),
    ("it rounds otherwise, beside values of 10,000", "gradient", "logcumsumexp"),
    ("it gets values for which it isn't defined", "", "igamma zeta byte"),
]
"""Each reason, a pattern for the faults that it excuses, and the ops that have it."""


def reason_for(op: str, fault: str) -> str:
    found = (why for why, faults, ops in KNOWN if op in ops.split() and re.match(faults, fault))
    return next(found, "")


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


def faults_of(info: Any, op: Any, sample: Any) -> Iterator[str]:
    leaves, structure = _pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = list(filter(torch.is_tensor, leaves))

    def function(*others: torch.Tensor) -> Any:
        rest = iter(others)
        own = [next(rest) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        first, args, kwargs = _pytree.tree_unflatten(own, structure)
        return op(first, *args, **kwargs)

    cases = []
    for edges in (None, *(() if NEEDS_ITS_OWN_VALUES.search(info.full_name) else EDGES)):
        inputs = [_drawn(t, edges) if edges and t.requires_grad else t for t in tensors]
        with contextlib.suppress(Exception):  # torch refuses some of the edges
            cases.append((inputs, on_cpu(function, inputs), edges))
    run = on_jax(function, [tensor.requires_grad for tensor in tensors])
    for inputs, expected, edges in cases:
        outcome = run(*as_arrays(inputs, expected[1]))
        if words := fault(outcome, expected, ignores_undefined=edges is not None):
            yield f"{words}, for {sample.summary()}, with values from {edges or 'the sample'}"


def _drawn(tensor: torch.Tensor, values: list[float]) -> torch.Tensor:
    picks = torch.randint(len(values), tensor.shape)
    return torch.tensor(values, dtype=tensor.dtype)[picks].requires_grad_()


def verdict_on(info: Any) -> tuple[str, str]:
    verdict, reason = ("matches", ""), ""
    ops = itertools.cycle(filter(None, (info.op, info.method_variant)))  # they go other ways
    for op, sample in zip(ops, samples_of(info), strict=False):
        try:
            found = list(faults_of(info, op, sample))
        except Exception as error:
            verdict, found = ("raises", f"{type(error).__name__}: {error!s:.80}".split("\n")[0]), []
        for each in found:
            if not (reason := reason_for(info.name.rpartition(".")[2], each)):
                return "WRONG", each
    return ("differs as known", reason) if reason else verdict


def main(pattern: str = "") -> int:
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    for info in op_db:
        if re.search(pattern, info.full_name) and not LEFT_OUT.search(info.name):
            torch.manual_seed(0)
            verdict, detail = verdict_on(info)
            counts[verdict] += 1
            if detail:
                print(info.full_name, verdict, detail, flush=True)
            jax.clear_caches()
    print(dict(counts))
    return counts["WRONG"]


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
