"""Llama 3.1's shapes, so that it can be planned with no download, licence or torch."""

import re

from shardviz._model.facts import ModelFacts
from shardviz._records.placement import META
from shardviz._records.tensor import TensorLayout

_VOCABULARY, _HEAD_SIZE, _KEY_VALUE_HEADS = 128_256, 128, 8
_HIDDEN_FEEDFORWARD_LAYERS = {
    "8": (4096, 14336, 32),
    "70": (8192, 28672, 80),
    "405": (16384, 53248, 126),
}
NAMES = [f"llama-3.1-{billions}b" for billions in _HIDDEN_FEEDFORWARD_LAYERS]
_NAME = re.compile(r"(?:metallama/)?(?:meta)?llama(?:31?)?(8|70|405)b(?:instruct)?")


def builtin_model(name: str) -> tuple[str, list[TensorLayout], ModelFacts] | None:
    """The title, tensors and facts of "llama-3.1-70b", however it is spaced or capitalised."""
    match = _NAME.fullmatch(re.sub(r"[\s._-]", "", name.lower()))
    if match is None:
        return None
    hidden, feedforward, layers = _HIDDEN_FEEDFORWARD_LAYERS[match[1]]
    keys = _KEY_VALUE_HEADS * _HEAD_SIZE
    layer = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (feedforward, hidden),
        "mlp.up_proj": (feedforward, hidden),
        "mlp.down_proj": (hidden, feedforward),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    shapes = {
        "model.embed_tokens": (_VOCABULARY, hidden),
        **{f"model.layers.{i}.{part}": layer[part] for i in range(layers) for part in layer},
        "model.norm": (hidden,),
        "lm_head": (_VOCABULARY, hidden),
    }
    tensors = [
        TensorLayout(f"{module}.weight", shape, "bfloat16", 2, META, kind="parameter")
        for module, shape in shapes.items()
    ]
    return f"Llama 3.1 {match[1]}B", tensors, ModelFacts(head_sizes={"": _HEAD_SIZE})
