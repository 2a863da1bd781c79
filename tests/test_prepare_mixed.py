"""Random scripts, which mix all that a prepared model has to follow, give the CPU's results."""

import io
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import shardviz as sv
from support import sweep

pytestmark = pytest.mark.filterwarnings("ignore:.*runs op by op", "ignore::FutureWarning")
WIDTH = 8


def scaled(_, x, outside):
    return x * outside.options["scale"]


def scaled_by_thread(_, x, outside):
    return x * outside.local.scale


def taught(_, x, outside):
    return x - outside.teacher


def dropped(block, x, outside):
    return x if block.training and outside.generator.random() < 0.5 else block.gate(x)


def noisy(_, x, outside):
    return x + float(outside.numpy_generator.normal())


def counted(block, x, _):
    block.calls += 1
    return x * (1 + block.calls % 3)


def hashed(block, x, _):
    block.seen += 2**30 + x.numel()
    return x + block.gate.weight[block.seen * 50257 % WIDTH]


def with_aux_loss(block, x, _):
    block.aux = block.gate(x).square().mean()
    return x


def remembering(block, x, _):
    x = x + block.memory
    block.memory = x.mean(0).detach()
    return x


def branching(block, x, _):
    return block.gate(x) if x.sum() > 0 else -x


def normed(block, x, _):
    return block.norm(x)


def written_through_a_view(_, x, __):
    x = x.clone()
    x[:, ::2].mul_(0.5)
    return x


QUIRKS = [
    *(scaled, scaled_by_thread, taught, dropped, noisy, counted, hashed, with_aux_loss),
    *(remembering, branching, normed, written_through_a_view),
]


class Block(nn.Module):
    def __init__(self, quirk, outside):
        super().__init__()
        self.quirk, self.outside = quirk, outside
        self.layer, self.gate = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm, self.seen = nn.BatchNorm1d(WIDTH), nn.Buffer(torch.tensor(0))
        self.calls, self.aux, self.memory = 0, torch.zeros(()), torch.zeros(WIDTH)

    def forward(self, x):
        return self.quirk(self, self.layer(x).tanh(), self.outside)


class Net(nn.Module):
    def __init__(self, quirks, outside):
        super().__init__()
        self.embedding = nn.Embedding(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block(quirk, outside) for quirk in quirks)

    def forward(self, ids, notes):
        x = self.embedding(ids)
        for number, block in enumerate(self.blocks):
            x = notes[number] = block(x)
        return x


class Script:
    """Each public method is something that may happen next, and returns what to compare."""

    def __init__(self, seed, is_prepared):
        torch.manual_seed(seed)
        self._rng = rng = random.Random(seed)
        self._outside = types.SimpleNamespace(
            options={"scale": 1.0},
            local=threading.local(),
            teacher=torch.zeros(WIDTH),
            generator=random.Random(seed),
            numpy_generator=np.random.default_rng(seed),
        )
        self._outside.local.scale, self._hooks, self._kept = 1.0, [], []
        self._dtype = rng.choice([torch.float32, torch.float64])
        self._model = Net(rng.sample(QUIRKS, 3), self._outside).to(self._dtype)
        self._optimizer = torch.optim.SGD(self._model.parameters(), 0.05, momentum=0.5)
        sizes = rng.choice([{"data": 8}, {"data": 2, "model": 4}])
        remat = rng.choice(["none", "full"])
        if is_prepared:
            sv.Mesh(sizes).prepare(self._model, self._optimizer, remat=remat)

    def _ids(self):
        return torch.tensor(self._rng.choices(range(WIDTH), k=self._rng.choice([8, 8, 8, 6])))

    def _block(self):
        return self._rng.choice(self._model.blocks)

    def train(self):
        notes, ids = {}, self._ids()
        loss = functional.cross_entropy(self._model.train()(ids, notes), ids)
        loss = loss + sum(block.aux for block in self._model.blocks)
        self._optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._optimizer.step()
        return loss, norm, notes, self._kept

    def evaluate(self):
        with torch.no_grad():
            return self._model.eval()(self._ids(), {}), self._kept

    def pass_a_bad_id(self):
        ids = self._ids()
        ids[0] = WIDTH
        with pytest.raises(IndexError):
            self._model(ids, {})

    def change_the_outside(self):
        self._outside.options["scale"] = self._outside.local.scale = self._rng.uniform(0.5, 1.5)
        self._outside.teacher.data.add_(0.1)

    def add_a_hook(self):
        hooks = [lambda _, __, y: y / 2, lambda _, __, y: self._kept.append(y.detach())]
        self._hooks.append(self._block().register_forward_hook(self._rng.choice(hooks)))

    def remove_the_hooks(self):
        while self._hooks:
            self._hooks.pop().remove()

    def write_through_numpy(self):
        self._block().layer.weight.detach().numpy()[self._rng.randrange(WIDTH)] = 0

    def freeze_a_layer(self):
        self._block().layer.requires_grad_(False)

    def save_and_load(self):
        torch.save(self._model.state_dict(), file := io.BytesIO())
        state = torch.load(io.BytesIO(file.getvalue()))
        self._model.load_state_dict(state)
        return state, [(block.calls, block.memory) for block in self._model.blocks]


EVENTS = [name for name in vars(Script) if not name.startswith("_")]


def on_host(value):
    return value.detach().cpu() if torch.is_tensor(value) else value


@pytest.mark.parametrize("seed", [*range(8), *map(sweep, range(8, 120))])
def test_a_random_script_gives_the_cpus_results(seed):
    rng, scripts = random.Random(seed), (Script(seed, True), Script(seed, False))
    pairs = [(rng.choice(EVENTS), rng.choice(["train", "train", "evaluate"])) for _ in range(6)]
    for event in ("train", *(name for pair in pairs for name in pair), "save_and_load"):
        outcomes = (getattr(script, event)() for script in scripts)
        found, expected = (torch.utils._pytree.tree_map(on_host, each) for each in outcomes)
        torch.testing.assert_close(
            found, expected, rtol=1e-3, atol=1e-4, msg=f"{event}: {{}}".format
        )
