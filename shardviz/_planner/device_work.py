"""What one example puts on a device: a block's work, divided as its weights are sharded."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from shardviz._core.hardware import Chip
from shardviz._core.jobs import REMAT
from shardviz._core.network import Network
from shardviz._planner.device_state import Axes, DeviceState, Weight, axes_of
from shardviz._planner.workload import Block, Bytes, Matmul, Split, Workload

_MANY_BYTES = 1e15


class Links:
    """The network's formulas, worked out once for each kind of collective."""

    def __init__(self, chip: Chip, held: DeviceState) -> None:
        self._network = Network(chip, held.sizes) if chip.link else None
        self._held = held
        self._known: dict[tuple[str, Axes], tuple[str, float, float]] = {}

    def of(self, kind: str, axes: Axes) -> tuple[str, float, float]:
        """The axes' names, the seconds for each byte of the result, and the least seconds."""
        if (kind, axes) not in self._known:
            own = [axis for axis, size in self._held.sizes.items() if axis in axes and size > 1]
            self._known[kind, axes] = "", 0, 0
            if own and self._network:
                count = self._held.size(own)
                most, least = (self._network.seconds(kind, n, own, count) for n in (_MANY_BYTES, 0))
                self._known[kind, axes] = "·".join(own), most / _MANY_BYTES, least
        return self._known[kind, axes]


class Traffic:
    """Collectives, by the axes that they cross."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self._sums: dict[str, list[float]] = {}

    def add(self, kind: str, axes: Axes, nbytes: float, count: float = 1) -> None:
        name, per_byte, least = self._links.of(kind, axes)
        if name:
            sums = self._sums.setdefault(name, [0, 0])
            sums[0] += count * nbytes * per_byte
            sums[1] += count * least

    def seconds(self, scale: float = 1) -> dict[str, float]:
        return {name: max(scale * each, least) for name, (each, least) in self._sums.items()}


@dataclass
class Flops:
    matmuls: float = 0
    attention: float = 0


@dataclass
class Kept:
    """The memory of one block. Activations are in bytes an example."""

    count: int
    saved: dict[str, float]
    live: float
    largest: float
    gathered: float
    """Its weights once gathered, where they are sharded for storage."""
    gradients: float
    """Its gradients before they are scattered."""


@dataclass
class DeviceWork:
    """Sums over all blocks. What belongs to activations is for one example."""

    work: Workload
    links: Links
    flops: dict[str, Flops] = field(default_factory=lambda: defaultdict(Flops))
    """For "forward", "backward", "next token", and for what each remat runs again."""
    exchanged: dict[str, Traffic] = field(default_factory=dict)
    """Activations, under the same keys."""
    stored: float = 0
    dense_weights: float = 0
    expert_weights: dict[float, float] = field(default_factory=lambda: defaultdict(float))
    """The bytes of experts, by the share of them that one token goes to."""
    layers: list[Kept] = field(default_factory=list)
    cache_elements: float = 0
    """The keys and values of the KV cache, whose dtype the job chooses."""
    cache_state_nbytes: float = 0
    """The rest of the cache, such as a recurrent layer's state, which keeps its dtype."""
    is_cache_copied: bool = False

    def __post_init__(self) -> None:
        phases = ("forward", "backward", *REMAT)
        self.exchanged = {phase: Traffic(self.links) for phase in phases}
        self.gathers, self.reductions, self.updates = (Traffic(self.links) for _ in range(3))
        self.rest, self.result = Kept(0, {}, 0, 0, 0, 0), 0.0


def device_work_of(work: Workload, held: DeviceState, chip: Chip) -> DeviceWork:
    loads = DeviceWork(work, Links(chip, held))
    stacks: dict[Weight, Axes] = {}
    for block, instances in work.layers.items():
        alike: dict[tuple[Weight, ...], int] = defaultdict(int)
        for names, count in instances.items():
            alike[tuple([held.weights[name] for name in names])] += count
        for weights, count in alike.items():
            divided = _Divided(block, weights, held)
            loads.layers.append(divided.add_to(loads, count * block.repeats))
            stacks |= divided.expert_axes_by_weight()
    rest = _Divided(work.rest, tuple(held.weights[name] for name in work.rest_weights), held)
    loads.rest, loads.result = rest.add_to(loads, 1), rest.nbytes((work.result,))
    for weight, count in held.counts.items():
        _add_training(loads, held, weight, count, stacks.get(weight, ()))
    return loads


def _add_training(
    loads: DeviceWork, held: DeviceState, weight: Weight, count: int, experts: Axes
) -> None:
    """A gradient is summed over the batch's axes, and ZeRO gathers a weight after its update."""
    if weight.gradient is None:
        return
    summed = [axis for axis in held.batch if axis not in experts]
    shard = weight.nbytes / held.size(weight.gradient)
    loads.reductions.add("reduce-scatter", _both(summed, weight.gradient), shard, count)
    loads.reductions.add("all-reduce", _only(summed, weight.gradient), shard, count)
    own = axes_of(weight.spec)
    loads.updates.add("all-gather", _only(weight.state, own), weight.nbytes / held.size(own), count)


def _both(axes: Iterable[str], others: Axes) -> Axes:
    return tuple([axis for axis in axes if axis in others])


def _only(axes: Iterable[str], others: Axes) -> Axes:
    return tuple([axis for axis in axes if axis not in others])


class _Divided:
    """A block on a mesh. As in `Mesh.prepare`, a weight is gathered over the batch's axes.

    The exception is a stack of experts that one of those axes shards by expert: there the tokens
    are gathered, and each device makes room for all of them.
    """

    def __init__(self, block: Block, weights: tuple[Weight, ...], held: DeviceState) -> None:
        self._block, self._weights, self._held = block, weights, held
        self._width = held.size(held.tensor)
        self._experts = {
            p.features.weight: _both(held.batch, weights[p.features.weight].spec[-3])
            for p in block.matmuls
            if p.choices
        }
        self._tensor_dims = [
            next((dim for dim, axes in enumerate(w.spec) if _both(held.tensor, axes)), None)
            for w in weights
        ]

    def expert_axes_by_weight(self) -> dict[Weight, Axes]:
        return {self._weights[number]: axes for number, axes in self._experts.items()}

    def _is_split(self, split: Split, is_kept: bool = False) -> bool:
        if isinstance(split, str):
            return split == "stream"
        dim = self._tensor_dims[split.weight]
        return dim is not None and (is_kept or dim not in split.summed)

    def nbytes(self, sizes: Bytes, is_kept: bool = False) -> float:
        total = 0.0
        for split, nbytes in sizes:
            experts = () if isinstance(split, str) else self._experts.get(split.weight, ())
            is_split = self._is_split(split, is_kept and not experts)
            total += nbytes * self._held.size(experts) / (self._width if is_split else 1)
        return total

    def add_to(self, loads: DeviceWork, count: int) -> Kept:
        block, reduced = self._block, set[int]()
        largest = max(
            (self._add_matmul(loads, count, p, reduced) for p in block.matmuls), default=0
        )
        for each in block.attention:
            share = count / (self._width if self._is_split(each.split) else 1)
            backward = ("backward", "backward") if each.has_gradient else ()
            for phase in ("forward", *each.is_recomputed, *backward):
                loads.flops[phase].attention += share * each.flops
            loads.flops["next token"].attention += share * each.next_token_flops
        saved = {remat: self.nbytes(sizes, is_kept=True) for remat, sizes in block.saved}
        for remat, sizes in block.saved if self._width > 1 else ():
            is_recomputed = any(remat in matmul.is_recomputed for matmul in block.matmuls)
            if is_recomputed:
                kept = dict(sizes).get("stream", 0)
                loads.exchanged[remat].add("all-gather", self._held.tensor, kept, count)
        loads.stored += count * self.nbytes(block.stored)
        for elements, itemsize, heads in block.cache:
            parts = self._width if heads and heads % self._width == 0 else 1
            loads.is_cache_copied |= parts < self._width
            if heads:
                loads.cache_elements += count * elements / parts
            else:
                loads.cache_state_nbytes += count * elements * itemsize
        gathered, gradients = self._add_weights(loads, count)
        return Kept(count, saved, self.nbytes(block.live), largest, gathered, gradients)

    def _add_matmul(
        self, loads: DeviceWork, count: int, matmul: Matmul, reduced: set[int]
    ) -> float:
        """Returns the bytes of the larger of its input and its output."""
        features, tensor, exchanged = matmul.features, self._held.tensor, loads.exchanged
        dim, experts = self._tensor_dims[features.weight], self._experts.get(features.weight, ())
        flops = count * matmul.flops / (1 if dim is None else self._width)
        forward = ("forward", *matmul.is_recomputed)
        for phase in forward:
            loads.flops[phase].matmuls += flops
        loads.flops["next token"].matmuls += flops / loads.work.positions(self._block)
        loads.flops["backward"].matmuls += flops * (matmul.input_gradient + matmul.weight_gradient)

        # Experts' rows are sent and summed once for a token, whatever its number of choices.
        scale = self._held.size(experts) / (matmul.choices or 1)
        read, written = matmul.input_nbytes * scale, matmul.output_nbytes * scale
        is_summed, is_read_split = dim in features.summed, self._is_split(matmul.input)
        is_first = matmul.source not in reduced and matmul.input_gradient
        is_sent = bool(experts) and getattr(matmul.input, "weight", None) == features.weight
        for phase in forward:
            if is_summed:
                exchanged[phase].add("all-reduce", tensor, written, count)
            elif is_read_split and matmul.flops:
                exchanged[phase].add("all-gather", tensor, read, count)
        if dim is not None and not is_summed and is_first:
            reduced.add(matmul.source)
            exchanged["backward"].add("all-reduce", tensor, read, count)
        for phase in (*forward, "backward") if experts else ():
            exchanged[phase].add("all-gather", experts, read if is_sent else written, count)
        sides = (matmul.input, matmul.input_nbytes), (features, matmul.output_nbytes)
        return max(self.nbytes((side,)) for side in sides)

    def _add_weights(self, loads: DeviceWork, count: int) -> tuple[float, float]:
        held, gathered, gradients = self._held, 0.0, 0.0
        choices = {p.features.weight: p.choices for p in self._block.matmuls if p.flops}
        for number, weight in enumerate(self._weights):
            own, experts = axes_of(weight.spec), self._experts.get(number, ())
            over = _only(_both(held.batch, own), experts)
            nbytes = weight.nbytes / self._block.repeats / held.size(_only(own, over))
            if number not in choices:  # a lookup reads only its rows
                continue
            loads.gathers.add("all-gather", over, nbytes, count)
            if held.size(over) > 1:
                gathered += nbytes
            if held.size(weight.gradient or ()) > held.size(_only(own, over)):
                gradients += nbytes
            if choices[number]:
                loads.expert_weights[choices[number] / weight.shape[-3]] += count * nbytes
            else:
                loads.dense_weights += count * nbytes
        return gathered, gradients
