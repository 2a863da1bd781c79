"""What is to be done with a model."""

from dataclasses import dataclass, fields
from typing import Any

from shardviz._core.parsing import checked_count
from shardviz._core.types import dtype_name

REMAT = ("none", "dots", "full")


def checked_remat(remat: object) -> str:
    if (name := str(remat).strip().lower()) not in REMAT or not isinstance(remat, str):
        raise ValueError(f"remat is one of {', '.join(map(repr, REMAT))}, not {remat!r:.40}.")
    return name


def _keep_count(job: object, name: str, may_be_open: bool = False) -> None:
    value = getattr(job, name)
    if not (value is None and may_be_open):
        object.__setattr__(job, name, checked_count(value, name))


def _call(job: Any) -> str:
    given = ((field.name, getattr(job, field.name)) for field in fields(job))
    listed = ", ".join(f"{name}={value!r}" for name, value in given if value is not None)
    return f"{type(job).__name__}({listed})".replace("'", '"')


@dataclass(frozen=True, repr=False)
class Training:
    """A training job, for `plan`, `search` and `explore`. What is None is left to shardviz.

    Args:
        batch: All the sequences of one optimizer step, on all devices.
        sequence: The tokens in each. A model of images needs none.
        remat: "none", "dots" or "full", as for `Mesh.prepare`.
        microbatches: In how many parts the batch goes through the model.

    Example:
        sv.plan("llama-3.1-8b", "data=16", chip="v5p", job=sv.Training(batch=64, sequence=8192))
    """

    __module__ = "shardviz"
    __repr__ = _call

    batch: int
    sequence: int | None = None
    remat: str | None = None
    microbatches: int | None = None

    def __post_init__(self) -> None:
        _keep_count(self, "batch")
        _keep_count(self, "sequence", may_be_open=True)
        _keep_count(self, "microbatches", may_be_open=True)
        if self.remat is not None:
            object.__setattr__(self, "remat", checked_remat(self.remat))

    @property
    def length(self) -> int | None:
        return self.sequence


@dataclass(frozen=True, repr=False)
class Serving:
    """A serving job, for `plan`, `search` and `explore`.

    Args:
        batch: The sequences that are generated at once, on all devices.
        context: The tokens of each, prompt and answer together.
        cache_dtype: That of the keys and values, such as "int8". By default, the activations'.

    Example:
        sv.plan("llama-3.1-70b", "model=8", chip="h100", job=sv.Serving(batch=32, context=8192))
    """

    __module__ = "shardviz"
    __repr__ = _call

    batch: int
    context: int | None = None
    cache_dtype: Any = None

    def __post_init__(self) -> None:
        _keep_count(self, "batch")
        _keep_count(self, "context", may_be_open=True)
        if self.cache_dtype is not None:
            object.__setattr__(self, "cache_dtype", dtype_name(self.cache_dtype))

    @property
    def length(self) -> int | None:
        return self.context


Job = Training | Serving


def checked_job(job: object) -> Job:
    if not isinstance(job, Job):
        raise TypeError(f"A job is sv.Training(...) or sv.Serving(...), not {job!r:.60}.")
    return job
