"""Nodes that hold graphs: If, Loop and Scan."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from edge8.exporters.graph.nodes import attributes, constant, insert, name_of, op_of, operand
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.indexing import SMALLEST_TABLE
from edge8.exporters.ops.table import has


def take_both_branches(model: ir.Model) -> bool:
    """If(c, a, b)  =>  Where(c, a, b), with the nodes of both branches in the graph itself"""
    graph, found = model.graph, False
    while node := next((node for node in graph if op_of(node) == "If"), None):
        sides, found = [], True
        for body in (node.attributes[f"{side}_branch"].as_graph() for side in ("then", "else")):
            sides.append([*body.outputs])
            body.outputs.clear()
            for value in [*body.initializers.values()]:
                del body.initializers[name_of(value)]
                value.name = f"{name_of(node)}#{len(sides)}#{value.name}"
                graph.register_initializer(value)
            body.remove(inner := [*body])
            graph.insert_before(node, inner)
        name, flag = name_of(node), ir.val("", ir.DataType.BOOL)
        condition = insert(node, "Reshape", [operand(node), np.ones(1, int)], flag, f"{name}#if")
        for y, *pair in zip(node.outputs, *sides, strict=True):
            chosen = insert(node, "Where", [condition, *pair], y, name_of(y))
            y.replace_all_uses_with(chosen, replace_graph_outputs=True)
        graph.remove(node, safe=True)
        common.NameFixPass()(model)
    return found


def round_inner_weights(model: ir.Model) -> None:
    """layer(x, W) inside a body  =>  layer(x, Cast(codes) · scales)

    Calibration does not see inside a body. So its layers compute in float, on int8 weights that the
    runtime expands once.
    """
    for node in [node for node in model.graph.all_nodes() if node.graph is not model.graph]:
        recurrent = has(node, Trait.RECURRENT)
        for position in (1, 2)[: 2 if recurrent else has(node, Trait.LAYER | Trait.PRODUCT)]:
            value = operand(node, position)
            weight = constant(value)
            if weight is None or weight.dtype != np.float32 or weight.size < SMALLEST_TABLE:
                continue
            by_row = recurrent or attributes(node).get("transB")
            summed = (
                tuple(range(1, weight.ndim)) if has(node, Trait.WINDOW) else -1 if by_row else -2
            )
            scales = np.maximum(np.abs(weight).max(summed, keepdims=True) / 127, 1e-30)
            name, codes = f"{name_of(node)}#{position}", np.rint(weight / scales).astype(np.int8)
            real = insert(node, "Cast", [codes], value, f"{name}#codes", to=1)
            node.replace_input_with(
                position, insert(node, "Mul", [real, scales], value, f"{name}#weight")
            )
    common.RemoveUnusedNodesPass()(model)
