import json

import numpy as np
import pytest
import torch
from small_networks import canonical, cnn, mlp, normal, seeded, sqnr, statistics_of, uneven
from torch import nn
from torch.nn import functional as F

import edge8
from edge8.calibration.equalization.apply import equalize
from edge8.calibration.equalization.fit import Equalization
from edge8.calibration.equalization.groups import find_groups
from edge8.calibration.equalization.partition import find_blocks
from edge8.calibration.equalization.rotation import rotated_if_spiky
from edge8.calibration.precision.patterns import matching_nodes
from edge8.exporters.graph.channels import partition, touching
from edge8.exporters.graph.evaluate import Evaluator
from edge8.exporters.graph.program import Program
from edge8.exporters.ops.layers import is_depthwise
from edge8.exporters.plan.plan import Plan
from edge8.exporters.runtimes.open import open_file
from edge8.models import GatedFeedForward
from edge8.reports.diagnosis.blocks import Blocks


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Linear(16, 16), layer, nn.RMSNorm(16), GatedFeedForward(16))


@pytest.mark.parametrize(
    ("network", "shape"),
    [
        (cnn, (3, 12, 12)),
        (lambda: cnn(nn.ReLU), (3, 12, 12)),
        (lambda: seeded(encoder), (5, 16)),
    ],
)
def test_any_equalization_of_every_group_leaves_the_outputs_alone(network, shape):
    model, samples = canonical(network(), normal(2, *shape))
    random, equalizations = np.random.default_rng(0), []
    for group in find_groups(model.graph):
        value, axis = next(iter(group.axes.items()))
        count = value.shape[axis]
        shift = random.normal(size=count) * group.shiftable
        equalizations.append(Equalization(group, random.uniform(0.2, 1, count), shift))
    feed = next(samples.batches(1))
    expected, found = (
        Evaluator(m)(feed)[0].numpy() for m in (model, equalize(model, equalizations)[0])
    )
    assert len(equalizations) > 4
    assert sqnr(expected, found) > 90


def test_uneven_channels_are_equalized_for_free_through_relu():
    network = mlp(nn.ReLU)
    uneven(network[0], network[2])
    statistics = statistics_of(network, normal(256, 64))
    [equalization] = [
        equalization for equalization in statistics.equalizations if not equalization.group.borders
    ]
    hidden = equalization.group.readers[0].inputs[0]
    plain, equalized = (
        statistics.variant(hidden, side).histogram.best[1] for side in (False, True)
    )
    assert equalized < plain / 100


def test_even_channels_are_left_alone():
    network = seeded(lambda: nn.Linear(64, 64))
    assert not statistics_of(
        network, torch.rand(1024, 64, generator=torch.manual_seed(0)) - 0.5
    ).equalizations


class Block(nn.Module):
    """Every other inner channel is a hundred times as loud, and as little felt."""

    def __init__(self):
        super().__init__()
        self.expand, self.mix = nn.Conv2d(4, 64, 1), nn.Conv2d(64, 64, 3, 1, 1, groups=64)
        self.squeeze, self.excite = nn.Conv2d(64, 4, 1), nn.Conv2d(4, 64, 1)
        self.gain, self.project = nn.Parameter(torch.rand(64, 1, 1) + 1), nn.Conv2d(64, 4, 1)
        self.expand.weight.data[::2] *= 100
        self.mix.weight.data[::2] /= 100

    def forward(self, x):
        y = F.silu(self.mix(F.silu(self.expand(x))))
        gate = self.excite(self.squeeze(y.mean((2, 3), keepdim=True)).relu()).sigmoid()
        return self.project(y * gate * self.gain)


def test_any_partition_of_a_block_leaves_the_outputs_alone():
    model, samples = canonical(seeded(Block), normal(2, 4, 8, 8))
    feed = next(samples.batches(1))
    expected, (block,) = Evaluator(model)(feed)[0].numpy(), find_blocks(model.graph)
    nodes = [node for node in model.graph if node in touching(block)]
    partition(nodes, block, np.split(np.random.default_rng(0).permutation(64), [5, 40]))
    assert sum(map(is_depthwise, model.graph)) == 3
    assert sqnr(expected, Evaluator(model)(feed)[0].numpy()) > 90


@pytest.mark.parametrize("target", ["litert", "onnxruntime", "tflite-micro"])
def test_loud_and_quiet_channels_get_ranges_of_their_own(target):
    if target == "tflite-micro":
        pytest.importorskip("tflite_micro")
    model, x = seeded(Block), normal(96, 4, 8, 8)
    levels = []
    for effort in ("fast", "default"):  # only the second parts channels
        result = edge8.quantize(model, x[:64], target, precision="int8", effort=effort)
        found = open_file(result.files[target]).run({"x": x[64:]})[0]
        levels.append(sqnr(model(torch.tensor(x[64:])).detach().numpy(), found))
    assert levels[1] > max(levels[0] + 6, 22)


def test_a_layer_that_is_parted_keeps_its_name():
    plan = edge8.quantize(
        seeded(Block), normal(64, 4, 8, 8), "litert", precision="int8", keep_float="mix"
    ).plans["litert"]
    kernels = [node["kernel"] for node in json.loads(plan)["nodes"] if node["module"] == "mix"]
    assert len(kernels) > 1 and set(kernels) == {"float"}


def test_the_flags_for_a_parted_layer_name_the_users_graph():
    model, _ = canonical(seeded(Block), normal(2, 4, 8, 8))
    for node in model.graph:  # a module that holds several layers is too wide a name
        node.metadata_props["module"] = "block"
    parted = model.clone()
    (block,) = find_blocks(parted.graph)
    partition([n for n in parted.graph if n in touching(block)], block, np.split(np.arange(64), 2))
    blocks = Blocks(Plan(Program.of(parted)))
    patterns = {pattern for block in blocks.all for pattern in blocks.patterns(block)}
    assert patterns and matching_nodes(model.graph, patterns)


class Tokens(nn.Module):
    """A pre-norm encoder whose stream has one vast channel, if `spike` is."""

    def __init__(self, spike):
        super().__init__()
        self.embed, self.head = nn.Linear(8, 32), nn.Linear(32, 5)
        self.places = nn.Parameter(torch.randn(6, 32) + spike * torch.eye(32)[3])
        self.norms = nn.ModuleList(nn.LayerNorm(32) for _ in range(5))
        self.blocks = nn.ModuleList(GatedFeedForward(32) for _ in range(4))
        for gain in self.norms.parameters():
            gain.data += 0.3 * torch.randn(32)

    def forward(self, x):
        x = self.embed(x) + self.places
        for norm, block in zip(self.norms, self.blocks, strict=False):
            x = x + block(norm(x))
        return self.head(self.norms[-1](x)[:, 0])


@pytest.mark.parametrize("spike", [0, 30])
def test_an_encoder_is_rotated_if_it_has_outliers_and_its_own_graph_is_left_alone(spike):
    model, samples = canonical(seeded(lambda: Tokens(spike)), normal(4, 6, 8))
    first, second = [*samples.batches(1)][:2]
    expected = Evaluator(model)(second)[0].numpy()
    rotated = rotated_if_spiky(model, first)
    assert (rotated is not model) == bool(spike)
    for graph in (model, rotated):
        assert sqnr(expected, Evaluator(graph)(second)[0].numpy()) > 80


def test_gelu_takes_its_faster_form_only_where_that_is_not_felt():
    def written(bias, **settings):
        model = seeded(lambda: nn.Sequential(nn.Linear(32, 512), nn.GELU(), nn.Linear(512, 32)))
        model[0].weight.data *= 0.2
        model[0].bias.data[:], model[2].bias.data[:] = bias, 0
        result = edge8.quantize(model, normal(64, 64, 32), "onnxruntime", **settings)
        return b"tanh" in result.files["onnxruntime"].read_bytes()

    assert written(0.0)
    assert not written(0.0, keep_float="1")
    assert not written(-3.6)  # in the tail, the two differ by a quarter
