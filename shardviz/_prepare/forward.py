"""The `forward` of a prepared module, which runs compiled and takes part in torch's autograd."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
import torch

from shardviz._compat import jax_internals
from shardviz._compat.aten_ops import Args, Kwargs
from shardviz._compat.torch_subclasses import past_subclasses
from shardviz._compat.torchax_hooks import LeftToTorch
from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._compat.transformers_generation import keeping_its_cache
from shardviz._compat.transformers_trees import is_cache
from shardviz._place import arrays as placing
from shardviz._place.torch_tensors import to_host
from shardviz._prepare import blocks, decoding, host_effects, processes, programs
from shardviz._prepare.calls import NO_SEED, CompiledCall, as_residents, outcome_of
from shardviz._prepare.placement import Placer, example_count
from shardviz._prepare.programs import Programs
from shardviz._prepare.tensors import Resident
from shardviz._prepare.weights import Held, Weights
from shardviz._records.errors import warn
from shardviz._records.types import Tree
from shardviz._runtime import activation_axes, autocast, no_grad
from shardviz._runtime.crossing import flatten, stops_nowhere
from shardviz._runtime.host_tensors import HostTensors
from shardviz._runtime.inplace import aliases, layouts
from shardviz._runtime.modules.jittable import hidden, revealed
from shardviz._runtime.modules.settings import flags
from shardviz._runtime.modules.state import LENDING, State
from shardviz._runtime.side_effects import run_pure

_is_inside: ContextVar[bool] = ContextVar("inside a prepared module", default=False)
_MANY_PROGRAMS = 20


class PreparedForward:
    def __init__(
        self, module: torch.nn.Module, root: torch.nn.Module, placement: Placer, remat: str
    ) -> None:
        own = vars(module).get("forward")
        self._own: Any = own._own if isinstance(own, PreparedForward) else own
        self._module, self._root, self.placement, self.remat = module, root, placement, remat
        self._weights = Weights(module, root, placement)
        self._calls: dict[Hashable, CompiledCall] = {}
        self._compilations = itertools.count(1)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._own or type(self._module).forward.__get__(self._module)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PreparedForward":
        module = copy.deepcopy(self._module, memo)
        twin = PreparedForward(module, memo.get(id(self._root), module), self.placement, self.remat)
        twin._own = copy.deepcopy(self._own, memo)
        return twin

    def __reduce__(self) -> Any:
        return getattr, (self._module, "forward")  # a pickled model is a plain one

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_inside.get():
            return self.__wrapped__(*args, **kwargs)
        if jax_internals.is_transforming():
            with HostTensors().watching():
                return self._traced(args, kwargs, self._module.training or "labels" in kwargs)
        placing.require_present(self.placement.mesh, "run the model")
        if type(count := kwargs.get("num_items_in_batch")) in (int, float):
            kwargs["num_items_in_batch"] = np.array(count, np.float32)  # it changes every step
        try:
            return decoding.call(self._module, self._run, args, kwargs)
        except programs.NEEDS_VALUES as error:
            raise RuntimeError(
                f"{type(self._module).__name__} reads a tensor's values in Python, as `.item()` "
                "and `if x.any()` do, and a compiled program has none yet. The error above "
                "shows where. Use torch.where there, or do it outside the model."
            ) from error
        except LeftToTorch as error:
            raise NotImplementedError(
                f"{type(self._module).__name__} uses an op that can't be compiled ({error}). "
                "Write it with other ops, or call it outside the model, where it runs on the host."
            ) from error

    def _traced(self, args: Args, kwargs: Kwargs, is_differentiated: bool) -> Any:
        axes = activation_axes.current() or self.placement.axes
        remat = self.remat if is_differentiated else "none"
        has_cache = any(map(is_cache, (*args, *kwargs.values())))
        is_training = is_differentiated and (remat != "none" or kwargs.get("labels") is not None)
        if is_training and not has_cache and _takes_use_cache(self._module):
            kwargs = {**kwargs, "use_cache": bool(kwargs.get("use_cache"))}
        examples = example_count([v for v in flatten((args, kwargs))[0] if is_on_jax(v)])
        is_decoding = has_cache and not torch.is_grad_enabled()
        caching = keeping_its_cache(self._module) if is_decoding else contextlib.nullcontext()
        token = _is_inside.set(True)
        try:
            with blocks.arranged(self._module, axes, examples, remat), caching:
                return self.__wrapped__(*args, **kwargs)
        finally:
            _is_inside.reset(token)

    def _run(self, args: Args, kwargs: Kwargs, donated: Sequence[torch.Tensor] = ()) -> Any:
        held, weights = self._weights.current()
        given = hidden((args, kwargs))
        inputs, structure = jax.tree.flatten(given, stops_nowhere)
        if not self._calls:  # only at first, since it makes the processes wait for one another
            processes.require_same_batch(self.placement.mesh, inputs)
        with past_subclasses():
            tensors = [*held.tensors, *inputs]
            arrays = weights + self.placement.batch(inputs)
            wanted = _needing_gradients(tensors) if torch.is_grad_enabled() else ()
        spent = set(map(id, donated))
        donations = tuple(i for i, x in enumerate(inputs, len(weights)) if id(x) in spent)
        key = held.version, structure, wanted, donations, autocast.dtype(), torch.is_grad_enabled()
        before = None
        if key in self._calls and self._calls[key].constants.have_changed():
            del self._calls[key]
        if key not in self._calls:
            if next(self._compilations) == _MANY_PROGRAMS:
                warn(
                    f"{type(self._module).__name__} is being compiled for the {_MANY_PROGRAMS}th "
                    "time, because an attribute, a global or an argument that is no tensor keeps "
                    "changing. Make a value that changes every step a buffer or a tensor argument."
                )
            shardings = [*held.gradient_shardings, *(x.sharding for x in arrays[len(weights) :])]
            pure = self._pure(held, structure, key, bool(wanted))
            new = Programs(pure, {number: shardings[number] for number in wanted}, donations)
            self._calls.setdefault(key, CompiledCall(new, HostTensors()))
            before = flags(self._module)
        call = self._calls[key]
        (result, writes), pullback = outcome_of(call, arrays, bool(wanted))
        call.constants.require_no_gradient()
        inner = call.programs.inner_results(arrays, NO_SEED) if wanted else []
        if before is not None and flags(self._module) == before:
            self._weights.accept_changes()
        if before is not None and wanted and writes:
            del self._calls[key]  # so that a second try is refused too
            self._require_no_lost_gradient(call.programs, arrays, held)
            self._calls[key] = call

        slots = [*held.tensors, *flatten(given)[0]] if writes else []
        for number, array in writes.items():
            _write(slots[number], array)
        result = as_residents(result, pullback, [tensors[number] for number in wanted], inner)
        return _with_the_callers_caches(revealed(result), (args, kwargs))

    def _require_no_lost_gradient(self, compiled: Programs, arrays: Any, held: Held) -> None:
        # torch too lets a parameter be written only past its gradient, as through `.data`.
        pairs = enumerate(zip(held.names, held.tensors, strict=True))
        own = {n: name for n, (name, t) in pairs if not isinstance(t, torch.nn.Parameter)}
        stored = {own.get(n) for n in compiled.differentiable_writes(arrays, NO_SEED)}
        # Pruning and weight norm store a weight too, but make it anew on every call.
        derived = (name.rpartition("_")[0] for name in held.names if name.endswith(("_orig", "_v")))
        if lost := stored - {None, *derived}:
            raise RuntimeError(
                f"The call stores {', '.join(sorted(map(str, lost)))} on its module, and no "
                "gradient can pass through that. Return it if the loss needs it, or store its "
                "`.detach()`."
            )

    def _pure(self, held: Held, structure: Any, key: Hashable, is_differentiated: bool) -> Any:
        names, count, has_gradients = held.names, len(held.names), torch.is_grad_enabled()

        def call(weights: list[torch.Tensor], given: Tree) -> Tree:
            lent = dict(zip(names, weights, strict=True))
            with LENDING, State(self._module).substituted(lent, runs_hooks=False):
                args, kwargs = revealed(given)
                noticing = host_effects.noticed(self._module, self._weights.around)
                gradients = no_grad.as_for_the_caller(has_gradients)
                with self._calls[key].constants.watching(), noticing, gradients:
                    return hidden(self._traced(args, kwargs, is_differentiated))

        def forward(arrays: list[jax.Array], seed: jax.Array) -> tuple[Tree, Tree]:
            def random_key() -> jax.Array:
                self._calls[key].is_random = True
                return jax.random.key(seed)

            given = arrays[:count], structure.unflatten(arrays[count:])
            with torch.inference_mode(False):  # under which torch decomposes no op for torchax
                result, writes = run_pure(call, random_key, given, {})
            return result, {number: new for number, new in enumerate(writes) if new is not None}

        return forward


def _needing_gradients(values: list[Any]) -> tuple[int, ...]:
    return tuple([i for i, value in enumerate(values) if getattr(value, "requires_grad", False)])


def _takes_use_cache(module: torch.nn.Module) -> bool:
    base = getattr(module, "get_base_model", lambda: module)()  # PEFT passes its keywords on
    return "use_cache" in inspect.signature(base.forward).parameters


def _write(target: Any, new: Any) -> None:
    if is_cache(target):
        vars(target).update(vars(jax.tree.map(Resident.of, new)))
    elif is_on_jax(target):
        aliases.rebind(target, layouts.laid_out_as(new, target.jax()))
    elif isinstance(target, torch.Tensor):
        target.detach().copy_(to_host(new))


def _with_the_callers_caches(result: Tree, given: Tree) -> Tree:
    """A cache that was passed in comes back as the same object."""
    caches = [value for value in flatten(given)[0] if is_cache(value)]
    if len(caches) != 1:
        return result
    leaves, structure = flatten(result)
    return structure.unflatten(caches[0] if is_cache(leaf) else leaf for leaf in leaves)
