"""Tensors that share memory on the CPU act so when some of them are on the mesh."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from small_scripts import Around, X, assert_alike, op_by_op, trained

VIEWS = {
    "state_dict": lambda model: model.state_dict()["layer.weight"],
    "data": lambda model: model.layer.weight.data,
    "transposed row": lambda model: model.layer.weight.detach().T[2:4],
    "with a graph": lambda model: model.layer.weight[1],
    "parameter": lambda model: nn.Parameter(model.layer.weight.data),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_from_before_follows_the_training(prepare, name):
    def script(prepare):
        view = VIEWS[name](model := Around())
        trained(prepare(model))
        first = view.detach().clone()
        trained(model)
        with torch.no_grad():
            return first, view.clone(), model(view), model.layer.bias + view, view * model(X)[0]

    assert_alike(script, prepare)


def test_a_write_to_a_view_from_before_reaches_the_model(prepare):
    def script(prepare):
        state = (model := Around()).state_dict()
        trained(prepare(model))
        state["layer.weight"][0].zero_()
        state["layer.weight"].data.T[1] += model.layer.bias.detach()
        torch.mul(state["layer.bias"], 2, out=state["layer.bias"])
        return model(X), *trained(model), *state.values()

    assert_alike(script, prepare)


def test_a_state_dict_from_before_is_saved_and_copied_as_it_is_now(prepare):
    def script(prepare):
        model = nn.Sequential(Around(), nn.BatchNorm1d(8))
        state, file = model.state_dict(), io.BytesIO()
        trained(prepare(model))
        count = model[1].num_batches_tracked + state["1.num_batches_tracked"]
        torch.save(state, file)
        copied = copy.deepcopy(state)
        trained(model)
        kept = [*torch.load(io.BytesIO(file.getvalue())).values(), *copied.values()]
        assert {type(tensor) for tensor in kept} == {torch.Tensor}
        return count, *kept

    assert_alike(script, prepare)


@pytest.mark.parametrize("is_set_first", [True, False])
def test_one_vector_behind_all_parameters(prepare, is_set_first):
    def script(prepare):
        model, vector = Around(), torch.linspace(-1, 1, 72)
        vector_to_parameters(vector, (model if is_set_first else prepare(model)).parameters())
        prepare(model)
        vector *= 0.5
        return model(X), *trained(model), vector

    assert_alike(script, prepare)


def test_a_tensor_that_was_swapped_in_and_out_no_longer_follows(prepare):
    def script(prepare):
        weight, average = (model := prepare(Around())).layer.weight, torch.eye(8)
        own, weight.data = weight.data, average
        result, weight.data = model(X), own
        average += 1
        return result, *trained(model), average

    assert_alike(script, prepare)


@pytest.mark.parametrize("prepares_both", [False, True])
def test_two_models_that_were_assigned_one_state(prepare, prepares_both):
    def script(prepare):
        first, second = Around(), Around()
        second.load_state_dict(first.state_dict(), assign=True)
        prepare(first)
        if prepares_both:
            prepare(second)
        trained(first)
        return second(X), *(p.detach() for p in trained(second)), first(X)

    assert_alike(script, prepare)


def test_a_model_that_reads_a_view_from_before(prepare):
    def script(prepare):
        model = Around(lambda m, x: m.layer(x) @ earlier)
        earlier = model.layer.weight.detach()
        return trained(prepare(model))

    with op_by_op("earlier"):
        assert_alike(script, prepare)


def test_a_replaced_parameter_as_an_argument(prepare):
    def script(prepare):
        weight = (model := Around()).layer.weight
        graph = model(X)
        trained(prepare(model))
        with torch.no_grad():
            return model(weight), graph.detach()

    assert_alike(script, prepare)


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_result_that_is_a_view_of_the_batch(prepare, needs_gradient):
    def script(prepare):
        model, source = prepare(Around(lambda m, x: (m.layer(x), x[:, :2]))), X.clone()
        batch = source.requires_grad_(needs_gradient)[2:] * 1
        result, view = model(batch)
        if needs_gradient:
            (result.sum() + view.square().sum()).backward()
        with torch.no_grad():
            view.zero_()
        return batch, view, *([source.grad] if needs_gradient else [])

    assert_alike(script, prepare)


def test_a_result_that_is_a_view_of_a_batch_with_gaps(prepare):
    def script(prepare):
        model, batch = prepare(Around(lambda _, x: x[:, 1])), X.clone()
        model(batch[:, ::2]).zero_()
        return [batch]

    with op_by_op("isn't contiguous"):
        assert_alike(script, prepare)


def test_readers_that_ask_no_subclass_see_the_latest_values(prepare):
    def script(prepare):
        model, other = Around(), Around()
        bias, array = model.layer.bias.data, model.layer.weight.detach().numpy()
        prepare(model)
        other.layer.bias.data, other.layer.weight.data = bias, model.layer.weight.data
        trained(model)
        made = torch.as_tensor(bias, dtype=torch.float64), torch.tensor(array), copy.copy(bias)
        return *made, other(X)

    assert_alike(script, prepare)


def test_a_write_through_numpy_of_a_view_from_before_raises(prepare):
    state = (model := Around()).state_dict()
    prepare(model)
    with pytest.raises(ValueError, match="read-only"):
        state["layer.bias"].numpy()[:] = 5


def test_one_vector_on_the_mesh_behind_all_parameters(prepare):
    def script(prepare):
        model = prepare(Around())
        vector = parameters_to_vector(model.parameters()).detach()
        vector_to_parameters(vector, model.parameters())
        vector *= 0.5
        return model(X), *trained(model), vector

    assert_alike(script, prepare)


def test_gradients_and_optimizer_state_from_before(prepare):
    def script(prepare):
        model, flat = Around(), torch.zeros(72)
        model.layer.weight.grad, model.layer.bias.grad = flat[:64].view(8, 8), flat[64:]
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.step()
        moment = optimizer.state[model.layer.weight]["exp_avg"]
        prepare(model, optimizer)
        model(X).sum().backward()
        flat *= 2
        optimizer.step()
        return flat, moment, model.layer.bias.grad

    assert_alike(script, prepare)
