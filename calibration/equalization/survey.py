"""A first look at each channel, on a few samples in two folds: one to fit on, one to check on."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from edge8.calibration.statistics.probe import Probe, Reading, rows
from edge8.exporters.boundary import Array, Feed
from edge8.exporters.ops.function import following_function


@dataclass
class Channels:
    """Running statistics of one tensor, by channel."""

    low: Array
    high: Array
    total: Array
    squares: Array
    count: int
    sensitivity: Array

    @classmethod
    def of(cls, x: Tensor, gradient: Tensor) -> Channels:
        energy = gradient * gradient
        felt = energy.sum(1) > 0  # padding has no gradient, and no say
        x = x if felt.all() or not felt.any() else x[felt]
        # torch reduces a matrix of few columns slowly, so short rows are laid end to end first.
        wide = x.reshape(-1, math.gcd(len(x), 16) * x.shape[1])
        low, high = (f(f(wide, 0).reshape(-1, x.shape[1]), 0) for f in (torch.amin, torch.amax))
        parts = (low, high, x.sum(0), (x * x).sum(0), energy.sum(0))
        low, high, total, squares, sensitivity = torch.stack(parts).cpu().double().numpy()
        return cls(low, high, total, squares, len(x), sensitivity)

    def __add__(self, other: Channels) -> Channels:
        return Channels(
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            self.total + other.total,
            self.squares + other.squares,
            self.count + other.count,
            self.sensitivity + other.sensitivity,
        )

    @property
    def mean(self) -> Array:
        return self.total / self.count

    @property
    def variance(self) -> Array:
        return np.asarray(self.squares / self.count - self.mean**2).clip(0)

    def span(self, shift: Array) -> Array:
        return np.asarray((self.high - shift).clip(0) + (shift - self.low).clip(0))

    def noise(self, scale: Array, shift: Array) -> float:
        high, low = ((self.high - shift) / scale).max(), ((self.low - shift) / scale).min()
        step = (max(high, 0) - min(low, 0)) / 255
        return float(step**2 / 12 * (self.sensitivity @ scale**2))


Survey = Mapping[ir.Value, Channels]


def without_tails(value: ir.Value, x: Tensor) -> Tensor:
    """The tensor, clipped where the activation that reads it is flat."""
    function = following_function(value)
    return x.clamp(*function.active) if function else x


def survey(axes: Mapping[ir.Value, int], probe: Probe, batches: Iterable[Feed]) -> list[Survey]:
    """`axes` names the values to look at, and the axis of their channels."""
    folds: list[dict[ir.Value, Channels]] = [{}, {}]

    def visit(reading: Reading) -> None:
        if (value := reading.value) in axes and reading.x.numel():
            x, fold = without_tails(value, reading.x), folds[reading.index % 2]
            seen = Channels.of(rows(x, axes[value]), rows(reading.gradient, axes[value]))
            fold[value] = fold[value] + seen if value in fold else seen

    probe.sweep(batches, visit)
    return [*folds]
