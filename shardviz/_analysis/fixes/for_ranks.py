"""The fixes for DTensors, in torch's terms.

A module's weights are split by the hooks that come with them, so their fixes belong where the
model is set up. Other tensors can be moved as they are.
"""

import math
import re
from collections.abc import Iterable, Mapping

from shardviz._analysis.fixes.for_layouts import LayoutFixes
from shardviz._analysis.fixes.literals import commented, patterns
from shardviz._analysis.pairing import is_gradient, parameter_of
from shardviz._analysis.suggestions import Suggester, storage_axes
from shardviz._records import remedies
from shardviz._records.finding import Finding
from shardviz._records.placement import DeviceMesh, Placement, Spec
from shardviz._records.snapshot import Snapshot, Variable
from shardviz._records.tensor import TensorLayout
from shardviz._records.words import quoted

_MESH = "mesh is your DeviceMesh"
_TENSOR = "import torch.distributed.tensor as dt; "
_ROWWISE = re.compile("embed|wte|down|^(o|out)_proj$|^w[o2]$|fc2")
_FSDP = "from torch.distributed.fsdp import fully_shard; "
_AS_PARAMETER = (
    "dt.distribute_tensor(t.full_tensor() if isinstance(t, dt.DTensor) else t, p.device_mesh, "
    "p.placements)"
)


class RankFixes:
    def __init__(
        self, snapshot: Snapshot, earlier: Snapshot | None, variables: LayoutFixes
    ) -> None:
        self._snapshot, self._variables = snapshot, variables
        self._suggester = Suggester(snapshot, earlier)

    def code(self, finding: Finding) -> str:
        tensors, mesh = (
            [self._snapshot.by_name[name] for name in finding.names],
            self._suggester.mesh,
        )
        owners = self._variables.by_variable(finding.names)
        if not (mesh and owners):
            return ""
        first = next(iter(owners))
        if finding.code in ("meta", "on-host"):
            call = "to_empty(recurse=False, device=" if finding.code == "meta" else "to("
            modules = _modules(first, [name.rpartition(".")[0] for name in owners[first]])
            then = "then load their weights" * (finding.code == "meta")
            code = f"[m.{call}mesh.device_type) for m in {modules}]"
            return commented(code, first.meaning, _MESH, then)
        if finding.code == "lost-tie":
            tied = [name for tensor in tensors for name in (tensor.lost_tie, tensor.name)]
            modules = _modules(first, [first.own_name(name).rpartition(".")[0] for name in tied])
            remark = "tied weights need one group: do this first on a fresh model, on FSDP's mesh"
            return commented(f"{_FSDP}fully_shard({modules}, mesh=mesh)", first.meaning, remark)
        if finding.code in ("split-heads", "mixed-meshes", "one-device", "uneven"):
            return self._one_mesh(mesh, tensors if finding.code == "split-heads" else [])
        if finding.code == "unlike-parameters":
            return self._like_parameters(tensors[0], first)
        asked = dict(finding.remedy.specs) if isinstance(finding.remedy, remedies.Respec) else {}
        following = parameter_of(self._snapshot)
        calls, imports, remarks = [], dict[str, None](), [_MESH]
        for variable, names in owners.items():
            own = {
                n: self._snapshot.by_name[name]
                for n, name in names.items()
                if name not in following
            }
            specs = {n: asked.get(t.name) or self._suggester.spec_for(t) for n, t in own.items()}
            if any(tensor.kind == "parameter" for tensor in own.values()):
                needed, code, remark = self._for_weights(variable, own, specs, mesh)
            else:
                needed, code, remark = _TENSOR, _moved(variable, own, specs, mesh), ""
            if code:
                imports[needed] = None
                calls.append(code)
                remarks += variable.meaning, remark
        return commented("".join(imports) + "; ".join(calls), *remarks) if calls else ""

    def _one_mesh(self, mesh: DeviceMesh, cut: list[TensorLayout]) -> str:
        """With a tensor axis that divides the heads of these tensors."""
        sizes, storage = dict(mesh.sizes), storage_axes(self._snapshot)
        for tensor in cut:
            assert tensor.heads is not None
            for axis in (a for a in tensor.placement.spec[tensor.heads.dim] if a not in storage):
                sizes[axis] = math.gcd(sizes.get(axis, 1), tensor.heads.count)
        if (freed := len(mesh) // math.prod(sizes.values())) > 1:
            data = next((axis for axis in sizes if axis in storage), "dp")
            sizes = {data: 1} | sizes
            sizes[data] *= freed
        names = f"({''.join(f'{quoted(axis)}, ' for axis in sizes)[:-1]})"
        make = (
            f"init_device_mesh(mesh.device_type, {tuple(sizes.values())}, mesh_dim_names={names})"
        )
        code = f"from torch.distributed.device_mesh import init_device_mesh; mesh = {make}"
        return commented(
            code, _MESH, "keep any pipeline dimension, and shard a fresh model on slices of it"
        )

    def _like_parameters(self, tensor: TensorLayout, owner: Variable) -> str:
        if is_gradient(tensor):
            pairs = f"(p, p.grad) for p in {owner.code}.parameters() if isinstance(p, dt.DTensor)"
            code = f'[setattr(p, "grad", {_AS_PARAMETER}) for p, t in ({pairs}) if t is not None]'
        else:
            alike = (
                f"k: {_AS_PARAMETER} for k, t in s.items() if getattr(t, 'shape', ()) == p.shape"
            )
            states = f"p, s in {owner.code}.state.items() if isinstance(p, dt.DTensor)"
            code = f"[s.update({{{alike}}}) for {states}]"
        return commented(_TENSOR + code, owner.meaning, "on every rank")

    def _for_weights(
        self,
        model: Variable,
        weights: Mapping[str, TensorLayout],
        specs: Mapping[str, Spec],
        mesh: DeviceMesh,
    ) -> tuple[str, str, str]:
        """The import, the call and a remark. A weight that is whole goes to FSDP if it can."""
        storage = storage_axes(self._snapshot)
        holders = {
            name: [model.own_name(each).rpartition(".")[0] for each in weight.names]
            for name, weight in weights.items()
        }
        stored = (
            model.own_name(t.name)
            for t in self._snapshot.tensors
            if t.kind == "parameter" and t.name.startswith(model.prefix)
            if any(t.placement.spec) and storage.issuperset(sum(t.placement.spec, ()))
        )
        if (sibling := next(stored, "")) and all(
            t.placement.is_ranks_own for t in weights.values()
        ):
            over = f"{model.code}.get_parameter({quoted(sibling)}).device_mesh"
            groups = dict.fromkeys(_modules(model, names) for names in holders.values())
            code = "; ".join(f"fully_shard({group}, mesh={over})" for group in groups)
            return _FSDP, code, "before the optimizer is made"
        modules, over = list[str](), ""
        for name, weight in weights.items():
            for axis in sorted(
                {*sum(specs[name], ())} - storage - {*sum(weight.placement.spec, ())}
            ):
                over, modules = _sliced(mesh, [axis]), modules + holders[name]
        others = {model.own_name(name).rpartition(".")[0] for name in self._snapshot.by_name}
        globs = patterns(dict.fromkeys(modules, ()), list(others))
        plan = ", ".join(f"{quoted(name)}: {_style(name)}" for name in globs)
        code = f"tp.parallelize_module({model.code}, {over}, {{{plan}}})" if modules else ""
        code += f"; {model.code}.tie_weights()" * any(w.aliases and code for w in weights.values())
        remark = "do it where the model is set up, before any fully_shard"
        return _TENSOR + "import torch.distributed.tensor.parallel as tp; ", code, remark


def _modules(model: Variable, names: Iterable[str]) -> str:
    return f"[*map({model.code}.get_submodule, [{', '.join(map(quoted, dict.fromkeys(names)))}])]"


def _style(module: str) -> str:
    """It takes and gives whole activations, so it is right whatever its neighbours do."""
    is_rowwise = _ROWWISE.search(module.rpartition(".")[2])
    style = "RowwiseParallel(input" if is_rowwise else "ColwiseParallel(output"
    return f"tp.{style}_layouts=dt.Replicate())"


def _sliced(mesh: DeviceMesh, axes: Iterable[str]) -> str:
    names = list(axes)
    return "mesh" if len(names) == len(mesh.axes) else f"mesh[{', '.join(map(quoted, names))}]"


def _moved(
    variable: Variable,
    tensors: Mapping[str, TensorLayout],
    specs: Mapping[str, Spec],
    mesh: DeviceMesh,
) -> str:
    """For a tensor by itself, or those of a flat dict."""
    lines = []
    for name, tensor in (item for item in tensors.items() if not item[1].kind):
        place = variable.code if name == "tensor" else f"{variable.code}[{quoted(name)}]"
        whole = place if tensor.placement.is_ranks_own else f"{place}.full_tensor()"
        order = list(mesh.sizes)
        spec = tuple(tuple(sorted(axes, key=order.index)) for axes in specs[name])
        placements = (
            Placement(mesh, spec).code.replace("Shard", "dt.Shard").replace("Repl", "dt.Repl")
        )
        lines.append(f"{place} = dt.distribute_tensor({whole}, mesh, {placements})")
    return "; ".join(lines)
