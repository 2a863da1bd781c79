"""A one-layer model, and a way to run a script with it both on the CPU and prepared."""

import pytest
import torch
from torch import nn

X = torch.randn(8, 8, generator=torch.manual_seed(1))


class Around(nn.Module):
    def __init__(self, function=lambda model, x: model.layer(x).tanh()):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.function = nn.Linear(8, 8), function

    def forward(self, x):
        return self.function(self, x)


def assert_alike(script, prepare):
    """A script takes the function that prepares, and returns tensors."""
    found = [tensor.detach().cpu() for tensor in script(prepare)]
    torch.testing.assert_close(found, list(script(lambda model, *_: model)), rtol=1e-4, atol=1e-5)


def op_by_op(reason=""):
    """Expects the warning that a model takes the slower way."""
    return pytest.warns(UserWarning, match=f"runs op by op.*{reason}")


def trained(model, x=X, before_step=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        before_step()
        optimizer.step()
    return list(model.parameters())
