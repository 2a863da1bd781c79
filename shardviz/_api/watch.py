"""Draws what a block of code did to a layout."""

import contextlib
from types import TracebackType
from typing import Any, Self

from shardviz._api.diff import Diff, diff, side
from shardviz._api.layout import ON_THE_DEVICES
from shardviz._api.show import show
from shardviz._inspect.read.leaves import leaves
from shardviz._inspect.read.variables import Rebinding
from shardviz._models.members import is_module

_CANT_FOLLOW = (
    "No variable was found that holds this object, so one that replaces it is not seen. Compare "
    "with sv.diff(before, after)."
)


class watch:
    """Draws what a block of code did to a model's layout. Afterwards, `diff` holds the result.

    If the block gives the model's variable a new value, that is what is compared. If it deletes the
    variable, the tensors count as removed. With no model, it watches all that is on the devices.

    Example:
        with sv.watch(params) as w:
            params = step(params)
    """

    __module__ = "shardviz"
    diff: Diff

    def __init__(self, obj: Any = ON_THE_DEVICES) -> None:
        self._obj = obj

    def __enter__(self) -> Self:
        if hasattr(self, "_before"):
            raise RuntimeError("A watch is for one block. Call sv.watch again for the next.")
        self._before = side(self._obj)
        self._rebinding = None if self._obj is ON_THE_DEVICES else Rebinding(self._obj)
        self._is_followed = not self._rebinding or self._rebinding.is_found or is_module(self._obj)
        self._obj = None  # it keeps no array alive
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        rebinding, self._rebinding = self._rebinding, None
        obj = rebinding.latest() if rebinding else ON_THE_DEVICES
        # The block's own error matters more than a model that it left unreadable.
        with contextlib.suppress(ValueError) if error else contextlib.nullcontext():
            is_gone = rebinding and not leaves(obj, optimizers=True)
            self.diff = diff(self._before, {} if is_gone else obj)
            self.diff._caveat = "" if self._is_followed else _CANT_FOLLOW
            show(self.diff)
