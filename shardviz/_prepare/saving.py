"""Makes `save_pretrained` atomic: however it ends, the folder loads as wholly old or wholly new."""

import contextlib
import copy
import re
import shutil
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
from shardviz._prepare import processes, staging
from shardviz._prepare.placement import Placer

_WEIGHTS = re.compile(r"(?P<stem>.+?)(?P<shard>-\d{5}-of-\d{5})?\.(safetensors|bin)")
_INDEX = re.compile(r"(?P<stem>.+)\.safetensors\.index(?P<variant>\..+)?\.json")
_MODEL_CARD, _ADAPTER_CONFIG = Path("README.md"), Path("adapter_config.json")


@torch.no_grad()  # a view that needs a gradient is a copy, and would hide a tie
def save(
    placement: Placer,
    original: Callable[..., Any],
    /,
    save_directory: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    folder, mesh = Path(save_directory), placement.mesh
    if folder.is_file():
        return original(save_directory, *args, **kwargs)  # which says what is wrong
    if mesh.is_multi_process and "is_main_process" in kwargs:
        kwargs["is_main_process"] = True  # or the others would skip the gathers
    if kwargs.get("push_to_hub"):
        # The upload is part of the call, so save once without it, in case it fails.
        local = kwargs | {"push_to_hub": False, "state_dict": copy.copy(kwargs.get("state_dict"))}
        _save(mesh, folder, lambda path: original(path, *args, **local))
        kwargs = {"repo_id": folder.name} | kwargs | {"push_to_hub": processes.is_first(mesh)}
    return _save(mesh, folder, lambda path: original(path, *args, **kwargs))


def _save(mesh: Mesh, folder: Path, write: Callable[[str], Any]) -> Any:
    is_first = processes.is_first(mesh)
    # The outer block keeps the other processes waiting until the first has cleaned up.
    with processes.failing_together(mesh, "save"), contextlib.ExitStack() as stack:
        with processes.failing_together(mesh, "save"):
            if is_first:
                scratch = stack.enter_context(staging.staged(folder))
                if (folder / _MODEL_CARD).is_file():  # PEFT adds to the one that it finds
                    shutil.copyfile(folder / _MODEL_CARD, scratch / _MODEL_CARD)
            else:
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if mesh.is_multi_process:
            stack.enter_context(transformers_saving.files_written_by(partial(_write_once, mesh)))
        result = write(str(scratch))
        if is_first:
            _commit(scratch, folder)
    return result


def _write_once(
    mesh: Mesh, write: Callable[..., None], tensors: dict[str, Any], *args: Any, **kwargs: Any
) -> None:
    """All processes gather a file's tensors, and the first writes it."""
    on_host = {name: to_host(t.jax()) if is_on_jax(t) else t for name, t in tensors.items()}
    with processes.failing_together(mesh, "save"):
        if processes.is_first(mesh):
            write(on_host, *args, **kwargs)


def _commit(scratch: Path, folder: Path) -> None:
    new = staging.files_in(scratch)
    checkpoints = {checkpoint for name in new if (checkpoint := _checkpoint_of(name))}
    # Files of the same checkpoint, sharded in another way. A loader might prefer them.
    stale = {
        name
        for checkpoint in checkpoints
        for path in (folder / checkpoint.parent).glob("*.safetensors*")
        if _checkpoint_of(name := path.relative_to(folder)) == checkpoint and name not in new
    }
    entry_points = set(filter(_is_entry_point, new | stale))
    # transformers 5.15 loads an adapter as soon as its config is listed, even as a dangling link.
    is_first_adapter = _ADAPTER_CONFIG in new and not (folder / _ADAPTER_CONFIG).exists()
    staging.commit(folder, stale, entry_points, last=_ADAPTER_CONFIG if is_first_adapter else None)


def _checkpoint_of(name: Path) -> Path | None:
    """What a checkpoint's shards, index and single file have in common, such as `model.fp16`."""
    if found := _INDEX.fullmatch(name.name):
        return name.with_name(found["stem"] + (found["variant"] or ""))
    found = _WEIGHTS.fullmatch(name.name)
    return name.with_name(found["stem"]) if found else None


def _is_entry_point(name: Path) -> bool:
    weights = _WEIGHTS.fullmatch(name.name)
    return not weights["shard"] if weights else bool(_INDEX.fullmatch(name.name))
