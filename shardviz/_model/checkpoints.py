"""Finds safetensors checkpoints and reads their headers, never their data."""

import json
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from shardviz._records import words
from shardviz._records.dtypes import ITEMSIZES, dtype_name

_MAX_HEADER_BYTES = 100 * 2**20
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class Entry(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str
    end: int
    """Where its data ends in the file."""


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    entries: dict[str, Entry]

    def require_whole(self) -> None:
        sizes = {file: file.stat().st_size for file in {e.file for e in self.entries.values()}}
        for file, size in sizes.items():
            cut = [name for name, e in self.entries.items() if e.file == file and e.end > size]
            if cut:
                raise ValueError(
                    f"{file} is truncated: it ends at {size:,} bytes, before the end of "
                    f"{words.some(cut)}. Download or copy it again."
                )


def is_hub_name(source: Any) -> bool:
    looks_local = os.path.exists(source) or str(source).endswith((".json", ".safetensors"))
    return isinstance(source, str) and not looks_local and bool(_HUB_NAME.fullmatch(source))


def from_hub(name: str, file: str, revision: str | None = None) -> Path | None:
    """The file, downloaded or cached, or None if the repository has none of that name."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError, errors.HfHubHTTPError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{name!r} is not a file or folder, and its {file} can't be had from the Hugging Face "
            f"hub: {reason}"
        ) from None


def open_checkpoint(source: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    path = _download(str(source), revision) if is_hub_name(source) else Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}.")
    if path.is_dir():
        path = _main_file(path)
    if path.suffix != ".json":
        return Checkpoint(str(source), path.parent, read_header(path))
    entries: dict[str, Entry] = {}
    for file in _indexed_files(path):
        if not (path.parent / file).is_file():
            raise FileNotFoundError(f"{path} lists {file}, which is missing. Download it again.")
        entries |= read_header(path.parent / file)
    return Checkpoint(str(source), path.parent, entries)


def _download(name: str, revision: str | None) -> Path:
    for optional in ("config.json", "generation_config.json"):
        from_hub(name, optional, revision)
    main = from_hub(name, _SINGLE, revision) or from_hub(name, _INDEX, revision)
    if main is None:
        raise FileNotFoundError(f"{name} has no {_SINGLE} or {_INDEX} on the hub.")
    for file in _indexed_files(main) if main.suffix == ".json" else ():
        from_hub(name, file, revision)
    return main


def _main_file(folder: Path) -> Path:
    for pattern in (_SINGLE, _INDEX, "*.safetensors.index.json", "*.safetensors"):
        candidates = sorted(folder.glob(pattern))
        if len(candidates) == 1:
            return candidates[0]
        if candidates:
            names = words.some([path.name for path in candidates])
            raise ValueError(f"{folder} has several checkpoints ({names}). Pass one of them.")
    raise FileNotFoundError(f"{folder} has no safetensors file or index.")


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, in any of the encodings that editors save."""
    if path.stat().st_size > _MAX_HEADER_BYTES:
        raise ValueError(f"{path} is too large for a config or an index.")
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or is not JSON: {error}.") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path} should hold a JSON object, not a {type(document).__name__}.")
    return document


def _indexed_files(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index} is not a safetensors index: it has no weight_map.")
    files = sorted(set(map(str, weight_map.values())))
    for file in files:
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise ValueError(f"{index} lists {file!r}, which lies outside its folder.")
    return files


def read_header(path: Path) -> dict[str, Entry]:
    # The safetensors library refuses a file that lacks data, without saying which tensor's.
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        text = file.read(length) if length <= _MAX_HEADER_BYTES else b""
    try:
        header = json.loads(text)
        header.pop("__metadata__", None)
        return {name: _entry(path, 8 + length, info) for name, info in header.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a safetensors file: its header can't be read "
            f"({error}). Download it again."
        ) from None


def _entry(path: Path, data_start: int, info: dict[str, Any]) -> Entry:
    shape, dtype, (start, stop) = (
        tuple(info["shape"]),
        dtype_name(info["dtype"]),
        info["data_offsets"],
    )
    whole_numbers = all(type(size) is int and size >= 0 for size in shape)
    if not whole_numbers or stop - start != math.prod(shape) * ITEMSIZES[dtype]:
        raise ValueError(f"the shape {shape} doesn't fit its {stop - start} bytes")
    return Entry(path, shape, dtype, data_start + stop)
