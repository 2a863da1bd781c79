"""The registry of all that shardviz replaces in other libraries, and the one way to replace it.

docs/side-effects.md has a row for each entry, which tests/test_patches.py checks.
"""

import contextlib
import enum
from collections.abc import Iterator
from typing import Any


class LastingPatch(enum.Enum):
    """Stays for the rest of the process."""

    BACKEND_AVAILABILITY = "torchax.device_module.is_available"
    DEVICE_NAME = "torchax.tensor.Tensor.device"
    CAUSAL_BIAS = "torch.nn.attention.bias.CausalBias"
    PARAMETER_DATA = "torch.nn.Parameter.data"
    AVERAGED_MODEL = "torch.optim.swa_utils"
    GRADIENT_CLIPPING = "torch.nn.utils.clip_grad_norm_"


class ScopedPatch(enum.Enum):
    """Is undone when the call that needs it returns or raises."""

    REMOVED_OPS = "torch.ops"
    BACKEND_NAME = "torch.utils.rename_privateuse1_backend"
    TORCHAX_DISPATCH = "torchax.tensor.Environment"
    TORCHAX_TENSORS = "torchax.tensor.Tensor"
    SWAP_TENSORS = "torch.utils.swap_tensors"
    AUTOGRAD_FUNCTIONS = "torch.autograd.Function"
    CHECKPOINT = "torch.utils.checkpoint.checkpoint"
    BATCH_NORM = "torch.nn.BatchNorm1d.forward"
    CAUSAL_HINT = "torch.nn.modules.transformer"
    EXPERTS = "transformers.integrations.moe"
    MASKS = "transformers.masking_utils"
    SCATTERS = "jax.lax.scatter"
    TRUNC_NORMAL = "torch.nn.init.trunc_normal_"
    ATTENTION_ON_SHAPES = "torch.nn.functional.scaled_dot_product_attention"
    NNX_CALLS = "flax.nnx.Module.__call__"
    OP_LIMIT = "jax._src.interpreters.partial_eval.JaxprStackFrame.add_eqn"
    SAVE_FILE = "transformers.modeling_utils.safe_save_file"


Replacement = tuple[ScopedPatch, Any, str, Any]
"""The arguments of `applied`."""

made: dict[tuple[int, str], LastingPatch | ScopedPatch] = {}
"""What this process has replaced so far, by the owner's id and the name."""


def apply(patch: LastingPatch, owner: Any, name: str, value: Any) -> None:
    made[id(owner), name] = patch
    setattr(owner, name, value)


@contextlib.contextmanager
def applied(patch: ScopedPatch, owner: Any, name: str, value: Any) -> Iterator[None]:
    """Within the block, an attribute of `owner`, or an item if that is a dict, has this value."""
    made[id(owner), name] = patch
    own, put = (owner, dict.__setitem__) if isinstance(owner, dict) else (vars(owner), setattr)
    was_own, original = name in own, own.get(name)
    try:
        put(owner, name, value)
        yield
    finally:
        if was_own:
            put(owner, name, original)
        elif name in own:  # Ctrl-C may have come before it was set
            delattr(owner, name)
