"""The fixes for a model, a tree or a plan."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple, assert_never

from shardviz._core import remedies
from shardviz._core.placement import Spec
from shardviz._core.snapshot import Snapshot, Variable
from shardviz._core.tensor import Holder, TensorLayout
from shardviz._core.types import TRAINING_KINDS
from shardviz._core.words import quoted
from shardviz._inspect.fixes.literals import (
    Globs,
    commented,
    mesh_code,
    sizes_code,
    strategy_code,
    tuple_code,
)
from shardviz._inspect.pairing import parameter_of
from shardviz._inspect.suggestions import Suggester

_ALL_DEVICES = "sv.Mesh.fsdp_mesh()"
_BESIDE_PARAMETERS = {"grads", "gradients", "opt_state", "optimizer", "optimizer_state"}
_KEEP_LIKE_PARAMETERS = "to keep them so, give jit out_shardings from sv.shardings_like"


class _Movable(NamedTuple):
    variable: Variable
    part: Snapshot
    """All that it holds."""
    names: dict[str, str]
    """The variable's own names for the tensors to move, each with the snapshot's."""


def _in_a_tuple(items: Sequence[_Movable]) -> _Movable:
    tensors: list[TensorLayout] = []
    names: dict[str, str] = {}
    for position, (_, part, own) in enumerate(items):
        is_bare = list(part.by_name) == ["tensor"]
        new = {name: str(position) if is_bare else f"{position}.{name}" for name in part.by_name}
        tensors += [replace(tensor, name=new[tensor.name]) for tensor in part.tensors]
        names |= {new[name]: shown for name, shown in own.items()}
    code = f"({', '.join(item.variable.code for item in items)})"
    meaning = "; ".join(filter(None, (item.variable.meaning for item in items)))
    return _Movable(Variable("", code, meaning), Snapshot("", tuple(tensors)), names)


class LayoutFixes:
    def __init__(self, snapshot: Snapshot, earlier: Snapshot | None) -> None:
        self._snapshot, self._suggester = snapshot, Suggester(snapshot, earlier)

    def code(self, remedy: remedies.LayoutRemedy, names: Sequence[str]) -> str:
        match remedy:
            case remedies.Shard():
                return self._shard(names) if names else ""
            case remedies.Respec(specs, annotate):
                return self._move(dict(specs), ", annotate=True" if annotate else "")
            case remedies.Retie():
                return self._retie(names)
            case remedies.UseResult():
                return self._use_result(names)
            case remedies.Initialize():
                return self._initialize(names)
            case remedies.Release(holder):
                return self._release(holder) if self._snapshot.of_object else ""
            case remedies.PlanAgain(sizes, uses, variable, zero, job):
                values = f"{sizes_code(sizes)}, {strategy_code(uses, zero)}"
                code = f"{variable}, sharder = {values}"
                code = f"{variable}, sharder, job = {values}, sv.{job!r}" if job else code
                return commented(code, "and plan again")
            case _:
                assert_never(remedy)

    @cached_property
    def _parts(self) -> dict[Variable, Snapshot]:
        """What each variable holds, under the names that it has there."""
        snapshot = self._snapshot
        variables = snapshot.variables or _usual_variables(snapshot)
        by_prefix = {variable.prefix: variable for variable in variables}
        if "" in by_prefix:
            return {by_prefix[""]: snapshot}
        held: dict[Variable, list[tuple[str, ...]]] = {variable: [] for variable in variables}
        for tensor in snapshot.tensors:
            for name in tensor.names:
                if owner := self._owner(name, by_prefix):
                    held[owner].append((name, owner.own_name(name)))
        return {
            variable: Snapshot(
                "", tuple(replace(snapshot.by_name[n], name=own, aliases=()) for n, own in names)
            )
            for variable, names in held.items()
        }

    @staticmethod
    def _owner(name: str, by_prefix: Mapping[str, Variable]) -> Variable | None:
        while name and name not in by_prefix:
            name = name.rpartition(".")[0]
        return by_prefix.get(name)

    def by_variable(self, names: Iterable[str]) -> dict[Variable, dict[str, str]]:
        """For each variable, its own names for these tensors, with the snapshot's."""
        by_prefix = {variable.prefix: variable for variable in self._parts}
        found: dict[Variable, dict[str, str]] = {}
        for name in names:
            # Each variable that holds a tied array has to be given the new one.
            for alias in [name] if "" in by_prefix else self._snapshot.by_name[name].names:
                if owner := self._owner(alias, by_prefix):
                    found.setdefault(owner, {})[owner.own_name(alias)] = name
        return found

    def _to_move(self, names: Iterable[str]) -> list[_Movable]:
        """Variables that share one of these arrays go in one call, which keeps it one array."""
        found = [_Movable(v, self._parts[v], own) for v, own in self.by_variable(names).items()]
        trees = [m for m in found if m.variable.is_assignable and not m.variable.same_as]
        uses = Counter(name for each in trees for name in set(each.names.values()))
        sharing = [each for each in trees if any(uses[n] > 1 for n in each.names.values())]
        if not sharing:
            return found
        return [_in_a_tuple(sharing), *(each for each in found if each not in sharing)]

    def _statements(self, codes: Mapping[Variable, str], *remarks: str) -> str:
        """`variable = code` for each, where a variable can be assigned to."""
        lines = (
            f"{v.code} = {v.same_as or code}" if v.is_assignable else code
            for v, code in codes.items()
        )
        return commented("; ".join(lines), *(variable.meaning for variable in codes), *remarks)

    def _shard(self, names: Sequence[str], options: str = "", remark: str = "") -> str:
        tensors = [self._snapshot.by_name[name] for name in names]
        if self._suggester.mesh:
            specs = {tensor.name: self._suggester.spec_for(tensor) for tensor in tensors}
            return self._move(specs, options, remark)
        codes = {}
        for variable, part, own in self._to_move(names):
            if len(own) == len(part.tensors) and not options and not self._is_optimizer(names):
                codes[variable] = f"{_ALL_DEVICES}.shard_model({variable.code})"
            else:
                globs = Globs(dict.fromkeys(own, ()), [*part.by_name]).shortest()
                listed = ", ".join(map(quoted, globs))
                codes[variable] = f"sv.move({variable.code}, [{listed}], {_ALL_DEVICES}{options})"
        return self._statements(codes, remark, self._advice(names))

    def _move(self, specs: Mapping[str, Spec], options: str = "", remark: str = "") -> str:
        if not options:
            before = self._specs_on_the_mesh(self._snapshot)
            specs = {name: spec for name, spec in specs.items() if before.get(name) != spec}
        if not specs:
            return ""
        codes, anchors = {}, []
        for variable, part, own in self._to_move(specs):
            # A move would drop a sharder's note, and an option does more than move.
            current = self._specs_on_the_mesh(part).items()
            settled = {n: spec for n, spec in current if not (options or part.by_name[n].note)}
            wanted = {n: specs[name] for n, name in own.items()}
            rules = Globs(wanted, [*part.by_name], settled).shortest()
            body = ", ".join(f"{quoted(rule)}: {tuple_code(spec)}" for rule, spec in rules.items())
            mesh = ""
            if part.meshes[:1] != [self._suggester.mesh]:
                anchors.append(self._variable_on_the_mesh)
                mesh = f", mesh={anchors[-1].code}"
            codes[variable] = f"sv.move({variable.code}, {{{body}}}{mesh}{options})"
        meanings = (anchor.meaning for anchor in anchors[:1] if anchor not in codes)
        makes_mesh = any(anchor.code.startswith("jax.sharding.") for anchor in anchors)
        imports = "import jax, numpy; " if makes_mesh else ""
        return imports + self._statements(codes, *meanings, remark, self._advice(list(specs)))

    def _specs_on_the_mesh(self, snapshot: Snapshot) -> dict[str, Spec]:
        mesh = self._suggester.mesh
        placed = snapshot.where(
            lambda p: p.mesh == mesh and p.memory == "device" and not p.unreduced
        )
        return {tensor.name: tensor.placement.spec for tensor in placed if mesh}

    @cached_property
    def _variable_on_the_mesh(self) -> Variable:
        """Or if none is left on it, code that makes it."""
        mesh = self._suggester.mesh
        on_it = (variable for variable, part in self._parts.items() if part.meshes[:1] == [mesh])
        return next(on_it, Variable("", mesh_code(mesh) if mesh else "None"))

    def _is_optimizer(self, names: Sequence[str]) -> bool:
        """shard_model passes a torch optimizer by."""
        kinds = {self._snapshot.by_name[name].kind for name in names}
        return self._snapshot.torch and "optimizer state" in kinds

    def _advice(self, names: Sequence[str]) -> str:
        snapshot = self._snapshot
        if snapshot.is_plan:
            return "a RuleSharder takes the same rules"
        paired = parameter_of(snapshot)
        follows = all(n in paired or snapshot.by_name[n].kind in TRAINING_KINDS for n in names)
        return _KEEP_LIKE_PARAMETERS if follows and not snapshot.torch else ""

    def _retie(self, names: Sequence[str]) -> str:
        if self._snapshot.is_plan:
            return commented("model.tie_weights()", "on the model that you planned; and plan again")
        calls = []
        for variable, own in self.by_variable(names).items():
            sources = (variable.own_name(self._snapshot.by_name[n].lost_tie) for n in own.values())
            levels = zip(*(name.split(".") for name in (*own, *sources)), strict=False)
            path = [level[0] for level in takewhile(lambda level: len({*level}) == 1, levels)]
            owner = variable.code
            if path and not variable.prefix and self._snapshot.title == "Tensors":
                key, *path = path
                owner += f"[{key if key.isdecimal() else quoted(key)}]"
            owner += f".get_submodule({quoted('.'.join(path))})" if path else ""
            calls.append((f"{owner}.tie_weights()", variable.meaning))
        return commented("; ".join(call for call, _ in calls), *(meaning for _, meaning in calls))

    def _use_result(self, names: Sequence[str]) -> str:
        owners = self.by_variable(names)
        remark = "result is what the donating function returned for them"
        if len(owners) > 1:
            targets = ", ".join(variable.code for variable in owners)
            return commented(f"{targets} = result", *(v.meaning for v in owners), remark)
        (variable,) = owners
        if self._snapshot.torch and self._snapshot.by_name[names[0]].kind:  # they are a module's
            code = f"sv.interop.set_all_buffers({variable.code}, result, {{}})"
            return commented(code, variable.meaning, f"{remark}, by name")
        return self._statements({variable: "result"}, remark)

    def _release(self, holder: Holder) -> str:
        match holder.kind:
            case "history":
                # IPython's reset leaves the last three outputs in this table.
                hidden = 'get_ipython().user_ns_hidden.update(_="", __="", ___="")'
                return f'{hidden}; get_ipython().run_line_magic("reset", "-f out")'
            case "traceback":
                return f"import gc, sys; {' = '.join(holder.variables)} = None; gc.collect()"
            case "garbage":
                return "import gc; gc.collect()"
            case "graph":
                return self._detach(holder.variables)
        return ""

    def _detach(self, variables: Sequence[str]) -> str:
        """No fix deletes a model, which may have stored a result on itself."""
        tensors = self._snapshot.by_name
        weights = (name for name, tensor in tensors.items() if tensor.kind == "parameter")
        if not {name.partition(".")[0] for name in weights}.isdisjoint(variables):
            return ""
        lines = [f"{v} = {v}.detach()" if v in tensors else f"del {v}" for v in variables]
        deletes = any(variable not in tensors for variable in variables)
        return commented(
            "; ".join(lines), "first take out what you need, detached" if deletes else ""
        )

    def _initialize(self, names: Sequence[str]) -> str:
        owners = self.by_variable(names)
        variable, own = next(iter(owners.items()))
        if len(owners) > 1 or len(own) < len(self._parts[variable].tensors):
            return self._shard(names, ", values=fresh", "fresh is like it, and has these values")
        if self._snapshot.torch and self._snapshot.by_name[names[0]].kind:
            code = f"{_ALL_DEVICES}.initialize_model_sharded(type({variable.code}), init_args)"
            remark = "init_args is the tuple of its constructor's arguments"
        else:
            code = f"{_ALL_DEVICES}.initialize_model_sharded(init)"
            remark = "init is what makes its values"
        return self._statements({replace(variable, is_assignable=True): code}, remark)


def _usual_variables(snapshot: Snapshot) -> tuple[Variable, ...]:
    """What to call an object for which no variable was found."""
    if snapshot.is_plan:
        return (Variable("", "plan", "plan is what sv.plan returned"),)
    keys = list(dict.fromkeys(name.partition(".")[0] for name in snapshot.by_name))
    is_training = snapshot.title == "Tensors" and _BESIDE_PARAMETERS.intersection(keys)
    if is_training and all(key.isidentifier() for key in keys):
        return tuple(Variable(key, key) for key in keys)
    return (Variable("", "model", "model is what you showed"),)
