"""Lowerings for tensors whose lengths the input's values decide, as after suppression.

Such an axis has the size -1. The tensors are float or whole, stay in the source's order of axes,
and have their shapes computed as the file runs.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edge8.exporters.tflite.builder import Builder, Stored, integers, literal, plain
from edge8.exporters.tflite.elementwise import OPTIONS, binary, clamp, predicate
from edge8.exporters.tflite.pieces import crop, join, take
from edge8.exporters.tflite.site import Site, fixed

INT32 = np.dtype(np.int32)
LONGEST = 2**30


def like(rank: int, dtype: np.dtype[Any]) -> Stored:
    return Stored((-1,) * rank, plain(rank), dtype)


def _finish(at: Site, op: str, inputs: Sequence[Stored], options: Any = None) -> Stored:
    result = Stored(at.shape, plain(len(at.shape)), inputs[0].dtype)
    return at.out.emit(op, inputs, result, options)


def _whole(out: Builder, x: Stored) -> Stored:
    """As int32, in which "to the end" must still fit."""
    return out.cast(clamp(out, x, -LONGEST, LONGEST), INT32)


def _along(out: Builder, values: Stored, axes: Sequence[int], others: Sequence[int]) -> Stored:
    """A vector that has `values` at `axes`, and `others` elsewhere."""
    places = np.arange(len(others)) + len(axes)
    places[list(axes)] = range(len(axes))
    if values.data is not None:
        return integers(np.append(values.data, others)[places])
    return take(out, join(out, [values, integers(others)], 0), places.tolist(), 0)


def sizes(out: Builder, x: Stored) -> Stored:
    if min(x.shape, default=0) >= 0:
        return integers(x.shape)
    options = schema.ShapeOptionsT(schema.TensorType.INT32)
    return out.emit("SHAPE", [x], Stored((x.rank,), (0,), INT32), options)


def item(out: Builder, x: Stored, index: int) -> Stored:
    result = Stored(x.shape[1:], plain(x.rank - 1), x.dtype)
    return out.emit("GATHER", [x, integers(index)], result, schema.GatherOptionsT())


def reshaped(out: Builder, x: Stored, shape: Stored) -> Stored:
    return out.emit("RESHAPE", [x, shape], like(shape.shape[0], x.dtype))


def pair(out: Builder, op: str, a: Stored, b: Stored, **changes: Any) -> Stored:
    options = OPTIONS[op]() if op in OPTIONS else None
    return out.emit(op, [a, b], like(max(a.rank, b.rank), a.dtype), options, **changes)


def joined(out: Builder, parts: Sequence[Stored], axis: int) -> Stored:
    result = like(parts[0].rank, parts[0].dtype)
    return out.emit("CONCATENATION", parts, result, schema.ConcatenationOptionsT(axis))


def transposed(out: Builder, x: Stored, perm: Sequence[int]) -> Stored:
    inputs = [x, integers(perm)]
    return out.emit("TRANSPOSE", inputs, like(x.rank, x.dtype), schema.TransposeOptionsT())


def shape(at: Site, x: Stored, start: int = 0, end: int | None = None) -> Stored:
    first = range(x.rank)[start:end].start
    return at.out.cast(crop(at.out, sizes(at.out, x), [first], at.shape), np.int64)


def reshape(at: Site, x: Stored, shape: Stored, allowzero: int = 0) -> Stored:
    out, wanted = at.out, _whole(at.out, shape)
    if not allowzero and (wanted.data is None or not wanted.data.all()):
        own = take(out, sizes(out, x), np.arange(len(at.shape)).clip(max=x.rank - 1).tolist(), 0)
        copied = predicate(out, "EQUAL", wanted, integers(0))
        wanted = out.emit("SELECT_V2", [copied, own, wanted], wanted)
    return _finish(at, "RESHAPE", [x, wanted])


def squeeze(at: Site, x: Stored, axes: Stored) -> Stored:
    return _finish(at, "SQUEEZE", [x], schema.SqueezeOptionsT(fixed(axes, "axes").tolist()))


def unsqueeze(at: Site, x: Stored, axes: Stored) -> Stored:
    depth, new = len(at.shape), fixed(axes, "axes").ravel() % len(at.shape)
    old = [axis for axis in range(depth) if axis not in new]
    return _finish(at, "RESHAPE", [x, _along(at.out, sizes(at.out, x), old, [1] * depth)])


def transpose(at: Site, x: Stored, perm: Sequence[int] = ()) -> Stored:
    return transposed(at.out, x, perm or plain(x.rank)[::-1])


def concat(at: Site, *parts: Stored, axis: int) -> Stored:
    return joined(at.out, parts, axis)


def slice_(
    at: Site,
    x: Stored,
    starts: Stored,
    ends: Stored,
    axes: Stored | None = None,
    steps: Stored | None = None,
) -> Stored:
    out, count = at.out, starts.shape[0]
    chosen = (np.arange(count) if axes is None else fixed(axes, "axes") % x.rank).tolist()
    columns = zip((starts, ends, steps or integers([1] * count)), (0, LONGEST, 1), strict=True)
    bounds = [_along(out, _whole(out, given), chosen, [rest] * x.rank) for given, rest in columns]
    return _finish(at, "STRIDED_SLICE", [x, *bounds], schema.StridedSliceOptionsT())


def split(at: Site, x: Stored, *_: Stored, axis: int = 0, **settings: int) -> list[Stored]:
    lengths = [shape[axis] for shape in at.shapes]
    if min(lengths) < 0:
        raise NotImplementedError("the lengths of its parts depend on the input")
    edges = [integers([edge]) for edge in np.cumsum([0, *lengths])]
    return [
        slice_(replace(at, shapes=(shape,)), x, edges[i], edges[i + 1], integers([axis]))
        for i, shape in enumerate(at.shapes)
    ]


def gather(at: Site, x: Stored, indices: Stored, axis: int = 0) -> Stored:
    out, axis = at.out, axis % x.rank
    if indices.data is None or indices.data.min() < 0:
        length = out.reshape(take(out, sizes(out, x), [axis], 0), ())
        length = binary(out, "MAXIMUM", length, integers(1))
        indices = replace(
            pair(out, "FLOOR_MOD", out.cast(indices, INT32), length), shape=indices.shape
        )
    return _finish(at, "GATHER", [x, indices], schema.GatherOptionsT(axis))


def gather_nd(at: Site, x: Stored, indices: Stored, batch_dims: int = 0) -> Stored:
    if batch_dims:
        raise NotImplementedError("it gathers by batch from a selection")
    return _finish(at, "GATHER_ND", [x, indices])


def expand(at: Site, x: Stored, shape: Stored) -> Stored:
    ones = filled(at, shape, np.ones((), x.dtype))
    return pair(at.out, "LOGICAL_AND" if x.dtype == bool else "MUL", x, ones)


def filled(at: Site, shape: Stored, value: Any = None) -> Stored:
    number = literal(np.asarray(np.float32(0) if value is None else value).reshape(()))
    result = like(shape.shape[0], number.dtype)
    return at.out.emit("FILL", [at.out.cast(shape, INT32), number], result)


def count(at: Site, start: Stored, limit: Stored, delta: Stored) -> Stored:
    out, wide = at.out, start.dtype == np.int64
    bounds = [out.cast(x, INT32) if wide else x for x in (start, limit, delta)]
    return out.cast(_finish(at, "RANGE", bounds), start.dtype)


def pad(
    at: Site,
    x: Stored,
    pads: Stored,
    value: Stored | None = None,
    axes: None = None,
    mode: str = "constant",
) -> Stored:
    if mode != "constant" or axes is not None:
        raise NotImplementedError("edge8 pads a selection only with a constant, on all its axes")
    out = at.out
    widths = out.reshape(_whole(out, pads), (2, x.rank)).permuted((1, 0))
    fill = out.reshape(value or literal(0, x.dtype), (1,))
    return _finish(at, "PADV2", [x, out.arrange(widths, plain(2)), fill])


def top_k(
    at: Site, x: Stored, k: Stored, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Stored]:
    if not largest or axis % x.rank != x.rank - 1:
        raise NotImplementedError("in a selection, edge8 finds only the largest on the last axis")
    out, results = at.out, [like(x.rank, dtype) for dtype in (x.dtype, INT32)]
    values, indices = out.emit_several("TOPK_V2", [x, out.reshape(_whole(out, k), ())], results)
    return [values, out.cast(indices, np.int64)]
