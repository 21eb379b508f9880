"""Small networks that hold the usual kernels at their usual sizes, and varied plans of them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import cast

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from edge8.calibration.data.batches import example_batch
from edge8.calibration.data.read import read_samples
from edge8.calibration.pipeline import EFFORTS, Pipeline, Request
from edge8.calibration.precision.cost_model import CostModel, kind_of
from edge8.calibration.precision.frontier import Chooser
from edge8.exporters.graph.canonical import canonicalize
from edge8.exporters.graph.nodes import op_of
from edge8.exporters.plan.plan import Plan
from edge8.exporters.plan.rewrites.finish import finish
from edge8.exporters.sources.load import open_source
from edge8.exporters.targets.target import Target, Work

Activation = Callable[[], nn.Module]


class Inverted(nn.Module):
    """An inverted residual block, with squeeze and excitation if it has a gate."""

    def __init__(
        self,
        widths: tuple[int, int, int],
        kernel: int,
        stride: int,
        activation: Activation,
        gate: Activation | None = None,
    ) -> None:
        super().__init__()
        (first, inner, last), squeezed = widths, widths[1] // 8
        mix = nn.Conv2d(inner, inner, kernel, stride, kernel // 2, groups=inner)
        self.expand = nn.Sequential(nn.Conv2d(first, inner, 1), activation(), mix, activation())
        squeeze = nn.AdaptiveAvgPool2d(1), nn.Conv2d(inner, squeezed, 1), activation()
        self.gate = gate and nn.Sequential(*squeeze, nn.Conv2d(squeezed, inner, 1), gate())
        self.project = nn.Conv2d(inner, last, 1)

    def forward(self, x: Tensor) -> Tensor:
        y = self.expand(x)
        z: Tensor = self.project(y * self.gate(y) if self.gate else y)
        return x + z if x.shape == z.shape else z


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + reduce(lambda x, layer: layer(x), self, input)


class Branches(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return torch.cat([branch(input) for branch in self], 1)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.heads(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v)
        return cast(Tensor, self.merge(mixed.transpose(1, 2).flatten(2)))


def _encoder(width: int) -> nn.Module:
    dense = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
    return nn.Sequential(
        Residual(nn.LayerNorm(width), Attention(width)), Residual(nn.LayerNorm(width), *dense)
    )


def _early(activation: Activation, gate: Activation | None, width: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, width, 3, 2, 1),
        activation(),
        Inverted((width, 3 * width, 24), 3, 2, activation, gate),
        Inverted((24, 4 * width, 24), 3, 1, activation, gate),
        *_head(24),
    )


def _late(activation: Activation, gate: Activation | None, width: int) -> nn.Module:
    return nn.Sequential(
        Inverted((width, 6 * width, 2 * width), 5, 2, activation, gate),
        Inverted((2 * width, 8 * width, 2 * width), 3, 1, activation, gate),
        Inverted((2 * width, 12 * width, 4 * width), 5, 2, activation, gate),
        Inverted((4 * width, 16 * width, 4 * width), 5, 1, activation, gate),
        *_head(4 * width),
    )


def _plain(width: int) -> nn.Module:
    def layer(first: int, last: int, stride: int = 1) -> nn.Module:
        return nn.Sequential(nn.Conv2d(first, last, 3, stride, 1), nn.ReLU())

    return nn.Sequential(
        *(nn.Conv2d(3, width, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        Residual(layer(width, width), nn.Conv2d(width, width, 3, 1, 1)),
        Branches(layer(width, width, 2), layer(width, 2 * width, 2)),
        layer(3 * width, 4 * width, 2),
        *_head(4 * width),
    )


def _deep(width: int) -> nn.Module:
    """Its weights outgrow the caches."""

    def stage(width: int) -> nn.Module:
        layers = nn.Conv2d(width, width, 3, 1, 1), nn.ReLU(), nn.Conv2d(width, width, 3, 1, 1)
        return nn.Sequential(Residual(*layers), nn.ReLU())

    halving = nn.Conv2d(width, 2 * width, 3, 2, 1), nn.ReLU()
    return nn.Sequential(stage(width), *halving, stage(2 * width), *_head(2 * width))


def _head(width: int) -> tuple[nn.Module, ...]:
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 256)


SPECIMENS: dict[Callable[[], nn.Module], tuple[int, ...]] = {
    lambda: _early(nn.SiLU, nn.Sigmoid, 32): (3, 192, 192),
    lambda: _early(nn.ReLU, None, 16): (3, 224, 224),
    lambda: _early(nn.Hardswish, nn.Hardsigmoid, 16): (3, 160, 160),
    lambda: _late(nn.SiLU, nn.Sigmoid, 48): (48, 28, 28),
    lambda: _late(nn.Hardswish, nn.Hardsigmoid, 32): (32, 28, 28),
    lambda: _plain(64): (3, 160, 160),
    lambda: _deep(192): (192, 14, 14),
    lambda: _encoder(256): (160, 256),
    lambda: _encoder(512): (48, 512),
}
SAMPLES = 2
# Prices of time, in noise for the fastest plan's time.
PRICES = (1e3, 1e-2, 1e-3, 1e-4, 1e-9)


def specimen(build: Callable[[], nn.Module], shape: Sequence[int]) -> Pipeline:
    with torch.random.fork_rng():
        torch.manual_seed(0)
        source = open_source(build().eval())
    noise = np.random.default_rng(0).standard_normal((SAMPLES, *shape), np.float32)
    samples = read_samples(noise, source.expects)
    graph = canonicalize(source.capture(samples.examples()).model)
    return Pipeline(graph, samples, example_batch(graph, samples, {}), Request(EFFORTS["fast"]))


def varied_plans(pipeline: Pipeline, target: Target) -> Iterator[tuple[Work, Plan]]:
    """Points of the frontier, and plans in int8 but for one kind of node, or one stretch."""
    nodes, kinds = [*pipeline.statistics.model.graph], defaultdict[str, list[ir.Node]](list)
    for node in nodes:
        kinds[kind_of(node) or op_of(node)].append(node)
    third, seen = len(nodes) // 3, []
    stretches = nodes[:third], nodes[third:-third], nodes[-third:], nodes
    ports = pipeline.narrow_ports(target)
    for wide in (None, (), *kinds.values(), *stretches):
        chooser = Chooser(
            CostModel(pipeline.statistics, target), wide or (), wide is not None, ports
        )
        for price in PRICES if wide is None else PRICES[:1]:
            assignment = chooser.assign(price / chooser.least_time)
            # A kernel that the planner shuns would swamp the times of the others.
            shunned = any(kind.startswith("after_float") for kind in assignment.work)
            if assignment.work not in seen and not shunned:
                seen.append(assignment.work)
                yield assignment.work, finish(pipeline.draft(target, assignment), pipeline.example)
