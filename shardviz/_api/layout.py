"""Layout, and the calls that make one."""

import difflib
import os
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from shardviz._analysis.findings import findings
from shardviz._analysis.memory import MemoryUse, memory_use
from shardviz._api.result import Result
from shardviz._records import json_format, words
from shardviz._records.finding import Finding
from shardviz._records.placement import spec_code
from shardviz._records.snapshot import Match, Snapshot
from shardviz._records.tensor import TensorLayout
from shardviz._views.layout_page import layout_page
from shardviz._views.page import Page

_SUGGEST_AMONG = 5_000


class Layout(Result, Mapping[str, TensorLayout]):
    """Maps each tensor's dotted name to where it lies. It holds no arrays.

    A tied tensor is listed and counted once, and found under any of its names.
    """

    __module__ = "shardviz"

    def __init__(self, snapshot: Snapshot, judged: bool = True) -> None:
        self._snapshot = snapshot
        self._judged = judged  # the rules for weights don't apply to activations

    def __getitem__(self, name: str) -> TensorLayout:
        names = self._snapshot.by_name
        if name not in names:
            close = difflib.get_close_matches(str(name), list(names)[:_SUGGEST_AMONG], n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It has {words.some(list(self))}."
            raise KeyError(f"This layout has no tensor {name!r}. {hint}")
        return names[name]

    def __contains__(self, name: object) -> bool:
        return name in self._snapshot.by_name

    def __iter__(self) -> Iterator[str]:
        return (tensor.name for tensor in self._snapshot.tensors)

    def __len__(self) -> int:
        return len(self._snapshot.tensors)

    @cached_property
    def _memory(self) -> MemoryUse:
        return memory_use(self._snapshot.tensors)

    @property
    def nbytes(self) -> int:
        """The size of one copy of every tensor."""
        return self._snapshot.nbytes

    @property
    def device_nbytes(self) -> dict[int | str, int]:
        """Bytes on each device, by id. Devices of a second platform have keys such as "tpu:0"."""
        main = self._snapshot.meshes[0].platform if self._snapshot.meshes else ""
        return {
            number if platform == main else f"{platform}:{number}": nbytes
            for (platform, number), nbytes in sorted(self._memory.devices.items())
        }

    @property
    def max_device_nbytes(self) -> int:
        return self._memory.fullest

    @property
    def planned(self) -> bool:
        """True if it says where tensors would lie, not where they do."""
        return any(tensor.abstract for tensor in self._snapshot.tensors)

    @cached_property
    def findings(self) -> list[Finding]:
        return findings(self._snapshot) if self._judged else []

    def records(self) -> list[dict[str, Any]]:
        return [tensor_record(tensor) for tensor in self._snapshot.tensors]

    def _page(self) -> Page:
        return layout_page(self._snapshot, self.findings)

    def _matching(self, match: Match) -> "Layout":
        part = Layout(self._snapshot.matching(match))
        # Judged as part of the whole, since what is wrong with a tensor depends on the others.
        part.findings = [f for f in self.findings if any(name in part for name in f.names)]
        return part

    def _formats(self) -> dict[str, Callable[[], str | bytes]]:
        return super()._formats() | {".json": lambda: json_format.dumps(self._snapshot)}


def tensor_record(tensor: TensorLayout) -> dict[str, Any]:
    placement, mesh = tensor.placement, tensor.placement.mesh
    return {
        "name": tensor.name,
        "shape": tensor.shape,
        "dtype": tensor.dtype,
        "kind": tensor.kind,
        "memory": placement.memory,
        "mesh": str(mesh) if mesh else "",
        "spec": spec_code(placement.spec) if mesh and mesh.named else "",
        "shard_shape": tensor.shard_shape,
        "nbytes": tensor.nbytes,
        "shard_nbytes": tensor.shard_nbytes,
        "copies": tensor.copies,
        "aliases": tensor.aliases,
        "note": tensor.note,
    }


def layout(obj: object) -> Layout:
    """A snapshot of where the tensors of a model, array or pytree lie. It reads no array data.

    Example:
        sv.layout(model)["lm_head.weight"].shard_shape
    """
    if isinstance(obj, Layout):
        return obj
    from shardviz._model.inspection import snapshot_of

    return Layout(snapshot_of(obj))


def load(path: str | os.PathLike[str]) -> Layout:
    """Reads what `Layout.save("name.json")` wrote. It needs no devices."""
    limit = json_format.MAX_FILE_BYTES
    with Path(path).expanduser().open("rb") as file:
        oversized = os.fstat(file.fileno()).st_size > limit
        data = b"" if oversized else file.read(limit + 1)
    if oversized or len(data) > limit:
        raise ValueError(f"{path} is too large for a layout: the limit is {words.size(limit)}.")
    try:
        return Layout(json_format.loads(data))
    except json_format.FormatError as error:
        raise ValueError(f"{path} {error}.") from None
