"""The memory and the time of one step of training or serving."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shardviz._core.estimate import OVER, Moment
from shardviz._planner.device_state import DeviceState
from shardviz._planner.device_work import DeviceWork, Flops, Kept
from shardviz._planner.rates import Rates
from shardviz._planner.workload import Workload

Seconds = dict[str, float]


class Time(NamedTuple):
    parts: Seconds
    hidden: Seconds


class Stage(NamedTuple):
    """What is in memory for a while, beside the saved activations."""

    gathered: float
    temporaries: float
    name: str


class JobStep:
    def __init__(
        self, work: Workload, held: DeviceState, loads: DeviceWork, rates: Rates | None
    ) -> None:
        self.work, self.held, self.loads, self.rates = work, held, loads, rates
        self.depth = sum(layer.count for layer in loads.layers)

    def _saved(self, examples: int, remat: str) -> float:
        # Only where the layers aren't scanned does the compiler leave out what is cheap to remake.
        key = "unfused" if remat == "none" and not self.work.is_prepared else remat
        return examples * sum(b.count * b.saved[key] for b in (*self.loads.layers, self.loads.rest))

    def _stages(self, examples: int, remat: str) -> tuple[Stage, Stage]:
        """At the loss, and in the backward pass of the widest layer."""
        rest, layers = self.loads.rest, self.loads.layers
        result = examples * max(self.loads.result, rest.largest)
        returned = examples * self.loads.result if self.work.is_prepared else 0
        # The result and its gradient. About every other time, a returned one is also copied.
        loss = Stage(rest.gathered, 2 * result + returned / 2 + rest.gradients, "logits")

        def backward(layer: Kept) -> Stage:
            again = max(0, layer.saved["none"] - layer.saved[remat])
            own = examples * (again + 2 * layer.largest) + layer.gradients
            return Stage(layer.gathered * min(2, self.depth), own + returned, "temporaries")

        return loss, max(map(backward, layers), key=_nbytes, default=Stage(0, 0, "temporaries"))

    def training_memory(self, examples: int, remat: str, microbatches: int) -> dict[str, int]:
        parts: dict[str, float] = dict(self.held.parts)
        parts["gradients"] *= min(2, microbatches)  # their sum so far, and this microbatch's
        stage = max(self._stages(examples, remat), key=_nbytes)
        parts["activations"] = self._saved(examples, remat)
        return _whole(parts | {"gathered weights": stage.gathered, stage.name: stage.temporaries})

    def moments(self, examples: int, remat: str) -> tuple[Moment, ...]:
        """Through one microbatch, whose forward pass takes about a third of its time."""
        saved, (loss, layer) = self._saved(examples, remat), self._stages(examples, remat)
        live = max((examples * b.live + 2 * b.gathered for b in self.loads.layers), default=0)
        forward, turn = min(live, _nbytes(layer)), 1 / 4 if remat == "full" else 1 / 3
        points = [
            (0, 0, forward, "forward"),
            (turn - 0.03, saved, forward, ""),
            (turn, saved, _nbytes(loss), "loss"),
            (turn + 0.03, saved, _nbytes(layer), "backward"),
            (0.94, 0, _nbytes(layer), ""),
            (0.95, 0, 0, "update"),
            (1, 0, 0, ""),
        ]
        return tuple(Moment(at, round(kept), round(more), name) for at, kept, more, name in points)

    def _compute(self, flops: Flops, scale: float) -> float:
        assert self.rates
        return scale * (flops.matmuls / self.rates.matmuls + flops.attention / self.rates.attention)

    def _reading(self, tokens: float) -> float:
        """The seconds to read the weights that so many tokens, on all devices, go through."""
        assert self.rates
        experts = self.loads.expert_weights.items()
        used = sum(nbytes * (1 - (1 - min(1, share)) ** tokens) for share, nbytes in experts)
        return (self.loads.dense_weights + used) / self.rates.memory

    def training_time(self, examples: int, remat: str, microbatches: int) -> Time:
        loads, rates = self.loads, self.rates
        if rates is None:
            return Time({}, {})
        clock, reading = _Clock(rates, self.depth), self._reading(examples * self.work.tokens)
        forward, backward, again = (
            self._compute(loads.flops[phase], examples) for phase in ("forward", "backward", remat)
        )
        # Each pass moves its activations once, and a matmul waits if its weight takes longer.
        moving = examples * loads.stored / rates.memory + max(0, reading - forward)
        gathers = loads.gathers.seconds()
        clock.phase(
            {"compute": forward, "memory traffic": moving},
            [loads.exchanged["forward"].seconds(examples)],
            [gathers],
        )
        passes = (backward + again) / forward if forward else 0
        clock.phase(
            {"compute": backward, "recomputation": again, "memory traffic": passes * moving},
            [loads.exchanged[phase].seconds(examples) for phase in ("backward", remat)],
            [gathers, loads.reductions.seconds()],
        )
        clock.repeat(microbatches)
        held = self.held.parts
        # The update reads each gradient, and reads and writes its weight and state.
        updated = 3 * held["gradients"] + 2 * (held["optimizer state"] + held["master copy"])
        clock.phase({"memory traffic": updated / rates.memory}, [], [])
        clock.wait(loads.updates.seconds())
        return clock.time()

    def serving_memory(self, examples: int, cache_itemsize: float) -> dict[str, int]:
        """Prompts are read one at a time. A model without a cache takes the whole batch at once."""
        blocks = [*self.loads.layers, self.loads.rest]
        of_one = self.loads.cache_elements * cache_itemsize + self.loads.cache_state_nbytes
        cache = examples * of_one
        live = max(block.live for block in blocks) * (1 if cache else examples)
        gathered = max(min(2, block.count) * block.gathered for block in blocks)
        parts = {"cache": cache, "gathered weights": gathered, "temporaries": live}
        return _whole({**self.held.parts, **parts})

    def forward_time(self, examples: int) -> Time:
        return self._pass(self.loads.flops["forward"], examples, examples, 0)

    def token_time(self, examples: int, cache_nbytes: int) -> Time:
        tokens, flops = self.work.tokens, self.loads.flops
        return self._pass(flops["next token"], examples, examples / tokens, cache_nbytes)

    def _pass(self, flops: Flops, examples: int, sequences: float, cache_nbytes: int) -> Time:
        """Matmuls run while their weights are read, and attention while the cache is."""
        if self.rates is None:
            return Time({}, {})
        loads, memory = self.loads, self.rates.memory
        matmuls = self._compute(Flops(flops.matmuls), examples)
        attention = self._compute(Flops(0, flops.attention), examples)
        tokens = sequences * self.work.tokens * self.held.size(self.held.batch)
        moving = max(0, self._reading(tokens) - matmuls) + sequences * loads.stored / memory
        moving += max(0, cache_nbytes / memory - attention)
        # One token's matmuls are too short to hide anything behind.
        clock = _Clock(self.rates._replace(overlap=0) if cache_nbytes else self.rates, self.depth)
        clock.phase(
            {"compute": matmuls + attention, "memory traffic": moving},
            [loads.exchanged["forward"].seconds(sequences)],
            [loads.gathers.seconds()],
        )
        return clock.time()


class _Clock:
    def __init__(self, rates: Rates, depth: int) -> None:
        self._overlap, self._depth = rates.overlap, max(1, depth)
        self._parts: Seconds = {}
        self._hidden: Seconds = {}

    def phase(self, busy: Seconds, activations: list[Seconds], weights: list[Seconds]) -> None:
        """Activations are needed at once. Weights are fetched a layer ahead, behind the rest."""
        _add(self._parts, busy.items())
        elapsed, exchanged = sum(busy.values()), _total(activations)
        waited = max((1 - self._overlap) * exchanged, exchanged - elapsed)
        self._split(activations, waited)
        fetched = _total(weights)
        self._split(weights, max(fetched / self._depth, fetched - elapsed - waited))

    def _split(self, traffic: list[Seconds], waited: float) -> None:
        share = waited / (_total(traffic) or 1)
        for axes, seconds in (pair for each in traffic for pair in each.items()):
            _add(self._parts, [(OVER + axes, share * seconds)])
            _add(self._hidden, [(OVER + axes, (1 - share) * seconds)])

    def wait(self, traffic: Seconds) -> None:
        self._split([traffic], _total([traffic]))

    def repeat(self, times: int) -> None:
        for each in (self._parts, self._hidden):
            each.update({name: times * seconds for name, seconds in each.items()})

    def time(self) -> Time:
        order = {"compute": 0, "recomputation": 1, "memory traffic": 2}
        parts = sorted(self._parts.items(), key=lambda part: order.get(part[0], 3))
        return Time(*({k: v for k, v in each if v > 0} for each in (parts, self._hidden.items())))


def _total(traffic: list[Seconds]) -> float:
    return sum(sum(each.values()) for each in traffic)


def _add(total: Seconds, more: Iterable[tuple[str, float]]) -> None:
    for name, seconds in more:
        total[name] = total.get(name, 0) + seconds


def _nbytes(stage: Stage) -> float:
    return stage.gathered + stage.temporaries


def _whole(parts: Mapping[str, float]) -> dict[str, int]:
    return {name: round(nbytes) for name, nbytes in parts.items() if round(nbytes)}
