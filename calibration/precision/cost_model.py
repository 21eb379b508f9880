"""The ways in which a target can run each node, each with its time and the noise it adds."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from edge8.calibration.equalization.fit import Equalization
from edge8.calibration.rounding.weights import weight_noise
from edge8.calibration.statistics.gather import Statistics
from edge8.calibration.statistics.histogram import HUGE, Histogram
from edge8.exporters.graph.nodes import (
    attributes,
    constant,
    is_live,
    op_of,
    operand,
    parameter,
)
from edge8.exporters.ops.curves import PROBABILITIES
from edge8.exporters.ops.entry import Scale, Trait
from edge8.exporters.ops.function import Function, function_of
from edge8.exporters.ops.indexing import is_embedding
from edge8.exporters.ops.layers import (
    by_column,
    is_depthwise,
    is_layer,
    is_pointwise,
    weight_matrix,
)
from edge8.exporters.ops.table import data_operands, entry, has, is_recurrent
from edge8.exporters.plan.choice import Form
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.plan.formats import FLOAT, INT8, INT16, Kernel
from edge8.exporters.plan.forms.accuracy import simulate
from edge8.exporters.plan.forms.catalogue import offers
from edge8.exporters.plan.rewrites.kernel_splitting import MOST_TAPS
from edge8.exporters.targets.target import Target

# One per cent more of the float model's size weighs as much as this many per cent more time.
SIZE_PRICE = 4.0
# Keeping pairs of weights from saturating costs about 2 dB.
PAIR_NOISE = 1.5
# So many rows stand for all, which keeps an estimate's time from growing with the weights.
SAMPLED_TABLE_ROWS, SAMPLED_LAYER_ROWS = 512, 256


@dataclass(frozen=True)
class Option:
    kernel: Kernel
    time: float
    noise: float = 0.0
    float_weights: int = 0

    @property
    def reads_narrow(self) -> bool:
        return self.kernel.bits == 8

    @property
    def writes_narrow(self) -> bool:
        return self.kernel.result == INT8.result


def kind_of(node: ir.Node) -> str | None:
    """Which of a target's kinds of layer the node is, if any."""
    if is_embedding(node):
        return "embedding"
    if not is_layer(node) or not is_live(operand(node)):
        return None
    if op_of(node) != "Conv":
        return "linear" if op_of(node) == "Linear" else "transposed"
    if is_depthwise(node):
        return "depthwise"
    return "pointwise" if is_pointwise(node) else "conv"


def weight_count(node: ir.Node) -> int:
    """How many of the node's weights can be int8."""
    positions = entry(node).weights if kind_of(node) or is_recurrent(node) else ()
    return sum(parameter(node, position).size for position in positions)


def form_options(
    target: Target, function: Function, histogram: Histogram, reads: Encoding, writes: Encoding
) -> Iterator[tuple[Form, float, float]]:
    """Each integer form that applies, with its time for each element and its own noise."""
    x = reads.round(histogram.values)
    for offer in offers(target, function, reads, writes):
        pair = (simulate(offer.form.steps, x), function.at(x))
        errors = np.subtract(*(np.clip(y, writes.low, writes.high) for y in pair))
        yield offer.form, offer.time, float(histogram.noise(errors[:, None])[0])


class CostModel:
    """Call it with a node, and the equalization of the node's input, for the node's options."""

    def __init__(self, statistics: Statistics, target: Target) -> None:
        self.found, self.target = statistics, target
        # functools.cache would make a cycle, which keeps the statistics in memory.
        self._known: dict[tuple[ir.Node, Equalization | None], list[Option]] = {}

    def __call__(self, node: ir.Node, equalization: Equalization | None = None) -> list[Option]:
        if (node, equalization) not in self._known:
            options = self._options(node, equalization)
            legal = [o for o in options if not self.target.objection(node, o.kernel.bits)]
            self._known[node, equalization] = legal
        return self._known[node, equalization]

    def _options(self, node: ir.Node, equalization: Equalization | None) -> Iterator[Option]:
        found, target, op = self.found, self.target, op_of(node)
        values = [v for v in (*node.inputs, *node.outputs) if v is not None and v in found.sizes]
        size = max((found.sizes[value] for value in values), default=0.0)
        if not values or op == "Shape":
            yield Option(FLOAT, 0.0)
        elif kind := kind_of(node):
            yield from self._layer_options(node, kind, equalization)
        elif is_recurrent(node) and "recurrent" in target.layers:
            yield from self._recurrent_options(node)
        elif op == "Activation":
            yield from self._activation_options(node, size)
        else:
            if op == "MatMul" and operand(node) in found.depths:
                size = found.sizes[node.outputs[0]] * found.depths[operand(node)]
            if op in target.narrow and self._can_be_narrow(node, values):
                noise = self._probability_noise(node) + self._constant_noise(node)
                yield Option(INT8, size * target.narrow[op], noise)
            if (time := target.wide.get(op, target.wide.get("*"))) is not None:
                yield Option(target.wide_kernel, size * time)

    def _can_be_narrow(self, node: ir.Node, values: list[ir.Value]) -> bool:
        arrays = [constant(node.inputs[position]) for position in data_operands(node)]
        masked = any(self.found.plain[value].histogram.masked for value in values)
        return (
            entry(node).bounded(node)
            and (has(node, Trait.LOCATES) or all(is_live(v) or not v.uses() for v in node.outputs))
            and all(
                array is None or (array.size and np.abs(array).max() < HUGE) for array in arrays
            )
            and not masked
        )

    def _probability_noise(self, node: ir.Node) -> float:
        """What it costs that an int8 softmax has a fixed step, under which much becomes zero."""
        if op_of(node) != "Softmax":
            return 0.0
        histogram, step = self.found.plain[node.outputs[0]].histogram, PROBABILITIES[8].scale
        lost = histogram.noise((histogram.values * (histogram.values < step / 2))[:, None])[0]
        return max(float(lost) + histogram.sensitivity * step**2 / 12 - histogram.best[1], 0.0)

    def _constant_noise(self, node: ir.Node) -> float:
        """What rounding the node's constant operands costs, roughly."""
        if not is_live(node.outputs[0]):
            return 0.0
        histogram, noise = self.found.plain[node.outputs[0]].histogram, 0.0
        for array in (constant(node.inputs[position]) for position in data_operands(node)):
            if array is not None:
                errors = Encoding.of_constant(array).round(array) - array
                if entry(node).scale == Scale.PRODUCT:
                    relative = np.square(errors / np.where(array == 0, 1, array)).mean()
                    noise += relative * float(histogram.noise(histogram.values[:, None])[0])
                else:
                    noise += np.square(errors).mean() * histogram.sensitivity
        return noise

    def _activation_options(self, node: ir.Node, size: float) -> Iterator[Option]:
        found, target, function = self.found, self.target, function_of(node)
        histograms = [found.plain[value].histogram for value in (operand(node), node.outputs[0])]
        if not any(histogram.masked for histogram in histograms):
            encodings = (histogram.best[0] for histogram in histograms)
            for _, time, noise in form_options(target, function, found.through[node], *encodings):
                yield Option(INT8, size * time, noise)
        if target.wide_bits:
            encodings = (histogram.wide for histogram in histograms)
            for _, time, noise in form_options(target, function, found.through[node], *encodings):
                yield Option(INT16, size * time, noise)
        else:
            by_step = sum(target.wide.get(step.op, target.wide["*"]) for step in function.steps)
            yield Option(FLOAT, size * target.wide.get(function.name, by_step))

    def _layer_options(
        self, node: ir.Node, kind: str, equalization: Equalization | None
    ) -> Iterator[Option]:
        found, x, y = self.found, operand(node), node.outputs[0]
        if kind == "embedding":
            table = parameter(node, 0)
            count, depth = table.size, 0
            steps = np.abs(table[:: len(table) // SAMPLED_TABLE_ROWS + 1]).max(1) / 127
            noise = float(np.square(steps).mean() / 12 * found.plain[y].histogram.sensitivity)
        else:
            count, depth = parameter(node, 1).size, weight_matrix(node).shape[1]
            noise = self._weight_noise(node, equalization)
            noise *= PAIR_NOISE if self.target.saturating_pairs and kind != "depthwise" else 1
        if kind == "transposed":
            depth //= int(np.prod(attributes(node)["strides"]))
        costs = self.target.layers[kind]
        if kind == "depthwise" and depth > MOST_TAPS:
            costs = self.target.layers.get("large depthwise", costs)
        for kernel, cost in costs.items():
            time = found.sizes[y] * (depth * cost.mac + cost.write)
            time += found.sizes.get(x, 0.0) * cost.read
            time += found.sizes[y] * max(depth, 1) / count * cost.row
            fetching = count * cost.weight
            time = max(time, fetching) if self.target.streams_weights else time + fetching
            if kernel == FLOAT:
                yield Option(kernel, time, float_weights=count)
            elif kernel.dynamic:
                yield Option(kernel, time, noise + self._row_noise(node, equalization))
            else:
                yield Option(kernel, time, noise)

    def _recurrent_options(self, node: ir.Node) -> Iterator[Option]:
        """Its weights' noise is not measured, so their size and time decide."""
        count = weight_count(node)
        steps = self.found.sizes.get(operand(node), 0.0) / parameter(node, 1).shape[2]
        for kernel, cost in self.target.layers["recurrent"].items():
            kept = count if kernel == FLOAT else 0
            yield Option(kernel, steps * count * cost.mac, float_weights=kept)

    def _row_noise(self, node: ir.Node, equalization: Equalization | None) -> float:
        """The layers that read one tensor share its noise."""
        x = operand(node)
        noise = self.found.variant(x, equalization is not None).row_noise
        return noise / sum(map(is_pointwise, x.consumers()))

    def _weight_noise(self, node: ir.Node, equalization: Equalization | None) -> float:
        matrix, moments = weight_matrix(node), self.found.moments.get(node)
        if moments is None or not moments.count:
            return 0.0
        stride = len(matrix) // SAMPLED_LAYER_ROWS + 1 if len(moments.variance) == 1 else 1
        factor = (
            by_column(node, equalization.scale) if equalization else np.ones_like(moments.variance)
        )
        sizes = np.abs(matrix[::stride]).reshape(len(factor), -1, matrix.shape[1]) * factor[:, None]
        sensitivity = self.found.sensitivities[node]
        sensitivity = np.add.reduceat(sensitivity, np.arange(0, len(sensitivity), stride))
        return weight_noise(
            sizes.max(2).ravel(), sensitivity, (moments.variance / factor**2).sum(1)
        )
