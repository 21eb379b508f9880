"""Splits an output that one integer scale cannot hold.

    Concat(boxes ≈ 320, scores ≈ 1) -> y   =>   boxes -> y_0, scores -> y_1

The cut moves up the graph as far as it can, so that the parts are never rounded together.
"""

from collections.abc import Collection, Iterator
from itertools import pairwise

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from edge8.calibration.data.batches import batch_size, whole_batches
from edge8.calibration.data.samples import Samples
from edge8.calibration.equalization.offsets import SAMPLES, channel_ranges
from edge8.calibration.statistics.signal import MOST_COLUMNS
from edge8.exporters.boundary import Array, PartOf, joined
from edge8.exporters.graph.checking import Check, float_run
from edge8.exporters.graph.nodes import (
    attributes,
    constant,
    insert,
    is_live,
    name_of,
    op_of,
    operand,
    parameter,
    rank,
)
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.layers import is_layer, is_tied, layer_axis
from edge8.exporters.ops.table import entry, has

# By the bits of the boundary: how many times a column's span may go into that of its part.
UNLIKE = {8: 10.0, 16: 64.0}
# The columns of one layer are seldom meant to be apart, so those must be this much more unlike.
RELUCTANCE = 4.0
# Where no concatenation shows that there are parts, more than these are chance.
MOST_PARTS = 8


def split_outputs(
    model: ir.Model, samples: Samples, bits: int, whole: Collection[str]
) -> tuple[ir.Model, dict[str, PartOf]]:
    """The graph, which is a copy if it has changed, and where each of its new outputs belongs."""
    copy, parts = model.clone(), dict[str, PartOf]()
    graph = copy.graph
    axes = {
        y: axis
        for y in graph.outputs
        if y.name not in whole and (axis := _axis_of_parts(y)) is not None
    }
    if not axes:
        return model, {}
    batches = [*whole_batches(model, samples.spread(SAMPLES), batch_size(model, samples))]
    taken = {value.name for node in graph for value in (*node.inputs, *node.outputs) if value}
    for y, ends in channel_ranges(copy, axes, batches).items():
        edges = _edges(ends, UNLIKE[bits] * (1 if any(_joins(y)) else RELUCTANCE))
        if len(edges) == 2 or (len(edges) > MOST_PARTS + 1 and not any(_joins(y))):
            continue
        pieces = [_cut(y, axes[y], range(*pair)) for pair in pairwise(edges)]
        for number, piece in enumerate(pieces):
            name = f"{y.name}_{number}"
            piece.name = name = name + "_part" * (name in taken)
            parts[name] = PartOf(name_of(y), axes[y])
        place = graph.outputs.index(y)
        graph.outputs[place : place + 1] = pieces
    if not parts:
        return model, {}
    common.RemoveUnusedNodesPass()(copy)
    common.NameFixPass()(copy)
    run, names = float_run(copy), [*map(name_of, graph.outputs)]
    sound = Check(float_run(model), batches[:1])(lambda feed: joined(names, run(feed), parts))
    return (copy, parts) if sound else (model, {})


def _is_elementwise(node: ir.Node) -> bool:
    return op_of(node) == "Activation" or has(node, Trait.ELEMENTWISE)


def _joins(value: ir.Value) -> Iterator[int]:
    """The value's axes along which tensors were concatenated, the innermost first."""
    node = value.producer()
    if node is None or not (
        op_of(node) == "Concat" or has(node, Trait.MOVES) or _is_elementwise(node)
    ):
        return
    moved = entry(node).axes(node, 0)
    yield from (moved[axis] for axis in _joins(operand(node)) if moved.get(axis))
    if op_of(node) == "Concat" and (axis := attributes(node)["axis"] % (rank(value) or 1)):
        yield axis


def _axis_of_parts(y: ir.Value) -> int | None:
    """The shortest axis of a concatenation, or the few columns of a layer."""
    node, shape = y.producer(), y.shape
    if node is None or not is_live(y) or y.uses() or shape is None or len(shape) < 2:
        return None
    lengths = {axis: size for axis, size in enumerate(shape) if isinstance(size, int) and size > 1}
    if axes := [axis for axis in _joins(y) if axis in lengths]:
        return min(axes, key=lengths.__getitem__)
    axis = layer_axis(node) % len(shape) if is_layer(node) else len(shape) - 1
    return axis if lengths.get(axis, MOST_COLUMNS + 1) <= MOST_COLUMNS else None


def _edges(ends: Array, most: float) -> list[int]:
    """Where the runs of alike columns begin. Probabilities have one unit, however rare."""
    low, high = ends.astype(float)
    chance = (low >= 0) & (high <= 1)
    low, high = np.where(chance, 0, low), np.where(chance, 1, high)
    spans = np.where(high > low, high - low, np.inf)
    edges = [0]
    for end in range(1, len(spans)):
        run = slice(edges[-1], end + 1)
        if high[run].max() - low[run].min() > most * spans[run].min():
            edges.append(end)
    return [*edges, len(spans)]


def _cut(value: ir.Value, axis: int, run: range) -> ir.Value:
    """A new value that has this run of the axis."""
    node, reader = value.producer(), next(iter(value.consumers()), None)
    anchor = reader or node
    assert anchor and value.shape is not None
    name = f"{value.name}#{run.start}:{run.stop}"
    shape = ir.Shape([len(run) if i == axis else size for i, size in enumerate(value.shape)])

    def add(op: str, inputs: list[object], **settings: object) -> ir.Value:
        assert anchor.graph
        (y := insert(anchor, op, inputs, value, name, **settings)).shape = shape
        made = y.producer()
        assert made
        anchor.graph.append(made)  # after its operands, wherever those are
        return y

    def operand_cut(position: int, own: int | None) -> object:
        assert node
        x = operand(node, position)
        if own is None or x.shape is None or x.shape[own] == 1:
            return x
        array = constant(x)
        return _cut(x, own, run) if array is None else array.take(run, own)

    if node and len(value.consumers()) <= 1 and len(node.outputs) == 1:
        op, settings = op_of(node), attributes(node)
        sources = [
            {after: before for before, after in entry(node).axes(node, i).items()}.get(axis)
            for i in range(len(node.inputs))
        ]
        sizes = [x.shape[axis] if x and x.shape and op == "Concat" else None for x in node.inputs]
        known = [size for size in sizes if isinstance(size, int)]
        if op == "Concat" and settings["axis"] % len(shape) == axis and known == sizes:
            pieces = []
            for x, start, size in zip(
                filter(None, node.inputs), np.cumsum([0, *known]), known, strict=False
            ):
                if own := range(max(run.start - start, 0), min(run.stop - start, size)):
                    pieces.append(x if len(own) == size else _cut(x, axis, own))
            return add(op, [*pieces], **settings) if pieces[1:] else add("Identity", [*pieces])
        joins_across = op == "Concat" and settings["axis"] % len(shape) != axis
        if (joins_across or op == "Transpose" or _is_elementwise(node)) and all(node.inputs):
            return add(op, [operand_cut(*pair) for pair in enumerate(sources)], **settings)
        lengths = [size if isinstance(size, int) else -1 for size in shape]
        if has(node, Trait.RESHAPES) and sources[0] is not None and lengths.count(-1) < 2:
            return add("Reshape", [operand_cut(0, sources[0]), np.array(lengths)])
        plain = is_layer(node) and op != "ConvTranspose" and settings.get("group", 1) == 1
        if plain and not is_tied(node) and layer_axis(node) % len(shape) == axis:
            return add(
                op, [operand(node), *(parameter(node, i)[[*run]] for i in (1, 2))], **settings
            )
    return add("Slice", [value, *np.array([[run.start], [run.stop], [axis]])])
