"""The pieces that findings and their fixes are made of."""

import fnmatch
import glob
import json
from collections.abc import Callable, Iterable, Mapping, Sequence

from shardviz._analysis.folding import Fold, fold, folded_names
from shardviz._records import words
from shardviz._records.finding import Finding, Severity
from shardviz._records.placement import Spec, spec_code
from shardviz._records.tensor import TensorLayout

RESHARD = "model = mesh.shard_model(model)"
FIRST_SHARD = "model = sv.Mesh.fsdp_mesh().shard_model(model)"
_TINY_VECTOR_BYTES = 2**16
_TINY_BYTES = 2**8


def is_tiny(tensor: TensorLayout) -> bool:
    """A norm, a bias or a counter, which costs nothing wherever it lies."""
    nbytes = tensor.nbytes
    if nbytes <= _TINY_BYTES or nbytes > _TINY_VECTOR_BYTES:
        return nbytes <= _TINY_BYTES
    return sum(size > 1 for size in tensor.shape) <= 1


def severity_of(tensors: Iterable[TensorLayout]) -> Severity:
    return "note" if all(map(is_tiny, tensors)) else "warning"


def total(tensors: Iterable[TensorLayout]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def subject(tensors: Sequence[object], one: str, many: str, noun: str = "tensor") -> str:
    """Such as "1 tensor sits" or "60 tensors sit"."""
    return f"{words.count(len(tensors), noun)} {one if len(tensors) == 1 else many}"


def finding(
    code: str,
    severity: Severity,
    tensors: Sequence[TensorLayout],
    nbytes: int,
    message: str,
    fix: str,
) -> Finding:
    """A finding whose message ends with its tensors, folded, the largest group first."""
    groups = sorted(folded_names(tensors), key=lambda group: -total(group.items))
    listed = f" See {words.some([group.label for group in groups], 2)}." if groups else ""
    names = tuple(t.name for t in sorted(tensors, key=lambda tensor: -tensor.nbytes))
    return Finding(code, severity, names, nbytes, message + listed, fix)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else repr(text)


def call(function: str, **arguments: str | None) -> str:
    given = (f"{key}={quoted(value)}" for key, value in arguments.items() if value is not None)
    return f"{function}({', '.join(given)})"


def reshard_with(sharder: str) -> str:
    return f"model = mesh.shard_model(model, {sharder})"


def respec(
    tensors: Sequence[TensorLayout],
    spec_of: Callable[[TensorLayout], Spec],
    everything: Mapping[str, TensorLayout],
) -> str:
    """Code that gives these tensors new specs, and leaves the others theirs."""
    rules = {
        pattern: spec_of(group.items[0])
        for section in fold(tensors, spec_of)
        for group in section.folds
        for pattern in _globs(group, everything)
    }
    body = ", ".join(f"{quoted(pattern)}: {spec_code(spec)}" for pattern, spec in rules.items())
    return reshard_with(f"sv.RuleSharder({{{body}}}, default=None)")


def _globs(group: Fold[TensorLayout], everything: Mapping[str, TensorLayout]) -> list[str]:
    """Globs with * for the layers, if that takes in no other tensor; or else each name."""

    def starred(name: str) -> str:
        parts = zip(name.split("."), group.template, strict=True)
        return ".".join(glob.escape(word) if isinstance(t, str) else "*" for word, t in parts)

    globs = list(dict.fromkeys(starred(tensor.name) for tensor in group.items))
    if sum(len(fnmatch.filter(everything, g)) for g in globs) == len(group.items) > len(globs):
        return globs
    return [glob.escape(tensor.name) for tensor in group.items]
