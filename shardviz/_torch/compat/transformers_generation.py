"""What `generate` is about to do, and what each model copes with although it doesn't say so.

`make architectures` holds every model type that is named here to the CPU's logits.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

CACHE_MAKER = "_prepare_cache_for_generation"
"""The method in which `generate` makes its cache."""

TAKE_A_FIXED_CACHE = frozenset(
    """aria_text bert bert-generation big_bird camembert ctrl data2vec-text doge electra ergo ernie
    falcon_h1 fuyu inkling_text inkling2_text inkling2_loop_text longcat_flash megatron-bert
    moss_transcribe_diarize plbart rembert roberta roberta-prelayernorm roc_bert xlm-roberta
    xlm-roberta-xl zamba2""".split()  # noqa: SIM905
)
NEED_NO_CACHE = frozenset(["gpt_neo", "mpt", "mvp", "openai-gpt", "trocr", "xglm"])
"""They can't take a fixed one: most read its length in Python, or count back from its end.

Nor can GIT, MiniMax, Moshi, ProphetNet and RoFormer. But without a cache they give other logits
on the CPU, some only in beam search or without `is_decoder`.
"""
IGNORE_THE_MASK = frozenset(["rwkv"])
_PLAIN_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")


class Generation(NamedTuple):
    model: Any
    settings: Any
    """`generate`'s own copy of the generation config."""
    keywords: dict[str, Any]
    """What it will pass to the model."""
    length: int
    is_plain: bool
    """Whether each step adds a token and wants nothing back but its logits."""

    @classmethod
    def of(cls, make_cache: Callable[..., Any], args: Any, kwargs: Any) -> "Generation":
        given = inspect.signature(make_cache).bind(*args, **kwargs).arguments
        settings, keywords = given["generation_config"], given["model_kwargs"]
        wants_more = settings.output_attentions or settings.output_hidden_states
        is_plain = given["generation_mode"] in _PLAIN_MODES and not wants_more
        model = make_cache.__self__  # type: ignore[attr-defined]
        return cls(model, settings, keywords, given["max_cache_length"], is_plain)

    @property
    def model_type(self) -> str:
        return _decoder(self.model).config.model_type

    @property
    def takes_a_fixed_cache(self) -> bool:
        is_declared = getattr(_decoder(self.model), "_can_compile_fullgraph", False)
        return self.model_type not in NEED_NO_CACHE and (
            is_declared or self.model_type in TAKE_A_FIXED_CACHE
        )

    @property
    def relies_on_a_cache(self) -> bool:
        """Whether one was asked for by name, or the prompt isn't among the tokens."""
        settings = self.settings
        is_asked_for = settings.cache_implementation or settings.prefill_chunk_size
        is_part = getattr(settings, "is_assistant", False)
        peft = getattr(self.model.prepare_inputs_for_generation, "__self__", None)
        is_learnt = getattr(getattr(peft, "active_peft_config", None), "is_prompt_learning", False)
        is_embedded = self.keywords.get("inputs_embeds") is not None
        return bool(is_asked_for or is_part or is_learnt or is_embedded)


def _decoder(model: Any) -> Any:
    return model.decoder if model.config.model_type.endswith("encoder-decoder") else model


@contextlib.contextmanager
def keeping_its_cache(model: Any) -> Iterator[None]:
    """Turns checkpointing off, for a call without gradients.

    GPT-2 drops its cache whenever it trains with checkpointing, as every model does in older
    versions, and then generates from the last token alone.
    """
    checkpointed = [m for m in model.modules() if vars(m).get("gradient_checkpointing") is True]
    for module in checkpointed:
        module.gradient_checkpointing = False
    try:
        yield
    finally:
        for module in checkpointed:
            module.gradient_checkpointing = True


def most_positions(model: Any) -> int | None:
    """A table of positions ends there."""
    config = model.config.get_text_config(decoder=True)
    names = ("max_position_embeddings", "max_target_positions", "max_seq_len")
    return next(filter(None, (getattr(config, name, None) for name in names)), None)
