"""Makes `save_pretrained` atomic: however it ends, the folder loads as wholly old or wholly new.

A rename replaces only one name, and exchanging the whole folder fails for a mount point and strands
a process that works in it. So each name first becomes a symlink to `.saving-current/<name>`, while
`.saving-current` points at hard links to the old files. One rename points it at the new files, and
the symlinks are then replaced by the files that they stand for.
"""

import contextlib
import copy
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from jax.sharding import Mesh

from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._sharding.torch_conversion import to_host
from shardviz._torch.compat import transformers_hooks
from shardviz._torch.prepare import processes
from shardviz._torch.prepare.placer import Placer

_PREFIX = ".saving-"
_OLD, _NEW, _CURRENT, _LINK = (_PREFIX + name for name in ("old", "new", "current", "link"))
_MAX_COMPARED_BYTES = 2**24


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives an empty directory for the new files, which are dropped unless they are committed."""
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        _clean_up(folder)  # after a save that was killed
        try:
            (folder / _NEW).mkdir()
            yield folder / _NEW
        finally:
            _clean_up(folder)


def files_in(directory: Path) -> set[Path]:
    return {path.relative_to(directory) for path in directory.rglob("*") if not path.is_dir()}


def commit(
    folder: Path, stale: Collection[Path], entry_points: Collection[Path], last: Path | None
) -> None:
    """Moves the staged files into the folder.

    Args:
        stale: The files to delete in the same step.
        entry_points: The files, old or new, without which a reader finds nothing to load.
        last: A new file whose name must not appear before all the others are in place.
    """
    new = {name for name in files_in(folder / _NEW) if _differs(folder, name)}
    for name in new:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError), open(folder / _NEW / name, "rb") as file:
            os.fsync(file.fileno())  # or a power cut could keep the rename and lose the data
    if len(new) == 1 and not stale:
        (name,) = new
        os.replace(folder / _NEW / name, folder / name)
        return
    (folder / _OLD).mkdir()
    try:
        os.symlink(_OLD, folder / _CURRENT, target_is_directory=True)
    except OSError:
        _commit_without_symlinks(folder, stale, entry_points)
        return
    for name in sorted({*new, *stale}):
        if name == last:
            continue
        path = folder / name
        _keep(path, folder / _OLD / name)
        target = os.path.relpath(folder.resolve() / _CURRENT / name, path.parent.resolve())
        os.symlink(target, folder / _LINK)
        os.replace(folder / _LINK, path)
    os.symlink(_NEW, folder / _LINK, target_is_directory=True)
    os.replace(folder / _LINK, folder / _CURRENT)
    if last is not None:
        os.replace(folder / _NEW / last, folder / last)


def _differs(folder: Path, name: Path) -> bool:
    """A large file is taken to, since reading it would be slow."""
    old, new = folder / name, folder / _NEW / name
    if not old.is_file() or new.stat().st_size > _MAX_COMPARED_BYTES:
        return True
    return old.read_bytes() != new.read_bytes()


def _keep(path: Path, backup: Path) -> None:
    backup.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink():  # as in the hub's cache
        os.symlink(path.resolve(), backup)
    elif path.exists():
        try:
            os.link(path, backup)
        except OSError:  # a mounted bucket has no hard links
            shutil.copy2(path, backup)


def _commit_without_symlinks(
    folder: Path, stale: Collection[Path], entry_points: Collection[Path]
) -> None:
    """A kill can leave a folder that doesn't load, but never one that loads as a mix."""

    def move_in() -> None:
        new = files_in(folder / _NEW)
        replaced = {*stale, *new.intersection(entry_points)}
        for name in sorted(replaced, key=lambda name: name not in entry_points):
            (folder / name).unlink(missing_ok=True)
        for name in sorted(new, key=lambda name: name in entry_points):
            os.replace(folder / _NEW / name, folder / name)

    try:
        move_in()
    except BaseException:
        move_in()  # the old files are partly gone, so the only way out is forward
        raise


def _clean_up(folder: Path) -> None:
    """Turns the symlinks back into files. No step of it changes what a reader finds."""
    for name in files_in(folder / _OLD) | files_in(folder / _NEW):
        path, current = folder / name, folder / _CURRENT / name
        if not (path.is_symlink() and _CURRENT in path.readlink().parts):
            continue
        if os.path.lexists(current):
            os.replace(current, path)
        else:
            path.unlink()
    for path in list(folder.glob(f"{_PREFIX}*")):
        if path.is_symlink():
            path.unlink()
        elif path.is_dir():
            shutil.rmtree(path)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Makes two saves to one folder take turns. The lock ends with its process."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems can't lock a directory
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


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
                scratch = stack.enter_context(staged(folder))
                if (folder / _MODEL_CARD).is_file():  # PEFT adds to the one that it finds
                    shutil.copyfile(folder / _MODEL_CARD, scratch / _MODEL_CARD)
            else:
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if mesh.is_multi_process:
            stack.enter_context(transformers_hooks.files_written_by(partial(_write_once, mesh)))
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
    new = files_in(scratch)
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
    commit(folder, stale, entry_points, last=_ADAPTER_CONFIG if is_first_adapter else None)


def _checkpoint_of(name: Path) -> Path | None:
    """What a checkpoint's shards, index and single file have in common, such as `model.fp16`."""
    if found := _INDEX.fullmatch(name.name):
        return name.with_name(found["stem"] + (found["variant"] or ""))
    found = _WEIGHTS.fullmatch(name.name)
    return name.with_name(found["stem"]) if found else None


def _is_entry_point(name: Path) -> bool:
    weights = _WEIGHTS.fullmatch(name.name)
    return not weights["shard"] if weights else bool(_INDEX.fullmatch(name.name))
