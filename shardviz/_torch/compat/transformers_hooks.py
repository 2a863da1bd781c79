"""Reaches what transformers keeps to itself: layers' outputs, saved files and kinds of mask.

transformers builds a mask from functions of positions, which only their closures describe.
"""

import contextlib
import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from shardviz._compat import patches
from shardviz._compat.patches import ScopedPatch
from shardviz._compat.torchax_tensors import is_on_jax


def collected() -> list[list[Any]]:
    module = sys.modules.get("transformers.utils.output_capturing")
    collector = module and module._active_collector.get()
    return [each for each in (collector or {}).values() if isinstance(each, list)]


@contextlib.contextmanager
def files_written_by(write: Callable[..., None]) -> Iterator[None]:
    """In this thread, `write` gets transformers' own function and then its arguments."""
    module: Any = sys.modules.get("transformers.modeling_utils")
    if module is None:
        yield
        return
    original, thread = module.safe_save_file, threading.current_thread()

    def save_file(*args: Any, **kwargs: Any) -> None:
        if threading.current_thread() is thread:
            return write(original, *args, **kwargs)
        return original(*args, **kwargs)

    with patches.applied(ScopedPatch.SAVE_FILE, module, "safe_save_file", save_file):
        yield


class Pattern(NamedTuple):
    """Which keys each query sees."""

    causal: bool = False
    window: int | None = None
    """How many of the latest keys, counting the query's own."""
    offset: Any = 0
    """The position of the first query."""
    is_key: jax.Array | None = None
    """For each example and key, whether it is no padding."""
    segments: jax.Array | None = None
    """For each example and position, the number of its packed sequence."""


_patterns: dict[int, Pattern] = {}


def pattern_of(mask: jax.Array) -> Pattern | None:
    return _patterns.get(id(mask))


def mask_makers() -> dict[str, Any] | None:
    """The table in which every model looks up how to make its mask, if there is one yet."""
    module = sys.modules.get("transformers.masking_utils")
    return module.ALL_MASK_ATTENTION_FUNCTIONS._global_mapping if module else None


def describing(make: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make)
    def make_and_describe(*args: Any, **kwargs: Any) -> Any:
        mask = make(*args, **kwargs)
        if is_on_jax(mask) and not args and (pattern := _pattern(kwargs, mask.shape[-1])):
            _patterns[id(mask.jax())] = pattern
            weakref.finalize(mask.jax(), _patterns.pop, id(mask.jax()), None)
        return mask

    return make_and_describe


def _pattern(options: dict[str, Any], keys: int) -> Pattern | None:
    offset, padding = options.get("q_offset"), options.get("attention_mask")
    if offset is None or type(options.get("kv_offset")) is not int or options["kv_offset"]:
        return None
    if padding is not None and not (is_on_jax(padding) and padding.shape[-1] <= keys):
        return None
    pattern = Pattern(offset=offset.jax() if is_on_jax(offset) else int(offset))
    if padding is not None:
        missing = (0, keys - padding.shape[-1])
        pattern = pattern._replace(is_key=jax.numpy.pad(padding.jax() != 0, ((0, 0), missing)))
    pending = [options.get("mask_function")]
    while pending:
        function = pending.pop()
        if getattr(function, "__module__", "") != "transformers.masking_utils":
            return None
        values = list(inspect.getclosurevars(function).nonlocals.values())  # type: ignore[arg-type]
        match function.__qualname__.partition(".")[0]:  # type: ignore[union-attr]
            case "and_masks":
                pending += values[0]
            case "causal_mask_function":
                pattern = pattern._replace(causal=True)
            case "sliding_window_overlay" if pattern.window is None:
                pattern = pattern._replace(window=values[0])
            case "packed_sequence_mask_function" if is_on_jax(values[0]):
                pattern = pattern._replace(segments=values[0].jax())
            case "remap_positions_for_packed_sequence" if pattern.segments is not None:
                pending += filter(callable, values)  # within a sequence, positions count up by one
            case "bidirectional_mask_function":
                pass
            case _:
                return None
    return pattern if pattern.causal or pattern.window is None else None
