"""Turns an assignment of kernels into a plan: encodings, forms and integer weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from edge8.calibration.equalization.apply import equalize
from edge8.calibration.equalization.fit import Equalization
from edge8.calibration.precision.cost_model import form_options, weight_count
from edge8.calibration.precision.frontier import Assignment
from edge8.calibration.resources import one_thread
from edge8.calibration.rounding.blocks import round_narrow
from edge8.calibration.rounding.weights import (
    bounds_pairs,
    learnt_weights,
    least_scales,
    round_layer,
    round_table,
)
from edge8.calibration.statistics.gather import MASK, Statistics
from edge8.calibration.statistics.histogram import Histogram
from edge8.calibration.swapping.candidates import put_function
from edge8.exporters.boundary import Array
from edge8.exporters.graph.nodes import (
    constant,
    constant_operand,
    describe,
    is_live,
    live_values,
    name_of,
    op_of,
    operand,
    parameter,
    set_constant,
    sole_reader,
)
from edge8.exporters.graph.program import Program
from edge8.exporters.ops.entry import Scale
from edge8.exporters.ops.function import function_of
from edge8.exporters.ops.indexing import is_embedding
from edge8.exporters.ops.layers import by_column, is_layer, spread_scales
from edge8.exporters.ops.table import data_operands, entry, is_view
from edge8.exporters.plan.choice import Choice, Form, Weights
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.plan.formats import Format, Kernel
from edge8.exporters.plan.forms.catalogue import check_usable
from edge8.exporters.plan.plan import Forecast, Plan
from edge8.exporters.progress import track
from edge8.exporters.sources.quantizers import learnt_scales
from edge8.exporters.targets.target import Target

# Runtimes refuse to requantise by a factor of 256 or more.
LARGEST_GAIN = 128
# A mask need only lie this far below the scores.
MASK_DEPTH = 32.0
ROUNDED_ANEW = (
    " The others were rounded anew, as theirs are not symmetric, or could saturate on an x86 "
    "without VNNI (see --assume-vnni)."
)

WeightCache = dict[tuple[object, ...], tuple[Weights, Array | None]]


@dataclass(frozen=True)
class Ports:
    """The integer inputs and outputs: their bits, any encodings that are given, and any offsets."""

    bits: Mapping[str, int] = field(default_factory=dict)
    given: Mapping[str, Encoding] = field(default_factory=dict)
    offsets: Mapping[str, float] = field(default_factory=dict)
    state: tuple[tuple[str, str], ...] = ()
    exact: bool = False  # whether they have 16 bits even where nothing makes use of those


@one_thread()
def make_plan(
    statistics: Statistics,
    target: Target,
    assignment: Assignment,
    boundary: Ports,
    cache: WeightCache,
) -> Plan:
    planner = _Planner(statistics, target, assignment, boundary, cache)
    graph, groups, near = planner.model.graph, len(assignment.equalizations), len(planner.stand_ins)
    for node in track(graph, f"Rounding for {target.name}", len(graph)):
        planner.choose(node)
    ports = [value for value in (*graph.inputs, *graph.outputs) if value.name in boundary.bits]
    holders = {o.member: name for name, o in planner.origins.items() if o.equalized and o.shifted}
    shares = {
        holders.get(value, name_of(value)): noise / assignment.noise
        for value in statistics.sizes
        if (noise := assignment.noises[value])
    }
    return Plan(
        Program.of(planner.model, boundary.state),
        target,
        planner.choices,
        planner.weights,
        {
            name_of(v): planner.paired.get(v)
            or (planner.encoding if boundary.exact else planner.port)(v, boundary.bits[name_of(v)])
            for v in ports
        },
        offsets=boundary.offsets,
        time=assignment.time,
        forecasts={k: Forecast(planner.histograms[k].extremes, x) for k, x in shares.items()},
        notes=(f"Groups of tensors with equalized channels: {groups}.",) * bool(groups)
        + (f"Activations in a faster approximation: {near}.",) * bool(near)
        + planner.notes_on_learnt(),
    )


class _Planner:
    def __init__(
        self,
        statistics: Statistics,
        target: Target,
        assignment: Assignment,
        boundary: Ports,
        cache: WeightCache,
    ) -> None:
        self.found, self.target = statistics, target
        self.price, self.cache, self.offsets = assignment.price, cache, boundary.offsets
        self.model, self.origins = equalize(statistics.model, assignment.equalizations)
        self.originals = {node.name: node for node in statistics.model.graph}
        self.kernels = {node.name: option.kernel for node, option in assignment.options.items()}
        self.stand_ins = {n.name: o.stand_in for n, o in assignment.options.items() if o.stand_in}
        groups = [(equalization, equalization.group) for equalization in assignment.equalizations]
        self.inputs = {
            node.name: equalization for equalization, group in groups for node in group.readers
        }
        self.outputs = {node.name for _, group in groups for node in group.writers}
        self.histograms: dict[str | None, Histogram] = {
            v.name: p.histogram for v, p in statistics.plain.items()
        }
        for name, origin in self.origins.items():
            self.histograms[name] = statistics.variant(origin.member, origin.equalized).histogram
        masked = [histogram.extremes for histogram in self.histograms.values() if histogram.masked]
        self.mask_depth = MASK_DEPTH + 3 * float(np.abs(masked).max(initial=0))
        self.choices: dict[str, Choice] = {}
        self.weights: dict[str, Weights] = {}
        self.layouts: dict[str, object] = {}
        self.written = {
            v: given
            for v in live_values(self.model.graph)
            if (given := boundary.given.get(name_of(v)))
        }

        ports = {v.name: v for v in (*self.model.graph.inputs, *self.model.graph.outputs)}
        self.paired: dict[ir.Value, Encoding] = {}
        for pair in (pair for pair in boundary.state if pair[0] in boundary.bits):
            bits, both = boundary.bits[pair[0]], [self.histograms[name] for name in pair]
            own = [histogram.wide if bits == 16 else histogram.best[0] for histogram in both]
            shared = Encoding.covering(min(e.low for e in own), max(e.high for e in own), bits)
            self.paired |= {ports[name]: shared for name in pair}
        self.written |= self.paired

    def notes_on_learnt(self) -> tuple[str, ...]:
        kept = [
            np.isin(weights.scales, scales).all()
            for node in filter(is_layer, self.model.graph)
            if (scales := learnt_scales(node)) is not None
            and (weights := self.weights.get(name_of(node.inputs[1])))
        ]
        note = f"Layers that keep the model's own weight scales: {sum(kept)} of {len(kept)}."
        return (note + ROUNDED_ANEW * (not all(kept)),) * bool(kept)

    def kernel(self, node: ir.Node) -> Kernel:
        return self.kernels.get(node.name, self.target.wide_kernel)

    def port(self, value: ir.Value, most: int) -> Encoding:
        """It has 16 bits only if the nodes beside it make use of them."""
        nodes = [writer] if (writer := value.producer()) else value.consumers()
        return self.encoding(value, most if any(self.kernel(n).bits == 16 for n in nodes) else 8)

    def encoding(self, value: ir.Value, bits: int) -> Encoding:
        """A port's offset must be a whole number of steps, to be stated as a zero point."""
        encoding, offset = self._encoding(value, bits), abs(self.offsets.get(name_of(value), 0))
        steps = math.floor(offset / encoding.scale + 1e-3)
        return (
            replace(encoding, scale=offset / steps)
            if steps and value not in self.written
            else encoding
        )

    def _encoding(self, value: ir.Value, bits: int) -> Encoding:
        """The one that the value was written in, or else the one that suits it."""
        if (array := constant(value)) is not None:
            masks = self.target.wide_bits and array.min(initial=0) < MASK and self._masks(value)
            return self._mask_encoding(bits) if masks else Encoding.of_constant(array, bits)
        if value in self.written and self.written[value].bits == bits:
            return self.written[value]
        histogram = self.histograms[value.name]
        reader = sole_reader(value)
        writer = value.producer()
        if histogram.masked and op_of(reader) != "Softmax":
            return self._mask_encoding(bits)
        if reader and (factor := _gain(reader)) and self.kernel(reader).bits == bits:
            return self.encoding(reader.outputs[0], bits).times(1 / factor)  # which is then exact
        if reader and (origin := self.origins.get(name_of(value))) and not origin.shifted:
            limit = histogram.wide.high + float(np.abs(parameter(reader, 1)).max())
            return Encoding.covering(-limit, limit, bits)
        lends = _clips(reader) or entry(reader).scale == Scale.SHARED
        if reader and lends and self.kernel(reader).bits == bits:
            lent, bounds = self.encoding(reader.outputs[0], bits), _clips(writer)
            if bounds is None or bits == 16 or lent.within(*bounds):
                return lent
        return histogram.best[0] if bits == 8 else histogram.wide

    def _masks(self, value: ir.Value) -> bool:
        results = (self.histograms.get(reader.outputs[0].name) for reader in value.consumers())
        return any(histogram and histogram.masked for histogram in results)

    def _mask_encoding(self, bits: int) -> Encoding:
        """A mask saturates here, and so does a score that it is added to: no range grows."""
        return Encoding.covering(-self.mask_depth, self.mask_depth, bits)

    def choose(self, node: ir.Node) -> None:
        op, kernel = entry(node), self.kernel(node)
        if stand_in := self.stand_ins.get(node.name):
            put_function(node, stand_in.name)
        kernel = kernel if weight_count(node) else replace(kernel, weights=None)
        if self.target.fewer_levels and kernel.weights and is_layer(node):
            kernel = replace(kernel, weights=replace(kernel.weights, bits=4))
        bits, positions = kernel.bits, data_operands(node)
        reads = [
            self.encoding(value, bits) if value and position in positions else None
            for position, value in enumerate(node.inputs)
            if bits
        ]
        first, writes, form = next(iter(reads), None), None, None
        bias = self._round_weights(node, kernel, first) if kernel.weights else None
        if bits and kernel.result and is_live(node.outputs[0]):
            writes = first if is_view(node) and first else self.encoding(node.outputs[0], bits)
            if op.scale == Scale.SHARED:
                reads = [writes if read else None for read in reads]
            if op_of(node) == "Softmax" and bits == 8:
                writes = op.fixed[bits]
            scales = [read.scale for read in reads if read]
            if bias is not None:
                scales.append(float(self.weights[name_of(node.inputs[1])].scales.max()))
            # A result that is nearly constant can be given a scale too fine for its operands.
            writes = replace(
                writes, scale=max(writes.scale, op.scale.of_sums(scales) / LARGEST_GAIN)
            )
            self.written |= dict.fromkeys(node.outputs, writes)
        if op_of(node) == "Activation" and first and writes:
            form = self._form(node, first, writes)
        self.choices[name_of(node)] = Choice(kernel, tuple(reads), writes, form, bias)

    def _form(self, node: ir.Node, reads: Encoding, writes: Encoding) -> Form:
        original = self.originals[node.name]
        price = self.price * self.found.sizes[operand(original)]
        histogram = self.found.through[original]
        check_usable(self.target, function_of(node), reads, writes, describe(node))
        forms = form_options(self.target, function_of(node), histogram, reads, writes)
        return min(forms, key=lambda form: form[2] + price * self.target.rate(form[1]))[0]

    def _round_weights(self, node: ir.Node, kernel: Kernel, reads: Encoding | None) -> Array | None:
        """Gives a layer's bias. Readers share a tensor's codes wherever those suit them all."""
        layer, bias = is_layer(node), None
        heads = (
            [] if layer or kernel.result else [n for n in operand(node).consumers() if is_layer(n)]
        )
        if is_embedding(node) and (
            head := next((n for n in heads if self.kernel(n).weights), None)
        ):
            self._round_weights(head, self.kernel(head), None)  # a table takes its head's codes
            return None
        bound_pairs = layer and bounds_pairs(self.target, node, kernel)
        layout = (
            op_of(node) == "ConvTranspose",
            bound_pairs,
            not layer and bool(kernel.result),
            kernel.weights,
        )
        for position in entry(node).weights:
            name = name_of(node.inputs[position])
            if shared := self.weights.get(name):
                roomy = not (layer and reads) or (shared.scales >= least_scales(node, reads)).all()
                if self.layouts[name] == layout and roomy:
                    bias = self._tied_bias(node, shared) if layer else None
                    continue
                set_constant(node, position, parameter(node, position))
                name = name_of(node.inputs[position])
            equalization = self.inputs.get(node.name)
            key = (node.name, position, equalization, node.name in self.outputs, reads, layout)
            if key not in self.cache:
                self.cache[key] = (
                    self._round_layer(node, equalization, reads, bound_pairs, kernel.weights)
                    if layer
                    else (round_table(parameter(node, position), bool(kernel.result)), None)
                )
            (self.weights[name], bias), self.layouts[name] = self.cache[key], layout
        return bias

    def _tied_bias(self, node: ir.Node, weights: Weights) -> Array:
        """It takes up the error in the mean, as the first reader's does."""
        moments = self.found.moments.get(self.originals[node.name])
        if moments is None or not moments.count or not parameter(node, 2).any():
            return parameter(node, 2)
        errors = parameter(node, 1) - weights.codes * spread_scales(node, weights)
        by_group = errors.reshape(len(moments.mean), -1, moments.mean.shape[1])
        return np.asarray(
            parameter(node, 2) + np.einsum("gok,gk->go", by_group, moments.mean).ravel(), "f4"
        )

    def _round_layer(
        self,
        node: ir.Node,
        applied: Equalization | None,
        reads: Encoding | None,
        bound_pairs: bool,
        format: Format | None,
    ) -> tuple[Weights, Array]:
        original = self.originals[node.name]
        moments = self.found.moments.get(original)
        columns = (
            (by_column(node, applied.scale), by_column(node, applied.shift)) if applied else None
        )
        if format and format.bits == 8 and (kept := learnt_weights(node, reads, bound_pairs)):
            return kept, parameter(node, 2)
        if format and format.bits < 8:
            return round_narrow(node, moments, columns, reads, format)
        return round_layer(node, moments, columns, reads, bound_pairs)


def _clips(node: ir.Node | None) -> tuple[float, float] | None:
    return function_of(node).clips_to if node and op_of(node) == "Activation" else None


def _gain(node: ir.Node) -> float | None:
    """The factor, if the node multiplies by a positive number on the way into a join."""
    array = constant_operand(node, 1) if op_of(node) == "Mul" else None
    joined = op_of(sole_reader(node.outputs[0])) == "Concat"
    return array.item() if joined and array is not None and array.size == 1 and array > 0 else None
