"""Turns each action into the next state, and each state into its outcome. It knows no widget."""

import contextlib
import os
from dataclasses import replace
from functools import lru_cache
from typing import Any

from shardviz._core import words
from shardviz._core.parsing import axis_sizes
from shardviz._core.placement import Spec
from shardviz._models.builtin_models import NAMES
from shardviz._planner.layouts import lay_out
from shardviz._planner.mesh_choices import resized
from shardviz._sharding.sharders.assignment import Sharder
from shardviz._views.explorer import state as typed
from shardviz._views.explorer.outcomes import BAD_INPUT, ReadInputs, read
from shardviz._views.explorer.state import ANNOTATED, BY_ZERO, GIVEN, STRATEGIES, Inputs
from shardviz._views.explorer.subjects import Subject

FIRST_SHAPE = (1024, 4096)
_USUAL_CHIP = "v5p"
_SEQUENCES_A_DEVICE = {"train": 2, "serve": 4}


class Session:
    def __init__(self, model: Any, sample: Any, sharder: Sharder | None) -> None:
        self.is_one_tensor, self._given = model is None, sharder
        self._own = Subject.of_shape(FIRST_SHAPE) if model is None else Subject(model, sample)
        title = self._own.shapes(None).snapshot.title
        is_named = isinstance(model, str | os.PathLike)
        label = os.fspath(model) if is_named else f"your {title}"
        self.first_model = words.shape(FIRST_SHAPE) if model is None else label
        self.models = tuple(dict.fromkeys([self.first_model, *NAMES]))
        own = [GIVEN] if sharder else []
        if any(tensor.annotation for tensor in self._own.tensors):
            own.append(ANNOTATED)
        self.strategies = (*own, *STRATEGIES)
        self._look_up = lru_cache(maxsize=8)(self._new_subject)
        self._error: tuple[str, Exception] | None = None

    def _new_subject(self, text: str) -> Subject:
        if self.is_one_tensor:
            return Subject.of_shape(typed.shape(text))
        if not text.strip():
            raise ValueError("Name a model: a built-in one, one on the hub, or a path.")
        return Subject(text.strip())

    def _subject(self, text: str) -> Subject:
        """The last error is kept, since to ask the hub again on every change would be slow."""
        if self._error and self._error[0] == text:
            raise self._error[1]
        try:
            return self._own if text == self.first_model else self._look_up(text)
        except BAD_INPUT as error:
            self._error = text, error
            raise

    def read(self, state: Inputs) -> ReadInputs:
        return read(state, self._subject, self._given)

    def first_state(self, sizes: dict[str, int], **settings: Any) -> Inputs:
        state = Inputs(self.first_model, strategy=self.strategies[0], **settings).choosing(sizes)
        if self.is_one_tensor and not self._given:  # an axis on each dimension, where they divide
            fitting = [(name,) for name, size in sizes.items() if FIRST_SHAPE[0] % size == 0]
            state = replace(state, overrides=(("tensor", (*fitting, (), ())[:2]),))
        return state

    def changed(self, state: Inputs, control: str, value: Any) -> Inputs:
        """The state after one control has changed, with all that follows from that."""
        state = replace(state, **{control: value})
        if control == "devices":
            state = state.on(resized(dict(state.anchor), value))
        elif control in ("mesh", "strategy"):
            state = replace(state, takes_best=False)
        if control == "mesh":
            with contextlib.suppress(*BAD_INPUT):
                sizes = axis_sizes(value)
                state = replace(state.on(sizes), anchor=tuple(sizes.items()))
        elif control == "kind":
            state = self._with_a_sensible_job(state)
        elif control == "model":
            self._error = None  # a file may have come since it was last typed
        return state

    def _with_a_sensible_job(self, state: Inputs) -> Inputs:
        if not state.kind:
            return replace(state, takes_best=False)
        subject, length = self.read(state).subject, None
        with contextlib.suppress(*BAD_INPUT):  # the outcome will say it
            length = subject.usual_length if subject else None
        return replace(
            state,
            batch=state.batch or str(_SEQUENCES_A_DEVICE[state.kind] * state.devices),
            length=state.length or str(length or ""),
            chip=state.chip or _USUAL_CHIP,
        )

    def fewest(self, state: Inputs) -> Inputs:
        with contextlib.suppress(*BAD_INPUT):
            if (searcher := self.read(state).searcher()) and (best := searcher.fewest()):
                return replace(state, devices=best.devices, takes_best=True)
        return state

    def settled(self, state: Inputs) -> Inputs:
        """With no setting that contradicts another, or that refers to a model that is gone."""
        if state.kind:
            optimizer = (state.optimizer or "adam") if state.kind == "train" else ""
            state = replace(state, optimizer=optimizer)
        reading = self.read(state)
        if subject := reading.subject:
            groups = subject.groups
            ranks = {pattern: len(group[0].shape) for pattern, group in groups.items()}
            kept = tuple(each for each in state.overrides if ranks.get(each[0]) == len(each[1]))
            group = state.group if state.group in groups else next(iter(groups))
            state = replace(state, overrides=kept, group=group)
            if state.strategy == ANNOTATED and subject is not self._own:
                state = replace(state, strategy=BY_ZERO[3])
        with contextlib.suppress(*BAD_INPUT):  # the outcome will say it
            searcher = reading.searcher() if state.takes_best else None
            for best in searcher.ranked(state.devices)[:1] if searcher else ():
                state = state.choosing(best.sizes, best.strategy.zero)
        return state

    def spec_on_show(self, reading: ReadInputs) -> Spec:
        """That of the chosen tensors, which is known even if the plan as a whole is refused."""
        state, subject, sizes = reading.state, reading.subject, reading.sizes
        if subject is None or state.group in dict(state.overrides):
            return dict(state.overrides).get(state.group, ())
        model, name = subject.shapes(state.dtype or None), subject.groups[state.group][0].name
        tensor = model.snapshot.by_name[name]
        with contextlib.suppress(*BAD_INPUT):
            if sizes:
                one = replace(model, snapshot=replace(model.snapshot, tensors=(tensor,)))
                return (
                    lay_out(one, sizes, reading.strategy(sizes), None, None)
                    .tensors[0]
                    .placement.spec
                )
        return ((),) * len(tensor.shape)
