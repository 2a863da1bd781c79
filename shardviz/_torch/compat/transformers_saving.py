"""Where `save_pretrained` writes a file of weights, for which it offers no hook."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from shardviz._compat import patches
from shardviz._compat.patches import ScopedPatch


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
