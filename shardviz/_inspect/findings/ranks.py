"""Findings that only a model with DTensors can have."""

import re
from collections.abc import Iterator

from shardviz._core import remedies, words
from shardviz._core.finding import Finding
from shardviz._core.snapshot import Snapshot
from shardviz._core.tensor import TensorLayout
from shardviz._inspect.findings.replication import is_large_weight, is_material
from shardviz._inspect.findings.wording import finding, subject, total
from shardviz._inspect.pairing import is_gradient, parameter_of

_IN_NO_MODEL = re.compile(r"(^|\.)params\.\d+$")


def _plain_and_unpaired(snapshot: Snapshot) -> list[TensorLayout]:
    """This rank's own tensors, but for gradients and state that have a parameter here."""
    own, following = snapshot.where(lambda p: p.is_ranks_own), parameter_of(snapshot)
    return [t for t in own if t.kind == "parameter" or t.name not in following]


def plain_weights(snapshot: Snapshot) -> Iterator[Finding]:
    weights = [t for t in _plain_and_unpaired(snapshot) if t.kind in ("parameter", "")]
    large = [tensor for tensor in weights if is_large_weight(tensor)]
    if large and is_material(snapshot, total(large)):
        yield finding(
            "replicated",
            "warning",
            large,
            total(large) * (len(snapshot.meshes[0]) - 1),
            f"{subject(large, 'is', 'are', 'large tensor')} plain among DTensors, so replicated.",
            f"This rank holds {words.size(total(large))} of these, as does every rank that runs "
            "the same code.",
            remedies.Shard(),
        )


def _replaced(snapshot: Snapshot) -> list[TensorLayout]:
    """DTensors that an optimizer trains and no model has, if the model's are sharded otherwise."""
    weights = [t for t in snapshot.tensors if t.kind == "parameter"]
    shapes, current = {t.shape for t in weights}, {(t.shape, t.placement) for t in weights}
    return [
        t
        for t in snapshot.where(lambda p: p.is_on_ranks and not p.is_ranks_own)
        if t.kind == "optimizer state" and not t.aliases and _IN_NO_MODEL.search(t.name)
        if t.shape in shapes and (t.shape, t.placement) not in current
    ]


def stray_state(snapshot: Snapshot) -> Iterator[Finding]:
    if not snapshot.has_ranks:
        return
    state = [t for t in _plain_and_unpaired(snapshot) if t.kind == "optimizer state"]
    if not (large := [tensor for tensor in state + _replaced(snapshot) if not tensor.is_tiny]):
        return
    if any(tensor.kind == "parameter" for tensor in snapshot.tensors):
        how, remedy = "for no parameter here", None
        detail = (
            "An optimizer that was made before the model was sharded trains the old parameters. "
            "Make it afterwards."
        )
    else:
        how, remedy = "plain, among DTensors", remedies.Shard()
        detail = "Show the model too, to compare them with their parameters."
    headline = f"{subject(large, 'is', 'are', 'optimizer tensor')} {how}."
    yield finding("unlike-parameters", "warning", large, total(large), headline, detail, remedy)


def outside_fsdp(snapshot: Snapshot) -> Iterator[Finding]:
    if not snapshot.has_ranks:
        return
    if trained := [t for t in snapshot.tensors if t.outside_fsdp and t.outside_fsdp.is_trained]:
        yield finding(
            "outside-fsdp",
            "warning",
            trained,
            total(trained),
            f"{subject(trained, 'is', 'are', 'trainable parameter')} outside every fully_shard.",
            "Nothing averages their gradients, so in training each rank's copy drifts from the "
            "others.",
            remedies.Shard(),
        )


def mesh_slices(snapshot: Snapshot) -> Iterator[Finding]:
    dtensors = snapshot.where(lambda p: p.is_on_ranks and not p.is_ranks_own)
    trained = [t for t in dtensors if t.kind in ("parameter", "") and not t.is_frozen]
    widest = max(
        (t.mesh_slice for t in trained), key=lambda axes: (not axes, len(axes)), default=()
    )
    if sliced := [t for t in trained if t.mesh_slice != widest and not t.outside_fsdp]:
        where = words.some(list(dict.fromkeys(words.mesh_slice(t.mesh_slice) for t in sliced)))
        yield finding(
            "mesh-slice",
            "note",
            sliced,
            total(sliced),
            f"{subject(sliced, 'is', 'are', 'DTensor')} on {where}, and not on the others' mesh.",
            "torch's clip_grad_norm_ raises on such a mix. Each slice has its own copy, and those "
            "stay alike only if they get the same gradients. Give their layers a style in "
            "parallelize_module.",
            None,
        )


def gathered(snapshot: Snapshot) -> Iterator[Finding]:
    held = [tensor for tensor in snapshot.tensors if tensor.kind == "gathered"]
    if weights := [tensor for tensor in held if not is_gradient(tensor)]:
        nbytes = sum(tensor.device_share for tensor in weights)
        yield finding(
            "gathered",
            "note",
            weights,
            nbytes,
            f"FSDP2 holds {words.count(len(weights), 'weight')} gathered, beside the shards "
            f"({words.size(nbytes)} on each rank).",
            "The root module keeps them from a forward pass until the backward pass, as does any "
            "with reshard_after_forward set to False or a number.",
            remedies.Reshard(
                is_partial=any(t.placement.mesh != snapshot.meshes[0] for t in weights),
                in_forward=any(t.in_forward for t in weights),
            ),
        )
    if gradients := list(filter(is_gradient, held)):
        nbytes = sum(tensor.device_share for tensor in gradients)
        yield finding(
            "gathered",
            "note",
            gradients,
            nbytes,
            f"FSDP2 holds {words.count(len(gradients), 'gradient')} unreduced "
            f"({words.size(nbytes)} on each rank).",
            "It accumulates them while set_requires_gradient_sync or set_requires_all_reduce is "
            "off.",
            None,
        )
