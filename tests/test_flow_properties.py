"""Random programs, whose flows are held against JAX's own answers."""

import itertools
import math
import random

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import shardviz as sv
from support import sampled

MESHES = [{"x": 8}, {"x": 2, "y": 4}, {"x": 4, "y": 2}, {"x": 2, "y": 2, "z": 2}, {"x": 2, "y": 2}]
SEEDS = [1064, *sampled(range(1, 301), every=5)]


def random_sharding(rng, mesh, shape):
    spec = [[] for _ in shape]
    for axis in rng.sample(mesh.axis_names, len(mesh.axis_names)):
        dim = rng.randrange(len(shape) + 1)
        if (
            dim < len(shape)
            and shape[dim] % math.prod(map(mesh.shape.get, [*spec[dim], axis])) == 0
        ):
            spec[dim].append(axis)
    return NamedSharding(mesh, PartitionSpec(*(tuple(axes) or None for axes in spec)))


def random_op(rng, mesh, shape, earlier):
    """Its name, its function, and the shape of its second operand if it has one."""
    rank = len(shape)
    names = ["matmul", "matmul", "reshape", "add", "constraint"]
    names += ["transpose", "sum"] if rank > 1 else []
    name = rng.choice([each for each in names if each != earlier or each == "matmul"])
    dims = rng.sample(range(rank), rank)
    if name == "matmul":
        summed, batch = dims[:1], dims[1 : rng.randint(1, min(2, rank))]
        other = [*(shape[d] for d in summed + batch), rng.choice([8, 16])]
        order = rng.sample(range(len(other)), len(other))
        numbers = (summed, [order.index(0)]), (batch, [order.index(1)] if batch else [])
        return name, lambda a, b: lax.dot_general(a, b, numbers), [other[i] for i in order]
    if name == "add":
        return name, lax.add, shape
    if name == "reshape":
        dim = rng.randrange(rank)
        joins = dim + 1 < rank and (rank > 2 or rng.random() < 0.5)
        halves = [2, shape[dim] // 2] if rng.random() < 0.5 else [shape[dim] // 2, 2]
        middle = [shape[dim] * shape[dim + 1]] if joins else halves
        new = [*shape[:dim], *middle, *shape[dim + 1 + joins :]]
        return name, lambda a: lax.reshape(a, new), None
    if name == "transpose":
        return name, lambda a: lax.transpose(a, [*range(1, rank), 0]), None
    if name == "sum":
        return name, lambda a: lax.reduce_sum(a, dims[:1]), None
    sharding = random_sharding(rng, mesh, shape)
    return name, lambda a: lax.with_sharding_constraint(a, sharding), None


def random_program(seed):
    rng = random.Random(seed)
    sizes = rng.choice(MESHES)
    devices = rng.sample(jax.devices(), math.prod(sizes.values()))
    mesh = Mesh(np.reshape(devices, list(sizes.values())), tuple(sizes))

    def argument(shape):
        return jax.ShapeDtypeStruct(shape, "float32", sharding=random_sharding(rng, mesh, shape))

    value = argument([rng.choice([8, 16, 32]) for _ in range(rng.randint(2, 3))])
    arguments, ops = [value], [(None, None, None)]
    for _ in range(4):
        name, op, other = random_op(rng, mesh, value.shape, ops[-1][0])
        others = [argument(other)] if other else []
        value = jax.eval_shape(op, jax.ShapeDtypeStruct(value.shape, "float32"), *others)
        arguments += others
        ops.append((name, op, len(others)))

    def function(value, *rest, probe=lambda number, value: None):
        rest = iter(rest)
        for number, (_, op, count) in enumerate(ops[1:]):
            value = op(value, *itertools.islice(rest, count))
            probe(number, value)
        return value

    return function, arguments, [name for name, *_ in ops[1:]]


def boxes(layout):
    return {device: tile.index for tile in layout.tiles() for device in tile.devices}


def true_boxes(sharding, shape):
    return {
        device.id: tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))
        for device, index in sharding.devices_indices_map(shape).items()
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_each_step_is_placed_as_jax_says(seed):
    function, arguments, names = random_program(seed)
    flow = sv.flow(function, *arguments)
    assert [step.op for step in flow] == names
    assert [c for step in flow for c in step.collectives] == sv.trace(
        function, *arguments
    ).collectives
    assert boxes(flow[0].inputs[0]) == true_boxes(arguments[0].sharding, arguments[0].shape)
    told = {}

    def probe(number, value):
        jax.debug.inspect_array_sharding(value, callback=lambda s: told.__setitem__(number, s))

    # JAX's probe fails the compilation for a sharding that the mesh's axes can't name.
    named = [number for number, step in enumerate(flow) if step.outputs[0].placement.mesh.named]
    probed = jax.jit(lambda *a: function(*a, probe=lambda n, v: n in named and probe(n, v)))
    probed.lower(*arguments).compile()
    assert sorted(told) == named
    for number, sharding in told.items():
        (output,) = flow[number].outputs
        assert boxes(output) == true_boxes(sharding, output.shape), flow[number]


def mask(layout, box):
    held = np.zeros(layout.shape, bool)
    held[tuple(slice(*span) for span in box)] = True
    return held.ravel()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_device_ends_with_only_what_its_group_had(seed):
    function, arguments, _ = random_program(seed)
    flow = sv.flow(function, *arguments)
    for collective in flow.collectives:
        movement = collective.movement
        assert movement.cause != "unknown"
        if not (movement.before and movement.after):
            continue
        had, has = boxes(movement.before), boxes(movement.after)
        for group in movement.groups:
            is_permute = collective.kind == "collective-permute"
            senders, receivers = (group[:1], group[1:]) if is_permute else (group, group)
            offered = np.any([mask(movement.before, had[device]) for device in senders], axis=0)
            for device in receivers:
                assert not (mask(movement.after, has[device]) & ~offered).any(), collective
    assert flow.to_html().count('class="sv-exchange"') == len(flow.collectives)
