"""The masks that `causal_lower_right` and `causal_upper_left` make.

Each is a tensor whose shape and contents mean nothing: attention reads only its attributes.
Their module takes seconds to import, and is patched only if the user imports it.
"""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import jax
import torch

from shardviz._compat import patches
from shardviz._compat.patches import LastingPatch
from shardviz._compat.torch_modes import plain_torch
from shardviz._torch.compat import import_hooks

_MODULE = "torch.nn.attention.bias"


def is_causal_bias(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get(_MODULE), "CausalBias", ()))


def offset(bias: Any, queries: int, keys: int) -> int:
    """The position among the keys of the first query."""
    # In these cases torch passes is_causal=True, and ignores the sizes.
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return 0
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise RuntimeError(
            f"The mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, but there are "
            f"{queries} and {keys}."
        )
    return keys - queries


def _patch(module: ModuleType) -> None:
    def new(cls: Any, *args: Any, **kwargs: Any) -> Any:
        with plain_torch():  # torch can't make the subclass under a dispatch mode
            return torch.Tensor.__new__(cls, *args, **kwargs)

    def rebuild(fields: tuple[Any, int, int], _: object) -> Any:
        bias = new(module.CausalBias)  # its __init__ would repeat a warning
        bias.variant, bias.seq_len_q, bias.seq_len_kv = fields
        return bias

    patches.apply(LastingPatch.CAUSAL_BIAS, module.CausalBias, "__new__", staticmethod(new))
    # Every conversion to an array starts with detach, where torch's own gives the raw memory.
    patches.apply(LastingPatch.CAUSAL_BIAS, module.CausalBias, "detach", lambda b: b._materialize())
    with contextlib.suppress(ValueError):  # the user has registered it
        jax.tree_util.register_pytree_node(
            module.CausalBias,
            lambda bias: ((), (bias.variant, bias.seq_len_q, bias.seq_len_kv)),
            rebuild,
        )


@contextlib.contextmanager
def _importing(module: ModuleType) -> Iterator[None]:
    yield
    _patch(module)


def install() -> None:
    """Lets a model make such a mask, and a compiled call take one as a static argument."""
    if _MODULE in sys.modules:
        _patch(sys.modules[_MODULE])
    else:
        import_hooks.install(_MODULE, _importing)
