"""Finds where in a checkpoint each of a model's tensors is stored, and reads slices of it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from safetensors import safe_open

from shardviz._core import words
from shardviz._core.placement import META
from shardviz._core.types import PACKED_BITS, Shape, is_float
from shardviz._inspect.read.objects import Found
from shardviz._models.checkpoints import Checkpoint, Entry
from shardviz._models.compat import transformers_facts, transformers_loading
from shardviz._models.compat.transformers_loading import Destination
from shardviz._sharding.arrays import Array
from shardviz._sharding.torch_conversion import array_of

_COMPARED_AT_ONCE = 2**22  # elements


@dataclass(frozen=True)
class Stored:
    """A tensor in a file. With `stacked`, it is one row of a stack of experts."""

    key: str
    entry: Entry
    stacked: bool = False

    @property
    def dtype(self) -> str:
        return self.entry.dtype

    @property
    def shape(self) -> Shape:
        return ((1,) if self.stacked else ()) + self.entry.shape

    def read(self, index: tuple[slice, ...]) -> Array:
        # Opened for each slice, so that mapped pages don't pile up in this process.
        with safe_open(self.entry.file, "pt") as file:
            if not self.entry.shape:
                return array_of(file.get_tensor(self.key))
            part = array_of(file.get_slice(self.key)[index[self.stacked :]])
        return part[None] if self.stacked else part


@dataclass(frozen=True)
class Joined:
    """Stored tensors laid end to end along one dimension."""

    parts: list["Source"]
    dim: int

    @property
    def dtype(self) -> str:
        return self.parts[0].dtype

    @property
    def shape(self) -> Shape:
        shapes = [part.shape for part in self.parts]
        if len({shape[: self.dim] + shape[self.dim + 1 :] for shape in shapes}) > 1:
            return ()
        return tuple(
            sum(s) if d == self.dim else s[0] for d, s in enumerate(zip(*shapes, strict=True))
        )

    def read(self, index: tuple[slice, ...]) -> Array:
        start, stop, _ = index[self.dim].indices(self.shape[self.dim])
        pieces = []
        for part in self.parts:
            size = part.shape[self.dim]
            if start < size and stop > 0:
                own = slice(max(start, 0), min(stop, size))
                pieces.append(part.read((*index[: self.dim], own, *index[self.dim + 1 :])))
            start, stop = start - size, stop - size
        return np.concatenate(pieces, self.dim)


@dataclass(frozen=True)
class Scaled:
    """An FP8 weight, times the scale of each of its blocks."""

    weight: Stored
    scales: Stored
    block: Shape
    """The size of a block in each of the weight's dimensions."""
    dtype = "float32"

    @property
    def shape(self) -> Shape:
        return self.weight.shape

    def read(self, index: tuple[slice, ...]) -> Array:
        dims = list(zip(index, self.shape, self.block, strict=True))
        blocks = np.ix_(*(np.arange(*part.indices(size)) // step for part, size, step in dims))
        scales = self.scales.read((slice(None),) * len(self.scales.shape))
        scales = scales.astype("float32").reshape([-(-size // step) for _, size, step in dims])
        return self.weight.read(index).astype("float32") * scales[blocks]


Source = Stored | Joined | Scaled


def are_equal(a: Source, b: Source) -> bool:
    if a.shape != b.shape:
        return False
    if not a.shape:
        return bool(a.read(()) == b.read(()))
    rows, rest = a.shape[0], (slice(None),) * (len(a.shape) - 1)
    step = max(1, _COMPARED_AT_ONCE // max(1, math.prod(a.shape[1:])))
    indexes = ((slice(start, min(rows, start + step)), *rest) for start in range(0, rows, step))
    return all(np.array_equal(a.read(index), b.read(index)) for index in indexes)


_SCALES = "_scale_inv"
# Once the weights are dequantised, the activations aren't quantised either.
_WITHOUT_EFFECT = ("activation_scale", "input_scale", "num_batches_tracked")


def stored_tensors(
    model: Any, checkpoint: Checkpoint, block: list[int] | None
) -> dict[str, Source]:
    """What the checkpoint holds, under the model's names. `block` is that of FP8's scales."""
    entries, state = checkpoint.entries, model.state_dict()
    scales = {k for k in entries if k.endswith(_SCALES) and k.removesuffix(_SCALES) in entries}
    scales -= state.keys()  # a model of the user's own may apply them itself
    keys = sorted(
        entries.keys() - scales, key=lambda k: ([int(n) for n in re.findall(r"\d+", k)], k)
    )
    destinations = {key: Destination(key) for key in keys}
    if transformers_facts.is_model(model):
        destinations = transformers_loading.destinations(model, keys)
    parts: dict[str, dict[int, list[Source]]] = defaultdict(lambda: defaultdict(list))
    for key, to in destinations.items():
        source: Source = Stored(key, entries[key], to.stacked)
        if key + _SCALES in scales:
            source = _scaled(Stored(key, entries[key], to.stacked), checkpoint, block)
        parts[to.name][to.part].append(source)
    join_dims = {to.name: to.join_dim for to in destinations.values()}

    def joined(pieces: list[Source], dim: int) -> Source:
        return pieces[0] if len(pieces) == 1 else Joined(pieces, dim)

    return {
        name: joined([joined(stacks[part], 0) for part in sorted(stacks)], join_dims[name])
        for name, stacks in parts.items()
    }


def _scaled(weight: Stored, checkpoint: Checkpoint, block: list[int] | None) -> Scaled:
    scales = Stored(weight.key + _SCALES, checkpoint.entries[weight.key + _SCALES])
    shape = weight.shape
    counts = (1,) * (len(shape) - len(scales.shape)) + scales.shape
    # Without a config to say so, only blocks that divide the weight can be told from the shapes.
    sizes = [size // max(1, count) for size, count in zip(shape, counts, strict=False)]
    if block and math.prod(counts) > 1:
        sizes[-len(block) :] = block
    is_fp8 = weight.dtype.startswith("float8") and is_float(scales.dtype)
    if not is_fp8 or counts != tuple(
        -(-n // max(1, step)) for n, step in zip(shape, sizes, strict=False)
    ):
        raise ValueError(
            f"{weight.key} is {words.shape(weight.entry.shape)} {weight.dtype}, and its scales are "
            f"{words.shape(scales.shape)} {scales.dtype}, which is not FP8 in blocks of "
            f"{words.shape(block or sizes)}. Check weight_block_size in config.json."
        )
    return Scaled(weight, scales, tuple(sizes))


def untie_what_differs(model: Any, stored: Mapping[str, Source]) -> None:
    """A config may say that two weights are tied, though the file has different values for them."""
    names_of = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in stored:
            names_of[parameter].append(name)
    for parameter, names in names_of.items():
        ties = getattr(model, "all_tied_weights_keys", {})
        first, *others = sorted(names, key=lambda name: name in ties)
        for name in (name for name in others if not are_equal(stored[name], stored[first])):
            if name not in ties:
                raise ValueError(
                    f"The model ties {name} to {first}, but the checkpoint has different values "
                    "for them. Build the model without that tie."
                )
            owner, _, key = name.rpartition(".")
            own = torch.nn.Parameter(torch.empty_like(parameter), parameter.requires_grad)
            setattr(model.get_submodule(owner), key, own)
            del ties[name]


def compute_the_unstored(model: Any, stored: Mapping[str, Source]) -> list[str]:
    """Fills what a transformers model works out for itself, and returns the names."""
    saved = model.state_dict(keep_vars=True)
    buffers = [name for name, _ in model.named_buffers() if name not in saved]
    covered = {id(tensor) for name, tensor in saved.items() if name in stored}
    missing = [name for name, tensor in saved.items() if id(tensor) not in covered]
    tables = [name for name in missing if transformers_loading.may_be_missing(model, name)]
    transformers_loading.compute(model, buffers + tables, seed=0)
    if not tables:
        return buffers
    first = model.state_dict()
    transformers_loading.compute(model, tables, seed=1)  # one that is drawn at random is missing
    return buffers + [name for name in tables if first[name].equal(model.state_dict()[name])]


def sources_for(
    model: Any, found: list[Found], stored: Mapping[str, Source], computed: list[str], where: str
) -> list[Source | None]:
    """Each tensor's place in the checkpoint, or None if the model computed it itself."""
    sources, problems, saved = [], [], model.state_dict().keys() - computed
    for tensor in found:
        layout = tensor.layout
        source = next((stored[name] for name in layout.names if name in stored), None)
        if source is None and (layout.placement == META or layout.name in saved):
            problems.append(f"{layout.name}: missing")
        elif source is not None and source.shape != layout.shape:
            problems.append(
                f"{layout.name}: stored as {words.shape(source.shape)}, "
                f"but the model needs {words.shape(layout.shape)}"
            )
        elif source is not None and source.dtype in PACKED_BITS:
            problems.append(f"{layout.name}: stored as {source.dtype}, which torch can't unpack")
        sources.append(source)
    problems += _left_over(model, stored, {name for t in found for name in t.layout.names})
    if problems:
        heading = f"{where} doesn't fit the model. Check its config.json, or pass model_class."
        raise ValueError("\n  ".join([heading, *problems]))
    return sources


def _left_over(model: Any, stored: Mapping[str, Source], used: set[str]) -> Iterator[str]:
    """A bias or a scale belongs to its layer's result, unlike a whole head that isn't wanted."""
    layers = {
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(getattr(module, "weight", None), torch.nn.Parameter)
    }
    for name, source in stored.items():
        owner, _, key = name.rpartition(".")
        if name in used or owner not in layers or key in _WITHOUT_EFFECT:
            continue
        is_ignored = transformers_facts.is_model(model) and transformers_loading.is_ignored(
            model, name
        )
        is_zero = key == "bias" and not source.read((slice(None),) * len(source.shape)).any()
        if not (is_ignored or is_zero):
            yield f"{name}: stored, but its layer has no place for it"
