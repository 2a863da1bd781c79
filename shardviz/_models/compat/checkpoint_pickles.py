"""Reads the pickle in a torch.distributed.checkpoint folder, without importing or running anything.

Each name in it stands for an inert class that only remembers what it was given.
"""

import io
import pickle
import re
from typing import Any, NamedTuple

Index = tuple[int, ...]
_FILE_OF_RANK = re.compile(r"__([0-9]{1,9})_[0-9]+\.distcp")


class Chunk(NamedTuple):
    start: Index
    shape: Index
    rank: int | None
    """The one that wrote it."""


class StoredTensor(NamedTuple):
    shape: Index
    dtype: str
    chunks: list[Chunk]


class _Inert:
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, *_: object) -> None: ...

    def append(self, _: object) -> None: ...


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Inert,), {})


def stored_values(data: bytes) -> dict[str, StoredTensor | None]:
    """None for what is no tensor. Raises ValueError for anything but a checkpoint's metadata."""
    try:
        metadata = _Reader(io.BytesIO(data)).load().state
        ranks = {}
        for index, stored in (metadata.get("storage_data") or {}).items():
            found = _FILE_OF_RANK.fullmatch(stored.state.get("relative_path", ""))
            if found and index.state.get("offset") is not None:
                ranks[index.state["fqn"], _sizes(index.state["offset"])] = int(found[1])
        return {
            str(name): _tensor(name, entry.state, ranks) if _is_tensor(entry) else None
            for name, entry in metadata["state_dict_metadata"].items()
        }
    except Exception as error:  # a damaged pickle may raise anything
        raise ValueError(f"{type(error).__name__}: {error!s:.100}") from None


def _is_tensor(entry: object) -> bool:
    return type(entry).__name__ == "TensorStorageMetadata"


def _sizes(size: Any) -> Index:
    sizes = tuple(size.arguments[0] if isinstance(size, _Inert) else size)
    if not all(type(each) is int and 0 <= each < 2**48 for each in sizes):
        raise ValueError(f"{sizes!r:.40} is no shape")
    return sizes


def _tensor(name: str, entry: dict[str, Any], ranks: dict[Any, int]) -> StoredTensor:
    spans = ((_sizes(c.state["offsets"]), _sizes(c.state["sizes"])) for c in entry["chunks"])
    chunks = [Chunk(start, shape, ranks.get((name, start))) for start, shape in spans]
    properties = entry["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    return StoredTensor(_sizes(entry["size"]), dtype.__name__, chunks)
