"""Specs, meshes and sharders as Python source that needs no import but `sv`."""

from collections.abc import Iterable, Sequence

from shardviz._core import words
from shardviz._core.placement import DeviceMesh, Spec
from shardviz._core.remedies import Uses
from shardviz._core.words import quoted

_MOST_LISTED = 32  # devices


def axes_code(axes: Sequence[str]) -> str:
    listed = ", ".join(map(quoted, axes))
    return f"({listed})" if len(axes) > 1 else listed or "None"


def tuple_code(spec: Spec) -> str:
    """The spec as a tuple such as ("data", None), which `sv.move` takes for a PartitionSpec."""
    if not any(spec):
        return "()"
    entries = ", ".join(map(axes_code, spec))
    return f"({entries},)" if len(spec) == 1 else f"({entries})"


def sizes_code(sizes: Iterable[tuple[str, int]]) -> str:
    return "{" + ", ".join(f"{quoted(axis)}: {size}" for axis, size in sizes) + "}"


def mesh_code(mesh: DeviceMesh) -> str:
    """The mesh's sizes if those give the same mesh, or else code that needs `jax` and `numpy`."""
    ids = [number for _, number in mesh.devices]
    is_usual = ids == list(range(len(ids))) or len(ids) > _MOST_LISTED
    if (is_usual and not mesh.explicit) or not mesh.platform:
        return sizes_code(mesh.axes)
    all_devices = f"jax.devices({quoted(mesh.platform)})"
    by_id = f"[*map({{d.id: d for d in {all_devices}}}.get, {ids})]"
    devices = f"{all_devices}[:{len(ids)}]" if is_usual else by_id
    arguments = [
        f"numpy.reshape({devices}, {[*mesh.sizes.values()]})",
        f"[{', '.join(map(quoted, mesh.sizes))}]",
    ]
    if mesh.explicit:
        kinds = ("Explicit" if axis in mesh.explicit else "Auto" for axis in mesh.sizes)
        arguments.append(f"axis_types=({''.join(f'jax.sharding.AxisType.{k},' for k in kinds)})")
    return f"jax.sharding.Mesh({', '.join(arguments)})"


def strategy_code(uses: Uses, zero: int = 3) -> str:
    options = [f"{use}={quoted(axis)}" for use, axis in uses]
    if zero != 3:
        options.append(f"zero={zero}")
    return f"sv.ParallelSharder({', '.join(options)})"


def commented(code: str, *remarks: str) -> str:
    comment = words.printable("; ".join(filter(None, remarks)))
    return f"{code}  # {comment}" if comment else code
