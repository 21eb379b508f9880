"""Finds normalisations that the source spelt as arithmetic."""

import numpy as np
import onnx_ir as ir

from edge8.exporters.graph.nodes import (
    DOMAIN,
    add_constant,
    attributes,
    constant,
    constant_operand,
    is_live,
    op_of,
    operand,
    parameter,
    rank,
    replace,
)
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.table import has


def collapse_norms(graph: ir.Graph) -> None:
    """x / sqrt(mean(x²) + ε)  =>  RMSNorm(x), or LayerNormalization(u) if x = u - mean(u)

    The gain and bias that follow are folded in afterwards, like any affine step.
    """
    for node in graph:
        if has(node, Trait.NORM) and node.domain != DOMAIN:
            _spell_out(node)
        if (found := _match(node)) is None:
            continue
        x, epsilon = found
        width = x.shape[-1] if x.shape else None
        if not isinstance(width, int):
            continue
        centred = _operands(x, "Sub")
        if centred and _mean_of(centred[1]) is centred[0]:
            inputs = [centred[0], np.ones(width), np.zeros(width)]
            replace(node, "LayerNormalization", inputs, axis=-1, epsilon=epsilon)
        else:
            replace(node, "RMSNorm", [x, np.ones(width)], epsilon=epsilon)


def collapse_group_norms(graph: ir.Graph) -> None:
    """Reshape(N, groups, -1) -> InstanceNormalization -> Reshape back  =>  GroupNormalization"""
    for node in graph:
        norm = operand(node).producer() if op_of(node) == "Reshape" else None
        if norm is None or op_of(norm) != "InstanceNormalization":
            continue
        grouped, gain, bias = operand(norm), constant_operand(norm, 1), constant_operand(norm, 2)
        x, target = _operands(grouped, "Reshape") or (None, None)
        if x is None or x.shape is None or len(x.shape) < 2 or gain is None or bias is None:
            continue
        channels, sizes = x.shape[1], constant(target)
        by_sample = sizes is not None and sizes[0] in (0, x.shape[0])
        by_sample |= grouped.shape is not None and grouped.shape[0] == x.shape[0]
        restored = node.outputs[0].shape == x.shape or _operands(node.inputs[1], "Shape") == [x]
        if by_sample and restored and isinstance(channels, int) and channels % len(gain) == 0:
            inputs = [x, *(np.repeat(vector, channels // len(gain)) for vector in (gain, bias))]
            replace(node, "GroupNormalization", inputs, num_groups=len(gain), **attributes(norm))


def _spell_out(node: ir.Node) -> None:
    node.attributes.pop("stash_type", None)
    if attributes(node).get("axis", -1) + 1 == rank(operand(node)):
        node.attributes.add(ir.AttrInt64("axis", -1))
    node.resize_inputs(3)
    if node.inputs[2] is None and constant_operand(node, 1) is not None:
        node.replace_input_with(2, add_constant(node, np.zeros_like(parameter(node, 1))))


def _match(node: ir.Node) -> tuple[ir.Value, float] | None:
    pairs = []
    if found := _operands(node.outputs[0], "Div"):
        pairs = [(found[0], _power_of(found[1], 0.5))]
    elif found := _operands(node.outputs[0], "Mul"):
        pairs = [(a, _power_of(b, -0.5)) for a, b in (found, found[::-1])]
    for x, variance in pairs:
        terms = _operands(variance, "Add")
        for mean, term in zip(terms, reversed(terms), strict=True):
            epsilon = _number(term)
            if epsilon is not None and is_live(x) and _power_of(_mean_of(mean), 2) is x:
                return x, epsilon
    return None


def _operands(value: ir.Value | None, op: str) -> list[ir.Value]:
    node = None if value is None else value.producer()
    return [v for v in node.inputs if v is not None] if node and op_of(node) == op else []


def _number(value: ir.Value) -> float | None:
    array = constant(value)
    return float(array.item()) if array is not None and array.size == 1 else None


def _power_of(value: ir.Value | None, exponent: float) -> ir.Value | None:
    """The x of which `value` is this power."""
    if (found := _operands(value, "Pow")) and _number(found[1]) == exponent:
        return found[0]
    if exponent == 2 and (found := _operands(value, "Mul")) and found[0] is found[1]:
        return found[0]
    if exponent == 0.5 and (found := _operands(value, "Sqrt")):
        return found[0]
    if exponent < 0 and (found := _operands(value, "Reciprocal")):
        return _power_of(found[0], -exponent)
    if exponent < 0 and (found := _operands(value, "Div")) and _number(found[0]) == 1:
        return _power_of(found[1], -exponent)
    return None


def _mean_of(value: ir.Value) -> ir.Value | None:
    """The x of which `value` is the mean along the last axis."""
    node = value.producer()
    if node is None or op_of(node) != "ReduceMean" or not attributes(node).get("keepdims", 1):
        return None
    axes, x = constant_operand(node, 1), operand(node)
    last = axes is not None and axes.size == 1 and axes.item() in (-1, (rank(x) or 0) - 1)
    return x if last else None
