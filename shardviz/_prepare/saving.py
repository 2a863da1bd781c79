"""Makes `save_pretrained` leave the old checkpoint as it was until the new one is whole."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from jax.sharding import Mesh

from shardviz._compat import transformers_saving
from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._place.torch_tensors import to_host
from shardviz._prepare import processes
from shardviz._prepare.placement import Placer

_WEIGHTS = re.compile(r"(.+?)(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


@torch.no_grad()  # a view that needs a gradient is a copy, and would hide a tie
def save(
    placement: Placer, theirs: Callable[..., Any], /, save_directory: Any, *args: Any, **kwargs: Any
) -> Any:
    folder, mesh = Path(save_directory), placement.mesh
    if mesh.is_multi_process and "is_main_process" in kwargs:
        kwargs["is_main_process"] = True  # or the others would skip the gathers
    if kwargs.get("push_to_hub") or folder.is_file():  # the folder's name is then the repository's
        return theirs(save_directory, *args, **kwargs)
    is_first = processes.is_first(mesh)
    with contextlib.ExitStack() as stack:
        with processes.failing_together(mesh, "save"):
            within = folder if is_first else Path(tempfile.gettempdir())
            within.mkdir(parents=True, exist_ok=True)
            scratch = stack.enter_context(tempfile.TemporaryDirectory("", ".saving-", within))
        if mesh.is_multi_process:
            stack.enter_context(transformers_saving.files_written_by(partial(_write_once, mesh)))
        with processes.failing_together(mesh, "save"):
            result = theirs(scratch, *args, **kwargs)
            if is_first:
                _move_in(Path(scratch), folder)
    return result


def _write_once(
    mesh: Mesh, write: Callable[..., None], tensors: dict[str, Any], *args: Any, **kwargs: Any
) -> None:
    """All processes gather a file's tensors, and the first writes it."""
    on_host = {name: to_host(t.jax()) if is_on_jax(t) else t for name, t in tensors.items()}
    with processes.failing_together(mesh, "save"):
        if processes.is_first(mesh):
            write(on_host, *args, **kwargs)


def _move_in(scratch: Path, folder: Path) -> None:
    new = {path.relative_to(scratch) for path in scratch.rglob("*") if path.is_file()}
    for name in sorted(new, key=lambda name: name.suffix == ".json"):  # an index after its files
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(scratch / name, folder / name)
    stems = {found[1] for name in new if (found := _WEIGHTS.fullmatch(str(name)))}
    for path in list(folder.iterdir()):
        found = _WEIGHTS.fullmatch(path.name)
        if found and found[1] in stems and Path(path.name) not in new:
            path.unlink()  # of a checkpoint that was split in another way
