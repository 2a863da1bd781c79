"""Findings about tensors that differ from what a config, an annotation or a parameter implies."""

from collections.abc import Iterator

from shardviz._core import remedies, words
from shardviz._core.finding import Finding
from shardviz._core.placement import Placement, Spec, spec_code
from shardviz._core.snapshot import Snapshot
from shardviz._core.tensor import TensorLayout
from shardviz._inspect.findings.wording import finding, severity_of, subject, total
from shardviz._inspect.pairing import is_gradient, parameter_of
from shardviz._inspect.suggestions import Suggester, fits

_TINY_SHARE = 0.05  # of all the bytes; beyond it, tiny tensors are what is being looked at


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
    differing = [t for t in snapshot.tensors if t.annotation is not None and _ignores(t)]
    stale = {t.name: spec for t in differing if (spec := _stacked_annotation(t))}
    if tensors := [tensor for tensor in differing if tensor.name in stale]:
        first = max(tensors, key=lambda tensor: tensor.nbytes)
        yield finding(
            "annotation",
            severity_of(tensors),
            tensors,
            total(tensors),
            f"{subject(tensors, 'has', 'have', 'stacked tensor')} the annotation of one layer.",
            f"The largest is {words.shape(first.shape)}, and is annotated "
            f"{spec_code(first.annotation or ())}, which would shard the stack's own dimension. "
            f"It should say {spec_code(stale[first.name])}.",
            remedies.Respec(tuple(stale.items()), annotate=True),
        )
    if tensors := [tensor for tensor in differing if tensor.name not in stale]:
        first = max(tensors, key=lambda tensor: tensor.nbytes)
        specs = {t.name: t.annotation or () for t in tensors}
        mesh = Suggester(snapshot).mesh
        possible = mesh and all(fits(specs[tensor.name], tensor, mesh) for tensor in tensors)
        yield finding(
            "annotation",
            severity_of(tensors),
            tensors,
            total(tensors),
            f"{subject(tensors, 'is', 'are')} not laid out as annotated "
            f"({words.size(total(tensors))}).",
            f"The largest is annotated {spec_code(first.annotation or ())}, but is "
            f"{first.placement}." + ("" if possible else " They need a mesh that suits them."),
            remedies.Respec(tuple(specs.items())) if possible else None,
        )


def _stacked_annotation(tensor: TensorLayout) -> Spec | None:
    """The right annotation for a tensor that `vmap` or `scan` stacked, leaving that of one layer.

    Such an annotation is too short for the shape, and tells how its last dimensions are sharded.
    """
    annotation, placement = tensor.annotation or (), tensor.placement
    if placement.mesh is None or not placement.mesh.named:
        return None
    for added in range(1, len(annotation)):
        if any(annotation[-added:]):
            break
        moved = ((),) * added + annotation[:-added]
        if _effective(moved, placement) == _effective(placement.spec, placement):
            return moved
    return None


def _ignores(tensor: TensorLayout) -> bool:
    mesh, annotation = tensor.placement.mesh, tensor.annotation or ()
    if mesh is None:
        return False
    if not mesh.named:
        return len(mesh) == 1 and any(annotation)
    if not mesh.sizes.keys() >= {*sum(annotation, ())}:  # logical names, with no rules to go by
        return False
    placement = tensor.placement
    return _effective(annotation, placement) != _effective(placement.spec, placement)


def _effective(spec: Spec, placement: Placement) -> Spec:
    """The spec without axes of size 1, which shard nothing."""
    sizes = placement.mesh.sizes if placement.mesh else {}
    return tuple(tuple(axis for axis in axes if sizes[axis] > 1) for axes in spec)


def unlike_parameters(snapshot: Snapshot) -> Iterator[Finding]:
    unlike = [
        (tensor, parameter)
        for name, parameter in parameter_of(snapshot).items()
        if not _follows((tensor := snapshot.by_name[name]).placement, parameter.placement)
        # A parameter that has strayed is the one at fault, and has a finding of its own.
        if parameter.placement.mesh == snapshot.meshes[0]
    ]
    for of_gradients, noun in ((True, "gradient"), (False, "optimizer tensor")):
        pairs = [pair for pair in unlike if is_gradient(pair[0]) == of_gradients]
        tensors = [tensor for tensor, _ in pairs]
        if all(t.is_tiny for t in tensors) and total(tensors) <= _TINY_SHARE * snapshot.nbytes:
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
            remedies.Shard(),
        )


def _follows(placement: Placement, parameter: Placement) -> bool:
    """Whether it is sharded as its parameter is, or within that, as under ZeRO."""
    if placement is parameter or not (placement.mesh and parameter.mesh):
        return True
    if placement.location[1:] == parameter.location[1:]:  # offloading to the host is a choice
        return True
    specs = zip(*(_effective(p.spec, p) for p in (placement, parameter)), strict=True)
    return placement.mesh == parameter.mesh and all(own[: len(its)] == its for own, its in specs)
