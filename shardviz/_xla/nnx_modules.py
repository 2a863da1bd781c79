"""Marks the operations of NNX modules with their names."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax

from shardviz._compat import flax_internals, patches
from shardviz._compat.patches import ScopedPatch
from shardviz._core.types import Tree
from shardviz._inspect.read.leaves import Modules, leaves
from shardviz._xla.hlo.origin import SCOPE

_MARK = "_shardviz_mark"


@dataclass(frozen=True)
class _Mark:
    """A static attribute, so that it lasts through NNX's transforms, which rebuild the modules.

    Each trace has its own, so that a jitted function which has run before is traced again.
    """

    number: int
    trace: object = field(default_factory=object)


class ModuleNames:
    def __init__(self) -> None:
        self._marks: dict[str, _Mark] = {}

    @property
    def names(self) -> list[str]:
        return list(self._marks)

    @contextlib.contextmanager
    def marking(self, arguments: Tree) -> Iterator[None]:
        """It changes the modules among the arguments, which must be copies made for tracing."""
        roots = [
            value
            for value in jax.tree.leaves(arguments, flax_internals.is_nnx_object)
            if flax_internals.is_nnx_module(value)
        ]
        # Two models of one class, as with a moving average, must stay alike as pytrees.
        are_mixed = len(set(map(type, roots))) > 1
        marked = []
        for root in roots:
            modules: Modules = {}
            leaves({type(root).__name__: root} if are_mixed else root, modules)
            for name, module in modules.items():
                if callable(module) and flax_internals.is_nnx_module(module):
                    mark = self._marks.setdefault(name, _Mark(len(self._marks)))
                    setattr(module, _MARK, mark)
                    marked.append(module)
        with contextlib.ExitStack() as undo:
            for cls in {type(module) for module in marked}:
                call = _scoped(cls.__call__)
                undo.enter_context(patches.applied(ScopedPatch.NNX_CALLS, cls, "__call__", call))
            yield


def _scoped(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def scoped(module: object, /, *args: Any, **kwargs: Any) -> Any:
        mark = vars(module).get(_MARK)
        with jax.named_scope(f"{SCOPE}{mark.number}") if mark else contextlib.nullcontext():
            return call(module, *args, **kwargs)

    return scoped
