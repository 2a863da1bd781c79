"""Makes `save_pretrained` leave the old checkpoint as it was until the new one is whole."""

import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import torch
from jax.experimental import multihost_utils

_WEIGHTS = re.compile(r"(.+?)(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


@torch.no_grad()  # a view that needs a gradient is a copy, and would hide a tie
def save(theirs: Callable[..., Any], /, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    folder = Path(save_directory)
    if kwargs.get("push_to_hub") or folder.is_file():  # the folder's name is then the repository's
        return theirs(save_directory, *args, **kwargs)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
        result = theirs(scratch, *args, **kwargs)
        if jax.process_index() == 0:
            _move_in(Path(scratch), folder)
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("save_pretrained")
    return result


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
