"""Chooses the tensors of the canonical graph that are worth a row, and finds their channels."""

from collections import Counter
from dataclasses import dataclass

import onnx_ir as ir

from edge8.exporters.graph.nodes import (
    is_float,
    is_live,
    module_of,
    name_of,
    op_of,
    operand,
    parameter,
    rank,
    sole_reader,
)
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.function import function_of
from edge8.exporters.ops.layers import is_layer
from edge8.exporters.ops.table import entry, has, label_of


@dataclass(frozen=True)
class Watched:
    """`axis` is that of the channels, counted from the end; None if they are not known."""

    node: ir.Node
    name: str
    axis: int | None

    @property
    def value(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def is_activation(self) -> bool:
        return _activates(self.node)

    @property
    def is_output(self) -> bool:
        """Whether the model gives this tensor out, as it is or rearranged."""
        return _moved(self.value).is_graph_output()

    @property
    def source(self) -> ir.Value:
        """The tensor whose gradient trains this layer: for an activation, its input."""
        return operand(self.node) if self.is_activation else self.value

    @property
    def op(self) -> str:
        return "prelu" if op_of(self.node) == "PRelu" else label_of(self.node)


def find_watched(graph: ir.Graph) -> list[Watched]:
    """Activations; and layers, norms and joins, unless an activation alone reads them."""
    axes = _channel_axes(graph)
    nodes = [node for node in graph if is_live(node.outputs[0]) and _is_site(node, axes)]
    names = _names(nodes)
    return [Watched(node, names[node], _axis_of(node, axes)) for node in nodes]


def _names(nodes: list[ir.Node]) -> dict[ir.Node, str]:
    """The module's path; where that is shared or unknown, the node's name too."""
    uses = Counter(map(module_of, nodes))
    return {
        node: path if path and uses[path] == 1 else f"{path}:{name_of(node)}".removeprefix(":")
        for node, path in zip(nodes, map(module_of, nodes), strict=True)
    }


def _moved(value: ir.Value) -> ir.Value:
    """The value after any nodes that alone read it and only rearrange it."""
    reader = sole_reader(value)
    return _moved(reader.outputs[0]) if reader and has(reader, Trait.MOVES) else value


def _is_site(node: ir.Node, axes: dict[ir.Value, int | None]) -> bool:
    op, result = op_of(node), node.outputs[0]
    if op == "Activation":  # arithmetic on masks and positions is also a custom function
        return function_of(node).name != "custom" or result in axes
    if _activates(node) or op == "Softmax":
        return True
    joins = has(node, Trait.ARITHMETIC | Trait.PRODUCT) or op == "Max"
    joins &= sum(map(is_live, node.inputs)) > 1 and result in axes
    reader = sole_reader(_moved(result))
    hidden = _activates(reader) or op_of(reader) == "Softmax"
    return (is_layer(node) or has(node, Trait.NORM) or joins) and not hidden


def _activates(node: ir.Node | None) -> bool:
    return op_of(node) == "Activation" or op_of(node) == "PRelu"


def _axis_of(node: ir.Node, axes: dict[ir.Value, int | None]) -> int | None:
    if op_of(node) == "Softmax":
        return None
    depth, axis = rank(node.outputs[0]) or 0, axes.get(node.outputs[0])
    if axis is None and _activates(node) and depth > 1:
        return 1 - depth if depth > 3 else -1
    return axis


def _channel_axes(graph: ir.Graph) -> dict[ir.Value, int | None]:
    """Holds every value that has come through weights."""
    axes: dict[ir.Value, int | None] = {}
    for node in graph:
        op, depth = entry(node), rank(node.outputs[0]) or 0
        sources = [(i, value) for i, value in enumerate(node.inputs) if value and value in axes]
        if op.channels == -1 or (
            op_of(node) == "Gather" and is_float(node.inputs[0]) and not sources
        ):
            axes[node.outputs[0]] = -1
        elif is_layer(node):
            axes[node.outputs[0]] = 1 - parameter(node, 1).ndim
        elif sources and not has(node, Trait.SIZES):
            carried = (
                op.axes(node, i).get((rank(v) or 0) + axis) for i, v in sources if (axis := axes[v])
            )
            found = next((axis - depth for axis in carried if axis is not None), None)
            axes |= dict.fromkeys(node.outputs, found)
    return axes
