"""Pads depthwise convolutions to the number of channels that their fast kernel needs.

    Conv(72) -> ReLU -> depthwise(72) -> ReLU -> Conv   =>   the same with 80 channels

The new channels have zero weights, so nothing that reads them changes.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from edge8.exporters.boundary import Array
from edge8.exporters.graph.channels import channel_axis_of, sharing_channels, touching
from edge8.exporters.graph.nodes import (
    constant,
    name_of,
    op_of,
    parameter,
    set_constant,
)
from edge8.exporters.ops.function import function_of
from edge8.exporters.ops.layers import is_depthwise, is_layer
from edge8.exporters.plan.choice import Weights
from edge8.exporters.plan.plan import Plan

# ONNX Runtime's int8 depthwise kernel is three to six times slower on any other count.
MULTIPLE = 16


def pad_depthwise_channels(plan: Plan) -> Plan:
    choices, weights = dict(plan.choices), dict(plan.weights)
    for seed in plan.model.graph:
        if not (is_depthwise(seed) and plan.choice(seed).writes):
            continue
        count = len(parameter(seed, 1))
        extra = -count % MULTIPLE
        values = sharing_channels(seed) if 0 < extra <= count else set()
        nodes = touching(values)
        if any(op_of(n) == "Activation" and function_of(n).name == "custom" for n in nodes):
            continue  # it may not be finite at zero
        for node in nodes:
            axes = [0] * (node.outputs[0] in values)
            if not is_layer(node):
                _pad_vectors(node, count, extra)
                continue
            if is_depthwise(node):
                node.attributes.add(ir.AttrInt64("group", count + extra))
            elif node.inputs[0] in values:
                axes.append(1)
            old = replace(plan, weights=weights).rounded(node).get(1)
            choice = choices[name_of(node)]
            for position in (1, 2):
                set_constant(node, position, _grown(parameter(node, position), axes, extra))
            if old and choice.bias is not None:
                scales = np.pad(old.scales, (0, extra * (0 in axes)), "edge")
                weights[name_of(node.inputs[1])] = Weights(_grown(old.codes, axes, extra), scales)
                choices[name_of(node)] = replace(choice, bias=_grown(choice.bias, axes, extra))
        for value in values:
            value.shape = value.shape and ir.Shape(
                [value.shape[0], count + extra, *value.shape[2:]]
            )
    return replace(plan, choices=choices, weights=weights)


def _grown(array: Array, axes: list[int], extra: int) -> Array:
    return np.pad(array, [(0, extra * (axis in axes)) for axis in range(array.ndim)])


def _pad_vectors(node: ir.Node, count: int, extra: int) -> None:
    for position, array in enumerate(map(constant, node.inputs)):
        if array is not None and (axis := channel_axis_of(node, array, count)) is not None:
            set_constant(node, position, _grown(array, [axis], extra))
