"""Each op that needs an integer form, on the runtimes that have no float."""

from functools import cache

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from device_cases import Case, Encoder, Maxout, SpatialGate, normal, sentences, sqnr
from torch import nn

from edge8.exporters.runtimes.open import open_file
from edge8.exporters.runtimes.vela import compile_for_ethos
from edge8.exporters.targets.catalogue import find_target
from edge8.exporters.targets.target import Board
from edge8.exporters.tflite.reader import TfliteFile

TARGETS = ["tflite-micro", "ethos-u55", "qnn"]
PREPARATION = {"GATHER", "CAST", "EQUAL", "LESS", "SELECT_V2", "RESHAPE", "LOGICAL_AND"}


def with_random_gains(module):
    for parameter in module.parameters():
        parameter.data.uniform_(-0.5, 1.5)
    return module


@cache
def case(name):
    torch.manual_seed(0)
    if name.startswith("mask"):
        return Case(Encoder(name), **sentences())
    if name == "maxout":
        return Case(Maxout(), x=normal(40, 16))
    layers = {
        "prelu": [nn.Conv2d(3, 8, 3), with_random_gains(nn.PReLU(8)), nn.MaxPool2d(2)],
        "group norm": [nn.Conv2d(3, 8, 3), with_random_gains(nn.GroupNorm(2, 8))],
        "patches": [nn.Conv2d(3, 8, 4, stride=4)],
        "mean": [nn.Conv2d(3, 8, 3), SpatialGate(), nn.ReLU(), nn.AdaptiveAvgPool2d(1)],
    }[name]
    return Case(nn.Sequential(*layers), input=normal(40, 3, 14, 18))


def left_on_cpu(path, target="ethos-u55"):
    return {
        op.op for op in compile_for_ethos(path, find_target(target), Board(), path.parent).cpu_ops
    }


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["prelu", "group norm", "patches", "mean", "maxout"])
def test_ops_keep_their_accuracy_in_both_widths(name, target, tmp_path):
    for position, least in ((0, 28), (-1, 33)):
        path = case(name).write(target, tmp_path, position)
        assert case(name).sqnr(path) > least
    if target.startswith("ethos"):
        assert not left_on_cpu(path)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "name", [f"mask by {way}" for way in ("filling", "product", "selection", "comparison")]
)
def test_a_masked_encoder_ignores_its_padding(name, target, tmp_path):
    encoder = case(name)
    path = encoder.write(target, tmp_path)
    runner, feed = open_file(path), {key: x[:8] for key, x in encoder.data.items()}
    repadded = feed | {"ids": np.where(feed["mask"], feed["ids"], 7)}
    (found,), (again,) = runner.run(feed), runner.run(repadded)
    assert sqnr(encoder.expected(feed), found) > 32
    step = runner.metadata.outputs[0].scale or 0
    assert sqnr(found, again) > 50 or np.abs(found - again).max() < 1.01 * step
    assert (
        max(choice.writes.high for choice in encoder.plan.choices.values() if choice.writes) < 500
    )
    if target.startswith("ethos"):
        assert left_on_cpu(path) <= PREPARATION
    if target != "qnn":
        tensors = Interpreter(str(path)).get_tensor_details()
        assert not any(np.dtype(tensor["dtype"]).kind == "f" for tensor in tensors)


def test_truth_values_keep_their_type_in_a_compiled_file(tmp_path):
    path = case("mask by filling").write("ethos-u55", tmp_path)
    compiled = compile_for_ethos(path, find_target("ethos-u55"), Board(), tmp_path).compiled
    ops = {op.op: op for op in TfliteFile(compiled.read_bytes()).ops()}
    assert ops["EQUAL"].outputs[0].type == ops["SELECT_V2"].inputs[0].type == "bool"
    assert ops["SELECT_V2"].outputs[0].type == "int16"


class Spread(nn.Module):
    """Rows whose sizes span a factor of 200 meet a norm, though the boundary is int8."""

    def __init__(self, norm):
        super().__init__()
        self.norm = with_random_gains(norm)
        self.register_buffer("sizes", torch.logspace(0, 2.3, 6)[:, None])

    def forward(self, x):
        return self.norm(x * self.sizes)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("norm", [nn.LayerNorm(45), nn.RMSNorm(45), nn.LayerNorm(45, eps=4.0)])
def test_a_norm_is_accurate_in_every_row_whatever_its_size(norm, target, tmp_path):
    torch.manual_seed(0)
    spread = Case(Spread(norm), x=normal(40, 6, 45))
    feed = {"x": spread.data["x"][:8]}
    (found,) = open_file(spread.write(target, tmp_path)).run(feed)
    assert sqnr(spread.expected(feed), found, axis=(0, 2)).min() > 30


@pytest.mark.parametrize("size", [1, 40], ids=["doubtful", "confident"])
@pytest.mark.parametrize("target", TARGETS)
def test_a_classifier_may_end_in_log_softmax(target, size, tmp_path):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(16, 10), nn.LogSoftmax(-1))
    classifier = Case(layers, input=size * normal(40, 16))
    assert classifier.sqnr(path := classifier.write(target, tmp_path)) > 35
    assert not (target.startswith("ethos") and left_on_cpu(path))


def test_the_u85_takes_a_whole_encoder(tmp_path):
    path = case("mask by selection").write("ethos-u85", tmp_path)
    assert case("mask by selection").sqnr(path) > 32
    assert left_on_cpu(path, "ethos-u85") <= PREPARATION - {"GATHER"}


def test_a_16_bit_layer_on_qnn_is_right_for_inputs_far_below_its_range(tmp_path):
    """Inexact multipliers would shift each channel by some 7 steps, which is about 15 dB here."""
    torch.manual_seed(0)
    data = normal(40, 64) * np.float32([1] * 39 + [300])[:, None]
    layer = Case(nn.Linear(64, 32), input=data)
    assert layer.sqnr(layer.write("qnn", tmp_path)) > 33
