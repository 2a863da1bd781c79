"""Replaces several files of a folder in one step, so that a kill leaves all old or all new.

A rename replaces only one name, and exchanging the whole folder fails for a mount point and strands
a process that works in it. So each name first becomes a symlink to `.saving-current/<name>`, while
`.saving-current` points at hard links to the old files. One rename points it at the new files, and
the symlinks are then replaced by the files that they stand for.
"""

import contextlib
import os
import shutil
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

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
