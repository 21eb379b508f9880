"""One streaming pass that gathers all that the choices need, for every target at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from edge8.calibration.equalization.fit import Equalization
from edge8.calibration.equalization.survey import without_tails
from edge8.calibration.resources import one_thread
from edge8.calibration.rounding.moments import Moments
from edge8.calibration.statistics.histogram import HUGE, Histogram
from edge8.calibration.statistics.probe import Reading, rows
from edge8.exporters.boundary import Array
from edge8.exporters.graph.nodes import (
    attributes,
    fixed_batch,
    is_live,
    live_values,
    op_of,
    operand,
    sole_reader,
)
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.function import following_function, function_of
from edge8.exporters.ops.layers import is_layer, is_pointwise, layer_axis
from edge8.exporters.ops.table import entry, has, is_view

# Before a softmax, anything this low is a mask.
MASK = -9000.0
# A score this far under its row's best has no probability left.
SOFTMAX_DEPTH = 12.0
# Before a norm, no range cuts a value that the output felt to under this share of its size.
DEEPEST_CLIP = 0.5
# However alike their peaks, n samples leave a tail of this over n.
DOUBT, MOST_DOUBT = 1.2, 0.4
# One batch in so many checks compensated rounding, and is not fitted on.
HELD_OUT_EVERY = 8
# Sums over whole tensors settle long before ranges do, so this many batches give them.
SUMMED_BATCHES = 32


@dataclass
class Variant:
    """A tensor as it is, or equalized."""

    histogram: Histogram
    # The noise if each row had a range of its own, as in a dynamic kernel.
    row_noise: float = 0.0


@dataclass
class Statistics:
    """Sizes and noises are for a mean batch."""

    model: ir.Model
    equalizations: Sequence[Equalization]
    sizes: dict[ir.Value, float] = field(default_factory=dict)
    depths: dict[ir.Value, int] = field(default_factory=dict)  # the length of the last axis
    plain: dict[ir.Value, Variant] = field(default_factory=dict)
    equalized: dict[ir.Value, Variant] = field(default_factory=dict)
    # For each activation: its input's values, with its result's gradient.
    through: dict[ir.Node, Histogram] = field(default_factory=dict)
    moments: dict[ir.Node, Moments] = field(default_factory=dict)
    sensitivities: dict[ir.Node, Array] = field(default_factory=dict)  # by output channel

    work: int = 0  # for one sample, as `Probe.work` counts

    def variant(self, value: ir.Value, equalized: bool) -> Variant:
        return (self.equalized if equalized else self.plain)[value]


class Collector:
    """Visit it with each reading of `count` batches. `correlated` asks for the covariances that
    compensated rounding needs."""

    def __init__(
        self, model: ir.Model, equalizations: Sequence[Equalization], count: int, correlated: bool
    ) -> None:
        found = self.found = Statistics(model, equalizations)
        self.count, graph = count, model.graph
        self.equalizations = {value: b for b in found.equalizations for value in b.group.axes}
        self.summed = range(0, count, math.ceil(count / SUMMED_BATCHES))
        self.batch = fixed_batch(found.model) or 1
        self.borrowed: set[tuple[ir.Value, bool]] = set()
        shared: dict[object, Moments] = {}  # tied weights meet the inputs of all their layers
        for node in graph:
            if op_of(node) == "Activation":
                found.through[node] = Histogram(function_of(node))
            elif is_layer(node) and op_of(node) != "ConvTranspose":
                found.moments[node] = shared.setdefault(
                    (operand(node, 1), str(attributes(node))), Moments(node, count, correlated)
                )
        values = live_values(graph)
        found.sizes = dict.fromkeys(values, 0.0)
        self.scores = _scores(graph) & set(values)
        for value in reversed(values):
            self._give_histograms(value, MASK if value in self.scores else -HUGE)
        self.row_axes = {operand(n): layer_axis(n) for n in graph if is_pointwise(n)}
        # A known activation's result has a histogram that follows from its input's.
        self.results = {
            result: histogram
            for node, histogram in found.through.items()
            if histogram.function
            and histogram.function.name != "custom"
            and (result := node.outputs[0], False) not in self.borrowed
        }

    def _give_histograms(self, value: ir.Value, mask_below: float) -> None:
        """Before a reshaping or a clip, a value's errors cost just what its successor's do."""
        found, reader, function = self.found, sole_reader(value), following_function(value)
        alike = has(reader, Trait.MOVES) or (function and function.clips_to)
        heir = reader.outputs[0] if reader and alike else None
        if reader and function:
            if heir and not found.plain[heir].histogram.function:
                found.through[reader] = found.plain[heir].histogram
            found.plain[value] = Variant(found.through[reader])
        else:
            histogram = found.plain[heir].histogram if heir else Histogram(mask_below=mask_below)
            found.plain[value] = Variant(histogram)
        if heir or function:
            self.borrowed.add((value, False))
        if (
            (equalization := self.equalizations.get(value))
            and heir
            and heir in equalization.group.axes
        ):
            found.equalized[value] = Variant(found.equalized[heir].histogram)
            self.borrowed.add((value, True))
        elif equalization:
            found.equalized[value] = Variant(Histogram())

    def visit(self, reading: Reading) -> None:
        found, value, x = self.found, reading.value, reading.x
        found.sizes[value] += x.numel() / self.count
        found.depths[value] = x.shape[-1] if x.ndim else 1
        if not x.numel():
            return
        self._add(reading, None)
        if equalization := self.equalizations.get(value):
            self._add(reading, equalization)
        node, source = value.producer(), reading.source
        if node is None or source is None:
            return
        if node in found.through and found.through[node] is not found.plain[value].histogram:
            self._histogram(found.through[node], source, reading.gradient)
        elif op_of(node) == "Softmax":
            self._keep_scores_apart(node, source)
        elif node in found.moments:
            self._add_layer(node, source, reading)

    def _add(self, reading: Reading, equalization: Equalization | None) -> None:
        value = reading.value
        x = reading.x
        gradient = reading.gradient
        equalized = bool(equalization)
        variant, own = self.found.variant(value, equalized), (value, equalized) not in self.borrowed
        axis = self.row_axes.get(value) if reading.index in self.summed else None
        if equalization and (own or axis):
            shape = (-1,) + (1,) * (x.ndim - equalization.group.axes[value] - 1)
            terms = np.array(
                [
                    equalization.scale,
                    1 / equalization.scale,
                    equalization.shift / equalization.scale,
                ]
            )
            scale, gain, shift = x.new_tensor(terms).reshape(3, *shape)
            x, gradient = without_tails(value, x) * gain, gradient * scale
            x = x.sub_(shift) if equalization.shift.any() else x
        if own and not equalized and value in self.results:
            variant.histogram.extend(x)
        elif own:
            self._histogram(variant.histogram, x, gradient)
        if axis:
            x, gradient = rows(x, axis), rows(gradient, axis)
            steps = (x.amax(1).clamp(min=0) - x.amin(1).clamp(max=0)) / 255
            noise = (steps * torch.linalg.vector_norm(gradient, dim=1)).square().sum() / 12
            variant.row_noise += float(noise) / len(self.summed)

    def _histogram(self, histogram: Histogram, x: Tensor, gradient: Tensor) -> None:
        """A model that fixes a large batch gets few probes, so each sample counts as one."""
        if self.batch == 1 or x.shape[:1] != (self.batch,):
            histogram.add(x, gradient)
            return
        for sample in zip(x, gradient * math.sqrt(self.batch), strict=True):
            histogram.add(*sample)

    def _add_layer(self, node: ir.Node, source: Tensor, reading: Reading) -> None:
        found, gradient = self.found, rows(reading.gradient, layer_axis(node))
        energy = gradient * gradient
        by_channel, by_position = energy.sum(0).cpu().numpy(), energy.sum(1).cpu().numpy()
        # A weight's error meets every position, so their sum counts as well as each one.
        summed = np.square(gradient.sum(0).cpu().numpy())
        sensitivity = (by_channel + summed) / self.count
        found.sensitivities[node] = found.sensitivities.get(node, 0.0) + sensitivity
        held_out = reading.index % HELD_OUT_EVERY == min(HELD_OUT_EVERY, self.count) - 1
        found.moments[node].add(source, by_position, float(summed.sum()), held_out)

    def _keep_scores_apart(self, softmax: ir.Node, scores: Tensor) -> None:
        """Clipping a low score would raise its probability, though its gradient is nil."""
        histogram = self.found.plain[operand(softmax)].histogram
        axis = softmax.attributes.get_int("axis")
        best = scores.amax(-1 if axis is None else axis)
        floor = float(best.where(best > MASK, math.inf).min()) - SOFTMAX_DEPTH
        histogram.firm_low = min(histogram.firm_low, max(floor, float(scores.min())))

    @one_thread()
    def finish(self, distinct: int | None = None) -> Statistics:
        """`distinct` counts the samples less their near-copies. With it, ranges allow for more."""
        variants = (*self.found.plain.values(), *self.found.equalized.values())
        for histogram in (*(v.histogram for v in variants), *self.found.through.values()):
            histogram.doubt = distinct and min(DOUBT / distinct, MOST_DOUBT)
        for node in self.found.through:
            self.found.plain[node.outputs[0]].histogram.bounds = function_of(node).bounds
        for moments in {*self.found.moments.values()}:
            moments.finish()
        for value, through in self.results.items():
            self.found.plain[value].histogram.follow(through)
        for value in filter(is_live, self.found.model.graph.outputs):
            self.found.plain[value].histogram.hold(1.0)  # clipping would tie the best classes
        for value in self.scores:  # a saturated softmax has no gradient, yet feels any clipping
            histogram = self.found.plain[value].histogram
            histogram.firm_high = histogram.likely[1]
            if op_of(sole_reader(value)) != "Softmax":
                histogram.firm_low = min(histogram.low, 0)
        # To first order a norm undoes the clipping of a token's outlier, but not a deep one.
        for value in _before_norms(self.found.model.graph):
            for known in (self.found.plain, self.found.equalized):
                if value in known:
                    known[value].histogram.hold(DEEPEST_CLIP)
        for value, variant in self.found.equalized.items():
            # Equalized, a flat tail begins somewhere else in each channel, so none is clipped.
            if (function := following_function(value)) and (value, True) not in self.borrowed:
                histogram, (low, high) = variant.histogram, np.isfinite(function.active)
                histogram.firm_low = min(histogram.firm_low, histogram.low * low)
                histogram.firm_high = max(histogram.firm_high, histogram.high * high)
        return self.found


def _before_norms(graph: ir.Graph) -> set[ir.Value]:
    found: set[ir.Value] = set()
    for node in reversed(graph):
        if (has(node, Trait.NORM) and entry(node).channels == -1) or found.intersection(
            node.outputs
        ):
            found.update(filter(None, node.inputs))
    return found


def _scores(graph: ir.Graph) -> set[ir.Value]:
    """The tensors on their way into a softmax, masks among them."""
    found: set[ir.Value] = set()
    for node in reversed(graph):
        joins = has(node, Trait.MASKS) or is_view(node)
        if op_of(node) == "Softmax" or (joins and node.outputs[0] in found):
            found.update(filter(None, node.inputs))
    return found
