"""Activations inside networks, and those that mix elements, on every target."""

import numpy as np
import pytest
import torch
from torch import nn

import edge8
from edge8.calibration.data.batches import example_batch
from edge8.calibration.data.read import read_samples
from edge8.calibration.pipeline import Pipeline, Request
from edge8.exporters.graph.canonical import canonicalize
from edge8.exporters.graph.nodes import name_of
from edge8.exporters.plan.rewrites.finish import finish
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.runtimes.vela import compile_for_ethos
from edge8.exporters.sources.load import open_source
from edge8.exporters.targets.catalogue import TARGETS
from edge8.exporters.targets.target import Board
from edge8.exporters.write import write_file
from edge8.models.blocks import GatedFeedForward
from edge8.models.catalogue import ACTIVATIONS, GATES, NAMES_OF_LAYERS, register_activation
from edge8.models.names import make_activation, widening

CONTINUOUS = [name for name in ACTIVATIONS if name != "step"]
# In steps of the output. A gated unit rounds its gate as well as its product.
STEPS = {"maxout": 1, "prelu": 2, "softmax": 2, **dict.fromkeys(GATES, 3)}


class SideBySide(nn.ModuleList):
    def forward(self, x):
        return tuple(branch(x) for branch in self)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def run(model, x):
    with torch.no_grad():
        return [y.numpy() for y in model(torch.from_numpy(x.astype(np.float32)))]


def decibels(exact, y):
    return 10 * np.log10(np.square(exact).sum() / np.square(y - exact).sum())


def plain_block(name):
    activation = make_activation(name, channels=256)
    return nn.Sequential(nn.Linear(64, 256 * widening(activation)), activation, nn.Linear(256, 64))


@pytest.fixture(scope="module")
def blocks():
    register_activation("snake", lambda x: x + torch.sin(x) ** 2)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        plain = {name: plain_block(name) for name in (*CONTINUOUS, "snake", "maxout", "prelu")}
        gated = {name: GatedFeedForward(64, 256, name) for name in GATES}
    model, x = SideBySide((plain | gated).values()).eval(), normal(1, 32, 8, 64)
    result = edge8.quantize(model, normal(0, 64, 8, 64), [*TARGETS], validate=x[:2])
    yield result, x, dict(zip(plain | gated, run(model, x), strict=True))
    del ACTIVATIONS["snake"]


@pytest.mark.parametrize("target", TARGETS)
def test_a_block_reaches_31_db_and_a_gated_one_26(blocks, target):
    result, x, exact = blocks
    runner = open_file(result.files[target])
    outputs = runner.run({runner.inputs[0].name: x})
    found = {name: decibels(exact[name], y) for name, y in zip(exact, outputs, strict=True)}
    assert {name: db for name, db in found.items() if db < (26 if name in GATES else 31)} == {}


@pytest.fixture(scope="module")
def layers():
    model = SideBySide(make_activation(name, channels=16) for name in NAMES_OF_LAYERS).eval()
    model[NAMES_OF_LAYERS.index("prelu")].weight.data = torch.linspace(-0.5, 1.5, 16)
    x = np.random.default_rng(0).uniform(-4, 4, (64, 32, 16)).astype(np.float32)
    source = open_source(model)
    samples = read_samples(x, source.expects)
    graph = canonicalize(source.capture(samples.examples()).model)
    return (
        model,
        x[:8],
        Pipeline(
            graph,
            samples,
            example_batch(graph, samples, {}),
            Request(only_int8=True, io_bits=8),
        ),
    )


@pytest.mark.parametrize("name", TARGETS)
def test_activations_that_mix_elements_match_on_random_tensors(layers, name, tmp_path):
    model, x, pipeline = layers
    target, [port] = TARGETS[name], pipeline.example
    outputs = map(name_of, pipeline.statistics.model.graph.outputs)
    plan = finish(pipeline.draft(target, pipeline.frontier(target)[-1]), pipeline.example)
    write_file(plan, path := tmp_path / f"layers{target.suffix}")
    if target.npu:
        assert compile_for_ethos(path, TARGETS[name], Board(), tmp_path).cpu_ops == ()
    x = plan.boundary[port].round(x)
    results = open_file(path).run({port: x.astype(np.float32)})
    found = {}
    for layer, output, exact, y in zip(
        NAMES_OF_LAYERS, outputs, run(model, x), results, strict=True
    ):
        codes = [plan.boundary[output].encode(values).astype(int) for values in (exact, y)]
        found[layer] = int(abs(np.subtract(*codes)).max())
    assert {layer: error for layer, error in found.items() if error > STEPS[layer]} == {}
