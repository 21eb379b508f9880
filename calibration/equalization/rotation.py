"""Rotates a transformer's residual stream into its weights, which spreads its outliers.

    table, layers -> stream -> norm · gain -> layers   =>   ·R -> stream -> norm -> Rᵀ · gain ·

R keeps lengths and means, so a norm without its gain does not notice, and no result changes.
The weights are changed in place.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from edge8.exporters.boundary import Array, Feed
from edge8.exporters.graph.checking import Check, float_run
from edge8.exporters.graph.decoders import attentions
from edge8.exporters.graph.evaluate import Evaluator
from edge8.exporters.graph.nodes import (
    attributes,
    constant,
    constant_operand,
    insert,
    is_live,
    mark_source,
    name_of,
    op_of,
    operand,
    parameter,
    rank,
    set_constant,
    sole_reader,
)
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.indexing import is_embedding
from edge8.exporters.ops.layers import is_tied
from edge8.exporters.ops.table import channel_axis, has

# Marks a layer that only rotates, or applies the last norm's gain between two rotations.
MIX = "#mix"
# A row's peak power over its mean, as a multiple of what random values have.
SPIKY = 1.5


def rotation(width: int) -> Array:
    """A random one that leaves the vector of ones as it is."""
    random = np.random.default_rng(width)
    bases = (
        np.linalg.qr(np.column_stack([np.ones(width), random.normal(size=(width, width - 1))]))[0]
        for _ in range(2)
    )
    return np.asarray(next(bases) @ next(bases).T, np.float32)


def _on_last_axis(node: ir.Node) -> bool:
    return attributes(node).get("axis", 0) in (-1, (rank(operand(node)) or 0) - 1)


def _passes(node: ir.Node) -> bool:
    """Whether the node commutes with a rotation of the last axis."""
    if op_of(node) == "Add":
        return all(map(is_live, node.inputs))
    if op_of(node) == "Mul":
        return (factor := constant_operand(node, 1)) is not None and factor.size == 1
    shapes = [value.shape for value in (node.inputs[0], node.outputs[0]) if value and value.shape]
    across = op_of(node) == "Gather" and is_live(operand(node)) and not _on_last_axis(node)
    moves = has(node, Trait.RESHAPES) or op_of(node) == "Slice" or across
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


def _is_norm(node: ir.Node | None) -> bool:
    return node is not None and has(node, Trait.NORM) and channel_axis(node) == -1


@dataclass(frozen=True)
class Stream:
    """Its writers, and its norms with their layers. The others need a layer that only rotates."""

    writers: list[ir.Node]
    norms: dict[ir.Node, list[ir.Node]]
    entries: list[ir.Node]
    exits: list[ir.Node]


def find_stream(graph: ir.Graph) -> Stream | None:
    """The one with the most norms. None if it has many other ends, as where norms write to it."""
    seen, best = set[ir.Node | None](), None
    for first in (node for node in graph if _is_norm(node) and node not in seen):
        writers, readers = _ends(operand(first))
        seen.update(readers)
        if None in (*writers, *readers):
            continue
        after = {norm: _ends(norm.outputs[0]) for norm in readers if norm and _is_norm(norm)}
        norms = {
            norm: [*filter(None, layers)]
            for norm, (own, layers) in after.items()
            if len(own) == 1 and all(map(_is_linear, layers))
        }
        own = [n for n in writers if n and (is_embedding(n) or (_is_linear(n) and not is_tied(n)))]
        entries = [node for node in writers if node and node not in own]
        exits = [node for node in readers if node and node not in norms]
        usable = len(entries) <= 1 and len(exits) <= 1 and all(map(_is_norm, exits))
        if usable and len(norms) > max(len(best.norms) if best else 0, 3 * len(entries + exits)):
            best = Stream(own, norms, entries, exits)
    return best


def _mix(before: ir.Node, x: ir.Value, weight: Array, bias: Array) -> ir.Value:
    mark_source(before)
    return insert(before, "Linear", [x, weight, bias], x, name_of(x) + MIX)


def rotate_stream(graph: ir.Graph) -> bool:
    """False where that would not be exact."""
    if not (stream := find_stream(graph)):
        return False
    turn = rotation(len(parameter(next(iter(stream.norms)), 1)))
    for norm, layers in stream.norms.items():
        gain, bias = parameter(norm, 1), constant_operand(norm, 2)
        bias = 0 * gain if bias is None else bias
        for layer in layers:
            if is_tied(layer):  # the head keeps the table, and a small layer applies the gain
                mixed = _mix(layer, operand(layer), turn.T * gain @ turn, bias @ turn)
                layer.replace_input_with(0, mixed)
            else:
                set_constant(layer, 2, parameter(layer, 2) + parameter(layer, 1) @ bias)
                _times(layer, 1, parameter(layer, 1) * gain @ turn)
        for position in range(1, len(norm.inputs)):
            set_constant(norm, position, np.full_like(gain, position == 1))
    for node in stream.writers:
        if is_embedding(node):
            _times(node, 0, parameter(node, 0) @ turn)
        else:
            _times(node, 1, turn.T @ parameter(node, 1))
            set_constant(node, 2, parameter(node, 2) @ turn)
    for node in stream.exits:
        node.replace_input_with(0, _mix(node, operand(node), turn, 0 * turn[0]))
    for node in stream.entries:
        uses = [*(y := node.outputs[0]).uses()]
        first = next(other for other in graph if y in other.inputs)
        mixed = _mix(first, y, np.ascontiguousarray(turn.T), 0 * turn[0])
        for reader, position in uses:
            reader.replace_input_with(position, mixed)
    return True


@torch.no_grad()
def rotated_if_spiky(model: ir.Model, feed: Feed) -> ir.Model:
    """A copy, if what the stream's layers read has far higher peaks than a rotation leaves."""
    if not (stream := find_stream(model.graph)):
        return model
    watched, crests = {operand(norm) for norm in stream.norms}, []

    def observe(value: ir.Value, x: Tensor) -> None:
        if value in watched and x.numel():
            squares = (x - x.mean(-1, True)).square()
            rows = squares.amax(-1) / (squares.mean(-1) + 1e-30)
            crests.append(float(rows.mean()) / (2 * math.log(x.shape[-1])))

    check = Check(lambda own: [*map(np.asarray, Evaluator(model)(own, observe))], [feed])
    if not crests or np.mean(crests) < SPIKY:
        return model
    copy = model.clone()
    for value in copy.graph.initializers.values():  # it would share them with the user's
        value.const_value = ir.Tensor(np.array(constant(value)), name=value.name)
    rotate_stream(copy.graph)
    return copy if check(float_run(copy)) else model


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
