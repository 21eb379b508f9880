"""The ways in which a target can run each node, each with its time and the noise it adds."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace

import numpy as np
import onnx_ir as ir
import torch

from edge8.calibration.equalization.fit import Equalization
from edge8.calibration.rounding.weights import weight_noise
from edge8.calibration.statistics.gather import Statistics
from edge8.calibration.statistics.histogram import HUGE, Histogram
from edge8.calibration.swapping.candidates import FUNCTIONS, stand_ins
from edge8.exporters.graph.nodes import (
    attributes,
    constant,
    is_live,
    op_of,
    operand,
    parameter,
    rank,
)
from edge8.exporters.ops.entry import Scale, Trait
from edge8.exporters.ops.function import Function, function_of, past_clip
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
from edge8.exporters.plan.formats import FLOAT, IN_BLOCKS, INT8, INT16, Kernel
from edge8.exporters.plan.forms.accuracy import simulate
from edge8.exporters.plan.forms.catalogue import offers
from edge8.exporters.plan.rewrites.kernel_splitting import MOST_TAPS
from edge8.exporters.targets.target import LayerCost, Target, Work, layer_kind
from edge8.models.stand_ins import StandIn

# One per cent more of the float model's size weighs as much as this many per cent more time.
SIZE_PRICE = 4.0
# Keeping pairs of weights from saturating costs about 2 dB.
PAIR_NOISE = 1.5
# So many rows stand for all, which keeps an estimate's time from growing with the weights.
SAMPLED_TABLE_ROWS, SAMPLED_LAYER_ROWS = 512, 256
# Fewer input channels than this, as an image has, do not fill a vector register.
FEW_CHANNELS = 8
# A stand-in must take under this share of the time. It is priced on inputs up to the reach.
WORTH_SWAPPING, USUAL_REACH = 0.8, 8.0
# About this share of a stand-in's noise is left once the layers have been refitted and trained.
LEFT_OF_A_SWAP = 0.2


@dataclass(frozen=True)
class Option:
    kernel: Kernel
    work: Work
    time: float
    noise: float = 0.0
    float_weights: int = 0
    stand_in: StandIn | None = None

    @property
    def reads_narrow(self) -> bool:
        return self.kernel.bits == 8

    @property
    def writes_narrow(self) -> bool:
        return self.kernel.result == INT8.result


def total(works: Iterable[Work]) -> Work:
    sums = defaultdict[str, float](float)
    for work in works:
        for kind, amount in work.items():
            sums[kind] += amount
    return dict(sums)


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


def _variant(node: ir.Node, kind: str, depth: int) -> str:
    """Shapes for which runtimes have kernels of their own."""
    if kind == "conv" and parameter(node, 1).shape[1] < FEW_CHANNELS:
        return ": few channels"
    return ": over 3x3" * (kind == "depthwise" and depth > 9)


def weight_count(node: ir.Node) -> int:
    """How many of the node's weights can be int8."""
    positions = entry(node).weights if kind_of(node) or is_recurrent(node) else ()
    return sum(parameter(node, position).size for position in positions)


def form_options(
    target: Target, function: Function, histogram: Histogram, reads: Encoding, writes: Encoding
) -> Iterator[tuple[Form, str, float]]:
    """Each integer form that applies, with its kind of work and its own noise."""
    x = reads.round(histogram.values)
    for offer in offers(target, function, reads, writes):
        pair = (simulate(offer.form.steps, x), function.at(x))
        errors = np.subtract(*(np.clip(y, writes.low, writes.high) for y in pair))
        yield offer.form, _form_kind(offer.form, reads), float(histogram.noise(errors[:, None])[0])


def _usual_form(target: Target, function: Function, bits: int | None) -> str:
    """The kind of work that the function is, over an ordinary range."""
    reads = Encoding.covering(-USUAL_REACH, USUAL_REACH, bits or 8)
    writes = Encoding.of_constant(function.at(reads.levels), reads.bits)
    return _form_kind(offers(target, function, reads, writes)[0].form, reads)


def _form_kind(form: Form, reads: Encoding) -> str:
    return f"{'narrow' if reads.bits == 8 else 'wide'}_forms/{form.name}"


class CostModel:
    """Call it with a node, and the equalization of the node's input, for the node's options."""

    def __init__(self, statistics: Statistics, target: Target, swaps: float | None = None) -> None:
        """With `swaps`, activations have stand-ins too, of whose noise that share counts."""
        self.found, self.target, self.swaps = statistics, target, swaps
        # functools.cache would make a cycle, which keeps the statistics in memory.
        self._known: dict[tuple[ir.Node, Equalization | None], list[Option]] = {}

    def __call__(self, node: ir.Node, equalization: Equalization | None = None) -> list[Option]:
        if (node, equalization) not in self._known:
            options = self._options(node, equalization)
            legal = [o for o in options if not self.target.objection(node, o.kernel.bits)]
            self._known[node, equalization] = legal
        return self._known[node, equalization]

    def conversion(self, value: ir.Value, narrowing: bool) -> Work:
        """Around a convolution, some runtimes change the layout too."""
        variant = ("to int8" if narrowing else "from int8") + ", image" * (rank(value) == 4)
        size = self.found.sizes[value]
        work = {f"conversion: {variant}": size, "node: conversion": 1}
        readers = map(op_of, past_clip(value).consumers() if narrowing else ())
        return work | {f"after_float/{op}": size for op in readers if op in self.target.after_float}

    def _option(
        self, kernel: Kernel, work: Work, noise: float = 0, float_weights: int = 0
    ) -> Option:
        if any(amount and self.target.usual_rate(kind) for kind, amount in work.items()):
            work = {**work, f"node: {'narrow' if kernel.bits == 8 else 'wide'}": 1}
        return Option(kernel, work, self.target.time(work), noise, float_weights)

    def _wide(self, op: str) -> str:
        return f"wide/{op if op in self.target.wide else '*'}"

    def _options(self, node: ir.Node, equalization: Equalization | None) -> Iterator[Option]:
        found, target, op = self.found, self.target, op_of(node)
        values = [v for v in (*node.inputs, *node.outputs) if v is not None and v in found.sizes]
        size = max((found.sizes[value] for value in values), default=0.0)
        if has(node, Trait.SELECTS) and target.wide_bits:
            return
        if not values or op == "Shape":
            yield self._option(FLOAT, {})
        elif kind := kind_of(node):
            yield from self._layer_options(node, kind, equalization)
        elif is_recurrent(node) and "recurrent" in target.layers:
            yield from self._recurrent_options(node)
        elif op == "Activation":
            own = [*self._activation_options(node, size)]
            yield from own
            if self.swaps:
                yield from self._swap_options(node, size, own)
        else:
            if op == "MatMul" and operand(node) in found.depths:
                size = found.sizes[node.outputs[0]] * found.depths[operand(node)]
            operands = (node.inputs[position] for position in data_operands(node))
            spread = entry(node).scale in (Scale.SUM, Scale.PRODUCT) and op != "MatMul"
            variant = ": broadcast" * (
                spread and any(found.sizes.get(x, 0) < size for x in operands if x)
            )
            if op in target.narrow and self._can_be_narrow(node, values):
                noise = self._probability_noise(node) + self._constant_noise(node)
                yield self._option(INT8, {f"narrow/{op}{variant}": size}, noise)
            if self._wide(op) in target.usual_rates:
                yield self._option(target.wide_kernel, {self._wide(op) + variant: size})

    def _can_be_narrow(self, node: ir.Node, values: list[ir.Value]) -> bool:
        arrays = [constant(node.inputs[position]) for position in data_operands(node)]
        masked = any(self.found.plain[value].histogram.masked for value in values)
        return (
            entry(node).bounded(node)
            and (
                has(node, Trait.LOCATES | Trait.RANKS)
                or all(is_live(v) or not v.uses() for v in node.outputs)
            )
            and all(
                array is None or (array.size and np.abs(array).max() < HUGE) for array in arrays
            )
            and not masked
        )

    def _probability_noise(self, node: ir.Node) -> float:
        """What it costs that an int8 softmax has a fixed encoding, in which much is its lowest."""
        if not has(node, Trait.SOFTMAX):
            return 0.0
        histogram, fixed = self.found.plain[node.outputs[0]].histogram, entry(node).fixed[8]
        step, above = fixed.scale, histogram.values - fixed.low
        lost = histogram.noise((above * (above < step / 2))[:, None])[0]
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
            for _, kind, noise in form_options(target, function, found.through[node], *encodings):
                yield self._option(INT8, {kind: size}, noise)
        if target.wide_bits:
            encodings = (histogram.wide for histogram in histograms)
            for _, kind, noise in form_options(target, function, found.through[node], *encodings):
                yield self._option(INT16, {kind: size}, noise)
        else:
            yield self._option(FLOAT, self._in_float(function, size))
            if near := target.approximations.get(function.name):
                noise = self._stand_in_noise(node, stand_in := StandIn(near))
                option = self._option(FLOAT, self._in_float(FUNCTIONS[near], size), noise)
                yield replace(option, stand_in=stand_in)

    def _stand_in_noise(self, node: ir.Node, stand_in: StandIn) -> float:
        histogram = self.found.through[node]
        errors = stand_in.around(FUNCTIONS[stand_in.name])(torch.tensor(histogram.values)).numpy()
        return float(histogram.noise((errors - function_of(node).at(histogram.values))[:, None])[0])

    def _in_float(self, function: Function, size: float) -> Work:
        whole = function.name in self.target.wide
        ops = Counter([function.name] if whole else (step.op for step in function.steps))
        return total({self._wide(op): n * size} for op, n in ops.items())

    def _swap_options(self, node: ir.Node, size: float, own: list[Option]) -> Iterator[Option]:
        """The stand-ins that take clearly less time than any of the node's own forms."""
        found, target = self.found, self.target
        x, y = (found.plain[value].histogram for value in (operand(node), node.outputs[0]))
        for stand_in in () if x.masked or y.masked else stand_ins(node):
            function = FUNCTIONS[stand_in.name]
            noise = (self.swaps or 1) * self._stand_in_noise(node, stand_in)
            options = (
                []
                if target.wide_bits
                else [self._option(FLOAT, self._in_float(function, size), noise)]
            )
            for kernel in (INT8, INT16) if target.wide_bits else (INT8,):
                options += [
                    self._option(kernel, {_usual_form(target, function, kernel.bits): size}, noise)
                ]
            for option in options:
                rivals = [other.time for other in own if other.kernel == option.kernel]
                if rivals and option.time < WORTH_SWAPPING * min(rivals):
                    yield replace(option, stand_in=stand_in)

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
        if kind == "depthwise" and depth > MOST_TAPS and "large depthwise" in self.target.layers:
            kind = "large depthwise"
        size = found.sizes[y]
        rows = size * max(depth, 1) / count
        amounts = asdict(LayerCost(size * depth, found.sizes.get(x, 0.0), size, count, rows))
        variant = _variant(node, kind, depth)
        in_blocks = self.target.blocks and kind == "linear" and depth % (IN_BLOCKS.block or 1) == 0
        if in_blocks:  # the user has asked for them, so their noise decides nothing
            dynamic = next(kernel for kernel in self.target.layers[kind] if kernel.dynamic)
            work = {layer_kind(kind, dynamic, unit): n for unit, n in amounts.items()}
            yield self._option(replace(dynamic, weights=IN_BLOCKS), work)
        for kernel in () if in_blocks else self.target.layers[kind]:
            work = {layer_kind(kind, kernel, unit) + variant: n for unit, n in amounts.items()}
            if self.target.streams_weights:
                fetching = {(key := layer_kind(kind, kernel, "weight") + variant): work.pop(key)}
                work = max(work, fetching, key=self.target.time)
            if kernel == FLOAT:
                yield self._option(kernel, work, float_weights=count)
            elif kernel.dynamic:
                yield self._option(kernel, work, noise + self._row_noise(node, equalization))
            else:
                yield self._option(kernel, work, noise)

    def _recurrent_options(self, node: ir.Node) -> Iterator[Option]:
        """Its weights' noise is not measured, so their size and time decide."""
        count = weight_count(node)
        steps = self.found.sizes.get(operand(node), 0.0) / parameter(node, 1).shape[2]
        for kernel in self.target.layers["recurrent"]:
            work = {layer_kind("recurrent", kernel, "mac"): steps * count}
            yield self._option(kernel, work, float_weights=count if kernel == FLOAT else 0)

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
