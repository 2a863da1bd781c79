"""Notices what a model draws or counts on the host, which its program won't do again."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from shardviz._compat.torch_modes import plain_torch
from shardviz._prepare.surroundings import Surroundings
from shardviz._records import words
from shardviz._records.errors import warn


def _states() -> dict[str, object]:
    with plain_torch():
        own = torch.get_rng_state().numpy().tobytes()
    _, keys, *position = np.random.get_state()
    return {"random": random.getstate(), "numpy.random": (bytes(keys), position), "torch": own}  # type: ignore[arg-type]


def _never_drops_layers(model: torch.nn.Module) -> bool:
    """transformers draws a number for each layer, even where the chance to drop it is 0."""
    owners = (owner for m in model.modules() for owner in (m, vars(m).get("config")))
    return {getattr(owner, "layerdrop", None) for owner in owners} - {None} == {0}


@contextlib.contextmanager
def noticed(model: torch.nn.Module, around: Surroundings) -> Iterator[None]:
    before, numbers = _states(), around.numbers()
    yield
    pairs = zip(numbers, around.numbers(), strict=True)
    if counted := sorted({old[0] for old, new in pairs if old[1] is not None and old != new}):
        warn(
            f"{type(model).__name__} changes {words.some(counted)} in Python. That happens once, "
            "while it is compiled, so a counter stands still. Keep such a number in a buffer, or "
            "change it outside the model."
        )
    used = [name for name, state in _states().items() if state != before[name]]
    if used and not (used == ["torch"] and _never_drops_layers(model)):
        warn(
            f"{type(model).__name__} draws from {' and '.join(used)} on the host. That happens "
            "once, while it is compiled, and every call then has the same numbers. Draw them with "
            "torch and device=x.device, or outside the model."
        )
