"""Fits a scale and a shift to each channel of a group, so that one int8 range suits them all."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from edge8.calibration.equalization.groups import Group
from edge8.calibration.equalization.survey import Survey, survey
from edge8.calibration.rounding.weights import weight_noise
from edge8.calibration.statistics.probe import Probe
from edge8.exporters.boundary import Array, Feed
from edge8.exporters.graph.nodes import attributes, operand
from edge8.exporters.ops.layers import by_column, layer_axis, weight_matrix
from edge8.exporters.ops.table import is_view

# One is kept if, on samples that it was not fitted to, it leaves at most this much of the noise.
WORTHWHILE = 0.8
# The powers of range and of weight to try. Those with a weight are SmoothQuant's.
RANGE_POWERS = [(0.25, 0.0), (0.5, 0.0), (0.75, 0.0), (1.0, 0.0)]
WEIGHT_POWERS = [(0.5, 0.5), (0.75, 0.25)]
# So many of a layer's rows stand for all, which keeps the fit's time from growing with the layer.
SAMPLED_ROWS = 64
# No channel counts as smaller than this share of the largest: in range, and in weight.
LEAST_RANGE, LEAST_WEIGHT = 1e-6, 1e-3
# A quiet channel may add this share of the mean channel's noise, to have room for unseen values.
SPARE_NOISE = 0.1


@dataclass(frozen=True, eq=False)
class Equalization:
    """A group's members come to hold `(x - shift) / scale`."""

    group: Group
    scale: Array
    shift: Array


def fit_equalizations(
    groups: Sequence[Group], probe: Probe, batches: Iterable[Feed]
) -> list[Equalization]:
    axes = {layer.outputs[0]: layer_axis(layer) for group in groups for layer in group.readers}
    members = {value: axis for group in groups for value, axis in group.axes.items()}
    folds = survey(axes | members, probe, batches)
    usable = [g for g in groups if all(value in fold for value in g.axes for fold in folds)]
    with np.errstate(all="ignore"):
        return [equalization for group in usable if (equalization := _Fitter(group, folds).best())]


@dataclass(frozen=True)
class _Powers:
    """scale = range^alpha / weight^beta"""

    alpha: float
    beta: float
    centred: bool


class _Fitter:
    def __init__(self, group: Group, folds: Sequence[Survey]) -> None:
        self.group, self.folds = group, folds
        self.whole = {value: folds[0][value] + folds[1][value] for value in group.axes}
        self.rounded = [v for v in group.axes if not is_view(v.producer()) or v in group.entries]
        self.ones = np.ones(len(next(iter(self.whole.values())).low))
        # A depthwise layer has a scale for each channel, and absorbs any equalization unharmed.
        mixing = [node for node in group.readers if attributes(node).get("group", 1) == 1]
        self.weights = {node: self._some_rows(node) for node in mixing}

    def _some_rows(self, node: ir.Node) -> tuple[Array, Array]:
        """The largest weight on each input channel, and the sensitivity, of a few outputs."""
        matrix = weight_matrix(node)
        chosen = matrix[:: math.ceil(len(matrix) / SAMPLED_ROWS)]
        sizes = np.abs(chosen).reshape(len(chosen), len(self.ones), -1).max(2).astype(float)
        sensitivity = sum(fold[node.outputs[0]].sensitivity.sum() for fold in self.folds) / 2
        return sizes, np.full(len(chosen), sensitivity / len(chosen))

    def best(self) -> Equalization | None:
        powers = RANGE_POWERS + WEIGHT_POWERS * bool(self.weights)
        centrings = [False, True] if self.group.shiftable else [False]
        trials = [_Powers(*power, centred) for centred in centrings for power in powers]
        first, second = self.folds

        def held_out_noise(trial: _Powers) -> float:
            noise = self._noise(second, *self._fit(first, trial))
            noise += self._noise(first, *self._fit(second, trial))
            return noise / WORTHWHILE if trial.centred and self.group.borders else noise

        noises = np.nan_to_num([held_out_noise(trial) for trial in trials], nan=np.inf)
        plain = sum(self._noise(fold, self.ones, 0 * self.ones) for fold in self.folds)
        if not noises.min() < WORTHWHILE * plain:
            return None
        return Equalization(self.group, *self._fit(self.whole, trials[int(noises.argmin())]))

    def _fit(self, survey: Survey, trial: _Powers) -> tuple[Array, Array]:
        tensors = [survey[value] for value in self.rounded]
        shift = tensors[0].mean if trial.centred else 0 * self.ones
        # Each member's shape of ranges counts as much as its noise does.
        shapes = [(t.noise(self.ones, shift), t.span(shift) / t.span(shift).max()) for t in tensors]
        ranges = np.sqrt(sum(noise * np.nan_to_num(shape) ** 2 for noise, shape in shapes))
        scale = np.maximum(ranges / ranges.max(), LEAST_RANGE) ** trial.alpha
        if trial.beta:
            columns = np.max([sizes.max(0) / sizes.max() for sizes, _ in self.weights.values()], 0)
            scale = scale / np.maximum(columns, LEAST_WEIGHT) ** trial.beta
        # A channel that was quiet here may not be elsewhere: give it the room that costs little.
        sensitivity = sum(t.sensitivity * t.span(shift).max() ** 2 for t in tensors)
        room = np.sqrt(SPARE_NOISE * np.mean(sensitivity * scale**2) / (sensitivity + 1e-300))
        scale = np.maximum(scale, np.minimum(room, scale.max()))
        return scale / scale.max(), shift

    def _noise(self, survey: Survey, scale: Array, shift: Array) -> float:
        noise = sum(survey[value].noise(scale, shift) for value in self.rounded)
        for node, (sizes, sensitivity) in self.weights.items():
            variance = by_column(node, survey[operand(node)].variance / scale**2)
            noise += weight_noise((sizes * scale).max(1), sensitivity, variance.sum(1))
        return noise
