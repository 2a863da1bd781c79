"""The sharder that goes by patterns of names."""

import contextlib
import difflib
import fnmatch
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from jax.sharding import PartitionSpec

from shardviz._core.errors import warn
from shardviz._core.types import TRAINING_KINDS
from shardviz._sharding.sharders.assignment import (
    Answer,
    Question,
    Sharder,
    Target,
    ask,
    current_question,
    introduce,
)
from shardviz._sharding.sharders.specs import partition_spec

Rule = str | re.Pattern[str]

_REPLICATED = PartitionSpec()


class RuleSharder:
    """Gives each tensor the spec of the first pattern that matches one of its names.

    Args:
        rules: Globs of whole names, or compiled regexes to search for, with their specs. A
            tuple stands for the PartitionSpec of those entries.
        default: The spec of a tensor that no rule matches. It may also be another sharder, or
            None, with which the tensor keeps the spec that it has.

    If the default is a ParallelSharder with an fsdp axis, ZeRO still splits the gradient and
    optimizer state of a weight that a rule matches.

    After it has sharded a model, `unmatched` lists the rules that decided nothing; each also
    gives a warning.

    Example:
        sv.RuleSharder({"*.q_proj.weight": P("model", None)})
    """

    __module__ = "shardviz"

    def __init__(
        self,
        rules: Mapping[Any, PartitionSpec | tuple[Any, ...]],
        default: PartitionSpec | Sharder | None = _REPLICATED,
    ) -> None:
        self.rules: dict[Rule, Any] = {
            k: PartitionSpec(*v) if type(v) is tuple else v for k, v in dict(rules).items()
        }
        self.default = default
        self.unmatched: list[Rule] = []
        plain_default = [] if default is None or callable(default) else [("default", default)]
        for pattern, spec in [*self.rules.items(), *plain_default]:
            if not isinstance(pattern, str | re.Pattern) or not isinstance(spec, PartitionSpec):
                raise TypeError(
                    f"A rule maps a name pattern to a PartitionSpec, not {pattern!r} to {spec!r}."
                )

    def __call__(self, name: str, shapedtype: Any) -> PartitionSpec:
        question = current_question(shapedtype)
        if question and tuple(shapedtype.shape) != question.tensor.shape:
            question = None  # a wrapper asks about something else, such as one layer of a stack
        if question and question.weight_spec is not None:  # an outer rule has decided
            return self.default(name, shapedtype) if callable(self.default) else _REPLICATED
        rule = self._rule(
            question.tensor.names if question and name == question.tensor.name else [name]
        )
        if rule is not None:
            return self._by_rule(rule, question)
        if callable(self.default):
            return self.default(name, shapedtype)
        if self.default is not None:
            return self.default
        return question.reply(_as_it_lies(question)) if question else _REPLICATED

    def _rule(self, names: Iterable[str]) -> Rule | None:
        return next((rule for rule in self.rules if any(_fits(n, rule) for n in names)), None)

    def _by_rule(self, rule: Rule, question: Question | None) -> PartitionSpec:
        spec = self.rules[rule]
        if question is None:
            return spec
        answer = Answer(spec)
        if question.kind in TRAINING_KINDS and callable(self.default):
            for_state = replace(question, weight_spec=spec, answer=None)
            # A function of the user's needn't have an answer for what a rule covers.
            with contextlib.suppress(Exception):
                if (
                    _is_for_weight(rule, question)
                    and ask(self.default, for_state) is for_state.answer
                ):
                    answer = for_state.answer or answer
        return question.reply(answer)

    def _meet(self, target: Target) -> None:
        tensors = target.structure.tensors
        used = {self._rule(tensor.names) for tensor in tensors}
        # The two names of a tied tensor may each have a rule, of which only one can decide.
        used |= {self._rule([n]) for tensor in tensors if tensor.aliases for n in tensor.names}
        self.unmatched = [rule for rule in self.rules if rule not in used]
        for rule in self.unmatched:
            warn(_unmatched_message(rule, list(target.structure.by_name)))
        introduce(self.default, target)

    def __repr__(self) -> str:
        return f"RuleSharder({self.rules!r}, default={self.default!r})"


def _fits(name: str, rule: Rule) -> bool:
    if isinstance(rule, re.Pattern):
        return rule.search(name) is not None
    return name == rule or fnmatch.fnmatchcase(name, rule)


def _as_it_lies(question: Question) -> Answer:
    tensor, mesh = question.tensor, question.tensor.placement.mesh
    if mesh and mesh.named:
        return Answer(partition_spec(tensor.placement.spec), tensor.note)
    return Answer(_REPLICATED)


def _is_for_weight(rule: Rule, question: Question) -> bool:
    """False for a rule that asks for the state by name, as "opt_state.*" does."""
    if question.tensor.kind not in TRAINING_KINDS:  # in a plan, the weight stands for its state
        return True
    structure, memo = question.target.structure, question.target.memo
    if ("is for a weight", rule) not in memo:
        weights = (n for n, t in structure.by_name.items() if t.kind not in TRAINING_KINDS)
        names = (*weights, *structure.facts.state_owners.values())
        memo["is for a weight", rule] = any(_fits(name, rule) for name in names)
    return memo["is for a weight", rule]


def _unmatched_message(rule: Rule, names: list[str]) -> str:
    if any(_fits(name, rule) for name in names):
        return f"The rule {rule!r} matched nothing that an earlier rule had not; move it up."
    close = difflib.get_close_matches(str(getattr(rule, "pattern", rule)), names[:2000], 1, 0)
    return f"The rule {rule!r} matched nothing. A glob must fit a whole name, such as {close[0]!r}."
