"""Each activation is recognised however it was spelt, and a look-alike is not taken for it."""

import math

import pytest
import torch
from graph_checks import check_float, normal, ops_of, traced
from layer_zoo import Program
from torch import nn
from torch.nn import functional as F

from edge8.exporters.ops.function import function_of


def gelu_erf(x, root=2**0.5):
    return 0.5 * x * (1 + torch.erf(x / root))


def gelu_tanh(x, cubic=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * x**3)))


SPELLINGS = [
    ("relu", nn.ReLU(inplace=True)),
    ("relu", lambda x: x.clamp(min=0)),
    ("relu", lambda x: torch.where(x > 0, x, torch.zeros(()))),
    ("relu", lambda x: torch.where(x > 0, x, torch.zeros_like(x))),
    ("relu6", nn.ReLU6()),
    ("relu6", lambda x: F.relu(x).clamp(max=6)),
    ("leaky_relu", nn.LeakyReLU(0.2, inplace=True)),
    ("leaky_relu", lambda x: torch.maximum(x, 0.1 * x)),
    ("leaky_relu", nn.PReLU()),
    ("elu", nn.ELU(0.5)),
    ("selu", nn.SELU()),
    ("sigmoid", lambda x: 1 / (1 + torch.exp(-x))),
    ("tanh", nn.Tanh()),
    ("step", lambda x: (x >= 0).float()),
    ("silu", nn.SiLU(inplace=True)),
    ("silu", lambda x: x * torch.sigmoid(x)),
    ("silu", lambda x: x.sigmoid().mul_(x)),
    ("swish", lambda x: x * torch.sigmoid(1.702 * x)),
    ("gelu", nn.GELU()),
    ("gelu", gelu_erf),
    ("gelu_tanh", nn.GELU("tanh")),
    ("gelu_tanh", gelu_tanh),
    ("gelu_tanh", lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)))),
    ("mish", nn.Mish()),
    ("mish", lambda x: x * torch.tanh(F.softplus(x))),
    ("softplus", nn.Softplus()),
    ("hardsigmoid", nn.Hardsigmoid()),
    ("hardsigmoid", lambda x: F.relu6(x + 3) / 6),
    ("hardswish", nn.Hardswish(inplace=True)),
    ("hardswish", lambda x: x * F.relu6(x + 3) / 6),
    ("hardswish", lambda x: x * F.hardsigmoid(x)),
]
LOOK_ALIKES = [
    ("gelu", lambda x: gelu_erf(x, 1.42)),
    ("gelu_tanh", lambda x: gelu_tanh(x, 0.045)),
    ("silu", lambda x: x * torch.sigmoid(1.01 * x)),
    ("silu", lambda x: x * torch.sigmoid(x + 0.01)),
    ("silu", lambda x: x * torch.sigmoid(x.flip(1))),
    ("hardswish", lambda x: x * F.relu6(x + 2.9) / 6),
    ("hardswish", lambda x: x * (x + 3).clamp(0, 7) / 6),
    ("hardsigmoid", lambda x: (0.2 * x + 0.5).clamp(0, 1)),
    ("mish", lambda x: x * torch.tanh(F.softplus(x, beta=2))),
    ("relu6", lambda x: x.clamp(0, 6.1)),
    ("relu", lambda x: x.clamp(0, 1e4)),
    ("step", lambda x: (x >= 0.01).float()),
]
# None stands for torch's current exporter.
OPSETS = [11, 13, 17, 20, None]


class Branches(nn.Module):
    """One model for all the functions, since exporting is the slow part."""

    def __init__(self, functions):
        super().__init__()
        self.functions = functions
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in functions)
        self.own = nn.ModuleList(f for f in functions if isinstance(f, nn.Module))

    def forward(self, x):
        return tuple(f(layer(x)) for f, layer in zip(self.functions, self.layers, strict=True))


def canonical(model, opset, folder, shape=(2, 4, 4)):
    x = 4 * normal(*shape)
    batch = {"input": [0]} if opset in (13, 17) else None
    source = traced(model, folder / "m.onnx", x, opset, dynamic_axes=batch) if opset else model
    return check_float(source, {"input": x}, folder)


def name_of_last(value):
    node = value.producer()
    return function_of(node).name if node.op_type == "Activation" else node.op_type


@pytest.mark.parametrize("opset", OPSETS)
def test_each_spelling_becomes_one_named_node(opset, tmp_path):
    model = canonical(Branches([function for _, function in SPELLINGS]), opset, tmp_path)
    assert list(map(name_of_last, model.graph.outputs)) == [name for name, _ in SPELLINGS]
    assert ops_of(model) == {"Linear": len(SPELLINGS), "Activation": len(SPELLINGS)}


@pytest.mark.parametrize("opset", [11, 20])
def test_a_look_alike_keeps_its_own_values(opset, tmp_path):
    model = canonical(Branches([function for _, function in LOOK_ALIKES]), opset, tmp_path)
    for (name, _), value in zip(LOOK_ALIKES, model.graph.outputs, strict=True):
        assert name_of_last(value) != name


@pytest.mark.parametrize("opset", OPSETS)
def test_the_halves_of_a_gate_and_of_a_maxout_become_layers(opset, tmp_path):
    def swiglu(x):
        gate, value = x.chunk(2, -1)
        return F.silu(gate) * value

    functions = [swiglu, F.glu, lambda x: torch.maximum(*x.split(2, -1))]
    model = canonical(Branches(functions), opset, tmp_path)
    assert ops_of(model) == {"Linear": 6, "Activation": 2, "Mul": 2, "Max": 1}


@pytest.mark.parametrize("opset", [11, None])
def test_maxout_by_amax_is_one_reduction(opset, tmp_path):
    model = Program(lambda x, layer: layer(x).reshape(2, 4, 3, 2).amax(-1), nn.Linear(4, 6))
    assert ops_of(canonical(model, opset, tmp_path)) == {"Linear": 1, "Reshape": 1, "ReduceMax": 1}
