"""Ops that pick elements by index."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from edge8.exporters.boundary import Array
from edge8.exporters.graph.nodes import (
    attributes,
    constant_operand,
    is_live,
    op_of,
    operand,
    parameter,
    shape_of,
)
from edge8.exporters.onnx.builder import OnnxTensor
from edge8.exporters.onnx.site import OnnxSite
from edge8.exporters.ops.arithmetic import where_tflite
from edge8.exporters.ops.entry import Op, Trait, view
from edge8.exporters.plan.choice import Choice, Steps
from edge8.exporters.plan.encoding import CODES, Encoding
from edge8.exporters.plan.forms.rows import RowSteps, up_to
from edge8.exporters.tflite import unsized
from edge8.exporters.tflite.builder import FLOAT32, Builder, Stored, integers, literal, scaled
from edge8.exporters.tflite.elementwise import binary, predicate
from edge8.exporters.tflite.pieces import from_the_start, look_up, take
from edge8.exporters.tflite.site import Site, fixed

# A smaller table is not worth a scale for each row.
SMALLEST_TABLE = 1024


def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    picked = x[(slice(None),) * axis + (indices.reshape(-1).long(),)]
    return picked.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, nonnegative(indices, x.shape[axis]))


def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        raise NotImplementedError
    return x[indices.unbind(-1)]


def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return (torch.triu if upper else torch.tril)(x, 0 if k is None else int(k))


def nonnegative(indices: Tensor, length: int) -> Tensor:
    return indices.long() + length * (indices < 0)


def cumulative_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    if exclusive or reverse:
        raise NotImplementedError
    return x.cumsum(int(axis), dtype=x.dtype)


def is_embedding(node: ir.Node) -> bool:
    """Whether the node looks up rows of a table of weights."""
    if op_of(node) != "Gather" or attributes(node).get("axis", 0) or not is_live(node.outputs[0]):
        return False
    table = constant_operand(node, 0)
    return table is not None and table.ndim == 2 and table.size >= SMALLEST_TABLE


def scaled_rows(node: ir.Node, choice: Choice) -> Steps | None:
    """An embedding's rows and their scales are both looked up in 8 bits, which all NPUs gather."""
    if not (choice.kernel.weights and choice.writes):
        return None
    add, factors = RowSteps(), ["x", "x1"]
    if choice.writes.bits == 16:
        limits = (128.0, float(np.abs(parameter(node, 0)).max()) / 126)
        factors = [
            add("Convert", x, into=up_to(top)) for x, top in zip(factors, limits, strict=True)
        ]
    add("Mul", *factors, into=choice.writes)
    return add.steps


def gather_tflite(at: Site, x: Stored, indices: Stored, axis: int = 0) -> Stored:
    out, axis = at.out, axis % x.rank
    if not (at.steps and indices.data is None):  # Micro has few kernels for indices
        indices = from_the_start(out, indices, x.shape[axis])
    if (weights := at.weights.get(0)) is None:
        return look_up(out, x, indices, axis)
    if weights.scales.ndim == 2:
        count, table = math.prod(indices.shape), scaled(weights.codes, weights.scales, 0)
        like = Stored((count, x.shape[1]), (0, 1))
        rows = out.emit("EMBEDDING_LOOKUP", [out.reshape(indices, (count,)), table], like, None, 4)
        return out.reshape(rows, at.shape)
    codes, scales = literal(weights.codes), literal(weights.scales[:, None])
    if at.steps:
        factors = out.convert(scales, Encoding.of_constant(scales.data))
        tables = replace(codes, dtype=FLOAT32, encoding=CODES), factors
        rows, factors = (look_up(out, table, indices, 0) for table in tables)
        return at.run(at.steps, x=rows, x1=factors)
    rows = out.cast(look_up(out, codes, indices, 0), FLOAT32)
    return binary(out, "MUL", rows, look_up(out, scales, indices, 0))


def gather_onnx(at: OnnxSite) -> OnnxTensor | None:
    """Look up first, so that only the wanted rows are expanded."""
    if (weights := at.weights.get(0)) is None:
        return None
    out, indices, scales = at.out, at.read(1).stored, weights.scales[:, None]
    if out.own_ops or weights.scales.ndim == 2:
        codes, steps, settings = out.in_blocks(weights, at.name)
        table = out.emit("Reshape", [codes, np.array([0, -1])], f"{at.name}#table")
        rows = out.emit(
            "GatherBlockQuantized", [table, indices, steps], f"{at.name}#rows", **settings
        )
        return at.finish("Slice", [rows, *np.array([[0], [weights.codes.shape[1]], [-1]])])
    encodings = (CODES, Encoding.of_constant(scales)) if at.steps else (None, None)
    picked, factors = (
        out.view("Gather", out.literal(table, encoding), [indices], f"{at.name}#rows")
        for table, encoding in zip((weights.codes, scales), encodings, strict=True)
    )
    if at.steps:
        return at.run(at.steps, at.name, x=picked, x1=factors)
    return at.finish("Mul", [out.emit("Cast", [picked.stored], picked.name, to=1), factors.stored])


def _steps(shape: tuple[int, ...]) -> Array:
    """How far apart the neighbours along each axis are, in a flat tensor."""
    return np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def _times_plus(out: Builder, x: Stored, factor: Array, offset: Array) -> Stored:
    if x.data is not None:
        return integers(x.data * factor + offset)
    return binary(out, "ADD", binary(out, "MUL", x, integers(factor)), integers(offset))


def element_places(out: Builder, shape: tuple[int, ...], indices: Stored, axis: int) -> Stored:
    """The flat positions that the indices of GatherElements and ScatterElements name."""
    grids, steps = np.indices(indices.shape), _steps(shape)
    grids[axis] = 0
    indices = from_the_start(out, indices, shape[axis])
    return _times_plus(out, indices, steps[axis], np.tensordot(steps, grids, 1))


def row_places(out: Builder, shape: tuple[int, ...], indices: Stored, batch_dims: int) -> Stored:
    """The same for GatherND and ScatterND, in which each position holds a row."""
    indexed = shape[batch_dims : batch_dims + indices.shape[-1]]
    indices = from_the_start(out, indices, indexed)
    batches = np.arange(math.prod(shape[:batch_dims])) * math.prod(indexed)
    batches = batches.reshape(shape[:batch_dims] + (1,) * (indices.rank - batch_dims))
    if indices.data is not None:
        return integers(indices.data @ _steps(indexed) + batches[..., 0])
    terms, rows = binary(out, "MUL", indices, integers(_steps(indexed))), integers(batches)
    for column in range(len(indexed)):  # TFLite Micro has no SUM of indices
        rows = binary(out, "ADD", take(out, terms, [column], terms.rank - 1), rows)
    return out.reshape(rows, indices.shape[:-1])


def merge_axes(out: Builder, x: Stored, axes: int) -> Stored:
    return out.reshape(x, (math.prod(x.shape[:axes]), *x.shape[axes:]))


def gather_elements_tflite(at: Site, x: Stored, indices: Stored, axis: int = 0) -> Stored:
    places = element_places(at.out, x.shape, indices, axis)
    return look_up(at.out, merge_axes(at.out, x, x.rank), places, 0)


def gather_nd_tflite(at: Site, x: Stored, indices: Stored, batch_dims: int = 0) -> Stored:
    rows = merge_axes(at.out, x, batch_dims + indices.shape[-1])
    return look_up(at.out, rows, row_places(at.out, x.shape, indices, batch_dims), 0)


def gather_nd_onnx(at: OnnxSite) -> OnnxTensor | None:
    """QNN's GatherND of codes picks the wrong ones, so known places become a Gather."""
    indices = constant_operand(at.node, 1)
    if not at.out.integer_only or indices is None or attributes(at.node).get("batch_dims"):
        return None
    shape, depth = shape_of(operand(at.node)), indices.shape[-1]
    places = (indices % shape[:depth] @ _steps(shape[:depth])).ravel()
    y = at.out.view("Reshape", at.read(0), [np.array([-1, *shape[depth:]])], f"{at.name}#rows")
    y = at.out.view("Gather", y, [places], f"{at.name}#picked")
    return at.out.view("Reshape", y, [np.array(shape_of(at.node.outputs[0]))], at.name)


def trilu_tflite(at: Site, x: Stored, k: Stored | None = None, upper: int = 1) -> Stored:
    diagonal = 0 if k is None else fixed(k, "diagonal").item()
    kept = (np.triu if upper else np.tril)(np.ones(x.shape[-2:], bool), diagonal)
    return where_tflite(at, literal(kept), x, replace(literal(0, x.dtype), encoding=x.encoding))


def one_hot_tflite(
    at: Site, indices: Stored, depth: Stored, values: Stored, axis: int = -1
) -> Stored:
    out, count, axis = at.out, int(fixed(depth, "depth").item()), axis % len(at.shape)
    indices = from_the_start(out, indices, count)
    indices = out.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    classes = integers(np.arange(count).reshape(-1, *(1 for _ in at.shape[axis + 1 :])))
    off, on = map(literal, fixed(values, "values").reshape(2, 1))
    return where_tflite(at, predicate(out, "EQUAL", indices, classes), on, off)


def cumulative_sum_tflite(
    at: Site, x: Stored, axis: Stored, exclusive: int = 0, reverse: int = 0
) -> Stored:
    position = integers(x.position(fixed(axis, "axis").item()))
    options = schema.CumsumOptionsT(bool(exclusive), bool(reverse))
    return at.out.emit("CUMSUM", [x, position], x, options)


OPS = {
    "CumSum": Op(cumulative_sum, cumulative_sum_tflite),
    "Gather": view(
        gather, gather_tflite, Trait.PICKS, weights=(0,), onnx=gather_onnx,
        forms={"scaled rows": scaled_rows}, unsized=unsized.gather,
    ),
    "GatherElements": view(gather_elements, gather_elements_tflite),
    "GatherND": view(gather_nd, gather_nd_tflite, onnx=gather_nd_onnx, unsized=unsized.gather_nd),
    "OneHot": Op(None, one_hot_tflite),
    "Trilu": Op(trilu, trilu_tflite),
}  # fmt: skip
