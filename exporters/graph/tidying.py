"""Removes the work that exporters emit and that changes no value."""

import numpy as np
import onnx_ir as ir

from edge8.exporters.graph.nodes import (
    attributes,
    constant,
    constant_operand,
    is_live,
    op_of,
    operand,
    replace,
    set_constant,
)
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.table import has, is_view


def simplify_views(graph: ir.Graph) -> None:
    """Transpose -> Transpose  =>  one;  Reshape -> Transpose -> Reshape, as attention swaps
    its last two axes  =>  Transpose
    """
    for node in graph:
        if op_of(node) == "Reshape" and (source := _swapped_in_batches(node)) is not None:
            assert source.shape is not None
            *batch, rows, columns = range(len(source.shape))
            node = replace(node, "Transpose", [source], perm=[*batch, columns, rows])
        outer = attributes(node).get("perm") if op_of(node) == "Transpose" else None
        first = operand(node).producer() if outer else None
        if outer and first and op_of(first) == "Transpose" and "perm" in first.attributes:
            perm = [attributes(first)["perm"][axis] for axis in outer]
            replace(node, "Transpose", [operand(first)], perm=perm)


def _swapped_in_batches(node: ir.Node) -> ir.Value | None:
    swap = operand(node).producer()
    if swap is None or op_of(swap) != "Transpose" or attributes(swap).get("perm") != (0, 2, 1):
        return None
    merge = operand(swap).producer()
    if merge is None or op_of(merge) != "Reshape":
        return None
    source = operand(merge)
    before, merged, after = source.shape, merge.outputs[0].shape, node.outputs[0].shape
    if not (before and merged and after) or before.has_unknown_dim() or before[-2:] != merged[-2:]:
        return None
    return source if list(after) == [*before[:-2], before[-1], before[-2]] else None


def drop_broadcasts(graph: ir.Graph) -> None:
    """Where(c, x, zeros_like(x)), Div(x, Expand(n))  =>  Where(c, x, 0), Div(x, n)"""
    for node in graph:
        if not has(node, Trait.ELEMENTWISE) or len(node.inputs) < 2:
            continue
        for position, value in enumerate(node.inputs):
            others = [v for v in node.inputs if v not in (None, value) and v and is_live(v)]
            if value is None or not any(_has_shape_of(value, other) for other in others):
                continue
            source, array = value.producer(), constant(value)
            if source and op_of(source) == "Expand":
                node.replace_input_with(position, operand(source))
            elif source and op_of(source) == "ConstantOfShape":
                fill = attributes(source).get("value")
                set_constant(node, position, 0.0 if fill is None else fill.numpy().reshape(()))
            elif array is not None and array.size > 1 and (array == array.flat[0]).all():
                set_constant(node, position, array.flat[0])


def _has_shape_of(value: ir.Value, other: ir.Value) -> bool:
    if value.shape is not None and not value.shape.has_unknown_dim() and value.shape == other.shape:
        return True
    source = value.producer()
    if source is None or not has(source, Trait.BROADCASTS):
        return False
    shape = operand(source, -1).producer()
    if shape is None or op_of(shape) != "Shape" or attributes(shape) not in ({}, {"start": 0}):
        return False
    return operand(shape) is other


def drop_gathers_in_order(graph: ir.Graph) -> None:
    """Reshape(flat) -> Gather(0, 1, 2, …), as torch spells as_strided  =>  Reshape"""
    for node in graph:
        indices = constant_operand(node, 1) if op_of(node) == "Gather" else None
        if indices is None or indices.ndim < 2 or (x := operand(node)).shape != (indices.size,):
            continue
        if np.array_equal(indices.ravel(), np.arange(indices.size)):
            flattened = x.producer()
            x = operand(flattened) if flattened and op_of(flattened) == "Reshape" else x
            replace(node, "Reshape", [x, np.array(indices.shape, np.int64)])


def drop_idle_views(graph: ir.Graph) -> None:
    """A Pad by nothing, a Reshape or Expand to the same shape, a Transpose in order  =>  nothing"""
    for node in graph:
        op, y = op_of(node), node.outputs[0]
        if op == "Pad":
            idle = (pads := constant_operand(node, 1)) is not None and not pads.any()
        elif op == "Transpose":
            perm = list(attributes(node).get("perm", ()))
            idle = bool(perm) and perm == sorted(perm)
        else:
            known = y.shape is not None and not y.shape.has_unknown_dim()
            copies = has(node, Trait.RESHAPES | Trait.EXPANDS) and is_view(node)
            idle = copies and known and y.shape == operand(node).shape
        if idle and not y.is_graph_output():
            y.replace_all_uses_with(operand(node))


def drop_nan_guards(graph: ir.Graph) -> None:
    """p = Softmax(scores + mask); Where(IsNaN(p), 0, p)  =>  p, if no row can be all -inf"""
    for node in graph:
        if op_of(node) != "Where" or node.outputs[0].is_graph_output():
            continue
        test, p = operand(node).producer(), operand(node, 2)
        if test is None or op_of(test) != "IsNaN" or operand(test) is not p:
            continue
        softmax = p.producer()
        add = operand(softmax).producer() if softmax and op_of(softmax) == "Softmax" else None
        if add and op_of(add) == "Add" and all(map(_is_finite, filter(None, add.inputs))):
            node.outputs[0].replace_all_uses_with(p)


def _is_finite(term: ir.Value) -> bool:
    """Whether it is a product of queries and keys, or a mask of finite constants."""
    source = term.producer()
    if op_of(source) == "MatMul":
        return True
    choices = source.inputs[1:] if source and op_of(source) == "Where" else [term]
    return all((array := constant(v)) is not None and np.isfinite(array).all() for v in choices)
