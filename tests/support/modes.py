"""The ways in which PyTorch traces a function of one tensor. Importing this needs PyTorch."""

import torch
from torch._subclasses import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import make_fx


def under(mode, function, x):
    with mode:
        return function(x)


def export(function, x):
    class Module(torch.nn.Module):
        def forward(self, x):
            return function(x)

    return torch.export.export(Module(), (x,), strict=False).module()


TRACERS = {
    "make_fx": lambda function, x: make_fx(function)(x),
    "make_fx before dispatch": lambda function, x: make_fx(function, pre_dispatch=True)(x),
    "jit.trace": lambda function, x: torch.jit.trace(function, x),
    "export": export,
    "fake": lambda function, x: under(FakeTensorMode(allow_non_fake_inputs=True), function, x),
    "functional": lambda function, x: under(FunctionalTensorMode(), function, x),
}
