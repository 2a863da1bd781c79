"""Runs code around the import of another library's module, above all to let torchax import.

torchax 0.0.13 names aten ops and overloads that torch has removed. While one of its modules runs,
and only for look-ups made by torchax itself, a missing one gives a placeholder that no dispatch
ever matches. Nothing here imports torch, and torch is left as it was.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from shardviz._compat import patches
from shardviz._compat.patches import LastingPatch, ScopedPatch

Hook = Callable[[ModuleType], AbstractContextManager[None]]

_hooks: dict[str, Hook] = {}


class _Loader(SourceFileLoader):
    hook: Hook

    def exec_module(self, module: ModuleType) -> None:
        with self.hook(module):
            super().exec_module(module)


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        hook = _hooks.get(name) or _hooks.get(name.partition(".")[0])
        if hook is None:
            return None
        for finder in sys.meta_path:
            spec = None if isinstance(finder, _Finder) else finder.find_spec(name, path, target)
            if spec is not None:
                if type(spec.loader) is SourceFileLoader:
                    spec.loader = _Loader(name, spec.loader.path)
                    spec.loader.hook = hook
                return spec
        return None


def install(name: str, hook: Hook) -> None:
    """The module of this name, or each module of this top-level package, runs inside the hook."""
    _hooks[name] = hook
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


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

    with patches.applied(ScopedPatch.REMOVED_OPS, owner, "__getattr__", look_up):
        yield


def _stop_posing_as_an_accelerator() -> None:
    """torch would send it pinned memory, streams and files to read, none of which it can take."""
    if (device_module := sys.modules.get("torchax.device_module")) is not None:
        patches.apply(LastingPatch.BACKEND_AVAILABILITY, device_module, "is_available", _never)


def _never() -> bool:
    return False


@contextlib.contextmanager
def _importing(module: ModuleType) -> Iterator[None]:
    from torch._ops import OpOverloadPacket, _OpNamespace

    from shardviz._torch.compat import torchax_device

    with contextlib.ExitStack() as stack:
        if module.__name__ == "torchax" and torchax_device.would_displace_a_gpu():
            stack.enter_context(torchax_device.left_unnamed())
        stack.enter_context(_tolerate_removals(OpOverloadPacket))
        stack.enter_context(_tolerate_removals(_OpNamespace))
        yield
    _stop_posing_as_an_accelerator()


def install_for_torchax() -> None:
    _stop_posing_as_an_accelerator()  # in case it came first
    install("torchax", _importing)
