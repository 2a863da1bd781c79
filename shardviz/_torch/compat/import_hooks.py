"""Runs code around the import of another library's module, without importing it."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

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
