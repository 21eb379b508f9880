"""Rotates a transformer's residual stream into its weights, which spreads its outliers.

    table, layers -> stream -> norm · gain -> layers   =>   ·R -> stream -> norm -> Rᵀ · gain ·

R keeps lengths and means, so a norm without its gain does not notice, and no result changes.
The weights are changed in place.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from edge8.exporters.boundary import Array, Feed
from edge8.exporters.graph.decoders import attentions, width_of
from edge8.exporters.graph.evaluate import Evaluator
from edge8.exporters.graph.nodes import (
    attributes,
    constant,
    constant_operand,
    insert,
    is_live,
    name_of,
    op_of,
    operand,
    parameter,
    set_constant,
    sole_reader,
)
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.indexing import is_embedding
from edge8.exporters.ops.layers import is_tied
from edge8.exporters.ops.table import channel_axis, has

# Marks the layer that applies the last norm's gain. Its entries are too unlike to be rounded.
GAIN = "#gain"


def rotation(width: int) -> Array:
    """A random one that leaves the vector of ones as it is."""
    random = np.random.default_rng(width)
    bases = (
        np.linalg.qr(np.column_stack([np.ones(width), random.normal(size=(width, width - 1))]))[0]
        for _ in range(2)
    )
    return np.asarray(next(bases) @ next(bases).T, np.float32)


def _passes(node: ir.Node) -> bool:
    """Whether the node commutes with a rotation of the last axis."""
    if op_of(node) == "Add":
        return all(map(is_live, node.inputs))
    if op_of(node) == "Mul":
        return (factor := constant_operand(node, 1)) is not None and factor.size == 1
    shapes = [value.shape for value in (node.inputs[0], node.outputs[0]) if value and value.shape]
    moves = has(node, Trait.RESHAPES) or op_of(node) == "Slice"
    return moves and len(shapes) == 2 and shapes[0][-1] == shapes[1][-1]


def _ends(start: ir.Value) -> tuple[list[ir.Node | None], list[ir.Node | None]]:
    """What writes and what reads the values that are joined to this one. None is the boundary."""
    writers, readers, pending, seen = (
        list[ir.Node | None](),
        list[ir.Node | None](),
        [start],
        {start},
    )
    while pending:
        value = pending.pop()
        readers += [None] * value.is_graph_output()
        for node, side in ((value.producer(), writers), *((n, readers) for n in value.consumers())):
            if node and _passes(node):
                joined = [
                    v for v in (*node.inputs, *node.outputs) if v and is_live(v) and v not in seen
                ]
                seen.update(joined)
                pending += joined
            elif not has(node, Trait.SIZES):
                side.append(node)
    return writers, readers


def _is_linear(node: ir.Node | None) -> bool:
    return op_of(node) == "Linear"


def _times(node: ir.Node, position: int, product: Array) -> None:
    """In place, for every reader. A second copy of the weights would double the memory."""
    parameter(node, position)[...] = product


def rotate_stream(graph: ir.Graph) -> bool:
    """False where that would not be exact, as where a norm writes to the stream."""
    if not (table := next(filter(is_embedding, graph), None)):
        return False
    writers, norms = _ends(table.outputs[0])
    if not all(
        node and (is_embedding(node) or (_is_linear(node) and not is_tied(node)))
        for node in writers
    ):
        return False
    if not all(node and has(node, Trait.NORM) and channel_axis(node) == -1 for node in norms):
        return False
    readers = {norm: _ends(norm.outputs[0]) for norm in norms if norm}
    if not all(len(own) == 1 and all(map(_is_linear, layers)) for own, layers in readers.values()):
        return False
    turn = rotation(width_of(table.outputs[0]))
    for norm, (_, layers) in readers.items():
        gain, bias = parameter(norm, 1), constant_operand(norm, 2)
        bias = 0 * gain if bias is None else bias
        for layer in filter(None, layers):
            if is_tied(layer):  # the head keeps the table, and a small layer applies the gain
                mix = [operand(layer), turn.T * gain @ turn, bias @ turn]
                layer.replace_input_with(
                    0, insert(layer, "Linear", mix, operand(layer), name_of(layer) + GAIN)
                )
            else:
                set_constant(layer, 2, parameter(layer, 2) + parameter(layer, 1) @ bias)
                _times(layer, 1, parameter(layer, 1) * gain @ turn)
        for position, neutral in enumerate(
            (np.ones_like(gain), 0 * gain)[: len(norm.inputs) - 1], 1
        ):
            set_constant(norm, position, neutral)
    for node in filter(None, writers):
        if is_embedding(node):
            _times(node, 0, parameter(node, 0) @ turn)
        else:
            _times(node, 1, turn.T @ parameter(node, 1))
            set_constant(node, 2, parameter(node, 2) @ turn)
    return True


def rotate_values(graph: ir.Graph) -> None:
    """Attention only mixes tokens, so each head's values may be rotated too."""
    for node in attentions(graph):
        (writers, others), (_, readers) = _ends(operand(node, 2)), _ends(node.outputs[0])
        layers = [
            layer
            for layer in (*writers, *readers)
            if layer and _is_linear(layer) and not is_tied(layer)
        ]
        if len(layers) == len(writers) + len(readers) == 2 and others == [node]:
            (before, after), depth = layers, attributes(node)["depth"]
            turn, first, second = rotation(depth), parameter(before, 1), parameter(after, 1)
            _times(
                before, 1, (turn.T @ first.reshape(-1, depth, first.shape[1])).reshape(first.shape)
            )
            set_constant(before, 2, (parameter(before, 2).reshape(-1, depth) @ turn).ravel())
            _times(after, 1, (second.reshape(-1, depth) @ turn).reshape(second.shape))


@torch.no_grad()
def equalize_gates(model: ir.Model, feeds: Iterable[Feed]) -> None:
    """layer · gate -> layer: the channels of the product come halfway to one size."""
    pairs, sizes = {}, dict[ir.Value, Tensor]()
    for node in (node for node in model.graph if op_of(node) == "Mul"):
        reader = sole_reader(node.outputs[0])
        writers = [
            x.producer() for x in node.inputs if x and constant(x) is None and sole_reader(x)
        ]
        if (
            reader
            and (writer := next(filter(_is_linear, writers), None))
            and _is_linear(reader)
            and not (is_tied(writer) or is_tied(reader))
        ):
            pairs[node.outputs[0]] = writer, reader

    def observe(value: ir.Value, x: Tensor) -> None:
        if value in pairs:  # each token has a scale of its own
            rows = x.flatten(0, -2).square()
            sizes[value] = sizes.get(value, 0) + (rows / (rows.mean(1, True) + 1e-30)).mean(0)

    evaluate = Evaluator(model)
    for feed in feeds if pairs else ():
        evaluate(feed, observe)

    for value, (writer, reader) in pairs.items():
        power = sizes[value].numpy()
        factors = (power / power.mean() + 0.1) ** 0.25
        _times(writer, 1, parameter(writer, 1) / factors[:, None])
        set_constant(writer, 2, parameter(writer, 2) / factors)
        _times(reader, 1, parameter(reader, 1) * factors)
