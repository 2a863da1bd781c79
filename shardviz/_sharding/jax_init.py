"""Runs a JAX constructor on shapes, and then computes each of its arrays in shards."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.sharding import AxisType, Mesh

from shardviz._compat import flax_internals
from shardviz._core.errors import ShardingError, warn
from shardviz._core.types import Tree
from shardviz._inspect.inspection import inspect
from shardviz._inspect.read.leaves import leaves
from shardviz._models.members import is_torch_module
from shardviz._sharding import moving
from shardviz._sharding.sharders.assignment import Sharder
from shardviz._sharding.static_values import partition

Rebuild = Callable[[list[Any]], Tree]


class UsesTorch(BaseException):
    """The constructor turns out to be torch's. No `except Exception` of its own may catch this."""


def initialize(
    build: Callable[..., Any], arguments: Tree, mesh: Mesh, sharder: Sharder, seed: int | None
) -> Any:
    """`arguments` holds those by position and those by name."""
    inputs, with_inputs = _arrays_of(arguments)
    with_outputs: Rebuild

    def construct(inputs: list[jax.Array]) -> list[jax.Array]:
        nonlocal with_outputs
        args, kwargs = with_inputs(inputs)
        model = build(*args, **kwargs)
        if is_torch_module(model):
            raise UsesTorch
        outputs, with_outputs = _arrays_of((model, _nnx_objects((args, kwargs))))
        return outputs

    # On Explicit axes an array is whole until the constructor says otherwise.
    auto = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    with (
        jax.set_mesh(auto),
        flax_internals.annotations_unapplied(),
        _stopping_at_torch(),
        _explained(),
    ):
        program = jax.make_jaxpr(construct)([_shape(array) for array in inputs])
    shapes = [_shape(value) for value in program.out_avals]
    model, _ = with_outputs(shapes)
    _require_suitable(model, seed)
    to = moving.destinations(inspect(model), mesh, sharder)
    chosen = {id(tensor.value): each for tensor, each in zip(to.found, to.shardings, strict=True)}
    whole = jax.NamedSharding(mesh, jax.P())
    # What passes through unchanged, as a model does for its optimizer, is not gathered on the way.
    given = {id(v): x.sharding for v, x in zip(program.jaxpr.invars, inputs, strict=True)}
    own: list[Any] = [given.get(id(variable)) for variable in program.jaxpr.outvars]
    own = [each if getattr(each, "mesh", None) == mesh else whole for each in own]
    shardings = [chosen.get(id(shape), each) for shape, each in zip(shapes, own, strict=True)]
    arrays = _run(program, inputs, [sharding.update(mesh=auto) for sharding in shardings])
    model, used = with_outputs(
        [
            jax.device_put(array, sharding) if id(shape) in chosen else array
            for array, shape, sharding in zip(arrays, shapes, shardings, strict=True)
        ]
    )
    for original, advanced in zip(_nnx_objects(arguments), used, strict=True):
        nnx = sys.modules["flax.nnx"]
        old = dict(jax.tree.leaves_with_path(nnx.state(original)))
        state = jax.tree.map_with_path(
            lambda p, x, old=old: _like(x, old.get(p)), nnx.state(advanced)
        )
        nnx.update(original, state)
    return model


def warn_of_whole_draws() -> None:
    if not jax.config.values["jax_threefry_partitionable"]:
        warn(
            "jax_threefry_partitionable is off, so each random array is drawn whole before it is "
            "split. Call jax.config.update('jax_threefry_partitionable', True), which changes the "
            "numbers that a key gives."
        )


def _run(program: ClosedJaxpr, inputs: list[jax.Array], shardings: list[Any]) -> list[jax.Array]:
    warn_of_whole_draws()
    mesh = shardings[0].mesh
    whole = jax.NamedSharding(mesh, jax.P())
    placed = [
        x if getattr(x.sharding, "mesh", None) == mesh else jax.device_put(x, whole) for x in inputs
    ]
    with jax.set_mesh(mesh):
        return jax.jit(jaxpr_as_fun(program), out_shardings=shardings)(*placed)


def _shape(value: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(
        value.shape, value.dtype, weak_type=getattr(value, "weak_type", False)
    )


def _like(new: Any, old: Any) -> Any:
    """An argument's array keeps its sharding, or stays free to go anywhere."""
    if not isinstance(new, jax.Array):
        return new
    is_placed = isinstance(old, jax.Array) and old.committed
    return jax.device_put(new, old.sharding) if is_placed else _uncommitted(new)


def _uncommitted(array: jax.Array) -> jax.Array:
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        data = _uncommitted(jax.random.key_data(array))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    return jax.numpy.asarray(jax.device_get(array))


def _nnx_objects(tree: Tree) -> list[Any]:
    return list(filter(_is_nnx, jax.tree.leaves(tree, _is_nnx)))


def _is_nnx(value: object) -> bool:
    return flax_internals.is_nnx_object(value) or flax_internals.is_nnx_variable(value)


def _arrays_of(tree: Tree) -> tuple[list[jax.Array], Rebuild]:
    """Each array once, and a function that makes the tree from others, with the same ties."""
    objects, with_objects = partition(
        tree, lambda x: _is_nnx(x) or isinstance(x, jax.Array), _is_nnx
    )
    graph = None
    if any(map(_is_nnx, objects)):  # as pytrees, they would lose what they share
        graph, objects = sys.modules["flax.nnx"].split(objects)
    arrays, with_arrays = partition(objects, lambda x: isinstance(x, jax.Array))
    distinct = {id(array): array for array in arrays}
    order = [id(array) for array in arrays]

    def rebuild(others: list[Any]) -> Tree:
        by_id = dict(zip(distinct, others, strict=True))
        rebuilt = with_arrays(map(by_id.__getitem__, order))
        if graph is not None:
            rebuilt = flax_internals.merged(graph, rebuilt)
        return with_objects(rebuilt)

    return list(distinct.values()), rebuild


@contextlib.contextmanager
def _stopping_at_torch() -> Iterator[None]:
    """Only by running a function can we tell whose it is."""
    if "torch" not in sys.modules:
        yield
        return
    import torch

    from shardviz._compat import torch_modes

    class Stop(torch_modes.DispatchMode):
        def __torch_dispatch__(self, *_: object, **__: object) -> None:
            raise UsesTorch

    class StopAtDevice(torch.overrides.TorchFunctionMode):
        """torch starts a device, or fails to, before it dispatches anything."""

        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if kwargs and kwargs.get("device") is not None:
                raise UsesTorch
            return func(*args, **(kwargs or {}))

    with torch_modes.without_modes(), Stop(), StopAtDevice():
        yield


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise _refusal(
            "it reads an array's values, which don't exist yet. Use jax.numpy for them, or build "
            "the model whole and call shard_model."
        ) from error
    except Exception as error:
        if type(error).__name__ != "TraceContextError":
            raise
        raise _refusal(
            "it changes an NNX object that it wasn't given, such as an nnx.Rngs. Pass that in "
            "init_args or init_kwargs, or make it inside the constructor."
        ) from error


def _refusal(problem: str) -> ShardingError:
    return ShardingError.listing(
        "Can't make this model in shards.", [f"the constructor: {problem}"]
    )


def _require_suitable(model: object, seed: int | None) -> None:
    values = [leaf.value for leaf in leaves(model)]
    if not values and hasattr(model, "init") and hasattr(model, "apply"):
        raise TypeError(
            "A Flax linen module holds no variables. Pass its `init` with a key and a sample "
            "input, or use initialize_flax_sharded."
        )
    if not values or any(isinstance(value, jax.core.Tracer) for value in values):
        raise TypeError(
            "Expected the constructor to give a pytree of arrays, an NNX module or a "
            f"torch.nn.Module, not {type(model).__name__}. Register your classes with "
            "jax.tree_util."
        )
    if seed is not None:
        raise TypeError(
            "seed= is for torch constructors. A JAX one draws from the key or nnx.Rngs that you "
            "give it in init_args or init_kwargs."
        )
