"""Faults that the graph shows without any data."""

from collections.abc import Iterator

import onnx_ir as ir

from edge8.exporters.graph.nodes import (
    attributes,
    constant,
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
from edge8.exporters.ops.layers import is_layer
from edge8.exporters.ops.table import has
from edge8.reports.health.record import Symptom


def structural_findings(graph: ir.Graph) -> Iterator[Symptom]:
    for node in graph:
        if has(node, Trait.SOFTMAX):
            yield from _softmax_twice(node)
        elif _is_dense(node):
            yield from _stacked_linear(node)


def _label(node: ir.Node) -> str:
    return module_of(node) or name_of(node)


def _softmax_twice(second: ir.Node) -> Iterator[Symptom]:
    *between, first = _upstream(second)
    if first is None or op_of(first) != "Softmax":
        return
    # One along rows and then one along columns is a known way to match two sets.
    across = not between and _softmax_axis(first) != _softmax_axis(second)
    yield Symptom(
        "softmax twice",
        _label(second),
        f"reads the probabilities of {_label(first)}" + " along another axis" * across,
        "Remove one of the two: a softmax of probabilities is nearly uniform.",
        alarm=not across,
    )


def _softmax_axis(node: ir.Node) -> int:
    return int(attributes(node).get("axis", -1)) % (rank(operand(node)) or 1 << 8)


def _stacked_linear(second: ir.Node) -> Iterator[Symptom]:
    path = _upstream(second)
    first = path[-1]
    if first is None or not _is_dense(first):
        return
    # A layer whose result is read elsewhere, or mixed along another axis, cannot be merged.
    if not all(n and sole_reader(n.outputs[0]) and op_of(n) != "Transpose" for n in path):
        return
    (inputs, middle), (taken, outputs) = _widths(first), _widths(second)
    if middle != taken:
        return
    bottleneck = middle < min(inputs, outputs)
    yield Symptom(
        "stacked linear",
        _label(second),
        f"follows {_label(first)} with no activation between ({inputs} to {middle} to {outputs} "
        f"channels{', probably a bottleneck on purpose' * bottleneck})",
        "Two linear layers in a row are one linear map. Put an activation between, or merge them.",
        alarm=not bottleneck,
    )


def _upstream(node: ir.Node) -> list[ir.Node | None]:
    """The nodes before this one that only move or rescale its input, and the one before them."""
    before = next((v.producer() for v in node.inputs if v and constant(v) is None), None)
    scales = before and has(before, Trait.ARITHMETIC) and not all(map(is_live, before.inputs))
    passes = scales or has(before, Trait.MOVES)
    return [before, *_upstream(before)] if before and passes else [before]


def _is_dense(node: ir.Node) -> bool:
    # A depthwise convolution next to a pointwise one is a separable convolution.
    return is_layer(node) and attributes(node).get("group", 1) == 1


def _widths(layer: ir.Node) -> tuple[int, int]:
    rows, columns = parameter(layer, 1).shape[:2]
    return (rows, columns) if op_of(layer) == "ConvTranspose" else (columns, rows)
