"""Views, calls and transforms between torch and JAX, under the names of `torchax.interop`."""

from shardviz.interop._views import (
    call_jax,
    call_torch,
    jax_view,
    jax_view_elem,
    torch_view,
    torch_view_elem,
)

__all__ = ["call_jax", "call_torch", "jax_view", "jax_view_elem", "torch_view", "torch_view_elem"]
