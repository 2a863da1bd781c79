"""Tiny versions of transformers' causal language models, and how each fares when sharded."""

import copy
import dataclasses
import inspect
import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
import transformers
from jax.sharding import PartitionSpec as P

import shardviz as sv
from support import compilations

MESH = {"data": 2, "model": 4}
BATCH, SEQUENCE, VOCABULARY = 4, 8, 128
MOST_PARAMETERS = 30_000_000

# A config's settings, by the ends of their names. The first pattern that fits decides.
SIZES = {
    r"(qk_rope_head_dim|rotary_dim)": 4,
    r"qk_nope_head_dim": 12,
    r"(lora_rank|_rank)": 16,
    r"(mamba_(n|num)_heads|mamba_heads|mamba2_num_heads)": 8,
    r"(mamba_d_head|mamba_head_?dim)": 16,
    r"(head_dim|head_size|d_head|d_kv|kv_channels|dim_head)": 8,
    r"(key_value_heads|kv_heads|n_head_kv|key_heads|query_groups)": 4,
    r"(heads?)": 8,
    r"(shared_experts?|zero_expert_num)": 1,
    r"(experts_per_tok(en)?|top_?k|top_k_experts|moe_k|selected_experts)": 2,
    r"(n_groups?|topk_group|expert_groups)": 1,
    r"(experts)": 8,
    r"(vocab_size|vocab_size_per_layer_input)": VOCABULARY,
    r"(intermediate_size|intermediate_size_mlp|ffn_dim|ffn_hidden_size|d_ff|dff|n_inner|d_inner"
    r"|d_ssm|feed_forward_size|dim_ff|mlp_dim|ff_dim|ffn_size)": 128,
    r"(hidden_size|n_embd|d_model|emb_dim|embed_dim|embedding_size|embedding_dim|lru_width"
    r"|embed_proj_dim|hidden_dim|hidden_size_per_layer_input|d_embed|input_size)": 64,
    r"(state_size|d_state|state_dim)": 8,
    r"(chunk_size|sliding_window)": 4,
    r"(position_embeddings|n_positions|n_ctx|max_seq_len|context_length)": 64,
}
_LAYER_COUNT = re.compile(r"(^|_)(n|num|num_hidden|encoder|decoder)_layers?|depth")
_SPECIAL = {  # what the patterns get wrong
    "mamba2": {"num_heads": 8, "head_dim": 16},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64, "hidden_size": 64, "moe_num_experts": 8},
    },
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"window_size": 4, "attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "reformer": {"axial_pos_embds_dim": (32, 32), "axial_pos_shape": (8, 8)},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 8, "attn_layer_period": 2, "attn_layer_offset": 1},
}


class Outcome(NamedTuple):
    verdict: str
    """"matches", "raises", "wrong", or "not built" if no tiny version ran on CPU torch."""
    detail: str = ""


def model_types():
    names = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return sorted({name: kind for kind, name in reversed(names.items())}.values())


def _shrunk(config, layers, fills_unset):
    """The settings that make a config tiny, keeping a layer of each of its types."""
    values, changes = config.to_dict(), {}
    count = getattr(config, "num_hidden_layers", None)
    lists = {k: v for k, v in values.items() if isinstance(v, list) and len(v) == count}
    kinds = list(zip(*(map(repr, each) for each in lists.values()), strict=True))
    kept = sorted({kinds.index(kind) for kind in kinds})[:4]
    kept = (kept * layers)[: max(layers, len(kept))]
    for key, value in values.items():
        size = next((n for end, n in SIZES.items() if re.search(f"(^|_){end}$", key)), None)
        if isinstance(inner := vars(config).get(key), transformers.PreTrainedConfig):
            changes[key] = inner.to_dict() | _shrunk(inner, layers, fills_unset)
        elif key in lists:
            changes[key] = [value[i] if size is None else size for i in kept]
        elif key == "per_layer_config":
            changes[key] = None
        elif value is None and size and fills_unset:
            changes[key] = size
        elif type(value) is not int or value <= 0:
            continue
        elif _LAYER_COUNT.fullmatch(key) or (value == count and key.endswith("layers")):
            changes[key] = len(kept) or layers
        elif re.search("dense_(replace|layers)$", key) or (
            re.search("token_(id|index)$|_index$", key) and value >= VOCABULARY
        ):
            changes[key] = 1
        elif size:
            changes[key] = min(size, value) if "group" in key else size
    if "kv_lora_rank" in changes:  # latent attention has no groups of heads
        changes |= {"num_key_value_heads": 8, "head_dim": 4, "qk_head_dim": 16}
        changes = {key: value for key, value in changes.items() if key in values}
    return changes


def tiny_configs(model_type):
    """Candidates, since some settings are derived from others and some layers come late."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    usual = config_class()
    fields = {field.name for field in dataclasses.fields(config_class)}
    for layers, fills_unset in ((2, False), (2, True), (4, False), (4, True)):
        changes = _shrunk(usual, layers, fills_unset) | _SPECIAL.get(model_type, {})
        changes |= {"is_decoder": True} if "is_decoder" in fields else {}
        for kept in (changes, {key: value for key, value in changes.items() if key in fields}):
            yield lambda kept=kept: config_class(**copy.deepcopy(kept))


def _arguments(model):
    ids = torch.randint(3, VOCABULARY, (BATCH, SEQUENCE), generator=torch.manual_seed(1))
    mask = torch.ones_like(ids)
    mask[1, -3:] = 0
    accepted = inspect.signature(model.forward).parameters
    options = {"attention_mask": mask, "use_cache": False}
    return {"input_ids": ids} | {k: v for k, v in options.items() if k in accepted}


def tiny_model(model_type):
    """One that runs on CPU torch, with its arguments and logits."""
    problem = None
    for make in tiny_configs(model_type):
        try:
            with torch.device("meta"):
                size = transformers.AutoModelForCausalLM.from_config(make()).num_parameters()
            if size > MOST_PARAMETERS:
                raise ValueError(f"it still has {size:,} parameters")
            torch.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(make()).float().eval()
            with torch.no_grad():
                for parameter in model.parameters():  # zeros and ones would hide a wrong term
                    parameter.add_(torch.randn_like(parameter), alpha=0.05)
                arguments = _arguments(model)
                logits = model(**arguments).logits
            if logits.isfinite().all():
                return model, arguments, logits
        except Exception as error:
            problem = error
    raise LookupError(_first_line(problem))


def _first_line(error):
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"[:200]


def outcome(model_type):
    try:
        model, arguments, expected = tiny_model(model_type)
    except Exception as error:
        return Outcome("not built", str(error))
    mesh = sv.Mesh(MESH, sv.ParallelSharder(fsdp="data", tensor="model"))
    try:
        model = mesh.shard_model(model)
        arguments |= mesh.shard_model(
            {k: v for k, v in arguments.items() if torch.is_tensor(v)}, lambda *_: P("data")
        )
        with torch.no_grad():
            logits = np.asarray(sv.interop.JittableModule(model)(**arguments).logits.jax())
    except Exception as error:
        return Outcome("raises", _first_line(error))
    if logits.shape != expected.shape:
        return Outcome("wrong", f"the logits are {logits.shape}")
    error = np.abs(logits - expected.numpy()).max() / expected.abs().max().item()
    if not error < 2e-4:
        return Outcome("wrong", f"off by {error:.1e} of the largest logit")
    kinds = Counter(each.kind for each in sv.trace(model, **arguments).collectives)
    return Outcome("matches", ", ".join(f"{n} {kind}" for kind, n in sorted(kinds.items())))


def generation(model_type):
    """How a prepared model generates from a left-padded batch, with a window that it outgrows."""
    model, arguments, _ = tiny_model(model_type)
    arguments.pop("use_cache", None)
    arguments |= {key: arguments[key].flip(1) for key in arguments.keys() & {"attention_mask"}}

    def logits():
        options = {"do_sample": False, "num_beams": 1, "eos_token_id": None, "pad_token_id": 0}
        counts = []
        with compilations() as compiled:
            found = model.generate(
                **arguments,
                **options,
                max_new_tokens=4,
                logits_processor=[lambda _, scores: counts.append(len(compiled)) or scores],
                output_logits=True,
                return_dict_in_generate=True,
            )
        has_cache = any(key not in ("sequences", "logits") for key in found)
        steady = "fixed cache" if has_cache else "no cache"
        how = steady if counts[-1] == counts[-2] else "compiles each token"
        return torch.stack([each.cpu() for each in found.logits]), how

    try:
        expected, _ = logits()
    except Exception:
        return "not on the CPU"
    try:
        sv.Mesh(MESH, sv.ParallelSharder(fsdp="data", tensor="model")).prepare(model)
        found, how = logits()
    except Exception as error:
        return f"raises {_first_line(error)}"
    error = (found - expected).abs().max() / expected.abs().max()
    return how if error < 2e-4 else "wrong"
