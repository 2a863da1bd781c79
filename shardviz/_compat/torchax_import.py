"""Lets torchax 0.0.13 import on torch 2.13 and later, and keeps it from breaking CPU torch.

Its tables name aten ops and overloads that torch has removed. While one of its modules runs, and
only for look-ups made by torchax itself, a missing one gives a placeholder that no dispatch ever
matches. Nothing here imports torch, and torch is left as it was.
"""

import contextlib
import importlib.machinery
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any


class _Removed:
    """Stands for an op or an overload, and for the overloads of such an op."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, name: str) -> "_Removed":
        if name.startswith("__"):
            raise AttributeError(name)
        return _Removed(f"{self.__name__}.{name}")


def _is_torchax(module_name: str) -> bool:
    return module_name.partition(".")[0] == "torchax"


@contextlib.contextmanager
def _tolerate_removals(owner: Any) -> Iterator[None]:
    original = owner.__getattr__
    if original.__module__ == __name__:  # one torchax module is importing another
        yield
        return

    def look_up(table: Any, name: str) -> Any:
        try:
            return original(table, name)
        except AttributeError:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if name.startswith("__") or not _is_torchax(caller):
                raise
            return _Removed(name)

    owner.__getattr__ = look_up
    try:
        yield
    finally:
        owner.__getattr__ = original


def _stop_posing_as_an_accelerator() -> None:
    """torch would send it pinned memory, streams and files to read, none of which it can take."""
    if (device_module := sys.modules.get("torchax.device_module")) is not None:
        vars(device_module)["is_available"] = _never


def _never() -> bool:
    return False


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        from torch._ops import OpOverloadPacket, _OpNamespace

        with _tolerate_removals(OpOverloadPacket), _tolerate_removals(_OpNamespace):
            super().exec_module(module)
        _stop_posing_as_an_accelerator()


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not _is_torchax(name):
            return None
        for finder in sys.meta_path:
            spec = None if isinstance(finder, _Finder) else finder.find_spec(name, path, target)
            if spec is not None:
                if type(spec.loader) is importlib.machinery.SourceFileLoader:
                    spec.loader = _Loader(name, spec.loader.path)
                return spec
        return None


def install() -> None:
    _stop_posing_as_an_accelerator()  # in case it came first
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
