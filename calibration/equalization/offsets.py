"""Takes offsets and unlike sizes out of the graph where no equalization reaches them.

    x ≈ 1000 -> Linear                   =>   x - 1000 -> Linear, and the port says so
    Concat(x ≈ 1000, z ≈ 0.1) -> Linear  =>   Concat(standard x, standard z) -> Linear

It serves an integer boundary, and the targets on which even a wide join has one scale.
"""

import math
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import Tensor

from edge8.calibration.data.batches import batch_size, whole_batches
from edge8.calibration.data.samples import Samples
from edge8.calibration.statistics.probe import rows
from edge8.exporters.boundary import Array, Feed
from edge8.exporters.graph.checking import Check, float_run
from edge8.exporters.graph.evaluate import Evaluator
from edge8.exporters.graph.layers import scale_inputs, scale_outputs
from edge8.exporters.graph.nodes import (
    attributes,
    constant_operand,
    insert,
    is_live,
    name_of,
    op_of,
    parameter,
    rank,
    set_constant,
    sole_reader,
)
from edge8.exporters.graph.program import Program
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.layers import is_layer, is_tied, layer_axis, weight_matrix
from edge8.exporters.ops.table import has
from edge8.exporters.plan.plan import Plan
from edge8.exporters.plan.simulation import unrounded

# So many samples show a tensor's size. An offset is worth removing beyond this many spans.
SAMPLES, FAR = 32, 1.0
# Joined tensors are unlike if the largest has this many times the span of the smallest.
UNLIKE = 16.0

Ranges = dict[ir.Value, Array]  # the lowest and the highest value of each channel


def without_offsets(
    model: ir.Model, samples: Samples, offset_ports: Collection[str]
) -> tuple[ir.Model, dict[str, float]]:
    """The graph, which is a copy if it has changed, and what each of its ports now lacks."""
    copy = model.clone()
    graph, offsets, changed = copy.graph, dict[str, float](), False
    joins = [node for node in graph if op_of(node) == "Concat" and _absorber(node.outputs[0])]
    ports = [v for v in (*graph.inputs, *graph.outputs) if v.name in offset_ports and is_live(v)]
    axes = {v: attributes(n)["axis"] for n in joins for v in n.inputs if v and is_live(v)}
    batches = [*whole_batches(model, samples.spread(SAMPLES), batch_size(model, samples))]
    ranges = channel_ranges(copy, dict.fromkeys(ports, -1) | axes, batches) if ports or axes else {}
    for node in joins:
        changed |= _standardize(node, ranges)
    for port in filter(ranges.__contains__, ports):
        if (offset := _offset(ranges[port])) and _shift(port, offset):
            offsets[name_of(port)] = offset
    if not (changed or offsets):
        return model, {}
    common.RemoveUnusedNodesPass()(copy)
    shifted = Plan(Program.of(copy), offsets=offsets)
    sound = Check(float_run(model), batches[:1])(unrounded(shifted))
    return (copy, offsets) if sound else (model, {})


@torch.no_grad()
def channel_ranges(
    model: ir.Model, axes: Mapping[ir.Value, int], batches: Iterable[Feed]
) -> Ranges:
    found: Ranges = {}

    def observe(value: ir.Value, x: Tensor) -> None:
        if value in axes and x.numel() and x.ndim:
            new = torch.stack(rows(x, axes[value]).aminmax(dim=0)).numpy()
            old = found.get(value, new)
            if old.shape != new.shape:
                old, new = (np.array([[r[0].min()], [r[1].max()]]) for r in (old, new))
            found[value] = np.array([np.minimum(old[0], new[0]), np.maximum(old[1], new[1])])

    evaluate = Evaluator(model)
    for feed in batches:
        evaluate(feed, observe)
    return found


def _affine_step(node: ir.Node | None) -> tuple[Array, Array] | None:
    """The gain and the shift of a node that applies a constant to its first operand."""
    array = constant_operand(node, 1) if node and has(node, Trait.ARITHMETIC) else None
    if node is None or array is None or op_of(node) == "Div":
        return None
    one, array = np.ones(array.shape), array.astype(float)
    return (
        (array, 0 * one)
        if op_of(node) == "Mul"
        else (one, -array if op_of(node) == "Sub" else array)
    )


def _absorber(value: ir.Value) -> list[ir.Node]:
    """The affine steps after a value, and the layer that they lead to; nothing if there is none."""
    reader = sole_reader(value)
    if reader and _affine_step(reader):
        return [reader, *rest] if (rest := _absorber(reader.outputs[0])) else []
    usable = (
        reader and is_layer(reader) and op_of(reader) != "ConvTranspose" and not is_tied(reader)
    )
    return [reader] if reader and usable and not any(attributes(reader).get("pads", ())) else []


def _standardize(join: ir.Node, ranges: Ranges) -> bool:
    *steps, layer = _absorber(joined := join.outputs[0])
    parts, depth = [*filter(None, join.inputs)], rank(joined) or 0
    if not depth or not all(part in ranges for part in parts):
        return False
    axis, (low, high) = layer_axis(layer) % depth, np.hstack([ranges[part] for part in parts])
    reach, least = (
        np.abs([low, high]).max(),
        min(np.ptp(ranges[part], axis=0).max() for part in parts),
    )
    width = weight_matrix(layer).shape[1] * attributes(layer).get("group", 1)
    fits = len(low) * math.prod(parameter(layer, 1).shape[2:]) == width
    if attributes(join)["axis"] % depth != axis or not fits or not reach > UNLIKE * least > 0:
        return False
    # The layer comes to read the standard values, and does what the steps did.
    shape = (-1,) + (1,) * (depth - axis - 1)
    terms = [_standard_terms(ranges[part]) for part in parts]
    gain, shift = np.hstack(terms).reshape(2, *shape)
    for step_gain, step_shift in filter(None, map(_affine_step, steps)):
        gain, shift = gain * step_gain, shift * step_gain + step_shift
    if gain.size != len(low) or shift.size != len(low):
        return False
    for position, (part, own) in enumerate(zip(parts, terms, strict=True)):
        name, (span, middle) = f"{joined.name}#part{position}", own.reshape(2, *shape)
        if middle.any():
            part = insert(join, "Sub", [part, middle], part, f"{name}#centred")
        factor = 1 / span if np.ptp(span) else 1 / span.flat[0]
        join.replace_input_with(position, insert(join, "Mul", [part, factor], part, name))
    scale_inputs(layer, gain.ravel(), shift.ravel())
    layer.replace_input_with(0, joined)
    return True


def _offset(ends: Array) -> float:
    """The middle of the range, if that lies far from zero."""
    low, high = float(ends[0].min()), float(ends[1].max())
    middle = float(np.float32((low + high) / 2))
    return middle if abs(middle) > FAR * (high - low) > 0 else 0.0


def _standard_terms(ends: Array) -> Array:
    """Each channel's span and offset. Channels that are alike share them, which spares a step."""
    spans = np.ptp(ends, axis=0).astype(float)
    spans[spans == 0] = spans.max()  # one that was still here gets the room of its neighbours
    if np.ptp(ends) <= math.sqrt(UNLIKE) * spans.min():
        return np.outer([np.ptp(ends), _offset(ends)], np.ones(len(spans)))
    return np.array([spans, ends.mean(0)])


def _shift(port: ir.Value, offset: float) -> bool:
    """Make the graph take or give the port less the offset, if constants can absorb that."""
    if port.is_graph_output():
        writer = port.producer()
        if writer is None or port.uses() or not is_layer(writer):
            return False
        scale_outputs(writer, np.ones(1), np.array([-offset]))
        return True
    reader = sole_reader(port)
    if reader and _affine_step(reader) and op_of(reader) != "Mul":
        rest = parameter(reader, 1) + (-offset if op_of(reader) == "Sub" else offset)
        set_constant(reader, 1, rest)
        if not rest.any() and not reader.outputs[0].is_graph_output():
            reader.outputs[0].replace_all_uses_with(port)
        return True
    if not (path := _absorber(port)):
        return False
    first = path[0]
    if is_layer(first):
        count = parameter(first, 1).shape[1] * attributes(first).get("group", 1)
        scale_inputs(first, np.ones(count), np.full(count, offset))
        return True
    follower, step = path[1], _affine_step(first)  # a gain, and then a shift, as a batch norm has
    if step is None or is_layer(follower) or op_of(follower) != "Add":
        return False
    set_constant(follower, 1, parameter(follower, 1) + offset * step[0])
    return True
