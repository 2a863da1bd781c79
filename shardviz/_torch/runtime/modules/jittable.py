"""Compiled torch modules, with `params` and `buffers` as ordinary dicts that follow the model."""

import contextlib
import enum
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

import jax
import numpy as np
import torch

from shardviz._compat import jax_internals, torch_internals, torchax_tensors
from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._core.types import Tree
from shardviz._sharding import static_values
from shardviz._torch.compat.transformers_trees import is_cache
from shardviz._torch.ops import no_grad
from shardviz._torch.ops.inplace.resharding import is_traced
from shardviz._torch.ops.known_shardings import sharding_of_stack
from shardviz._torch.runtime.crossing import flatten, jax_view, stops_at_caches, torch_view
from shardviz._torch.runtime.environment import running_torch
from shardviz._torch.runtime.jit import jit, written
from shardviz._torch.runtime.modules.module_state import LENDING, State, Tensors

_LARGEST_ARRAY = 4096
_SCALARS = (bool, int, float, str, type(None), enum.Enum, torch.dtype, np.generic)


class _Itself:
    """Compares by identity, and keeps its object alive, so that no other gets the same id."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def settings(module: torch.nn.Module) -> Hashable:
    """Changes with the modules' modes, hooks and plain attributes, such as a dropout rate."""
    return tuple((type(part), id(part), summary(vars(part), depth=2)) for part in module.modules())


def flags(module: torch.nn.Module) -> list[bool | str]:
    return [v for part in module.modules() for v in vars(part).values() if type(v) in (bool, str)]


def summary(value: object, depth: int) -> object:
    if depth and isinstance(value, dict):
        # This runs on every call, and most of a module's dicts are empty tables of hooks.
        items = [(key, item) for key, item in value.items() if not isinstance(item, dict) or item]
        return tuple([(key, summary(item, depth - 1)) for key, item in items])
    if isinstance(value, _SCALARS):
        return value
    if depth and isinstance(value, list | tuple):
        return tuple([summary(item, depth - 1) for item in value])
    if isinstance(value, torch.Tensor | torch.nn.Module):
        return "part"
    if isinstance(value, np.ndarray) and value.size <= _LARGEST_ARRAY:
        return value.shape, value.tobytes()
    if callable(value):
        return _Itself(value)
    return type(value), summary(getattr(value, "__dict__", None), depth) if depth else None


class _Buffers(dict[str, Any]):
    """A dict, as in torchax, that is also the method which it hides."""

    model: torch.nn.Module

    def __call__(self, recurse: bool = True) -> Iterator[torch.Tensor]:
        return self.model.buffers(recurse)


def _split(buffers: _Buffers) -> tuple[Any, Any]:
    names = tuple(sorted(buffers))
    return [(jax.tree_util.DictKey(name), buffers[name]) for name in names], names


def _join(names: Any, values: Any) -> Any:
    """A plain dict, so that a step which is fed its own result compiles once."""
    return dict(zip(names, values, strict=True))


jax.tree_util.register_pytree_with_keys(_Buffers, _split, _join)


class TensorDicts:
    """Hands out the dicts, and moves what users put in them into the model.

    `params` must be a plain dict to match optimizer state and shardings as a pytree, so it can't
    report writes. They are found by comparing it with a copy.
    """

    _copy: Tensors

    def __init__(self, model: torch.nn.Module, merge_ties: bool) -> None:
        self._model, self.merge_ties = model, merge_ties
        self._forget()

    def current(self) -> tuple[Tensors, Tensors]:
        self.flush()
        params, buffers = State(self._model, self.merge_ties).split()
        if (_ids(params), _ids(buffers)) != (_ids(self._params), _ids(self._buffers)):
            self._hand_out(params, buffers)
        return self._params, self._buffers

    def assign(self, tensors: Mapping[str, Any]) -> None:
        self.flush()
        State(self._model, self.merge_ties).assign(tensors)
        self._forget()

    def flush(self) -> None:
        held = self._params | self._buffers
        changed = {name: new for name, new in held.items() if new is not self._copy.get(name)}
        if changed:
            self._copy = held  # first, so that a bad item raises only once
            State(self._model, self.merge_ties).assign(changed)

    def _forget(self) -> None:
        self._hand_out({}, {})

    def _hand_out(self, params: Tensors, buffers: Tensors) -> None:
        self._params, self._buffers, self._copy = params, _Buffers(buffers), params | buffers
        self._buffers.model = self._model


def _ids(tensors: Tensors) -> dict[str, int]:
    return {name: id(tensor) for name, tensor in tensors.items()}


Method = str | Callable[..., Any]
Model = TypeVar("Model", bound=torch.nn.Module)


class JittableModule(torch_internals.WatchedModule):
    """A module whose forward pass is compiled. It shares all its state with `m`.

    Weights are arguments of the compiled program, so new values need no compilation. Arguments
    that are not tensors are static.

    Args:
        m: The module.
        extra_jit_args: Options for `jax.jit` of a function `(params, buffers, *args, **kwargs)`.
        dedup_parameters: List a tied tensor once, under its first name.
    """

    __module__ = "shardviz.interop"
    # The wrapper's own state is in slots, because its __dict__ is the model's.
    __slots__ = ("_dicts", "_inner", "_jitted", "_options", "_programs")

    def __init__(
        self,
        m: torch.nn.Module,
        extra_jit_args: Mapping[str, Any] | None = None,
        dedup_parameters: bool = True,
    ) -> None:
        if not isinstance(m, torch.nn.Module):
            raise TypeError(f"JittableModule wraps a torch module, not {m!r:.60}. Use jax_jit.")
        m = m._model if isinstance(m, JittableModule) else m
        object.__setattr__(self, "_inner", m)
        object.__setattr__(self, "__dict__", vars(m))
        object.__setattr__(self, "_dicts", TensorDicts(m, dedup_parameters))
        object.__setattr__(self, "_options", dict(extra_jit_args or {}))
        object.__setattr__(self, "_jitted", set())
        object.__setattr__(self, "_programs", {})

    @property
    def params(self) -> Tensors:
        """The trainable parameters by name. Assigning to it, or to an item, updates the model."""
        return self._dicts.current()[0]

    @params.setter
    def params(self, tensors: Mapping[str, Any]) -> None:
        self._dicts.assign(tensors)

    @property
    def buffers(self) -> Any:
        """Like `params`, for all other tensors. Calling it gives `torch.nn.Module.buffers()`."""
        return self._dicts.current()[1]

    @buffers.setter
    def buffers(self, tensors: Mapping[str, Any]) -> None:
        self._dicts.assign(tensors)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.jittable_call("forward", *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)  # the model's hooks run inside the program

    def make_jitted(self, key: str) -> None:
        """Compiles another method too, from its next call through this wrapper."""
        _method(self._inner, key)
        self._jitted.add(key)

    def functional_call(
        self,
        method_or_name: Method,
        params: Mapping[str, Any],
        buffers: Mapping[str, Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Runs a method, or `function(model, ...)`, on the given tensors, without compiling it.

        Tensors left out are the model's own. Updates are written to the tensors passed in.
        """
        model = self._model
        if callable(method_or_name):
            method: Callable[..., Any] = functools.partial(method_or_name, model)
        else:
            method = model if method_or_name == "forward" else _method(model, method_or_name)
        args, kwargs = _on_jax((args, kwargs))
        with (
            LENDING,
            running_torch(),
            State(model, self._dicts.merge_ties).substituted({**params, **buffers}),
        ):
            return method(*args, **kwargs)

    def jittable_call(self, method_name: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a method compiled."""
        state = State(self._model, self._dicts.merge_ties)
        params, buffers = state.split()
        own = params | buffers
        arrays = jax_view(own)
        lent = torch_view(arrays)
        result = self._program(method_name, tuple(map(sharding_of_stack, own.values())))(
            {name: lent[name] for name in params},
            {name: lent[name] for name in buffers},
            *hidden(args),
            **hidden(kwargs),
        )
        news = ((name, written(arrays[name], lent[name])) for name in own)
        state.commit(own, {name: new for name, new in news if new is not None})
        return revealed(result)

    def _program(self, method: Method, stacks: Hashable) -> Callable[..., Any]:
        """Experts are traced for the layouts of their `stacks`."""
        has_gradients = torch.is_grad_enabled() or jax_internals.is_transforming()
        with LENDING:
            key = method, stacks, has_gradients, settings(self._inner)

        def call(params: Tensors, buffers: Tensors, /, *args: Any, **kwargs: Any) -> Any:
            before = flags(self._inner)
            with no_grad.as_for_the_caller(has_gradients):
                result = self.functional_call(
                    method, params, buffers, *revealed(args), **revealed(kwargs)
                )
            if flags(self._inner) == before:
                # A counter that tracing itself advances would otherwise make every call trace.
                later = method, stacks, has_gradients, settings(self._inner)
                self._programs.setdefault(later, self._programs[key])
            return hidden(result)

        if key not in self._programs:
            self._programs[key] = jit(call, self._options)
        return self._programs[key]

    def _before_parameters_are_read(self) -> None:
        self._dicts.flush()

    @property
    def _model(self) -> Any:
        self._dicts.flush()
        return self._inner

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Makes `isinstance` true for the model's class, as well as for this one."""
        return type(self._inner)

    def __getattr__(self, name: str) -> Any:
        if name in self._jitted:
            return functools.partial(self.jittable_call, name)
        return getattr(self._model, name)

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = (self._model, self._options, self._dicts.merge_ties)
        return JittableModule, arguments, tuple(self._jitted)

    def __setstate__(self, jitted: Any) -> None:
        self._jitted.update(jitted)

    def __repr__(self) -> str:
        return f"JittableModule({self._inner!r})"

    def train(self, mode: bool = True) -> Self:
        self._inner.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.load_state_dict(*args, **kwargs)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.named_buffers(*args, **kwargs)


def compile_nn_module(module: Model, methods: Iterable[str] | None = None) -> Model:
    """Compiles a module's methods in place, by default `forward`, and returns the module.

    Unlike with a JittableModule, the module's other methods, such as `generate`, then call them.
    """
    wrapper = JittableModule(module)
    model = wrapper._inner
    names = ["forward"] if methods is None else [methods] if isinstance(methods, str) else methods
    for name, method in {name: _method(model, name) for name in names}.items():
        if not isinstance(method, _CompiledMethod):
            setattr(model, name, _CompiledMethod(wrapper, method))
    return module


class _CompiledMethod:
    """Not a closure, so that a deep copy of the module runs on its own weights."""

    def __init__(self, wrapper: JittableModule, method: Callable[..., Any]) -> None:
        self._wrapper = wrapper
        self.__wrapped__ = method  # `generate` reads the signature

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper.jittable_call(self._uncompiled, *args, **kwargs)

    def _uncompiled(self, _model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


@contextlib.contextmanager
def uncompiled(module: torch.nn.Module) -> Iterator[None]:
    """Undoes `compile_nn_module` for a while, so that hooks run even if a program is cached."""
    compiled = {k: v for k, v in vars(module).items() if isinstance(v, _CompiledMethod)}
    vars(module).update({name: method.__wrapped__ for name, method in compiled.items()})
    try:
        yield
    finally:
        vars(module).update(compiled)


def unwrapped(module: Any) -> torch.nn.Module:
    """The model inside our JittableModule or torchax's, or else the module itself."""
    if parts := torchax_tensors.jittable_parts(module):
        return parts[0]
    return module._model if isinstance(module, JittableModule) else module


def hidden(tree: Tree) -> Tree:
    return static_values.hide(tree, _is_dynamic, stops_at_caches)


def revealed(tree: Tree) -> Tree:
    return static_values.reveal(tree, stops_at_caches)


def _is_dynamic(value: object) -> bool:
    if isinstance(value, torch.Tensor | jax.Array | np.ndarray) or is_cache(value):
        return True
    parts = () if callable(value) else getattr(value, "__dict__", {}).values()
    hides_result = any(is_on_jax(part) and is_traced(part.jax()) for part in parts)
    if hides_result or not static_values.is_hashable(value):
        fault = "holds its results" if hides_result else "is neither a tensor nor hashable"
        raise TypeError(
            f"A compiled method can't take or return a {type(value).__name__}, which {fault}. "
            "Use a dict, or register its class with jax.tree_util."
        )
    return False


def _method(model: torch.nn.Module, name: str) -> Callable[..., Any]:
    method = getattr(model, name, None)
    if not callable(method) or isinstance(method, torch.nn.Module):
        raise AttributeError(f"{type(model).__name__} has no method {name!r}.")
    return method


def _on_jax(tree: Tree) -> Tree:
    values, structure = flatten(tree)
    on_host = {id(v) for v in values if isinstance(v, torch.Tensor) and not is_on_jax(v)}
    if not on_host:
        return tree
    return structure.unflatten(torch_view(jax_view(v)) if id(v) in on_host else v for v in values)
