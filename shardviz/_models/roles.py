"""Recognises the part that each weight plays: attention, MLP, embedding, expert or adapter."""

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache, lru_cache

from shardviz._core.tensor import Follower, Heads
from shardviz._core.types import Shape
from shardviz._models.facts import ModelFacts

_PARTS = {
    "query": "q q_proj query wq q_lin to_q q_attn query_proj q_b_proj wq_b",
    "key": "k k_proj key wk k_lin to_k key_proj v v_proj value wv v_lin to_v value_proj "
    "kv_b_proj wkv_b",
    "fused": "c_attn qkv qkv_proj Wqkv wqkv to_qkv in_proj in_proj_qkv query_key_value kv_proj",
    "up": "gate_proj up_proj gate_up_proj w1 w3 wi wi_0 wi_1 fc1 c_fc linear1 lin1 fc_in "
    "dense_h_to_4h",
    "down": "down_proj w2 wo fc2 c_proj linear2 lin2 fc_out dense_4h_to_h",
    "whole": "q_a_proj wq_a kv_a_proj kv_a_proj_with_mqa wkv_a",  # into latent attention
}
_PART_OF = {word: part for part, spelled in _PARTS.items() for word in spelled.split()}
_ATTENTION_OUTPUTS = {
    *("o", "o_proj", "out", "out_proj", "out_lin", "wo", "c_proj", "proj", "dense", "to_out"),
    *("output", "output_proj"),
}
_LATENT = ("kv_b_proj", "wkv_b")
_PACKED = ("gate_up_proj", "input_linear")
_LAST = re.compile(r"down|out|contract|second", re.IGNORECASE)
_MIXER = re.compile(r"(^|\.)conv(1d)?\.(weight|kernel)$")
_MIXER_PARTS = {"x_proj": "down", "dt_proj": "up", "out_proj": "down"}
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)$")
_ADAPTER = re.compile(r"(.+)\.lora_(embedding_|)(A|B|magnitude_vector)(\.[^.]+){0,2}")
_EMBEDDING = re.compile(r"embed|^wte$|^wpe$|^shared$|_emb$|relative_attention_bias")
_NOT_VOCABULARY = re.compile(r"pos|wpe|token_type|relative", re.IGNORECASE)


@dataclass
class Role:
    """The part that one weight plays."""

    layer: str
    part: str
    """"query", "key" (or value), "fused", "out", "up", "down", "vocabulary", "table" or "whole"."""
    in_dim: int
    out_dim: int
    expert: bool = False
    heads: Heads | None = None
    query_heads: int = 0
    """The number of query heads in its attention block, or 0 if that isn't known."""
    packed: bool = False
    """Whether its output is several results end to end, which the model then slices apart."""

    @property
    def likeness(self) -> Hashable:
        """A key that is equal for the same part in any layer."""
        return tuple(vars(self).values())[1:]

    @property
    def split_dim(self) -> int | None:
        """The dimension that Megatron's layout splits."""
        if self.part in ("out", "down", "vocabulary"):
            return self.in_dim
        return None if self.part in ("table", "whole") else self.out_dim


def recognise(shapes: dict[str, Shape], facts: ModelFacts) -> dict[str, Role | Follower]:
    weights = {
        name: role
        for name, shape in shapes.items()
        if len(shape) > 1 and ".lora_" not in name and (role := _weight(name, shapes, facts))
    }
    blocks: dict[str, dict[str, Role]] = defaultdict(dict)
    for name, role in weights.items():
        blocks[_block_of(role.layer)][name] = role
    if any(role.expert for role in weights.values()):
        for role in weights.values():
            if _word(role.layer) in ("gate", "router", "shared_expert_gate") and not role.expert:
                role.part = "whole"
    mixers = {name.rpartition(".conv")[0] for name in shapes if _MIXER.search(name)}

    @cache
    def sizes() -> Counter[int]:
        others = (shape for name, shape in shapes.items() if not name.endswith("bias"))
        return Counter(size for shape in others for size in set(shape))

    for owner, block in blocks.items():
        if owner in mixers:
            _read_mixer(block)
        _read_attention(block, shapes, facts)
        if any(not role.part for role in block.values()):
            _pair_unnamed(
                block if owner in facts.layers else _in_running_order(block, shapes, sizes), shapes
            )
    _follow_plan(weights, facts)
    by_layer = {role.layer: name for name, role in weights.items()}
    followers = {
        name: follower
        for name in shapes.keys() - weights.keys()
        if (follower := _follower(name, shapes, weights, by_layer))
    }
    return {**weights, **followers}


def _word(layer: str) -> str:
    return layer.rpartition(".")[2]


def _layer_of(name: str) -> tuple[str, str, str]:
    """The module that owns a tensor, the layer that it stands for, and the tensor's own name."""
    owner, _, leaf = name.rpartition(".")
    if leaf.endswith(("_weight", "_bias")):  # nn.MultiheadAttention's in_proj_weight
        layer, _, leaf = name.rpartition("_")
        return owner, layer, leaf
    if leaf not in ("weight", "kernel", "embedding", "bias"):  # a bare matrix is its own layer
        return owner, name, ""
    return owner, _WRAPPERS.sub("", owner), leaf


def _weight(name: str, shapes: dict[str, Shape], facts: ModelFacts) -> Role | None:
    owner, layer, leaf = _layer_of(name)
    word, rank, kind = _word(layer), len(shapes[name]), facts.layers.get(owner)
    part = _PART_OF.get(word, "")
    expert = "expert" in layer.lower() and "shared" not in layer
    if leaf == "bias":
        return None
    if rank == 2 and (kind == "embedding" or leaf == "embedding" or _is_embedding(word, kind)):
        return Role(layer, "table" if _NOT_VOCABULARY.search(word) else "vocabulary", 0, 1)
    if not (part or expert or leaf == "kernel" or (rank == 2 and leaf)):
        return None
    if layer.endswith(("intermediate.dense", "output.dense")):  # BERT and its kin
        part = "up" if layer.endswith("intermediate.dense") else "down"
    transposed = leaf == "kernel" or kind == "transposed"
    if kind is None and not transposed:
        transposed = _looks_transposed(name, word, shapes) or (not leaf and word in ("wi", "wo"))
    in_dim, out_dim = (rank - 2, rank - 1) if transposed else (rank - 1, rank - 2)
    is_own_layer = layer == _WRAPPERS.sub("", owner)  # nn.MultiheadAttention's in_proj is not
    packed = is_own_layer if part == "fused" else word in _PACKED and owner not in facts.interleaved
    return Role(layer, part, in_dim, out_dim, expert, packed=packed)


def _is_embedding(word: str, kind: str | None) -> bool:
    return kind is None and word != "embed_out" and _EMBEDDING.search(word) is not None


def _looks_transposed(name: str, word: str, shapes: dict[str, Shape]) -> bool:
    """With no module to ask, GPT-2's (in, out) weights show in the layer that widens."""
    if word not in ("c_attn", "c_fc", "c_proj"):
        return False
    widening = (shapes.get(name.replace(word, other)) for other in ("c_attn", "c_fc"))
    return any(shape and shape[0] < shape[1] for shape in widening)


def _block_of(layer: str) -> str:
    """The attention or MLP block. BERT spreads one over `self` and `output`."""
    return layer.rpartition(".")[0].removesuffix(".self").removesuffix(".output")


def _read_mixer(block: dict[str, Role]) -> None:
    """A state-space layer, such as Mamba's, has an `in_proj` too, but no queries and keys."""
    if any(_word(role.layer).startswith("in_proj") for role in block.values()):
        for role in block.values():
            word = _word(role.layer)
            role.part = "up" if word.startswith("in_proj") else _MIXER_PARTS.get(word, role.part)
            role.packed = word == "in_proj" or word.startswith("in_proj_qkv")


def _read_attention(block: dict[str, Role], shapes: dict[str, Shape], facts: ModelFacts) -> None:
    query = next((name for name, r in block.items() if r.part in ("query", "fused")), None)
    if query is None:
        return
    for role in block.values():
        if _word(role.layer) in _ATTENTION_OUTPUTS:
            role.part = "out"
    members = {n: r for n, r in block.items() if r.part in ("query", "key", "fused", "out")}
    if query.endswith("query.kernel") and len(shapes[query]) > 2:
        _read_flax_attention(members, shapes, shapes[query][-2])
        return
    first = block[query]
    owner = first.layer.rpartition(".")[0]
    size = facts.head_sizes.get(owner, facts.head_sizes.get("", 0))
    width = shapes[query][first.out_dim] // (3 if first.part == "fused" else 1)
    if owner not in facts.head_sizes and owner in facts.head_counts:
        size = width // facts.head_counts[owner]
    if not size:
        return
    widths = {n: shapes[n][r.in_dim if r.part == "out" else r.out_dim] for n, r in members.items()}
    query_heads = next((widths[n] for n, r in members.items() if r.part == "out"), width) // size
    # In latent attention every layer has all the heads, each at a size of its own.
    is_latent = any(_word(role.layer) in _LATENT for role in members.values())
    if is_latent:
        query_heads = facts.head_counts.get(owner, facts.head_counts.get("", query_heads))
    for name, role in members.items():
        count, rest = divmod(widths[name], size)
        if is_latent and query_heads:
            count, rest = query_heads, widths[name] % query_heads
        if _word(role.layer) == "query_key_value" and count == 3 * query_heads:
            # GPT-NeoX keeps each head's three together.
            role.part, role.packed, count = "query", False, query_heads
        if count and not rest:
            dim = role.in_dim if role.part == "out" else role.out_dim
            role.heads, role.query_heads = Heads(dim, count, role.part == "fused"), query_heads


def _read_flax_attention(
    members: dict[str, Role], shapes: dict[str, Shape], query_heads: int
) -> None:
    """Flax gives heads a dimension of their own, followed by one within a head."""
    for name, role in members.items():
        rank, role.query_heads = len(shapes[name]), query_heads
        if role.part == "out":
            role.in_dim, role.out_dim, role.heads = rank - 3, rank - 1, Heads(rank - 2, 1)
        else:
            role.in_dim, role.out_dim, role.heads = rank - 3, rank - 2, Heads(rank - 1, 1)


def _in_running_order(
    block: dict[str, Role], shapes: dict[str, Shape], sizes: Callable[[], Counter[int]]
) -> dict[str, Role]:
    """JAX sorts a tree by name, which loses the order in which its layers were made."""
    if list(block) != sorted(block) or len(block) < 2:
        return block
    if len({re.sub(r"\d+", "", name) for name in block}) == 1:
        numbers = {name: list(map(int, re.findall(r"\d+", name))) for name in block}
        return {name: block[name] for name in sorted(block, key=numbers.__getitem__)}
    ends = {name: (shapes[name][r.in_dim], shapes[name][r.out_dim]) for name, r in block.items()}
    outputs = {out for _, out in ends.values()}
    # It starts from a size that no layer makes, or else from the model's width: the size that the
    # most tensors have, or of two that are as common the smaller.
    size = min((n for n, _ in ends.values()), key=lambda n: (n in outputs, -sizes()[n], n))
    rest = sorted(block, key=lambda name: bool(_LAST.search(_word(block[name].layer))))
    ordered: list[str] = []
    while rest:
        first = next((name for name in rest if ends[name][0] == size), rest[0])
        size = ends[first][1]
        beside = [n for n in rest if n == first or ends[n] == ends[first] != (size, size)]
        ordered, rest = ordered + beside, [name for name in rest if name not in beside]
    return {name: block[name] for name in ordered}


def _pair_unnamed(block: dict[str, Role], shapes: dict[str, Shape]) -> None:
    """Two layers in a row, the first feeding the second, are an MLP whatever they are called."""
    waiting: tuple[Role, int] | None = None
    for name, role in block.items():
        if role.part not in ("", "up"):
            waiting = None
        elif waiting and not role.part and waiting[1] == shapes[name][role.in_dim]:
            waiting[0].part, role.part, waiting = "up", "down", None
        else:
            waiting = role, shapes[name][role.out_dim]


def _follow_plan(weights: dict[str, Role], facts: ModelFacts) -> None:
    """transformers' tp_plan overrules what the names suggest."""
    if not facts.tp_plan:
        return
    pattern, styles = _plan_pattern(tuple(facts.tp_plan)), list(facts.tp_plan.values())
    for role in weights.values():
        match = pattern.match(role.layer)
        style = styles[int(match.lastgroup[1:])] if match and match.lastgroup else ""
        if role.part in ("vocabulary", "table"):
            continue
        if "colwise" in style and role.split_dim != role.out_dim:
            role.part = "up"
        elif "rowwise" in style and role.split_dim != role.in_dim:
            role.part = "down"
        elif style.startswith("replicate"):
            role.part = "whole"


@lru_cache(maxsize=16)
def _plan_pattern(globs: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(f"(?P<n{i}>{fnmatch.translate(g)})" for i, g in enumerate(globs)))


def _follower(
    name: str, shapes: dict[str, Shape], weights: dict[str, Role], bases: dict[str, str]
) -> Follower | None:
    adapter = _ADAPTER.fullmatch(name) if ".lora_" in name else None
    _, layer, leaf = _layer_of(name)
    base = bases.get(adapter[1] if adapter else layer)
    if base is None or not (adapter or leaf == "bias") or not shapes[name]:
        return None
    role, shape = weights[base], shapes[name]
    if adapter and adapter[3] == "A":
        dims = {len(shape) - 1: role.in_dim}
    elif adapter or len(shape) == 1:
        dims = {0: role.out_dim}
    else:  # a bias for each head, expert or scanned layer
        dims = dict(enumerate(dim for dim in range(len(shapes[base])) if dim != role.in_dim))
    fits = all(own < len(shape) and shape[own] == shapes[base][dim] for own, dim in dims.items())
    return Follower(base, tuple(map(dims.get, range(len(shape))))) if fits else None
