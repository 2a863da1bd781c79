"""Views, calls and transforms between torch and JAX, under the names of `torchax.interop`."""

from shardviz._torch.runtime.crossing import (
    call_jax,
    call_torch,
    jax_view,
    jax_view_elem,
    torch_view,
    torch_view_elem,
)
from shardviz._torch.runtime.modules.jittable import JittableModule, compile_nn_module
from shardviz._torch.runtime.modules.module_state import extract_all_buffers, set_all_buffers
from shardviz._torch.runtime.transforms import (
    fori_loop,
    gradient_checkpoint,
    j2t_autograd,
    jax_jit,
    jax_shard_map,
    jax_value_and_grad,
    wrap_jax_jit,
)

__all__ = [
    "JittableModule",
    "call_jax",
    "call_torch",
    "compile_nn_module",
    "extract_all_buffers",
    "fori_loop",
    "gradient_checkpoint",
    "j2t_autograd",
    "jax_jit",
    "jax_shard_map",
    "jax_value_and_grad",
    "jax_view",
    "jax_view_elem",
    "set_all_buffers",
    "torch_view",
    "torch_view_elem",
    "wrap_jax_jit",
]
