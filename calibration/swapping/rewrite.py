"""Puts stand-ins into a graph, and folds their scales and shifts into the layers around them.

Conv -> SiLU -> Pool -> Conv   =>   Conv·slope -> GELU -> Pool -> gain·Conv
"""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from edge8.calibration.swapping.candidates import put_function
from edge8.exporters.graph.layers import fold_affine_steps, scale_inputs, scale_outputs
from edge8.exporters.graph.nodes import (
    attributes,
    insert,
    is_live,
    name_of,
    op_of,
    operand,
    parameter,
)
from edge8.exporters.ops.entry import Scale
from edge8.exporters.ops.layers import reads_any_scale
from edge8.exporters.ops.table import data_operands, entry, is_view
from edge8.models.stand_ins import StandIn

# Gains this near each other count as one. The layers after them make up the difference.
TOLERANCE = 0.02


def swapped(model: ir.Model, swaps: Mapping[str, StandIn]) -> ir.Model:
    """A copy. `swaps` are by node."""
    model = model.clone()
    gains: dict[ir.Value | None, float] = {}  # what each tensor has yet to be multiplied by
    for node in [*model.graph]:
        _take_gains(node, gains)
        if stand_in := swaps.get(name_of(node)):
            _swap(node, stand_in)
            gains[node.outputs[0]] = stand_in.gain
    fold_affine_steps(model.graph)
    return model


def _swap(node: ir.Node, stand_in: StandIn) -> None:
    put_function(node, stand_in.name)
    if (stand_in.slope, stand_in.bias) != (1, 0) and (writer := operand(node).producer()):
        scale_outputs(writer, np.array([stand_in.slope]), np.array([stand_in.bias]))
    for reader in node.outputs[0].consumers() if stand_in.shift else ():
        _scale_input(reader, 1, stand_in.shift)


def _scale_input(layer: ir.Node, gain: float, shift: float) -> None:
    channels = parameter(layer, 1).shape[1] * attributes(layer).get("group", 1)
    scale_inputs(layer, np.full(channels, gain, "f4"), np.full(channels, shift, "f4"))


def _take_gains(node: ir.Node, gains: dict[ir.Value | None, float]) -> None:
    """The node absorbs its operands' gains, passes them on, or has them applied before it."""
    if not gains.keys() & node.inputs or op_of(node) == "Shape":
        return
    if reads_any_scale(node):
        _scale_input(node, gains[operand(node)], 0)
        return
    positions = data_operands(node)
    own = [gains.get(node.inputs[position], 1.0) for position in positions]
    inner = not any(y.is_graph_output() for y in node.outputs)
    if op_of(node) == "Mul" and inner:
        gains[node.outputs[0]] = math.prod(own)
        return
    linear = is_view(node) or entry(node).scale == Scale.SHARED or entry(node).carries(node)
    passes = inner and linear and all(is_live(node.inputs[position]) for position in positions)
    kept = max(own, key=own.count) if passes else 1.0
    for position, x in enumerate(node.inputs):
        factor = gains.get(x, 1.0) / (kept if position in positions else 1)
        if x and not math.isclose(factor, 1, rel_tol=TOLERANCE):
            name = f"{name_of(node)}#gain{position}"
            node.replace_input_with(position, insert(node, "Mul", [x, factor], x, name))
    if kept != 1:
        gains |= dict.fromkeys(filter(is_live, node.outputs), kept)
