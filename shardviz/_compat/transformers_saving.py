"""Where `save_pretrained` writes a file of weights, for which it offers no hook."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def files_written_by(write: Callable[..., None]) -> Iterator[None]:
    """In this thread, `write` gets transformers' own function and then its arguments."""
    module: Any = sys.modules.get("transformers.modeling_utils")
    if module is None:
        yield
        return
    theirs, thread = module.safe_save_file, threading.current_thread()

    def save_file(*args: Any, **kwargs: Any) -> None:
        if threading.current_thread() is thread:
            return write(theirs, *args, **kwargs)
        return theirs(*args, **kwargs)

    module.safe_save_file = save_file
    try:
        yield
    finally:
        module.safe_save_file = theirs
