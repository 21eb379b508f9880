"""Small seeded networks and data, and shortcuts through calibration."""

import numpy as np
import torch
from torch import nn

from edge8.calibration.data.batches import example_batch
from edge8.calibration.data.read import read_samples
from edge8.calibration.pipeline import EFFORTS, Pipeline, Request, calibrate
from edge8.exporters.graph.canonical import canonicalize
from edge8.exporters.plan.rewrites.finish import finish
from edge8.exporters.sources.load import open_source


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def sqnr(expected, found):
    expected = np.asarray(expected, float)
    return 10 * np.log10(np.square(expected).sum() / (np.square(expected - found).sum() + 1e-300))


def seeded(build):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build().eval()


def mlp(activation=nn.GELU):
    return seeded(lambda: nn.Sequential(nn.Linear(64, 256), activation(), nn.Linear(256, 64)))


class Block(nn.Module):
    """An inverted residual block with squeeze and excitation."""

    def __init__(self, activation, width):
        super().__init__()
        self.expand = nn.Sequential(nn.Conv2d(32, width, 1), nn.BatchNorm2d(width), activation())
        self.mix = nn.Sequential(nn.Conv2d(width, width, 3, padding=1, groups=width), activation())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(width, width, 1), nn.Sigmoid())
        self.project = nn.Conv2d(width, 32, 1)

    def forward(self, x):
        y = self.mix(self.expand(x))
        return x + self.project(y * self.gate(y))


def cnn(activation=nn.SiLU, width=128):
    return seeded(
        lambda: nn.Sequential(
            nn.Conv2d(3, 32, 3, stride=2, padding=1),
            activation(),
            Block(activation, width),
            nn.Conv2d(32, 128, 3),
            activation(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(128, 10),
        )
    )


def uneven(layer, following, spread=100.0):
    """Give a layer's channels very different sizes, which the following layer undoes."""
    sizes = torch.logspace(0, np.log10(spread), len(layer.weight))
    with torch.no_grad():
        layer.weight *= sizes.reshape(-1, *[1] * (layer.weight.ndim - 1))
        layer.bias *= sizes
        following.weight /= sizes.reshape(-1, *[1] * (following.weight.ndim - 2))


def canonical(module, data):
    source = open_source(module)
    samples = read_samples(data, source.expects)
    return canonicalize(source.capture(samples.examples()).model), samples


def statistics_of(module, data):
    return calibrate(*canonical(module, data), EFFORTS["default"])


def pipeline_of(module, data, **request):
    model, samples = canonical(module, data)
    return Pipeline(model, samples, example_batch(model, samples, {}), Request(**request))


def plan_at(pipeline, target, position):
    """The plan at a place on the frontier: 0 is the fastest, and -1 the most accurate."""
    return finish(pipeline.draft(target, pipeline.frontier(target)[position]), pipeline.example)
