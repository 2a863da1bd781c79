"""Reads the variables of a running function without keeping their values alive."""

import inspect
import sys
from types import FrameType
from typing import Any

_HELD_BY_FRAME_ALONE = 3  # by the frame, by one name here, and by getrefcount's argument


def local_variables(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, `f_locals` leaves a copy in the frame, so that `del x` frees nothing."""
    seen = frame.f_locals
    variables = dict(seen)
    is_copy = sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(seen) <= _HELD_BY_FRAME_ALONE and frame.f_trace is None:
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            seen.pop(name, None)
    return variables
