"""Finds what the user's code calls an object."""

import contextlib
import dis
import inspect
import keyword
import re
import sys
from collections import ChainMap, deque
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from shardviz._core.snapshot import Variable
from shardviz._core.words import quoted
from shardviz._inspect.compat import frames
from shardviz._models.members import is_module, is_tensor, is_torch_module

_HISTORY = re.compile(r"_{1,3}|_\d+|_i+\d*|_[iod]h|In|Out|__\w+__|exit|quit")
_OPAQUE = (str, bytes, int, float, type(None), type, ModuleType, FrameType)
_MAX_STEPS = 3_000
_MAX_ITEMS = 200


class Reference(NamedTuple):
    """A way from a variable to an object, such as `state["params"]`."""

    variable: str
    steps: tuple[tuple[bool, Any], ...] = ()
    """Each step says whether it takes an attribute or an item, and which."""
    is_assignable: bool = True

    @property
    def code(self) -> str:
        return self.variable + "".join(
            f".{key}" if is_attribute else f"[{quoted(key) if isinstance(key, str) else key}]"
            for is_attribute, key in self.steps
        )

    def follow(self, variables: Mapping[str, Any]) -> Any:
        """None if the way is no longer there."""
        with contextlib.suppress(LookupError, AttributeError, TypeError):
            value = variables[self.variable]
            for is_attribute, key in self.steps:
                value = getattr(value, key) if is_attribute else value[key]
            return value
        return None


def user_frame() -> FrameType | None:
    """The innermost frame that isn't shardviz's own."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in (
        "shardviz",
        "contextlib",
        "functools",
    ):
        frame = frame.f_back
    return frame


def variables_of(frame: FrameType | None, local: bool = True) -> dict[str, Any]:
    """What code in this frame can name, the locals first, and without a notebook's history."""
    if frame is None:
        return {}
    own = frames.local_variables(frame) if local else {}
    visible = own | {
        name: value for name, value in list(frame.f_globals.items()) if name not in own
    }
    return {
        name: v for name, v in visible.items() if _is_name(name) and not _HISTORY.fullmatch(name)
    }


def notebook_shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def notebook_namespace() -> dict[str, Any]:
    return getattr(notebook_shell(), "user_ns", {})


def history() -> list[Any]:
    """The values that a notebook keeps of its cells."""
    hidden = getattr(notebook_shell(), "user_ns_hidden", {})
    return [value for name, value in hidden.items() if _HISTORY.fullmatch(name)]


def own_underscores(frame: FrameType | None) -> dict[str, Any]:
    """`_` and `__`, where the user's code or Python's own prompt has set them."""
    if frame is None:
        return {}
    kept = set(map(id, history()))
    scope = ChainMap(frames.local_variables(frame), frame.f_globals, frame.f_builtins)
    return {n: scope[n] for n in ("_", "__") if n in scope and id(scope[n]) not in kept}


def names_in_current_call(frame: FrameType) -> set[str]:
    """Those loaded since the line began: not a block's, even where that follows on the line."""
    so_far = (i for i in dis.get_instructions(frame.f_code) if i.offset <= frame.f_lasti)
    on_line = (i for i in so_far if i.positions and (i.positions.lineno or 0) >= frame.f_lineno)
    loaded = (i.argval for i in on_line if "LOAD" in i.opname)
    return {
        n for each in loaded for n in (each if type(each) is tuple else [each]) if type(n) is str
    }


def parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ()
    return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)


def parts_of(reference: Reference, value: Any) -> Iterator[tuple[Reference, Any]]:
    """What a container, a module or a plain object holds. It runs no code of theirs."""
    cls = type(value)
    if is_namespace(value):
        return
    if issubclass(cls, _OPAQUE) or (inspect.isroutine(value) and not is_module(value)):
        return
    steps: Any
    if issubclass(cls, dict):
        steps = ((False, key, item) for key, item in dict.items(value) if type(key) in (str, int))
    elif issubclass(cls, list | tuple | deque):
        steps = ((False, position, item) for position, item in enumerate(value))
    elif is_torch_module(value):
        listed = hasattr(cls, "__getitem__") and hasattr(cls, "__len__")
        steps = (
            (False, int(key), child) if listed and key.isdecimal() else (True, key, child)
            for key, child in value.named_children()
        )
    else:
        attributes = {} if is_tensor(value) or _is_machinery(cls) else _attributes(value)
        steps = ((True, key, item) for key, item in attributes.items())
    is_mutable = not issubclass(cls, tuple) and not getattr(
        getattr(cls, "__dataclass_params__", None), "frozen", False
    )
    for is_attribute, key, item in list(islice(steps, _MAX_ITEMS)):
        if not is_attribute or _is_name(key):
            yield (
                Reference(reference.variable, (*reference.steps, (is_attribute, key)), is_mutable),
                item,
            )


def is_namespace(value: object) -> bool:
    """Whether it is like `globals()`, which would give every variable a second name."""
    return type(value) is dict and "__builtins__" in value


def is_ipythons(cls: type) -> bool:
    return not _packages(cls).isdisjoint(("IPython", "ipykernel"))


def _is_machinery(cls: type) -> bool:
    return is_ipythons(cls) or "shardviz" in _packages(cls)


def _packages(cls: type) -> set[str]:
    return {str(base.__module__).partition(".")[0] for base in cls.__mro__}


def _attributes(value: object) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def references(obj: object, variables: Mapping[str, Any]) -> list[Reference]:
    """The shortest ways to an object. The search is brief, so it can miss one that lies deep."""
    level = [(Reference(name), value) for name, value in variables.items()]
    seen: set[int] = set()
    steps = 0
    while level:
        if found := [reference for reference, value in level if value is obj]:
            return found
        below: list[tuple[Reference, Any]] = []
        for reference, value in level:
            if id(value) not in seen and steps + len(below) < _MAX_STEPS:
                seen.add(id(value))
                below += parts_of(reference, value)
        level, steps = below, steps + len(below)
    return []


def variables_for(obj: object) -> tuple[Variable, ...]:
    """What a fix is to call the object, or each item of a literal that was made just to show them.

    Only the top-level variables of a notebook or script count, since that is where a fix is pasted.
    """
    variables = variables_of(user_frame(), local=False)

    def variable(prefix: str, value: object) -> Variable | None:
        found = sorted(references(value, variables), key=lambda r: r.variable != "model")
        usable = (r for r in found if r.is_assignable or is_module(value))
        return next((Variable(prefix, r.code, is_assignable=r.is_assignable) for r in usable), None)

    if whole := variable("", obj):
        return (whole,)
    if type(obj) is tuple or type(obj) is list:
        obj = {str(position): item for position, item in enumerate(obj[:9])}
    if type(obj) is dict and 0 < len(obj) <= 8 and all(type(key) is str and key for key in obj):
        parts = [variable(key, value) for key, value in obj.items()]
        return tuple(filter(None, parts)) if all(parts) else ()
    return ()


class _Followed(NamedTuple):
    ways: list[Reference]
    identity: int
    kept: Any
    """The object itself, only if there is no way to it, so that deleting a variable frees it."""

    def latest(self, variables: Mapping[str, Any]) -> Any:
        found = [way.follow(variables) for way in self.ways] or [self.kept]
        changed = [new for new in found if id(new) != self.identity]
        return next((new for new in changed or found if new is not None), None)


class Rebinding:
    """Follows the caller's variable for an object, as `params = step(params)` gives it another."""

    def __init__(self, obj: Any) -> None:
        self._frame = user_frame()
        variables = variables_of(self._frame)
        # Other names for the object may be given new values for reasons of their own.
        in_call = names_in_current_call(self._frame) if self._frame else set()
        named = {name: value for name, value in variables.items() if name in in_call}

        def followed(value: object) -> _Followed:
            ways = references(value, named) or references(value, variables)
            return _Followed(ways, id(value), None if ways else value)

        self._whole, self._kind = followed(obj), type(obj)
        self._parts: dict[Any, _Followed] = {}
        if not self._whole.ways and type(obj) in (dict, list, tuple) and len(obj) <= _MAX_ITEMS:
            items = obj.items() if type(obj) is dict else enumerate(obj)  # made for this call alone
            self._parts = {key: followed(item) for key, item in items}
        if self._parts:
            self._whole = self._whole._replace(kept=None)
        self.is_found = all(each.ways for each in self._parts.values() or [self._whole])

    def latest(self) -> Any:
        """None for a variable that has been deleted."""
        variables = variables_of(self._frame)
        if not self._parts:
            return self._whole.latest(variables)
        parts = {key: each.latest(variables) for key, each in self._parts.items()}
        return parts if self._kind is dict else self._kind(parts.values())
