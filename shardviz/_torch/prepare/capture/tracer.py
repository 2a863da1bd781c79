"""Runs a module's Python once, observed, and records all that the call does."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import torch

from shardviz._compat import torch_internals, torchax_tensors
from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._sharding.torch_conversion import array_of
from shardviz._torch.compat import torchax_device
from shardviz._torch.ops import checks, no_grad
from shardviz._torch.prepare.capture import purity
from shardviz._torch.prepare.capture.bytecode import lines_of, nested_in
from shardviz._torch.prepare.capture.observer import Observer, verdict_on
from shardviz._torch.prepare.capture.purity import Author, Impure
from shardviz._torch.prepare.capture.reach import Reach
from shardviz._torch.prepare.capture.structures import ArgumentContents, Builder, Parts, Shape
from shardviz._torch.prepare.capture.weights import Held
from shardviz._torch.prepare.tensors import views
from shardviz._torch.runtime import custom_gradients, host_tensors
from shardviz._torch.runtime.custom_gradients import AppliedFunction
from shardviz._torch.runtime.environment import running_torch
from shardviz._torch.runtime.modules.module_state import LENDING, restorer


def require_compilable(applied: AppliedFunction) -> None:
    """Raises Impure unless its `backward` can be a part of the program.

    It may use only its context, libraries, and functions that do likewise. And it may take no index
    from a tensor, since a backward program can't report one that is out of range.
    """
    code = getattr(applied.backward, "__code__", None)
    place = f"{code.co_filename}:{code.co_firstlineno}" if code else ""
    values = [applied.backward, *(v for v in applied.context if not isinstance(v, torch.Tensor))]
    seen: set[int] = set()
    if not all(purity.is_constant(value) or _is_self_contained(value, seen) for value in values):
        raise Impure("has a backward pass that uses values from outside", place)
    if applied.backward_checks():
        raise Impure("has a backward pass that checks a tensor's values, such as an index", place)


def _is_self_contained(function: Any, seen: set[int]) -> bool:
    if id(function) in seen:
        return True
    seen.add(id(function))
    if not callable(function) or isinstance(function, partial | MethodType | torch.nn.Module):
        return False
    author = purity.author_of(purity.home_of(function))
    if author in (Author.TRUSTED, Author.LIBRARY):
        wrapped = getattr(function, "__wrapped__", None)
        return purity.is_pure(function) and (not wrapped or _is_self_contained(wrapped, seen))
    if not isinstance(function, FunctionType) or function.__closure__:
        return False
    codes = [function.__code__]
    for code in codes:
        codes += nested_in(code)
    lines = [line for code in codes for line in lines_of(code).values()]
    paths = [path for line in lines for path in line.paths]
    is_fixed = all(_leads_to_code(function, path, seen) for path in paths)
    return is_fixed and not any(line.imports for line in lines)


def _leads_to_code(function: Any, path: list[str], seen: set[int]) -> bool:
    """Or to a constant of a library's, such as `math.pi`."""
    value, owner = function.__globals__.get(path[0], function.__builtins__.get(path[0])), None
    for name in path[1:]:
        if not isinstance(value, ModuleType):
            break
        value, owner = getattr(value, name, None), value
    is_librarys = owner and purity.author_of(owner.__name__) is Author.TRUSTED
    if is_librarys and purity.is_pure(owner) and purity.is_constant(value):
        return True
    return _is_self_contained(value, seen)


Forward = Callable[..., Any]


@dataclass
class TracedCall:
    """The program takes the module's arrays, the arguments' and a seed.

    It gives the results, then the new values of the written arrays, and then the checks.
    """

    program: Any = None
    result: Shape = None
    result_count: int = 0
    refills: list[tuple[int, Shape]] = field(default_factory=list)
    """The new contents of those objects among the arguments that the call has changed."""
    stores: list[tuple[dict[str, Any], str, Shape]] = field(default_factory=list)
    """The tensors that it has set as attributes or buffers of its modules."""
    aliases: list[views.TracedView] = field(default_factory=list)
    written: list[int] = field(default_factory=list)
    errors: list[tuple[type[Exception], str]] = field(default_factory=list)
    may_catch_errors: bool = False
    """Whether its Python might have handled one of those errors."""
    is_random: bool = False
    side_effect: Impure | None = None
    """A write of plain Python values, which has happened, and which the program won't repeat."""


class Tracer:
    """Traces one call. If that raises, it has left no trace in anything that it could reach.

    Args:
        arranged: Within it, the module is ready to be traced, and it gives the function to call.
        held: The module's tensors.
        given: The parts of the arguments, and of the tensors' own attributes.
        shape: That of `(args, kwargs)`, and that of those attributes by their tensors' numbers.
    """

    def __init__(
        self,
        arranged: Callable[[Any, Any], contextlib.AbstractContextManager[Forward]],
        held: Held,
        given: Parts,
        shape: Shape,
    ) -> None:
        self._arranged, self._held, self._given, self._shape = arranged, held, given, shape
        self._lent: set[int] = set()
        self.reach = Reach(lambda value: is_among(value, self._lent))
        self._observer = Observer(self.reach)

    def trace(
        self, arrays: list[jax.Array], seed: Any, judge: Callable[[TracedCall], None]
    ) -> TracedCall:
        """`judge` may refuse the finished trace, by raising Impure."""
        self._trace, self._has_gradients = TracedCall(), torch.is_grad_enabled()
        try:
            with LENDING, contextlib.ExitStack() as self._lending:
                self._trace.program = jax.jit(self._run).trace(arrays, seed).jaxpr
                # JAX makes an argument of a value that has escaped from an inner transform.
                if len(self._trace.program.in_avals) > len(arrays) + 1:
                    raise Impure("keeps a tensor that a recomputed block has made")
                judge(self._trace)
        except (Exception, Impure) as error:
            raise verdict_on(error, error.__traceback__) from error
        return self._trace

    def _run(self, arrays: list[jax.Array], seed: jax.Array) -> list[Any]:
        def random_key() -> jax.Array:
            self._trace.is_random = True
            return jax.random.key(seed)

        # Under inference mode, torch decomposes no op for torchax.
        with torch.inference_mode(False), running_torch(random_key), checks.collected() as made:
            originals, count = [*self._held.tensors, *self._given.tensors], len(self._held.tensors)
            lent = list(map(torchax_tensors.stand_in, originals, arrays))
            self._lent = set(map(id, lent))
            builder = Builder((), lent[count:], torchax_device.DEVICE)
            (args, kwargs), attributes = map(builder.build, self._shape)
            for number, own in attributes.items():
                vars(lent[number]).update(own)
            known = [*lent[:count], *builder.objects]
            snapshot = ArgumentContents(known)

            # These last until the trace has been judged.
            self._lending.enter_context(self._held.replaced_by(lent[:count]))
            with no_grad.as_for_the_caller(self._has_gradients):
                forward = self._lending.enter_context(self._arranged(args, kwargs))
                self._lending.enter_context(self._undone_on_error())
                result = self._observed(forward, args, kwargs)
            if not purity.are_same(torchax_tensors.users_attributes(lent), attributes):
                raise Impure("sets an attribute of a tensor")
            results = self._results(result, known, snapshot, lent)
            writes = self._writes(lent, arrays)
            self._note_side_effects()
            self._trace.errors = [(check.error, check.message) for check in made]
            self._trace.may_catch_errors = bool(made) and self._observer.has_seen_handler
            return [*results, *writes, *([jnp.stack([c.passed for c in made])] if made else [])]

    @contextlib.contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        restore = restorer(self._held.modules[0])  # also what torch's own methods have written
        try:
            yield
        except BaseException:
            self.reach.undo()
            restore()
            raise

    def _observed(self, forward: Forward, args: Any, kwargs: Any) -> Any:
        for value in (self._held.modules[0], forward, *self._given.foreign):
            self.reach.add(value, True)
        for module in self._held.modules[1:]:
            self.reach.add_hooks(module)
        for value in self._given.objects:
            self.reach.add(None if isinstance(value, torch.Tensor) else type(value), False)
        with (
            host_tensors.admitting(is_reused=True),
            custom_gradients.noted() as functions,
            self._observer.observing(),
        ):
            result = forward(*args, **kwargs)
        for function in functions if self._has_gradients else ():
            require_compilable(function)
        return result

    def _results(
        self, result: Any, known: list[Any], snapshot: ArgumentContents, lent: list[Any]
    ) -> list[jax.Array]:
        """All that the caller will see: what is returned, put into an argument, or stored."""
        parts, trace = Parts(known, lambda value: id(value) in self.reach.seen), self._trace
        trace.result = parts.add(result)
        trace.refills = [(n, parts.add_contents(known[n])) for n in snapshot.changed()]
        own = {id(s) for m in self._held.modules for s in torch_internals.settable_stores(m)}
        for space, name in self.reach.changed_names():
            value = space.values.get(name)
            if id(space.values) in own and _are_tensors(value):
                trace.stores.append((space.values, name, parts.add(value)))  # type: ignore[arg-type]
                space.undo(name)
        for value in parts.foreign:
            is_old = id(value) in self.reach.seen or isinstance(value, type)
            if not (is_old or purity.is_constant(value)):
                raise Impure(f"returns a {type(value).__name__}, which can't be made again")
        if torchax_tensors.users_attributes(parts.tensors):
            raise Impure("sets an attribute of a tensor")
        trace.result_count, trace.aliases = len(parts.tensors), views.among(lent, parts.tensors)
        return [jnp.array(array_of(t)) if _is_on_host(t) else _array(t) for t in parts.tensors]

    def _writes(self, lent: list[Any], arrays: list[jax.Array]) -> list[jax.Array]:
        pairs = enumerate(zip(lent, arrays, strict=True))
        writes = {n: tensor.jax() for n, (tensor, old) in pairs if tensor.jax() is not old}
        for number, new in writes.items():
            if (new.shape, new.dtype) != (arrays[number].shape, arrays[number].dtype):
                raise Impure("changes the shape or the dtype of a tensor in place")
        self._trace.written = list(writes)
        return list(writes.values())

    def _note_side_effects(self) -> None:
        """What a library notes in its own globals doesn't count, unless it is traced."""
        changes = [
            (space.label or name, space.used.get(name, ""), space.is_strict, space.values.get(name))
            for space, name in self.reach.changed_names()
        ]
        changes += [(c.name, c.place, c.is_strict, c.read()) for c in self.reach.changed_contents()]
        for name, place, is_strict, value in changes:
            verdict = Impure(f"changes {name or 'an argument'} in Python", place)
            if self._holds_tracer(value):
                raise verdict
            if is_strict:
                self._trace.side_effect = verdict

    def _holds_tracer(self, value: object) -> bool:
        pending, seen = [value], set(self.reach.seen)
        while pending:
            value = pending.pop()
            if is_on_jax(value) or issubclass(type(value), jax.core.Tracer):
                return True
            if id(value) not in seen and not issubclass(type(value), type | ModuleType):
                seen.add(id(value))
                if type(value) is FunctionType:  # but not its globals
                    pending += [value.__closure__, value.__defaults__]
                else:
                    pending += gc.get_referents(value)
        return False


def is_among(value: object, tensors: set[int]) -> bool:
    """Whether it is one of the tensors with these ids, or a tuple of them."""
    if type(value) is tuple and value:
        return all(is_among(item, tensors) for item in value)
    return id(value) in tensors


def _are_tensors(value: object) -> bool:
    if type(value) is tuple and value:
        return all(map(_are_tensors, value))
    return isinstance(value, torch.Tensor)


def _is_on_host(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not is_on_jax(value)


def _array(value: Any) -> jax.Array:
    return value.jax() if is_on_jax(value) else value
