"""The `forward` of a prepared module, which runs compiled wherever that gives the same result.

Where it doesn't, its Python runs op by op, and each of its submodules gets the same choice.
"""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import MethodType
from typing import Any

import jax
import torch
from jax.sharding import NamedSharding, PartitionSpec

from shardviz._compat import jax_internals
from shardviz._compat.torchax_tensors import is_on_jax, wrap
from shardviz._core.errors import warn
from shardviz._models.blocks import blocks_of
from shardviz._models.compat import transformers_facts
from shardviz._sharding import arrays as placing
from shardviz._torch.compat import jax_precision, torch_dynamo
from shardviz._torch.compat.aten_ops import Args, Kwargs
from shardviz._torch.compat.transformers_generation import keeping_its_cache
from shardviz._torch.compat.transformers_trees import is_cache
from shardviz._torch.ops import known_shardings
from shardviz._torch.ops.known_shardings import ActivationAxes
from shardviz._torch.prepare import generate
from shardviz._torch.prepare.capture.compiler import CallCache, Compiler
from shardviz._torch.prepare.capture.purity import Impure
from shardviz._torch.prepare.capture.structures import Parts
from shardviz._torch.prepare.placer import Followers, Placer, example_count
from shardviz._torch.runtime import host_tensors, remat
from shardviz._torch.runtime.modules.batch_split import BatchSplit


@contextlib.contextmanager
def arranged(
    module: torch.nn.Module,
    forward: Callable[..., Any],
    axes: ActivationAxes,
    blocks: list[torch.nn.Module],
    policy: str,
    is_part: bool,
) -> Iterator[Callable[..., Any]]:
    """Gives the function to trace for `forward`. A part is a submodule that is compiled alone."""
    inner, split = list(module.modules())[1:], BatchSplit(axes.mesh, axes.batch)
    with contextlib.ExitStack() as undo:
        undo.enter_context(known_shardings.assuming_axes(axes))
        for each in inner if axes.batch else ():
            undo.enter_context(each.register_forward_hook(split))
        for block in set(blocks).intersection(inner):
            undo.callback(_put_back, block, vars(block).get("forward"))
            vars(block)["forward"] = partial(_recomputed, block.forward, axes, policy)
        if any(module in block.modules() for block in blocks):
            forward = partial(_recomputed, forward, axes, policy)
        yield partial(_split_after, forward, split) if is_part and axes.batch else forward


def _split_after(
    forward: Callable[..., Any], split: BatchSplit, /, *args: Any, **kwargs: Any
) -> Any:
    output = forward(*args, **kwargs)
    # An argument that is passed through has to stay the same object.
    return output if any(output is each for each in args) else split.constrained(output)


def _put_back(block: torch.nn.Module, own: object) -> None:
    vars(block).pop("forward", None)
    vars(block).update({"forward": own} if own else {})


def _recomputed(
    forward: Callable[..., Any], axes: ActivationAxes, policy: str, /, *args: Any, **kwargs: Any
) -> Any:
    if any(map(is_cache, (*args, *kwargs.values()))):  # which it would fill a second time
        return forward(*args, **kwargs)
    first = args[0].jax() if args and is_on_jax(args[0]) else None
    if (
        first is None
        or first.ndim != 3
        or not (over := axes.dividing(axes.tensor, first.shape[-1]))
    ):
        return remat.checkpoint(forward, args, kwargs, remat.POLICIES[policy])

    def held(array: jax.Array, features: Any) -> torch.Tensor:
        spec = PartitionSpec(axes.dividing(axes.batch, len(array)), None, features)
        return wrap(jax.lax.with_sharding_constraint(array, NamedSharding(axes.mesh, spec)))

    def block(_: torch.nn.Module, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        return forward(held(x.jax(), None), *args, **kwargs)

    # The input is all that is kept, so each device of the tensor axis keeps a part of it.
    bound = MethodType(block, getattr(forward, "__self__", torch.nn.Identity()))
    return remat.checkpoint(bound, (held(first, over), *args[1:]), kwargs, remat.POLICIES[policy])


_is_traced: ContextVar[bool] = ContextVar("inside a traced module", default=False)
_is_op_by_op: ContextVar[bool] = ContextVar("inside a module that runs op by op", default=False)
_CREDIT, _CREDIT_OF_A_PART = 6, 2


@dataclass(eq=False)
class Preparation:
    """What the modules of one prepared model share."""

    model: torch.nn.Module
    placement: Placer
    remat: str
    has_warned: bool = field(default=False, init=False)

    @cached_property
    def gradients(self) -> Followers:
        return Followers(self.model, self.placement, "gradient")

    def install(self, module: torch.nn.Module) -> None:
        vars(module)["forward"] = PreparedForward(module, self)


class PreparedForward:
    def __init__(self, module: torch.nn.Module, preparation: Preparation) -> None:
        own = vars(module).get("forward")
        self._own: Any = own._own if isinstance(own, PreparedForward) else own
        self.__self__, self.preparation = module, preparation

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._own or type(self.__self__).forward.__get__(self.__self__)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PreparedForward":
        module, own = copy.deepcopy(self.__self__, memo), self.preparation
        if id(own.model) in memo:
            new = Preparation(memo[id(own.model)], own.placement, own.remat)
            twin = PreparedForward(module, memo.setdefault(id(own), new))
        else:
            twin = PreparedForward(module, Preparation(module, own.placement, own.remat))
        twin._own = copy.deepcopy(self._own, memo)
        return twin

    def __reduce__(self) -> Any:
        return getattr, (self.__self__, "forward")  # a pickled model is a plain one

    @torch_dynamo.skipped
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_traced.get():
            return self.__wrapped__(*args, **kwargs)
        if jax_internals.is_transforming():
            is_differentiated = self.__self__.training or "labels" in kwargs
            kwargs = self._without_needless_cache(args, kwargs, is_differentiated)
            with host_tensors.admitting(), self._arranged(args, kwargs, is_differentiated) as run:
                return run(*args, **kwargs)
        placing.require_present(self.preparation.placement.mesh, "run the model")
        kwargs = self._without_needless_cache(args, kwargs, torch.is_grad_enabled())
        if isinstance(count := kwargs.get("num_items_in_batch"), int | float):
            kwargs["num_items_in_batch"] = torch.tensor(float(count))  # it changes every step
        return generate.call(self.__self__, self._compiled, self._compiled_or_not, args, kwargs)

    @property
    def _is_part(self) -> bool:
        module = self.__self__
        return not (module is self.preparation.model or transformers_facts.is_model(module))

    @cached_property
    def _compiler(self) -> Compiler:
        credit = _CREDIT_OF_A_PART if self._is_part else _CREDIT
        return Compiler(self.__self__, self.preparation.gradients, self._arranged, credit)

    @property
    def _calls(self) -> CallCache:
        return self._compiler.cache

    def _compiled(self, args: Args, kwargs: Kwargs, donated: Sequence[torch.Tensor] = ()) -> Any:
        with jax_precision.x64():
            return self._compiler.run(args, kwargs, donated)

    def _compiled_or_not(self, args: Args, kwargs: Kwargs, donated: Sequence[Any] = ()) -> Any:
        try:
            return self._compiled(args, kwargs, donated)
        except Impure as verdict:
            reason, place = verdict.args
        result = self._op_by_op(args, kwargs)
        # Only now, since a call that fails anyway needs no warning about its speed.
        if not (self.preparation.has_warned or _is_op_by_op.get()):
            self.preparation.has_warned = True
            warn(
                f"{type(self.__self__).__name__} runs op by op around the submodules that can be "
                f"compiled, which is slower, because it {reason}{f' ({place})' if place else ''}."
            )
        return result

    def _op_by_op(self, args: Args, kwargs: Kwargs) -> Any:
        if not _is_op_by_op.get():
            for module in self.__self__.modules():
                has_forward = type(module).forward is not torch.nn.Module.forward
                if has_forward and not _is_prepared(vars(module).get("forward")):
                    self.preparation.install(module)
        with _setting(_is_op_by_op), self._caching(args, kwargs):
            return self.__wrapped__(*args, **kwargs)

    @contextlib.contextmanager
    def _arranged(
        self, args: Args, kwargs: Kwargs, is_differentiated: bool
    ) -> Iterator[Callable[..., Any]]:
        """Within it, the module is ready to be traced by the function that it gives."""
        module, own = self.__self__, self.preparation
        (given := Parts()).add((args, kwargs))
        axes = known_shardings.current_axes() or own.placement.axes
        examples = example_count(list(filter(is_on_jax, given.tensors)))
        axes = axes._replace(batch=axes.dividing(axes.batch, examples) or ())
        remat = own.remat if is_differentiated else "none"
        layers = blocks_of(own.model if self._is_part else module) if remat != "none" else []
        with (
            _setting(_is_traced),
            self._caching(args, kwargs),
            arranged(module, self.__wrapped__, axes, layers, remat, self._is_part) as run,
        ):
            yield run

    def _caching(self, args: Args, kwargs: Kwargs) -> contextlib.AbstractContextManager[object]:
        is_decoding = _has_cache(args, kwargs) and not torch.is_grad_enabled()
        return keeping_its_cache(self.__self__) if is_decoding else contextlib.nullcontext()

    def _without_needless_cache(
        self, args: Args, kwargs: dict[str, Any], has_gradients: bool
    ) -> dict[str, Any]:
        is_training = self.preparation.remat != "none" or kwargs.get("labels") is not None
        if has_gradients and is_training and not _has_cache(args, kwargs) and self._takes_use_cache:
            return {**kwargs, "use_cache": bool(kwargs.get("use_cache"))}
        return kwargs

    @cached_property
    def _takes_use_cache(self) -> bool:
        module = self.__self__
        base = getattr(module, "get_base_model", lambda: module)()  # PEFT passes its keywords on
        return not self._is_part and "use_cache" in inspect.signature(base.forward).parameters


def _has_cache(args: Args, kwargs: Kwargs) -> bool:
    return any(map(is_cache, (*args, *kwargs.values())))


def _is_prepared(forward: object) -> bool:
    return isinstance(forward, PreparedForward)


@contextlib.contextmanager
def _setting(flag: ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)
