"""One pass over the data that keeps a few sums for each watched tensor."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import onnx_ir as ir
import torch
from torch import Tensor

from edge8.calibration.statistics.probe import rows
from edge8.exporters.boundary import Feed
from edge8.exporters.graph.evaluate import Evaluator
from edge8.exporters.graph.nodes import op_of
from edge8.exporters.ops.function import Function, function_of
from edge8.models.activation import Activation
from edge8.reports.health.watched import Watched

# An input is saturated where the slope is under this share of the steepest.
SATURATED_SLOPE = 0.05


@dataclass
class Sums:
    """`extremes` has a column a channel: minus the lowest value, the highest, the steepest slope.

    `flat_below` is the slope at which a sigmoid-like activation saturates; None for any other.
    `gradient_energy` stays NaN if no gradient can be traced this far, as through an LSTM.
    """

    site: Watched
    flat_below: float | None = None
    count: int = 0
    mean: float = 0.0
    deviations: float = 0.0
    zeros: int = 0
    slopes: float = 0.0
    saturated: int = 0
    gradient_energy: float = math.nan
    extremes: Tensor | None = None
    has_channels: bool = True

    @property
    def finite(self) -> bool:
        return math.isfinite(self.deviations)

    def add(self, y: Tensor, slope: Tensor | None) -> None:
        if not (size := y.numel()):
            return
        mean = float(y.mean())
        shift, self.count = mean - self.mean, self.count + size
        self.mean += shift * size / self.count
        self.deviations += float((y - mean).square_().sum())
        self.deviations += shift * shift * size * (self.count - size) / self.count
        self.zeros += size - int(y.bool().count_nonzero())
        if slope is not None:
            self.slopes += float(slope.sum())
        if slope is not None and self.flat_below is not None:
            self.saturated += int((slope < self.flat_below).count_nonzero())
        self._add_channels(y, slope)

    def add_gradient(self, gradient: Tensor) -> None:
        energy = float(gradient.square().sum())
        if self.site.axis is not None:
            # Pooling spreads a gradient thinly, but a shared weight gathers it up again.
            energy = max(energy, float(rows(gradient, self.site.axis).sum(0).square().sum()))
        self.gradient_energy = energy + (self.gradient_energy if self.gradient_energy > 0 else 0)

    def _add_channels(self, y: Tensor, slope: Tensor | None) -> None:
        axis, seen = self.site.axis, self.extremes
        if axis is None or (seen is not None and seen.shape[1] != y.shape[axis]):
            self.has_channels, self.extremes = False, None
        if axis is None or not self.has_channels:
            return
        y = rows(y, axis)
        steepest = y.new_ones(y.shape[1]) if slope is None else rows(slope, axis).amax(0)
        new = torch.stack([-y.amin(0), y.amax(0), steepest])
        self.extremes = new if seen is None else torch.maximum(seen, new)


@torch.no_grad()
def add_up(model: ir.Model, watched: Sequence[Watched], batches: Iterable[Feed]) -> list[Sums]:
    sums, evaluate = {row.value: Sums(row, _flat_below(row)) for row in watched}, Evaluator(model)
    sources, wanted = dict(evaluate.constants), {v for row in watched for v in row.node.inputs}

    def observe(value: ir.Value, y: Tensor) -> None:
        if value in wanted:
            sources[value] = y
        if one := sums.get(value):
            one.add(y, slope(one.site.node) if one.site.is_activation else None)

    @torch.enable_grad()
    def slope(node: ir.Node) -> Tensor:
        x, *others = (sources[value] for value in node.inputs if value)
        (y,) = evaluate.run(node, [x := x.detach().requires_grad_(), *others])
        return torch.autograd.grad(y.sum(), x)[0].abs() if y.requires_grad else torch.zeros_like(y)

    for feed in batches:
        evaluate(feed, observe)
    return list(sums.values())


def _flat_below(site: Watched) -> float | None:
    if op_of(site.node) != "Activation":
        return None
    activation = _described(function_of(site.node))
    saturates = activation.initialiser == "xavier" and activation.largest_slope > 0
    return SATURATED_SLOPE * activation.largest_slope if saturates else None


@lru_cache(maxsize=256)
def _described(function: Function) -> Activation:
    return Activation(function.name, function)
