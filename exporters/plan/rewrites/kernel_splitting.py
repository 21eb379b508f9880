"""Splits a large depthwise kernel into pieces that XNNPACK has a fast kernel for.

    depthwise 7×7   =>   Pad, then the sum of 3×7, 3×7 and 1×7 over slices of it

The pieces are summed in float, so only layers that the plan runs in float are split.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np
import onnx_ir as ir

from edge8.exporters.graph.nodes import attributes, bypass, insert, name_of, operand, parameter
from edge8.exporters.ops.layers import is_depthwise
from edge8.exporters.plan.plan import Plan

MOST_TAPS = 25
END = np.iinfo(np.int64).max


def split_large_depthwise(plan: Plan) -> Plan:
    choices, weights = dict(plan.choices), dict(plan.weights)
    for node in plan.model.graph:
        if (
            is_depthwise(node)
            and parameter(node, 1)[0].size > MOST_TAPS
            and not plan.choice(node).reads
        ):
            choice, old = plan.choice(node), plan.rounded(node).get(1)
            for i, (part, taps) in enumerate(_split(node)):
                if old and choice.bias is not None:
                    choices[name_of(part)] = replace(choice, bias=choice.bias * (i == 0))
                    weights[name_of(part.inputs[1])] = replace(old, codes=old.codes[taps])
    return replace(plan, choices=choices, weights=weights)


def _split(node: ir.Node) -> Iterator[tuple[ir.Node, tuple[slice, ...]]]:
    """Gives each new convolution, with the part of the kernel that it has."""
    y, settings, weight = node.outputs[0], attributes(node), parameter(node, 1)
    kernel, dilations = np.array(weight.shape[2:]), np.array(settings["dilations"])
    piece, room = kernel.copy(), MOST_TAPS
    for axis in reversed(range(len(kernel))):
        piece[axis] = min(kernel[axis], room)
        room //= piece[axis]

    def add(op: str, inputs: list[object], label: str, **rest: object) -> ir.Value:
        return insert(node, op, inputs, y, f"{y.name}#{label}", **rest)

    pads = np.pad(np.reshape(settings["pads"], (2, -1)), [(0, 0), (2, 0)]).ravel()
    padded, total = add("Pad", [operand(node), pads], "padded"), None
    corners = itertools.product(
        *(range(0, size, step) for size, step in zip(kernel, piece, strict=True))
    )
    for i, corner in enumerate(corners):
        stops = np.minimum(corner + piece, kernel)
        taps = (slice(None), slice(None), *map(slice, corner, stops, strict=True))
        ends = np.where(stops < kernel, (stops - kernel) * dilations, END)
        window = add(
            "Slice", [padded, corner * dilations, ends, 2 + np.arange(len(kernel))], f"window{i}"
        )
        operands = [window, weight[taps], parameter(node, 2) * (i == 0)]
        part = add("Conv", operands, f"part{i}", **settings | {"pads": [0, 0] * len(kernel)})
        yield cast(ir.Node, part.producer()), taps
        total = part if total is None else add("Add", [total, part], f"sum{i}")
    assert total is not None
    bypass(node, total)
