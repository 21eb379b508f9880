"""Ops that select by value: the largest, the non-zero, and the boxes that survive suppression."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from edge8.exporters.graph.nodes import attributes, constant_operand
from edge8.exporters.ops.arithmetic import where_tflite
from edge8.exporters.ops.entry import Op, Trait, view
from edge8.exporters.ops.indexing import gather_elements_tflite
from edge8.exporters.tflite import unsized
from edge8.exporters.tflite.builder import FLOAT32, Stored, integers, literal, plain
from edge8.exporters.tflite.elementwise import binary, clamp, predicate, unary
from edge8.exporters.tflite.pieces import crop, join
from edge8.exporters.tflite.site import Site, fixed

INT32 = np.dtype(np.int32)
# Without a kernel that ranks, each of the k takes three operators; suppression takes six a class.
MOST_ROUNDS = 1024


def top_k(
    x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, ...]:
    """Of equal values the first comes first, which torch.topk does not promise."""
    ranked = x.sort(dim=axis, descending=bool(largest), stable=True)
    return tuple(part.narrow(axis, 0, int(k)) for part in ranked)


def top_k_tflite(
    at: Site, x: Stored, k: Stored, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Stored]:
    out, count = at.out, fixed(k, "k").item()
    if x.dtype.name not in ("float32", "int32", "int64"):
        raise NotImplementedError(f"edge8 ranks no {x.dtype.name}")
    x = out.last(x if largest else unary(out, "NEG", x), axis)
    like = replace(x, shape=at.shape)
    results = [like, replace(like, dtype=INT32)]
    values, indices = out.emit_several("TOPK_V2", [x, integers(count)], results)
    return [values if largest else unary(out, "NEG", values), out.cast(indices, np.int64)]


def few_rounds(node: ir.Node) -> bool:
    count = constant_operand(node, 1)
    return count is not None and count.item() <= MOST_ROUNDS and attributes(node).get("largest", 1)


def top_k_in_integers(at: Site, x: Stored, k: Stored, axis: int = -1, **_: int) -> list[Stored]:
    """TFLite Micro has no TOPK_V2. So each round finds the largest code, and makes it the least."""
    assert x.encoding
    out, axis, least, step = at.out, axis % x.rank, x.encoding.low, x.encoding.scale
    x, found = out.arrange(x, plain(x.rank)), list[Stored]()
    shape = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    left = clamp(out, out.reshape(x, shape), least + step, math.inf)
    places = integers(np.arange(shape[1]).reshape(1, -1, 1))
    floor, options = (
        replace(literal(least), encoding=x.encoding),
        schema.ArgMaxOptionsT(schema.TensorType.INT32),
    )
    for _round in range(at.shape[axis]):
        if found:
            left = where_tflite(at, predicate(out, "EQUAL", places, found[-1]), floor, left)
        best = out.emit("ARG_MAX", [left, integers(1)], Stored(shape[::2], (0, 1), INT32), options)
        found.append(out.reshape(best, (shape[0], 1, shape[2])))
    indices = out.reshape(join(out, found, 1), at.shape)
    return [gather_elements_tflite(at, x, indices, axis), out.cast(indices, np.int64)]


def suppress_tflite(
    at: Site,
    boxes: Stored,
    scores: Stored,
    most: Stored | None = None,
    overlap: Stored | None = None,
    least: Stored | None = None,
    center_point_box: int = 0,
) -> Stored:
    """TFLite's operator takes one class of one image, and pads its result."""
    out, (images, classes, count) = at.out, scores.shape
    if min(images, classes) < 0:
        raise NotImplementedError("its number of classes depends on the input")
    if images * classes > MOST_ROUNDS:
        raise NotImplementedError(f"it has {images * classes} classes; edge8 writes {MOST_ROUNDS}")
    boxes, scores = (out.arrange(x, plain(3)) for x in (boxes, scores))
    if center_point_box:
        corners = np.array([[1, 0, -0.5, 0], [0, 1, 0, -0.5], [1, 0, 0.5, 0], [0, 1, 0, 0.5]])
        inputs = [boxes, literal(corners, FLOAT32), literal(np.zeros(4), FLOAT32)]
        boxes = out.emit(
            "FULLY_CONNECTED", inputs, boxes, schema.FullyConnectedOptionsT(keepNumDims=True), 5
        )
    limit = integers(0 if most is None else fixed(most, "limit").clip(0, 2**31 - 1).item())
    if count >= 0:
        limit = integers(min(fixed(limit, "limit").item(), count))
    else:
        length = out.reshape(crop(out, unsized.sizes(out, scores), [2], [1]), ())
        limit = binary(out, "MINIMUM", length, limit)
    # ONNX suppresses above the overlap, and TFLite at it.
    above = np.nextafter(
        np.float32(fixed(overlap, "overlap").item() if overlap else 0), np.float32(1)
    )
    settings = literal(above), out.reshape(least or literal(-math.inf), ())
    rows, results = [], [unsized.like(1, INT32), Stored((), (), INT32)]
    for image, kind in np.ndindex(images, classes):
        own = (
            unsized.item(out, boxes, image),
            unsized.item(out, unsized.item(out, scores, image), kind),
        )
        padded, kept = out.emit_several("NON_MAX_SUPPRESSION_V4", [*own, limit, *settings], results)
        chosen = out.emit("SLICE", [padded, integers([0]), out.reshape(kept, (1,))], padded)
        column = unsized.reshaped(out, chosen, integers([-1, 1]))
        spread = out.emit("PAD", [column, integers([[0, 0], [2, 0]])], column)
        rows.append(unsized.pair(out, "ADD", spread, integers([image, kind, 0])))
    return out.cast(unsized.joined(out, rows, 0), np.int64)


def non_zero_tflite(at: Site, x: Stored) -> Stored:
    out = at.out
    if x.dtype != bool:
        x = unsized.pair(out, "NOT_EQUAL", x, literal(0, x.dtype), dtype=np.dtype(bool))
    places = out.emit("WHERE", [out.arrange(x, plain(x.rank))], unsized.like(2, np.dtype(np.int64)))
    return unsized.transposed(out, places, (1, 0))


OPS = {
    "NonMaxSuppression": Op(None, suppress_tflite, Trait.SELECTS, unsized=suppress_tflite),
    "NonZero": Op(None, non_zero_tflite, Trait.SELECTS, unsized=non_zero_tflite),
    "TopK": view(
        top_k, top_k_tflite, Trait.SEVERAL | Trait.RANKS, bounded=few_rounds,
        integer_tflite=top_k_in_integers, unsized=unsized.top_k,
    ),
}  # fmt: skip
