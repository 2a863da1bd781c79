"""Lets torchax 0.0.13 import on torch 2.13 and later.

Its tables name aten overloads that torch has removed. While one of its modules runs, and only for
look-ups made by torchax itself, a missing overload gives a placeholder that no dispatch ever
matches. Nothing here imports torch, and torch is left as it was.
"""

import contextlib
import importlib.machinery
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any


class _RemovedOverload:
    def __init__(self, packet: Any, name: str) -> None:
        self.__name__ = f"{packet.__name__}.{name}"


def _is_torchax(module_name: str) -> bool:
    return module_name.partition(".")[0] == "torchax"


@contextlib.contextmanager
def _tolerate_removed_overloads() -> Iterator[None]:
    from torch._ops import OpOverloadPacket

    original = OpOverloadPacket.__getattr__
    if original.__module__ == __name__:  # one torchax module is importing another
        yield
        return

    def look_up(packet: Any, name: str) -> Any:
        try:
            return original(packet, name)
        except AttributeError:
            if name.startswith("__") or not _is_torchax(sys._getframe(1).f_globals["__name__"]):
                raise
            return _RemovedOverload(packet, name)

    OpOverloadPacket.__getattr__ = look_up  # type: ignore[method-assign]
    try:
        yield
    finally:
        OpOverloadPacket.__getattr__ = original  # type: ignore[method-assign]


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with _tolerate_removed_overloads():
            super().exec_module(module)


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
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
