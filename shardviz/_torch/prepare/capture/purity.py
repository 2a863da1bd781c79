"""What is known of Python's values and libraries: which hide state, and whose code to observe."""

import enum
import re
import sys
import sysconfig
import types
from collections import OrderedDict, defaultdict, deque
from functools import cache
from pathlib import PurePath
from typing import Any

import jax
import numpy as np
import torch


class Impure(BaseException):
    """A call does something that a compiled program would not do again.

    It is no Exception, so that the model's own `except Exception` lets it through.
    """

    def __init__(self, reason: str, place: str = "") -> None:
        super().__init__(reason, place)
        self.reason, self.place = reason, place


class Author(enum.Enum):
    TRUSTED = "computes only from its arguments, and so isn't observed"
    LIBRARY = "is observed, but its own logs, locks and caches don't count"
    INSTALLED = "counts as the user's if the user's code reaches it, and else as a library"
    USER = "is observed, and must read nothing that can't be guarded"


_TRUSTED = ("shardviz", "torch", "torchax", "jax", "jaxlib", "numpy", "torch.nn.modules.module")
_LIBRARIES = (
    *("transformers", "peft", "accelerate", "diffusers", "timm", "torchvision", "einops"),
    "kernels",
    *("torch.nn.modules", "torch.nn.utils", "torch.optim", "torch.ao", "torch.distributions"),
)
_AUTHORS = dict.fromkeys(_TRUSTED, Author.TRUSTED) | dict.fromkeys(_LIBRARIES, Author.LIBRARY)
_PURE_STDLIB = {
    *("abc", "argparse", "bisect", "builtins", "cmath", "collections", "contextlib", "copy"),
    *("dataclasses", "enum", "fractions", "functools", "heapq", "inspect", "itertools", "math"),
    *("numbers", "operator", "re", "statistics", "string", "types", "typing", "warnings"),
}
_RANDOM = re.compile(r"_?random$|secrets$|numpy\.random|torch\.random|torch\._C\.Generator$")
_WITH_EFFECTS = re.compile(
    r"builtins\.(print|input|open|breakpoint|eval|exec|globals|__import__|id)$"
    r"|numpy\.(.*\.)?(load|save|fromfile|genfromtxt|memmap)"
    r"|torch\.(serialization|hub|profiler|utils\.(data|tensorboard)|use_deterministic|set_)"
    r"|torch\.is_inference_mode"
)
_READS_ANY_ATTRIBUTE = re.compile(r"(copy|dataclasses|inspect)\.|operator\.(attrg|methodc)")
_IMMUTABLE = (
    *(types.NoneType, types.EllipsisType, types.NotImplementedType, bool, int, float, complex),
    *(str, bytes, range, re.Pattern, PurePath, enum.Enum, np.number, np.bool_, np.dtype),
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format, torch.finfo),
)
_CODE = (
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType),
    *(types.MemberDescriptorType, types.GenericAlias, types.UnionType, np.ufunc, jax.Array),
)
CONTAINERS = (dict, OrderedDict, defaultdict, list, tuple, set, frozenset, deque)
_IMMUTABLE_TYPE = 1 << 8
"""A flag of the classes that are written in C."""


@cache
def author_of(module: str | None) -> Author:
    parts = str(module).split(".")
    for length in range(len(parts), 0, -1):
        if author := _AUTHORS.get(".".join(parts[:length])):
            return author
    if _is_stdlib(parts[0]):
        return Author.TRUSTED
    file = getattr(sys.modules.get(parts[0]), "__file__", None) or ""
    is_installed = "-packages" in file and module != "__main__"
    return Author.INSTALLED if is_installed else Author.USER


def _is_stdlib(package: str) -> bool:
    """Whether it is of the standard library, and no file of the user's has taken its name."""
    home = sysconfig.get_path("stdlib")
    file = getattr(sys.modules.get(package), "__file__", None) or home
    return package in sys.stdlib_module_names - {"__main__"} and file.startswith(home)


def home_of(value: Any) -> str:
    """The module that defines a function, a class or an object's class."""
    if type(value) is types.FunctionType:
        return str(value.__globals__.get("__name__"))  # a wrapper has another's __module__
    if issubclass(type(value), types.ModuleType):
        return value.__name__
    is_named = issubclass(type(value), type | types.BuiltinFunctionType)
    return str((value if is_named else type(value)).__module__)


def name_of(value: Any) -> str:
    if issubclass(type(value), types.ModuleType):
        return value.__name__
    is_named = issubclass(type(value), type | types.BuiltinFunctionType | types.FunctionType)
    return f"{home_of(value)}.{(value if is_named else type(value)).__name__}"


def is_random(value: object) -> bool:
    return bool(_RANDOM.match(home_of(value)) or _RANDOM.match(name_of(value)))


def is_pure(value: object) -> bool:
    """Whether a function, class or module that isn't observed depends on nothing else."""
    package = home_of(value).partition(".")[0]
    if _is_stdlib(package) and package.lstrip("_") not in _PURE_STDLIB:
        return False
    return not (_WITH_EFFECTS.match(name_of(value)) or is_random(value))


def reads_any_attribute(value: object) -> bool:
    return bool(_READS_ANY_ATTRIBUTE.match(name_of(value)))


def is_immutable(value: object) -> bool:
    return issubclass(type(value), _IMMUTABLE)  # isinstance would ask a proxy, and run its code


def is_constant(value: object) -> bool:
    """Whether nothing can be read from it that may change."""
    if is_immutable(value) or type(value) is object or issubclass(type(value), _CODE):
        return True
    home = home_of(type(value))
    return home in ("typing", "torch._ops") or home.partition(".")[0] in ("jax", "jaxlib")


@cache
def native_base(kind: type) -> Any:
    """The class, written in C, that decides what an instance holds besides its attributes."""
    for cls in kind.__mro__:
        if cls.__flags__ & _IMMUTABLE_TYPE or type(vars(cls).get("__new__")) is type(len):
            return cls
    return object


def are_same(old: Any, new: Any) -> bool:
    """Whether code that only reads them can't tell them apart."""
    kind = type(old)
    if old is new or kind is not type(new):
        return old is new
    if kind is dict:
        return are_same(list(old.items()), list(new.items()))
    if kind in (list, tuple):
        return len(old) == len(new) and all(map(are_same, old, new))
    return (is_immutable(old) or kind is types.MethodType) and bool(old == new)
