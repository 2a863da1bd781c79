"""Findings about tensors that differ from what a config, an annotation or a parameter implies."""

import re
from collections.abc import Iterator

from shardviz._analysis.findings.wording import finding, is_tiny, severity_of, subject, total
from shardviz._analysis.pairing import Parameters
from shardviz._records import remedies, words
from shardviz._records.finding import Finding
from shardviz._records.placement import Placement, Spec, spec_code
from shardviz._records.snapshot import Snapshot
from shardviz._records.tensor import TensorLayout
from shardviz._records.types import Kind

_GRADIENT = re.compile(r"(^|\.)grad(ient)?s?($|\.)")
_NOUNS: dict[Kind, str] = {"gradient": "gradient", "optimizer state": "optimizer tensor"}


def lost_ties(snapshot: Snapshot) -> Iterator[Finding]:
    if apart := [tensor for tensor in snapshot.tensors if tensor.lost_tie]:
        yield finding(
            "lost-tie",
            "warning",
            apart,
            total(apart),
            f"{subject(apart, 'has', 'have')} lost a tie that the config declares.",
            f"The copy of {apart[0].lost_tie} takes {words.size(total(apart))}, and will drift "
            "from it in training.",
            remedies.Retie(),
        )


def ignored_annotations(snapshot: Snapshot) -> Iterator[Finding]:
    if differing := [t for t in snapshot.tensors if t.annotation is not None and _ignores(t)]:
        first = max(differing, key=lambda tensor: tensor.nbytes)
        size = words.size(total(differing))
        yield finding(
            "annotation",
            severity_of(differing),
            differing,
            total(differing),
            f"{subject(differing, 'is', 'are')} not laid out as annotated ({size}).",
            f"The largest is annotated {spec_code(first.annotation or ())}, but is "
            f"{first.placement}.",
            remedies.FollowAnnotations(),
        )


def _ignores(tensor: TensorLayout) -> bool:
    mesh, annotation = tensor.placement.mesh, tensor.annotation or ()
    if mesh is None:
        return False
    if not mesh.named:
        return len(mesh) == 1 and any(annotation)
    if not mesh.sizes.keys() >= {*sum(annotation, ())}:  # logical names, with no rules to go by
        return False
    return _effective(annotation, tensor.placement) != _effective(
        tensor.placement.spec, tensor.placement
    )


def _effective(spec: Spec, placement: Placement) -> Spec:
    """The spec without axes of size 1, which split nothing."""
    sizes = placement.mesh.sizes if placement.mesh else {}
    return tuple(tuple(axis for axis in axes if sizes[axis] > 1) for axes in spec)


def _kind(tensor: TensorLayout) -> Kind:
    return "gradient" if "grad" in tensor.name and _GRADIENT.search(tensor.name) else tensor.kind


def followers(snapshot: Snapshot) -> list[tuple[TensorLayout, TensorLayout]]:
    """Each gradient and tensor of optimizer state, with its parameter."""
    following = [t for t in snapshot.tensors if _kind(t) in ("gradient", "optimizer state")]
    if not following:
        return []
    names = {tensor.name for tensor in following}
    others = [t for t in snapshot.tensors if t.name not in names and t.kind != "master copy"]
    parameters = Parameters((name, t.shape, t) for t in others for name in t.names)

    def owner(tensor: TensorLayout) -> TensorLayout | None:
        named = parameters.owner_of(tensor.name.removesuffix(".grad"), tensor.shape)
        is_only = len(others) == 1 and others[0].shape == tensor.shape
        return others[0] if is_only else named

    return [(tensor, parameter) for tensor in following if (parameter := owner(tensor))]


def without_followers(tensors: list[TensorLayout], snapshot: Snapshot) -> list[TensorLayout]:
    """Leaves out gradients and state, which are judged by their parameters."""
    paired = {tensor.name for tensor, _ in followers(snapshot)} if tensors else ()
    return [tensor for tensor in tensors if tensor.name not in paired]


def unlike_parameters(snapshot: Snapshot) -> Iterator[Finding]:
    unlike = [pair for pair in followers(snapshot) if not _follows(*(t.placement for t in pair))]
    for kind, noun in _NOUNS.items():
        pairs = [(tensor, parameter) for tensor, parameter in unlike if _kind(tensor) == kind]
        tensors = [tensor for tensor, _ in pairs]
        if all(map(is_tiny, tensors)):
            continue
        extra = sum(max(0, t.shard_nbytes - parameter.shard_nbytes) for t, parameter in pairs)
        cost = f"A device holds {words.size(extra)} more" if extra else "Every step must move them"
        tensor, parameter = max(pairs, key=lambda pair: pair[0].nbytes)
        yield finding(
            "unlike-parameters",
            "warning",
            tensors,
            extra or total(tensors),
            f"{subject(tensors, 'is', 'are', noun)} laid out unlike the parameters.",
            f"{cost}: the largest is {tensor.placement}, and its parameter {parameter.placement}.",
            remedies.FollowParameters(kind),
        )


def _follows(placement: Placement, parameter: Placement) -> bool:
    """Whether it lies as its parameter does, or within that, as under ZeRO."""
    if placement is parameter or not (placement.mesh and parameter.mesh):
        return True
    if placement.location[1:] == parameter.location[1:]:  # offloading to the host is a choice
        return True
    specs = zip(*(_effective(p.spec, p) for p in (placement, parameter)), strict=True)
    return placement.mesh == parameter.mesh and all(own[: len(its)] == its for own, its in specs)
