"""The tensors that transformers makes for a built-in model, worked out without it or torch."""

from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from shardviz._core.placement import META
from shardviz._core.tensor import TensorLayout
from shardviz._core.types import Kind, Shape
from shardviz._models.facts import ModelFacts

Shapes = dict[str, Shape]

_ROUTER_BIAS = "mlp.gate.e_score_correction_bias"


def tensors_of(config: Mapping[str, Any]) -> tuple[list[TensorLayout], ModelFacts]:
    """Rotary tables are left out, as they are of a checkpoint."""
    sizes, tied = SimpleNamespace(**config), config["tie_word_embeddings"]
    table = (sizes.vocab_size, sizes.hidden_size)
    layers = [f"model.layers.{i}" for i in range(sizes.num_hidden_layers)]
    dense, sparse = (_layer(sizes, has_experts) for has_experts in (False, True))
    shapes = {
        f"{layer}.{name}": shape
        for i, layer in enumerate(layers)
        for name, shape in (dense if i < config.get("first_k_dense_replace", 0) else sparse).items()
    }
    shapes |= {"model.norm.weight": table[1:]} | ({} if tied else {"lm_head.weight": table})
    tensors = [
        _parameter("model.embed_tokens.weight", table, ("lm_head.weight",) if tied else ()),
        *(_parameter(name, shape) for name, shape in shapes.items()),
    ]
    if sizes.model_type == "deepseek_v3":
        tensors = [
            _of_router(tensor) if ".mlp.gate." in tensor.name else tensor for tensor in tensors
        ]
    facts = ModelFacts(head_sizes={"": sizes.head_dim}, head_counts={"": sizes.num_attention_heads})
    if sizes.model_type == "gpt_oss":
        facts.interleaved = {f"{layer}.mlp.experts" for layer in layers}
        facts.layers = dict.fromkeys(facts.interleaved, "transposed")
    return tensors, facts


def _parameter(name: str, shape: Shape, aliases: tuple[str, ...] = ()) -> TensorLayout:
    return TensorLayout(name, shape, "bfloat16", 2, META, aliases, "parameter")


def _of_router(tensor: TensorLayout) -> TensorLayout:
    kind: Kind = "buffer" if tensor.name.endswith(_ROUTER_BIAS) else "parameter"
    return replace(tensor, dtype="float32", itemsize=4, kind=kind)


def _within(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _weights(**shapes: Shape) -> Shapes:
    return {f"{layer}.weight": shape for layer, shape in shapes.items()}


def _layer(sizes: SimpleNamespace, has_experts: bool) -> Shapes:
    norms = ["input", "post_attention"]
    if sizes.model_type == "gemma3_text":
        norms += ["pre_feedforward", "post_feedforward"]
    has_experts &= hasattr(sizes, "num_experts_per_tok")
    attention = _latent_attention if sizes.model_type == "deepseek_v3" else _attention
    mlp = _experts(sizes) if has_experts else _mlp(sizes.hidden_size, sizes.intermediate_size)
    return (
        _within("self_attn", attention(sizes))
        | _within("mlp", mlp)
        | {f"{norm}_layernorm.weight": (sizes.hidden_size,) for norm in norms}
    )


def _attention(sizes: SimpleNamespace) -> Shapes:
    width, head = sizes.hidden_size, sizes.head_dim
    queries, keys = head * sizes.num_attention_heads, head * sizes.num_key_value_heads
    shapes = _weights(
        q_proj=(queries, width), k_proj=(keys, width), v_proj=(keys, width), o_proj=(width, queries)
    )
    if sizes.model_type == "gpt_oss":
        biases = {name.replace("weight", "bias"): shape[:1] for name, shape in shapes.items()}
        return {"sinks": (sizes.num_attention_heads,)} | shapes | biases
    has_norms = sizes.model_type.startswith(("qwen3", "gemma3"))
    return shapes | (_weights(q_norm=(head,), k_norm=(head,)) if has_norms else {})


def _latent_attention(sizes: SimpleNamespace) -> Shapes:
    width, heads = sizes.hidden_size, sizes.num_attention_heads
    plain, rotary = sizes.qk_nope_head_dim, sizes.qk_rope_head_dim
    return _weights(
        q_a_proj=(sizes.q_lora_rank, width),
        q_a_layernorm=(sizes.q_lora_rank,),
        q_b_proj=(heads * (plain + rotary), sizes.q_lora_rank),
        kv_a_proj_with_mqa=(sizes.kv_lora_rank + rotary, width),
        kv_a_layernorm=(sizes.kv_lora_rank,),
        kv_b_proj=(heads * (plain + sizes.v_head_dim), sizes.kv_lora_rank),
        o_proj=(width, heads * sizes.v_head_dim),
    )


def _mlp(width: int, units: int) -> Shapes:
    return _weights(gate_proj=(units, width), up_proj=(units, width), down_proj=(width, units))


def _experts(sizes: SimpleNamespace) -> Shapes:
    width = sizes.hidden_size
    count = getattr(sizes, "n_routed_experts", None) or sizes.num_local_experts
    units = getattr(sizes, "moe_intermediate_size", sizes.intermediate_size)
    if sizes.model_type == "gpt_oss":
        return {
            "router.weight": (count, width),
            "router.bias": (count,),
            "experts.gate_up_proj": (count, width, 2 * units),
            "experts.gate_up_proj_bias": (count, 2 * units),
            "experts.down_proj": (count, units, width),
            "experts.down_proj_bias": (count, width),
        }
    shapes: Shapes = {
        "gate.weight": (count, width),
        "experts.gate_up_proj": (count, 2 * units, width),
        "experts.down_proj": (count, width, units),
    }
    if sizes.model_type == "deepseek_v3":
        shapes[_ROUTER_BIAS.removeprefix("mlp.")] = (count,)
        shapes |= _within("shared_experts", _mlp(width, units * sizes.n_shared_experts))
    return shapes
