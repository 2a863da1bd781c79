"""The fixes for DTensors, in torch's terms.

A module's weights are sharded by the hooks that come with them, so their fixes belong where the
model is set up. Other tensors can be moved as they are.
"""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from shardviz._core import remedies
from shardviz._core.finding import Finding
from shardviz._core.placement import DeviceMesh, Placement, Spec
from shardviz._core.snapshot import ALL_ARRAYS, Snapshot, Variable
from shardviz._core.tensor import GATHERED, TensorLayout
from shardviz._core.words import mesh_slice, quoted
from shardviz._inspect.fixes.for_layouts import LayoutFixes
from shardviz._inspect.fixes.literals import Globs, commented
from shardviz._inspect.pairing import is_gradient, parameter_of
from shardviz._inspect.suggestions import Suggester, storage_axes

_MOST_LISTED = 3
_MESH = "mesh is your DeviceMesh"
_TENSOR = "import torch.distributed.tensor as dt; "
_ROWWISE = re.compile("embed|wte|down|^(o|out)_proj$|^w[o2]$|fc2")
_FSDP = "from torch.distributed.fsdp import fully_shard; "
_AS_PARAMETER = (
    "dt.distribute_tensor(t.full_tensor() if isinstance(t, dt.DTensor) else t, p.device_mesh, "
    "p.placements)"
)

Owners = dict[Variable, dict[str, str]]
"""For each variable, its own names for some tensors, with the snapshot's."""
Call = tuple[str, str, str]
"""An import, the code, and a remark."""


class RankFixes:
    def __init__(
        self, snapshot: Snapshot, earlier: Snapshot | None, variables: LayoutFixes
    ) -> None:
        self._snapshot, self._variables = snapshot, variables
        self._suggester = Suggester(snapshot, earlier)

    def code(self, finding: Finding) -> str:
        if isinstance(finding.remedy, remedies.Reshard):
            return self._resharded(finding.names, finding.remedy)
        tensors = [self._snapshot.by_name[name] for name in finding.names]
        mesh, owners = self._suggester.mesh, self._owners(finding.names)
        if not (mesh and owners):
            return ""
        first, names = next(iter(owners.items()))
        match finding.remedy, finding.code:
            case remedies.Initialize(), _:
                return self._materialised(first, names)
            case remedies.Retie(), _:
                return self._tied(first, tensors)
            case remedies.SplitEvenly(), _:
                return self._split_evenly(tensors[0], mesh)
            case _, "on-host":
                imports, modules = self._modules(first, (n.rpartition(".")[0] for n in names))
                code = f"{imports}[m.to(mesh.device_type) for m in {modules}]"
                return commented(code, first.meaning, _MESH)
            case _, "split-heads":
                return self._one_mesh(mesh, tensors)
            case _, "mixed-meshes" | "one-device" | "uneven":
                return self._one_mesh(mesh, [])
            case _, "unlike-parameters":
                return self._like_parameters(tensors[0], first)
        asked = dict(finding.remedy.specs) if isinstance(finding.remedy, remedies.Respec) else {}
        return self._split(owners, asked, mesh)

    def _owners(self, names: Iterable[str]) -> Owners:
        """A model or an optimizer in a dict or a list is reached through that."""
        owners: Owners = {}
        for variable, own in self._variables.by_variable(names).items():
            is_container = not variable.prefix and self._snapshot.title == "Tensors"
            for name in own.values():
                owner, key = variable, name.partition(".")[0]
                if is_container and self._snapshot.by_name[name].kind:
                    item = f"{variable.code}[{key if key.isdecimal() else quoted(key)}]"
                    owner = replace(variable, prefix=key, code=item)
                owners.setdefault(owner, {})[owner.own_name(name)] = name
        return owners

    def _resharded(self, gathered: Collection[str], remedy: remedies.Reshard) -> str:
        if not self._snapshot.title.startswith(("FSDP", "Tensors", ALL_ARRAYS)):
            return ""  # the FSDP module that has gathered them may be above what was shown
        models = self._owners([name.removesuffix(GATHERED) for name in gathered])
        if remedy.in_forward:
            code = "; ".join(f"{model.code}.reset_iter_state()" for model in models)
            remark = "on FSDP's root, after a forward pass has raised; it drops unreduced gradients"
            return commented(code, *(model.meaning for model in models), remark)
        call = "(m.unshard(), m.reshard())" if remedy.is_partial else "m.reshard()"
        calls = (
            f"[{call} for m in {model.code}.modules() if isinstance(m, FSDPModule)]"
            for model in models
        )
        code = f"from torch.distributed.fsdp import FSDPModule; {'; '.join(calls)}"
        return commented(code, *(model.meaning for model in models)) if models else ""

    def _modules(self, model: Variable, names: Iterable[str]) -> tuple[str, str]:
        """An import, and the code for a list of the model's submodules with these names."""
        if (own := list(dict.fromkeys(names))) == [""]:
            return "", f"[{model.code}]"
        if len(own) <= _MOST_LISTED:
            return "", f"[*map({model.code}.get_submodule, [{', '.join(map(quoted, own))}])]"
        paths = (model.own_name(name).split(".") for name in self._snapshot.by_name)
        known = {".".join(path[:end]) for path in paths for end in range(len(path))}
        globs = ", ".join(map(quoted, Globs(dict.fromkeys(own, ()), list(known)).shortest()))
        is_chosen = f"[*m.parameters(), *m.buffers()] and any(fnmatch(n, p) for p in [{globs}])"
        modules = f"[m for n, m in {model.code}.named_modules() if {is_chosen}]"
        return "from fnmatch import fnmatch; ", modules

    def _materialised(self, model: Variable, names: Collection[str]) -> str:
        own = (t for t in self._snapshot.tensors if t.name.startswith(model.prefix))
        code = f"{model.code}.to_empty(device=mesh.device_type)"
        if len(names) < sum(tensor.kind in ("parameter", "buffer") for tensor in own):
            imports, modules = self._modules(model, (name.rpartition(".")[0] for name in names))
            call = "m.to_empty(recurse=False, device=mesh.device_type)"
            code = f"{imports}[{call} for m in {modules}]"
        then = "then load the weights, and compute any buffer that a state_dict leaves out"
        return commented(code, model.meaning, _MESH, then)

    def _tied(self, model: Variable, tensors: list[TensorLayout]) -> str:
        tied = [name for tensor in tensors for name in (tensor.lost_tie, tensor.name)]
        axes = {a for n in tied for axes in self._snapshot.by_name[n].placement.spec for a in axes}
        if axes - storage_axes(self._snapshot):
            remark = "do it after parallelize_module, and before one fully_shard takes both"
            return commented(f"{model.code}.tie_weights()", model.meaning, remark)
        remark = "on a fresh model, leave the tied modules to this call, on FSDP's mesh"
        return commented(f"{_FSDP}fully_shard({model.code}, mesh=mesh)", model.meaning, remark)

    def _split_evenly(self, tensor: TensorLayout, mesh: DeviceMesh) -> str:
        ranks = mesh.parts(storage_axes(self._snapshot) & {*sum(tensor.placement.spec, ())})
        ranks = ranks if ranks > 1 else math.prod(tensor.splits)
        dims = f"(d for d, n in enumerate(p.shape) if n % {ranks} == 0)"
        remark = "on a fresh model, pass shard_placement_fn=evenly to each fully_shard"
        return commented(f"{_TENSOR}evenly = lambda p: dt.Shard(next({dims}, 0))", remark)

    def _split(self, owners: Owners, asked: Mapping[str, Spec], mesh: DeviceMesh) -> str:
        following = parameter_of(self._snapshot)
        calls, imports, remarks = [], dict[str, None](), list[str]()
        for variable, names in owners.items():
            own = {
                n: self._snapshot.by_name[name]
                for n, name in names.items()
                if name not in following
            }
            specs = {n: asked.get(t.name) or self._suggester.spec_for(t) for n, t in own.items()}
            if own and all(_is_left_to_fsdp(tensor, asked) for tensor in own.values()):
                needed, code, remark = self._into_fsdp(variable, list(own.values()), mesh)
            elif any(tensor.kind == "parameter" for tensor in own.values()):
                needed, code, remark = self._parallelized(variable, own, specs, mesh)
            else:
                needed, code, remark = _TENSOR, _moved(variable, own, specs, mesh), _MESH
            if code:
                imports[needed] = None
                calls.append(code)
                remarks += variable.meaning, remark
        return (
            commented("".join(imports) + "; ".join(calls), *dict.fromkeys(remarks)) if calls else ""
        )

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
        when = ", after each backward pass" if is_gradient(tensor) else ""
        return commented(_TENSOR + code, owner.meaning, f"on every rank{when}")

    def _into_fsdp(self, model: Variable, weights: list[TensorLayout], mesh: DeviceMesh) -> Call:
        gaps = [weight.outside_fsdp for weight in weights if weight.outside_fsdp]
        over = _sliced(mesh, [axis for axis in mesh.sizes if axis in storage_axes(self._snapshot)])
        if any(gap.is_late for gap in gaps):
            remark = f"{_MESH}; on a fresh model, add these parameters before any fully_shard"
            return _FSDP, f"fully_shard({model.code}, mesh={over})", remark
        if gaps[0].like:
            over = f"{model.code}.get_parameter({quoted(model.own_name(gaps[0].like))}).device_mesh"
        names = ["" if gap.module == model.prefix else model.own_name(gap.module) for gap in gaps]
        # Two findings may share this fix, and torch refuses a second call.
        imports, listed = self._modules(model, names)
        modules = f"m in {listed} if not isinstance(m, FSDPModule)"
        imports += "from torch.distributed.fsdp import FSDPModule, fully_shard; "
        remark = "do it before the model's first call, and before the optimizer is made"
        remark = remark if gaps[0].like else f"{_MESH}; {remark}"
        return imports, f"[fully_shard(m, mesh={over}) for {modules}]", remark

    def _parallelized(
        self,
        model: Variable,
        weights: Mapping[str, TensorLayout],
        specs: Mapping[str, Spec],
        mesh: DeviceMesh,
    ) -> Call:
        storage, has_all = storage_axes(self._snapshot), all(t.has_style for t in weights.values())
        weights = {name: weight for name, weight in weights.items() if weight.has_style}
        holders = {
            name: [model.own_name(each).rpartition(".")[0] for each in weight.names]
            for name, weight in weights.items()
        }
        modules, over = list[str](), ""
        for name, weight in weights.items():
            for axis in sorted(
                {*sum(specs[name], ())} - storage - {*sum(weight.placement.spec, ())}
            ):
                over, modules = _sliced(mesh, [axis]), modules + holders[name]
        others = {model.own_name(name).rpartition(".")[0] for name in self._snapshot.by_name}
        globs = Globs(dict.fromkeys(modules, ()), list(others)).by_layer()
        plan = ", ".join(f"{quoted(name)}: {_style(name)}" for name in globs)
        code = f"styles.parallelize_module({model.code}, {over}, {{{plan}}})" if modules else ""
        if any(w.aliases and code for w in weights.values()):
            code += f"; {model.code}.tie_weights()"
        remark = f"{_MESH}; do it where the model is set up, before any fully_shard"
        remark += "" if has_all else "; torch has no style for the other layers"
        return _TENSOR + "import torch.distributed.tensor.parallel as styles; ", code, remark


def _is_left_to_fsdp(tensor: TensorLayout, asked: Mapping[str, Spec]) -> bool:
    """Unless a finding asks for another spec, which takes tensor parallelism."""
    return tensor.outside_fsdp is not None and tensor.name not in asked


def _style(module: str) -> str:
    """It takes and gives whole activations, so it is right whatever its neighbours do."""
    is_rowwise = _ROWWISE.search(module.rpartition(".")[2])
    style = "RowwiseParallel(input" if is_rowwise else "ColwiseParallel(output"
    return f"styles.{style}_layouts=dt.Replicate())"


def _sliced(mesh: DeviceMesh, axes: Iterable[str]) -> str:
    names = list(axes)
    return "mesh" if len(names) in (0, len(mesh.axes)) else mesh_slice(names)


def _moved(
    variable: Variable,
    tensors: Mapping[str, TensorLayout],
    specs: Mapping[str, Spec],
    mesh: DeviceMesh,
) -> str:
    """The code that moves a tensor by itself, or those of a flat dict."""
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
