"""A layer's weights and bias as parameters, in units in which every layer learns alike.

    y = e^gain · (Ŵ·(x - mean) + centre + spread·shift),    Ŵ = round(W + change · unit)

The inputs are centred, so no change of a weight moves the mean of the result. A change of 1 in all
weights at random, or in the shift, moves the result by about its own spread.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from edge8.calibration.rounding.blocks import code_limits
from edge8.calibration.rounding.weights import bounds_pairs, nearest_codes, partners_of
from edge8.calibration.statistics.probe import rows
from edge8.exporters.boundary import Array, Feed
from edge8.exporters.graph.evaluate import Evaluator
from edge8.exporters.graph.nodes import is_live, op_of, operand, parameter
from edge8.exporters.ops.layers import (
    by_column,
    is_depthwise,
    is_layer,
    layer_axis,
    weight_from_matrix,
    weight_matrix,
)
from edge8.exporters.plan.choice import Weights
from edge8.exporters.plan.plan import Plan
from edge8.exporters.plan.simulation import straight_through

# A weight starts this far towards its float value, in steps: near the next code, but not over.
LEAN = 0.4
# A channel counts as varying by at least this share of what its neighbours do.
FLOOR = 0.1


@dataclass(frozen=True)
class Variation:
    """By channel."""

    mean: Array
    deviation: Array

    @property
    def unit(self) -> Array:
        """The deviation, but never zero."""
        return self.deviation + FLOOR * float(
            self.deviation.mean() or np.abs(self.mean).mean() or 1
        )


def spreads(evaluate: Evaluator, feeds: Iterable[Feed]) -> dict[ir.Node, list[Variation]]:
    """Those of each layer's input and result."""
    layers = [n for n in evaluate.model.graph if is_layer(n) and is_live(operand(n))]
    axes = {v: layer_axis(node) for node in layers for v in (operand(node), node.outputs[0])}
    sums: dict[tuple[ir.Value, int], Tensor] = {}

    def observe(value: ir.Value, x: Tensor) -> None:
        for axis in {layer_axis(n) for n in (value.producer(), *value.consumers()) if n in known}:
            table = rows(x, axis).double()
            new = torch.stack(
                [table.new_ones(table.shape[1]), table.mean(0), table.square().mean(0)]
            )
            sums[value, axis] = sums.get((value, axis), 0) + new.nan_to_num() * len(table)

    def spread(value: ir.Value, axis: int) -> Variation:
        count, total, squares = sums[value, axis].cpu().numpy()
        mean = total / count.clip(1)
        deviation = np.sqrt((squares / count.clip(1) - mean**2).clip(0))
        return Variation(mean, deviation)

    known = set(layers)
    with torch.no_grad():
        for feed in feeds:
            evaluate(feed, lambda value, x: observe(value, x) if value in axes else None)
    return {n: [spread(v, layer_axis(n)) for v in (operand(n), n.outputs[0])] for n in layers}


class LayerWeights(nn.Module):
    """One tensor of weights, as a matrix. Integer ones are held in steps of their scale."""

    start: Tensor
    first: Tensor
    steps: Tensor
    unit: Tensor

    def __init__(self, plan: Plan, node: ir.Node, reads: Variation, writes: Variation) -> None:
        super().__init__()
        self.node, kernel, exact = node, plan.choice(node).kernel, weight_matrix(node)
        self.planned, self.limits = plan.rounded(node).get(1), None
        first, start, steps = exact, exact, np.ones((len(exact), 1))
        if self.planned and kernel.weights:
            self.limits, first = (
                code_limits(kernel.weights),
                weight_matrix(node, self.planned.codes),
            )
            steps = self.planned.scales.reshape(len(exact), -1)
            steps = steps.repeat(exact.shape[1] // steps.shape[1], 1) if self.in_blocks else steps
            start = first + (exact / steps - first).clip(-LEAN, LEAN)
        self.partners = partners_of(node) if bounds_pairs(plan.target, node, kernel) else None
        columns = by_column(node, reads.unit)
        self.groups = len(columns)
        unit = writes.unit.reshape(len(columns), -1, 1) / columns[:, None]
        unit = unit.reshape(exact.shape) / (math.sqrt(exact.shape[1]) * steps)
        for name, x in {
            "start": start,
            "first": first * steps,
            "steps": steps,
            "unit": unit,
        }.items():
            self.register_buffer(name, torch.tensor(x, dtype=torch.float32), persistent=False)
        self.change = nn.Parameter(torch.zeros(exact.shape))
        self.gain = nn.Parameter(torch.zeros(len(exact)))

    @property
    def in_blocks(self) -> bool:
        return self.planned is not None and self.planned.scales.ndim == 2

    def forward(self, louder: Tensor | None, softer: Tensor | None) -> tuple[Tensor, Tensor]:
        """The codes and each row's gain. The arguments are logarithms, by output and by input."""
        exact = torch.addcmul(self.start, self.change, self.unit)
        gain: Tensor = self.gain
        if louder is not None:
            gain = gain + louder
        if softer is not None and is_depthwise(self.node):
            gain = gain - softer
        elif softer is not None:
            by_input = exact.reshape(
                self.groups, len(exact) // self.groups, len(softer) // self.groups, -1
            )
            exact = (by_input / softer.exp().reshape(self.groups, 1, -1, 1)).reshape(exact.shape)
        if self.limits:
            exact = exact.clamp(self.limits[0] - 0.5, self.limits[1] + 0.5)
            exact = straight_through(
                nearest_codes(exact.detach(), self.partners, self.limits), exact
            )
        # Runtimes hold the scales of blocks in 16 bits, so those stay.
        return exact, torch.ones_like(gain) if self.in_blocks else gain.exp()

    def rounded(self, codes: Tensor, gain: Tensor) -> Weights:
        assert self.planned
        scales = self.planned.scales * (1 if self.in_blocks else gain.cpu().numpy())
        return Weights(weight_from_matrix(self.node, codes.cpu().numpy().astype(np.int8)), scales)


class Bias(nn.Module):
    """One layer's. Layers that share their weights each have their own."""

    start: Tensor
    mean: Tensor
    centre: Tensor
    unit: Tensor

    def __init__(self, plan: Plan, node: ir.Node, reads: Variation, writes: Variation) -> None:
        super().__init__()
        planned = plan.choice(node).bias
        buffers = {
            "start": parameter(node, 2) if planned is None else planned,
            "mean": by_column(node, reads.mean)[:, :, None] * (op_of(node) != "ConvTranspose"),
            "centre": writes.mean,
            "unit": writes.unit,
        }
        for name, x in buffers.items():
            self.register_buffer(name, torch.tensor(x, dtype=torch.float32), persistent=False)
        self.shift = nn.Parameter(torch.zeros(len(writes.mean)))

    def forward(self, moved: Tensor, gain: Tensor) -> Tensor:
        """`moved` is how far the weights are from where they began, before their gain."""
        drift: Tensor = (moved.unflatten(0, (len(self.mean), -1)) @ self.mean).flatten()
        return torch.lerp(self.centre, self.start - drift + self.shift * self.unit, gain)
