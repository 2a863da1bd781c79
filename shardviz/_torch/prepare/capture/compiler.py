"""Finds or makes the program for a call of one module, or the reason why there is none."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import torch

from shardviz._compat import torch_internals, torchax_tensors
from shardviz._compat.torch_modes import past_subclasses
from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._torch.compat import transformers_hooks
from shardviz._torch.compat.aten_ops import Args, Kwargs
from shardviz._torch.ops import autocast
from shardviz._torch.prepare import processes
from shardviz._torch.prepare.capture.calls import NO_SEED, CompiledCall, passes_gradients
from shardviz._torch.prepare.capture.guards import Guards
from shardviz._torch.prepare.capture.purity import Impure
from shardviz._torch.prepare.capture.structures import Parts, Shape
from shardviz._torch.prepare.capture.tracer import TracedCall, Tracer, is_among
from shardviz._torch.prepare.capture.weights import Held, Weights
from shardviz._torch.prepare.placer import Followers, Placer
from shardviz._torch.prepare.tensors.identities import is_any_shared

MOST_ENTRIES = 128
_USES_TO_PAY_OFF = 32
_FIRST_WAIT = 64


@dataclass(eq=False)
class CacheEntry:
    sizes: object
    """The types of the tensor arguments, and the modes. A new one is always traced."""
    key: object
    """All else that is known without the guards."""
    guards: Guards
    outcome: CompiledCall | Impure
    uses: int = 0


class CallCache:
    """A value that changes on every step would compile on every step, so such traces need credit.

    A program gives its credit back once it has been used often. Without credit, a trace is tried
    after a wait that doubles each time.
    """

    def __init__(self, credit: int) -> None:
        self._entries: list[CacheEntry] = []
        """The latest first."""
        self._credit = self._most_credit = credit
        self._waited, self._wait = 0, _FIRST_WAIT

    def __len__(self) -> int:
        return len(self._entries)

    def like(self, sizes: object) -> Iterator[CacheEntry]:
        return (entry for entry in self._entries if entry.sizes == sizes)

    def find(self, sizes: object, key: object, version: int | None = None) -> CacheEntry | None:
        for entry in self.like(sizes):
            if entry.key == key and entry.guards.hold(version):
                self._entries.remove(entry)
                self._entries.insert(0, entry)
                entry.uses += 1
                if entry.uses == _USES_TO_PAY_OFF:
                    self._credit, self._wait = min(self._credit + 1, self._most_credit), _FIRST_WAIT
                return entry
        return None

    def may_trace(self, sizes: object) -> bool:
        if not any(self.like(sizes)):
            return True
        if self._credit:
            self._credit -= 1
            return True
        self._waited += 1
        if self._waited < self._wait:
            return False
        self._waited, self._wait = 0, 2 * self._wait
        return True

    def add(self, entry: CacheEntry) -> None:
        self._entries.insert(0, entry)
        del self._entries[MOST_ENTRIES:]

    def clear(self) -> None:
        self._entries.clear()


class ModuleInputs:
    """The arguments of one call, and the module's tensors as they are for it."""

    def __init__(self, args: Args, kwargs: Kwargs, training: bool) -> None:
        self.given = Parts()
        self.arguments: Shape = self.given.add((args, kwargs))
        with past_subclasses():
            types = list(map(_type_of, self.given.tensors))
        modes = training, torch.is_grad_enabled(), autocast.dtype(), torch.get_default_dtype()
        self.sizes = modes, types, bool(transformers_hooks.collected())

    def join(self, held: Held, arrays: list[jax.Array], donated: Sequence[Any]) -> None:
        self.held, self.weights = held, arrays
        own = torchax_tensors.users_attributes([*held.tensors, *self.given.tensors])
        self.attributes: Shape = self.given.add(own)
        self.tensors = [*held.tensors, *self.given.tensors]
        with past_subclasses():
            self.wanted = _needing_gradients(self.tensors) if torch.is_grad_enabled() else []
            on_host = list(map(_type_of, held.tensors[held.on_mesh :]))
        spent = set(map(id, donated))
        self.donated = [n for n, t in enumerate(self.tensors) if id(t) in spent] if spent else []
        shapes = self.arguments, self.attributes, held.signature, on_host
        self.key = *shapes, self.wanted, self.donated


class Compiler:
    """Args:
    module: Whose calls it compiles.
    gradients: Where the gradients of its model's parameters go.
    arranged: From a call's arguments, and whether it is differentiated, a context in which the
        module is ready to be traced.
    credit: For how many changes of Python values it compiles at once.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        gradients: Followers,
        arranged: Callable[..., Any],
        credit: int,
    ) -> None:
        self._module, self._gradients, self._arranged = module, gradients, arranged
        self._placement: Placer = gradients.placement
        self._weights = Weights(module, gradients.model, self._placement)
        self.cache = CallCache(credit)
        self._modules: list[torch.nn.Module] = []
        self._with_side_effects: list[object] = []
        """The sizes of the calls that have changed Python values."""

    def run(self, args: Args, kwargs: Kwargs, donated: Sequence[Any] = ()) -> Any:
        """Raises Impure, before anything has changed, if the call's Python has to run."""
        call = ModuleInputs(args, kwargs, self._module.training)
        if refusal := self.cache.find(call.sizes, call.arguments):
            raise Impure(*refusal.outcome.args)  # type: ignore[union-attr]
        call.join(*self._weights.current(), donated)
        if call.held.modules is not self._modules:
            if call.held.modules != self._modules:
                self.cache.clear()  # its guards would keep a removed module's weights alive
            self._modules = call.held.modules
        with past_subclasses():
            own = [self._placement.batch([t])[0] for t in call.held.tensors[call.held.on_mesh :]]
            arrays = [*call.weights, *own, *self._placement.batch(call.given.tensors)]

        entry = self.cache.find(call.sizes, call.key, self._weights.version)
        compiled: Any = entry.outcome if entry else self._compiled(call, arrays)
        if entry:
            _require_no_alias(call, compiled.trace, entry.guards.reached)
        return compiled(arrays, call.tensors, [*call.held.tensors, *call.given.objects])

    def _compiled(self, call: ModuleInputs, arrays: list[jax.Array]) -> CompiledCall:
        if not self.cache.may_trace(call.sizes):
            raise self._what_keeps_changing(call)
        if not (self.cache or self._with_side_effects) and self._module is self._gradients.model:
            # Only at first, since it makes the processes wait for one another.
            processes.require_same_batch(self._placement.mesh, call.given.tensors)

        def arranged(args: Args, kwargs: Kwargs) -> Any:
            return self._arranged(args, kwargs, bool(call.wanted))

        def require_repeatable(trace: TracedCall) -> None:
            if trace.side_effect and call.sizes in self._with_side_effects:
                raise trace.side_effect
            _require_no_alias(call, trace, tracer.reach.seen.keys())
            _require_no_written_gradient(call, trace)
            if trace.may_catch_errors and (trace.side_effect or call.donated):
                raise Impure("may catch an error that only a tensor's values can cause")

        tracer = Tracer(arranged, call.held, call.given, (call.arguments, call.attributes))
        try:
            self._require_no_collecting_hook()
            trace = tracer.trace(arrays, NO_SEED, require_repeatable)
        except Impure as verdict:
            guards = tracer.reach.guards(_holds_tensor_on_jax, call.held.watched)
            self.cache.add(CacheEntry(call.sizes, call.arguments, guards, Impure(*verdict.args)))
            raise
        shardings = {n: self._gradients.of(call.tensors[n], arrays[n]) for n in call.wanted}
        compiled = CompiledCall(trace, shardings, call.donated)
        if trace.side_effect:
            self._with_side_effects = [call.sizes, *self._with_side_effects[:100]]
        else:
            own = set(map(id, call.held.tensors))
            guards = tracer.reach.guards(lambda value: is_among(value, own), call.held.watched)
            self.cache.add(CacheEntry(call.sizes, call.key, guards, compiled))
        return compiled

    def _require_no_collecting_hook(self) -> None:
        """A transformers model that runs op by op takes its layers' outputs through such hooks."""
        inner = self._modules[1:] if transformers_hooks.collected() else []
        if any(map(torch_internals.has_forward_hooks, inner)):
            raise Impure("hands its layers' outputs to transformers")

    def _what_keeps_changing(self, call: ModuleInputs) -> Impure:
        latest = next(self.cache.like(call.sizes))
        name, place = latest.guards.first_change() or ("a value that is no tensor", "")
        return Impure(f"uses {name}, which keeps changing", place)


def _type_of(tensor: Any) -> tuple[Any, ...]:
    array = tensor.jax() if is_on_jax(tensor) else tensor
    return tuple(array.shape), tensor.dtype, getattr(tensor, "requires_grad", False)


def _needing_gradients(values: list[Any]) -> list[int]:
    return [n for n, value in enumerate(values) if getattr(value, "requires_grad", False)]


def _holds_tensor_on_jax(value: object) -> bool:
    return any(map(_holds_tensor_on_jax, value)) if type(value) is tuple else is_on_jax(value)


def _require_no_alias(call: ModuleInputs, trace: TracedCall, reached: Any) -> None:
    """A trace has copies of the arguments, and can't see that the model also has the originals."""
    aliased = [each for each in call.given.objects if id(each) in reached]
    if trace.written:
        own = set(map(id, call.held.tensors))
        aliased += [tensor for tensor in call.given.tensors if id(tensor) in own]
        with past_subclasses():
            if is_any_shared([call.tensors[number] for number in trace.written], call.tensors):
                raise Impure("writes to a tensor whose memory it also gets as another")
    owners = [call.tensors[view.owner] for view in trace.aliases if view.owner < len(call.tensors)]
    if not all(owner.is_contiguous() for owner in owners):
        raise Impure("returns a view of a tensor that isn't contiguous")
    is_only_read = not (trace.written or trace.refills or trace.side_effect)
    if aliased and not (is_only_read and all(map(_has_no_identity, aliased))):
        raise Impure(f"also reaches an argument, a {type(aliased[0]).__name__}, in another way")


def _has_no_identity(value: object) -> bool:
    """Whether code would hardly ask if it `is` another."""
    return isinstance(value, torch.Tensor) or type(value).__eq__ is not object.__eq__


def _require_no_written_gradient(call: ModuleInputs, trace: TracedCall) -> None:
    """torch lets a parameter be written only past its gradient, as through `.data`."""
    passes = passes_gradients(trace.program, set(call.wanted))[trace.result_count :]
    for number, has_gradient in zip(trace.written, passes, strict=False):
        if has_gradient and not isinstance(call.tensors[number], torch.nn.Parameter):
            raise Impure("writes a value that needs a gradient into an argument or a buffer")
