"""The tensors around a depthwise convolution, whose channels never mix.

Conv -> x -> SiLU -> depthwise -> SiLU -> times a gate -> y -> Conv        all from x to y
"""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from edge8.exporters.boundary import Array
from edge8.exporters.graph.nodes import (
    attributes,
    bypass,
    constant,
    insert,
    mark_source,
    module_of,
    name_of,
    op_of,
    parameter,
    rank,
)
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.layers import is_depthwise, is_layer
from edge8.exporters.ops.table import has


def mixes(node: ir.Node) -> bool:
    """Whether the node is a convolution in which every channel meets every other."""
    return op_of(node) == "Conv" and is_layer(node) and attributes(node)["group"] == 1


def sharing_channels(depthwise: ir.Node) -> set[ir.Value]:
    """None, unless only convolutions that mix write the first of them and read the last."""
    seed, count = depthwise.outputs[0], len(parameter(depthwise, 1))
    found, pending = set[ir.Value](), [seed]
    while pending:
        if (value := pending.pop()) in found:
            continue
        found.add(value)
        shape, writer = value.shape, value.producer()
        if writer is None or value.is_graph_output() or not shape or shape[1:2] != (count,):
            return set()
        for node in (writer, *value.consumers()):
            if node.graph is not seed.graph:
                return set()
            if mixes(node):
                continue
            within = has(node, Trait.POOLS | Trait.COMMUTES) or op_of(node) == "Activation"
            if not (within or is_depthwise(node)) or rank(value) != rank(seed):
                return set()
            pending += [v for v in (*node.inputs, *node.outputs) if v and constant(v) is None]
    return found


def touching(values: Iterable[ir.Value]) -> list[ir.Node]:
    """The nodes that write or read them, by name."""
    return sorted(
        {n for value in values for n in (value.producer(), *value.consumers()) if n}, key=name_of
    )


def channel_axis_of(node: ir.Node, array: Array, count: int) -> int | None:
    """Where a constant operand of an elementwise node has the channels, if it does."""
    axis = array.ndim + 1 - (rank(node.outputs[0]) or 0)
    return axis if axis >= 0 and array.shape[axis] == count else None


def partition(
    nodes: Sequence[ir.Node], values: Collection[ir.Value], parts: Sequence[Array]
) -> None:
    """Conv -> x -> ... -> y -> Conv   =>   the same for each part of the channels, and their sum

    `nodes` are those that write or read the values, in order.
    """
    count, pieces = sum(map(len, parts)), dict[tuple[ir.Value | None, int], ir.Value]()

    def copy(node: ir.Node, number: int, part: Array) -> ir.Value:
        inputs = [pieces.get((x, number), x) for x in node.inputs]
        y, settings = node.outputs[0], attributes(node)
        if is_layer(node):
            weight, bias = parameter(node, 1), parameter(node, 2)
            if mixes(node) and node.inputs[0] in values:
                weight, bias = weight[:, part], bias / len(parts)
            else:
                weight, bias = weight[part], bias[part]
            settings["group"] = 1 if mixes(node) else len(part)
            operands = [inputs[0], np.ascontiguousarray(weight), bias]
        else:
            operands = [_piece(node, x, count, part) for x in inputs]
        piece = insert(node, op_of(node), operands, y, f"{name_of(y)}#part{number}", **settings)
        if y in values and y.shape:
            piece.shape = ir.Shape([y.shape[0], len(part), *y.shape[2:]])
        return piece

    for node in nodes:
        mark_source(node)
        node.metadata_props["module"] = module_of(node) or name_of(node)
        y, *others = (copy(node, number, part) for number, part in enumerate(parts))
        if node.outputs[0] in values:
            pieces |= {(node.outputs[0], number): x for number, x in enumerate((y, *others))}
            continue
        for other in others:
            y = insert(node, "Add", [y, other], y, f"{name_of(other)}#sum")
        bypass(node, y)


def _piece(node: ir.Node, x: ir.Value | None, count: int, part: Array) -> ir.Value | Array | None:
    if (array := constant(x)) is None or (axis := channel_axis_of(node, array, count)) is None:
        return x
    return array.take(part, axis)
