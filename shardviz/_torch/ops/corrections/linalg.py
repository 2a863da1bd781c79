"""Linear algebra."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from shardviz._compat.torch_modes import plain_torch
from shardviz._torch.compat.torchax_ops import aten, stands_for, with_slope_of

Array = jax.Array


def _hermitian(a: Array, is_upper: bool) -> Array:
    """torch reads one triangle, but spreads the gradient over both."""
    half = jnp.tril(a.mT.conj() if is_upper else a)
    return with_slope_of(half + jnp.tril(half, -1).mT.conj(), (a + a.mT.conj()) / 2)


@stands_for(torch.linalg.solve)
def _solve(A: Array, B: Array, *, left: bool = True) -> Array:
    """torchax takes a square right-hand side for a batch of vectors."""
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        return _solve(A, B[..., None], left=left)[..., 0]
    return jnp.linalg.solve(A, B) if left else jnp.linalg.solve(A.mT, B.mT).mT


@stands_for(torch.linalg.solve_ex)
def _solve_with_info(A: Array, B: Array, *, left: bool = True, check_errors: bool = False) -> Any:
    info = jnp.zeros(A.shape[:-2], jnp.int32)
    return vars(torch.return_types)["linalg_solve_ex"]((_solve(A, B, left=left), info))


@stands_for(torch.logdet)
def _log_determinant(input: Array) -> Array:
    sign, size = jnp.linalg.slogdet(input)
    return size + jnp.log(sign)


@stands_for(aten._linalg_slogdet.default)
def _sign_and_log_determinant(a: Array) -> tuple[Array, ...]:
    """torchax leaves out the last two results, and torch then crashes."""
    return *jnp.linalg.slogdet(a), *jax.lax.linalg.lu(jax.lax.stop_gradient(a))[:2]


@stands_for(aten.linalg_qr.default)
def _qr(a: Array, mode: str = "reduced") -> tuple[Array, Array]:
    q, r = jnp.linalg.qr(a, "complete" if mode == "complete" else "reduced")
    return (q.ravel()[:0] if mode == "r" else q), r


@stands_for(aten.linalg_householder_product.default)
def _product_of_reflections(a: Array, tau: Array) -> Array:
    """JAX's own has no gradient, which an orthogonal weight that isn't square needs."""
    basis = jnp.broadcast_to(jnp.eye(a.shape[-2], a.shape[-1], dtype=a.dtype), a.shape)
    vectors = jnp.moveaxis(jnp.tril(a, -1) + basis, -1, 0)[: tau.shape[-1], ..., None]

    def reflected(q: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
        vector, scale = step
        return q - scale[..., None, None] * vector @ (vector.mT.conj() @ q), None

    return jax.lax.scan(reflected, basis, (vectors, jnp.moveaxis(tau, -1, 0)), reverse=True)[0]


@stands_for(*[aten.cholesky.default] if hasattr(aten, "cholesky") else [])  # gone in torch 2.16
def _cholesky(a: Array, upper: bool = False) -> Array:
    lower = jnp.linalg.cholesky(_hermitian(a, upper))
    return lower.mT.conj() if upper else lower


@stands_for(aten.linalg_cholesky_ex.default)
def _cholesky_with_info(a: Array, *, upper: bool = False, check_errors: bool = False) -> Any:
    factor = _cholesky(a, upper)
    return factor, jnp.isnan(factor).any((-2, -1)).astype(jnp.int32)


@stands_for(aten.cholesky_solve.default)
def _solve_by_factor(b: Array, factor: Array, upper: bool = False) -> Array:
    batch = jnp.broadcast_shapes(b.shape[:-2], factor.shape[:-2])
    b, factor = (jnp.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (b, factor))
    lower = factor.mT.conj() if upper else factor

    def solve(_: object, y: Array) -> Array:
        return jax.scipy.linalg.cho_solve((lower, True), y)

    # As in torch, the gradient is that of the whole product, and not only of a triangle.
    return jax.lax.custom_linear_solve(
        lambda x: lower @ (lower.mT.conj() @ x), b, solve, lambda _, y: solve(_, y.conj()).conj()
    )


@stands_for(aten.cholesky_inverse.default)
def _invert_by_factor(factor: Array, upper: bool = False) -> Array:
    return _solve_by_factor(jnp.eye(factor.shape[-1], dtype=factor.dtype), factor, upper)


@stands_for(aten.linalg_ldl_factor_ex.default)
def _ldl(a: Array, *, hermitian: bool = False, check_errors: bool = False) -> Any:
    """JAX has none, and torchax's gives NaN unless the matrix is positive definite."""

    def on_host(values: Any) -> Any:
        with plain_torch():
            parts = torch.linalg.ldl_factor_ex(torch.tensor(np.array(values)), hermitian=hermitian)
            return tuple(part.numpy() for part in parts)

    results = a, jnp.zeros(a.shape[:-1], jnp.int32), jnp.zeros(a.shape[:-2], jnp.int32)
    return jax.pure_callback(on_host, results, jax.lax.stop_gradient(a), vmap_method="expand_dims")


@stands_for(aten._linalg_eigh.default)
def _eigh(a: Array, UPLO: str = "L", compute_v: bool = True) -> tuple[Array, ...]:
    return tuple(jnp.linalg.eigh(_hermitian(a, UPLO.upper() == "U")))


@jax.custom_jvp
def _as_pseudoinverse_of(a: Array, inverse: Array) -> Array:
    """torch differentiates by the whole matrix, even where it has read only a triangle."""
    return inverse


@_as_pseudoinverse_of.defjvp
def _pseudoinverse_slope(values: Any, slopes: Any) -> tuple[Array, Array]:
    a, p, da = values[0], _as_pseudoinverse_of(*values), slopes[0]
    left, right = p @ p.mT.conj() @ da.mT.conj(), da.mT.conj() @ p.mT.conj() @ p
    return p, left - left @ a @ p + right - p @ a @ right - p @ da @ p


@stands_for(aten.linalg_pinv.atol_rtol_tensor)
def _pseudoinverse(
    a: Array, *, atol: Any = None, rtol: Any = None, hermitian: bool = False
) -> Array:
    # JAX's own derivative keeps its tolerance in a closure, which a traced one would escape from.
    matrix = jax.lax.stop_gradient(_hermitian(a, False) if hermitian else a)
    floor = 0 if atol is None else atol
    if rtol is None:
        rtol = jnp.where(floor > 0, 0, max(a.shape[-2:]) * jnp.finfo(a.dtype).eps)
    largest = jnp.linalg.norm(matrix, 2, (-2, -1))
    tolerance = jnp.maximum(rtol, jnp.where(largest > 0, floor / largest, 0))
    return _as_pseudoinverse_of(a, jnp.linalg.pinv(matrix, tolerance))


@stands_for(aten.linalg_lstsq.default)
def _least_squares(a: Array, b: Array, rcond: Any = None, *, driver: Any = None) -> Any:
    """JAX differentiates its own through an SVD, which fails where singular values are close."""
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    b = b[..., None] if is_vector else b
    rcond = max(a.shape[-2:]) * jnp.finfo(a.dtype).eps if rcond is None else rcond
    solution, none = jnp.linalg.pinv(a, rcond) @ b, jnp.zeros(0, a.real.dtype)
    values = jnp.linalg.svdvals(jax.lax.stop_gradient(a))
    rank = (values > rcond * values[..., :1]).sum(-1)
    has_residuals = driver not in (None, "gelsy") and a.shape[-2] > a.shape[-1]
    return (
        solution[..., 0] if is_vector else solution,
        (jnp.abs(a @ solution - b) ** 2).sum(-2) if has_residuals else none,
        none.astype(rank.dtype) if driver == "gels" else rank,
        values if driver in ("gelsd", "gelss") else none,
    )
