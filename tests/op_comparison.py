"""Compares a torch function's values, dtypes and gradients on JAX with those on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

import shardviz as sv
from shardviz._compat import jax_internals
from shardviz._compat.torchax_tensors import wrap
from shardviz._sharding.torch_conversion import array_of, jax_dtype, to_host
from shardviz._torch.ops import checks

_TOLERANCES = {
    torch.bfloat16: (2**-5, 2**-7),
    torch.float16: (2**-8, 2**-10),
    torch.float64: (1e-7, 1e-9),
}
"""Relative to each value, and to the largest."""


def _several(result):
    results = result if isinstance(result, tuple | list) else [result]
    results = (torch.tensor(each) if isinstance(each, bool) else each for each in results)
    return [each for each in results if isinstance(each, torch.Tensor)]


def _narrowed(tensor):
    """In the dtype that JAX has for it, which with 64-bit types on is its own."""
    dtype = jax.dtypes.canonicalize_dtype(jax_dtype(tensor.dtype))
    return tensor.detach().resolve_conj().to(getattr(torch, dtype.name))


def differentiated(function, tensors):
    """The results, a weight for each that has a gradient, and the weighted sum's gradients."""
    results, generator = _several(function(*tensors)), torch.Generator().manual_seed(1)
    weights = {
        number: torch.randn(result.shape, generator=generator)
        for number, result in enumerate(results)
        if result.requires_grad
    }
    sources = [tensor for tensor in tensors if tensor.requires_grad and weights]
    total = sum((results[number] * weight).real.sum() for number, weight in weights.items())
    grads = torch.autograd.grad(total, sources, materialize_grads=True) if sources else []
    return results, weights, grads


def on_cpu(function, tensors):
    copies = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in tensors]
    return differentiated(function, copies)


def on_jax(function, needs_gradient):
    """A jitted function from what `as_arrays` gives to the results and the gradients."""
    call = sv.interop.jax_view(lambda *tensors: _several(function(*tensors)))

    def total(sources, arrays, weights):
        rest = iter(sources)
        pairs = zip(arrays, needs_gradient, strict=True)
        results = call(*(next(rest) if needs and weights else array for array, needs in pairs))
        return sum((jnp.real(results[n] * w).sum() for n, w in weights.items()), 0.0), results

    @jax.jit
    def run(arrays, weights):
        sources = [a for a, needs in zip(arrays, needs_gradient, strict=True) if needs and weights]
        return jax.grad(total, has_aux=True)(sources, arrays, weights)[::-1]

    return run


def as_arrays(tensors, weights):
    return jax.tree.map(lambda tensor: np.array(array_of(_narrowed(tensor))), (tensors, weights))


def difference(found, expected, ignores_undefined=False):
    """Words for it, or none. With the flag, only values that are finite on the CPU count."""
    found, expected = to_host(jnp.asarray(found)), _narrowed(expected)
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"{found.dtype} {list(found.shape)}, not {expected.dtype} {list(expected.shape)}"
    if not (expected.is_floating_point() or expected.is_complex()):
        return "" if torch.equal(found, expected) else "other integers"
    counts = expected.abs() < 1e30
    scale = max([1.0, *expected[counts].abs().flatten().tolist()])
    relative, of_largest = _TOLERANCES.get(expected.dtype, (2e-3, 1e-4))
    is_close = torch.isclose(found, expected, relative, scale * of_largest, equal_nan=True)
    return "" if (is_close | (~counts & ignores_undefined)).all() else "other values"


def fault(outcome, expected, ignores_undefined=False):
    """`outcome` is what `on_jax` returns, and `expected` what `on_cpu` does."""
    (results, grads), (true_results, _, true_grads) = outcome, expected
    for found, true in zip(results, true_results, strict=True):
        if words := difference(found, true, ignores_undefined):
            return f"result: {words}"
    for found, true in zip(grads, true_grads, strict=True):
        if words := difference(found, true, ignores_undefined=True):
            return f"gradient: {words}"
    return ""


def float64_ops(jaxpr):
    """The primitives that make a float64 value, other than a Python number that XLA will fold."""
    found = set()
    for equation in jaxpr.eqns:
        for made in (variable.aval for variable in equation.outvars):
            is_wide = str(getattr(made, "dtype", "")) in ("float64", "complex128")
            if is_wide and (made.shape or not made.weak_type):
                found.add(equation.primitive.name)
        found.update(*map(float64_ops, jax_internals.inner_programs(equation)))
    return found


def fault_of(function, *tensors):
    expected = on_cpu(function, tensors)
    run = on_jax(function, [tensor.requires_grad for tensor in tensors])
    return fault(run(*as_arrays(list(tensors), expected[1])), expected)


def with_checks(function):
    """The function with a last result, which says whether all its checks of values passed."""

    def checked(*tensors):
        with checks.collected() as made:
            results = _several(function(*tensors))
        passed = jnp.array([check.passed for check in made]).all()
        return [*results, wrap(passed) if made else torch.tensor(True)]

    return checked


def is_another_tie(x, outcome, expected):
    """Whether an op that picks values of `x` differs only in which of equal ones it took.

    Its results are the values, perhaps their indices, and what `with_checks` adds.
    """
    (values, *indices, passed), grads = jax.tree.map(to_host, outcome)
    if not (passed and torch.equal(values, expected[0][0])):
        return False
    if indices and not any(_names(x, dim, indices[0], values) for dim in range(x.ndim)):
        return False
    groups = x.detach().unique(return_inverse=True)[1].flatten()
    return all(
        not difference(array_of(groups.bincount(found.flatten())), groups.bincount(true.flatten()))
        for found, true in zip(grads, expected[2], strict=True)
    )


def _names(x, dim, indices, values):
    if indices.ndim < x.ndim:
        indices, values = indices.unsqueeze(dim), values.unsqueeze(dim)
    fits = all(d == dim or n == x.shape[d] for d, n in enumerate(indices.shape))
    return fits and indices.max() < x.shape[dim] and torch.equal(x.gather(dim, indices), values)
