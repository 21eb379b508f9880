"""Other ways to write an operator, for a target whose kernel cannot run it as it is.

Each takes the operator's operands and a `result` to be like, all with their axes as stored.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edge8.exporters.ops.taps import Resampling
from edge8.exporters.tflite.builder import Builder, Detour, Stored, integers, plain
from edge8.exporters.tflite.matrices import mix_taps
from edge8.exporters.tflite.pieces import along, crop, join, pad_constant


def _constant(x: Stored) -> Any:
    assert x.data is not None
    return x.data


def _flat(out: Builder, x: Stored, shape: Sequence[int]) -> Stored:
    return out.restate(x, shape, plain(len(shape)))


def as_convolution(
    out: Builder, op: str, result: Stored, options: Any, x: Stored, w: Stored, b: Stored
) -> Stored:
    width, depth = w.shape
    x = _flat(out, x, (1, 1, math.prod(x.shape) // depth, depth))
    inputs = [x, _flat(out, w, (width, 1, 1, depth)), b]
    like = replace(result, shape=(*x.shape[:3], width), order=plain(4))
    return out.emit("CONV_2D", inputs, like, schema.Conv2DOptionsT(schema.Padding.VALID, 1, 1))


def group_by_group(
    out: Builder, op: str, result: Stored, options: Any, x: Stored, w: Stored, b: Stored
) -> Stored:
    def share(tensor: Stored, rows: slice) -> Stored:
        assert tensor.scales is not None
        data = _constant(tensor)[rows]
        return replace(tensor, shape=data.shape, data=data, scales=tensor.scales[rows])

    depth, parts = w.shape[3], []
    width = w.shape[0] * depth // x.shape[3]
    for group in range(x.shape[3] // depth):
        own = crop(out, x, (0, 0, 0, group * depth), (*x.shape[:3], depth))
        rows = slice(group * width, (group + 1) * width)
        inputs = [own, share(w, rows), share(b, rows)]
        parts.append(out.emit(op, inputs, result, options, shape=(*result.shape[:3], width)))
    return join(out, parts, 3)


def _windows(
    out: Builder,
    op: str,
    result: Stored,
    options: Any,
    operands: Sequence[Stored],
    rows: range,
    columns: range,
) -> Stored:
    """These positions of a convolution's result, from just the padded input that they read."""
    x, w, *rest = operands
    steps = (options.strideH, options.dilationHFactor), (options.strideW, options.dilationWFactor)
    starts, shape, widths = [0] * 4, list(x.shape), [(0, 0)] * 4
    for axis, kept, (stride, dilation) in zip((1, 2), (rows, columns), steps, strict=True):
        reach, size = (w.shape[axis] - 1) * dilation + 1, x.shape[axis]
        overhang = max((result.shape[axis] - 1) * stride + reach - size, 0)
        first, end = (n * stride - overhang // 2 for n in (kept[0], kept[-1]))
        starts[axis], shape[axis] = max(first, 0), min(end + reach, size) - max(first, 0)
        widths[axis] = (max(-first, 0), max(end + reach - size, 0))
    x, options = pad_constant(out, crop(out, x, starts, shape), widths, 0), copy.copy(options)
    options.padding, sizes = schema.Padding.VALID, (len(rows), len(columns))
    version = 6 if op == "CONV_2D" and w.shape[3] != x.shape[3] else 2 if op != "CONV_2D" else 1
    return out.emit(
        op, [x, w, *rest], result, options, version, shape=(x.shape[0], *sizes, result.shape[3])
    )


def fitted(out: Builder, op: str, result: Stored, options: Any, *operands: Stored) -> Stored:
    return _windows(out, op, result, options, operands, *map(range, result.shape[1:3]))


def in_pairs(out: Builder, op: str, result: Stored, options: Any, *operands: Stored) -> Stored:
    """One more column makes the number of pixels even."""
    rows, columns = result.shape[1:3]
    y = _windows(out, op, result, options, operands, range(rows), range(columns + 1))
    return crop(out, y, (0,) * 4, result.shape)


def in_halves(out: Builder, op: str, result: Stored, options: Any, *operands: Stored) -> Stored:
    axis = int(np.argmax(operands[0].shape[1:3]))
    if (size := result.shape[1 + axis]) == 1:
        raise NotImplementedError("its window is too long for the target's kernel")
    parts, kept = [], [*map(range, result.shape[1:3])]
    for kept[axis] in (range(size // 2), range(size // 2, size)):
        parts.append(_windows(out, op, result, options, operands, *kept))
    return join(out, parts, 1 + axis)


def longer_kernel(
    out: Builder, op: str, result: Stored, options: Any, _: Stored, w: Stored, *rest: Stored
) -> Stored:
    strides = (1, options.strideH, options.strideW, 1)
    extra = [max(stride - size, 0) for stride, size in zip(strides, w.shape, strict=True)]
    data = np.pad(_constant(w), [(0, n) for n in extra])
    shape = tuple(size + n for size, n in zip(result.shape, extra, strict=True))
    inputs = [integers(shape), replace(w, shape=data.shape, data=data), *rest]
    return crop(out, out.emit(op, inputs, result, options, 3, shape=shape), (0,) * 4, result.shape)


def one_axis_first(
    out: Builder, op: str, result: Stored, options: Any, x: Stored, order: Stored
) -> Stored:
    return out.arrange_stepwise(x, tuple(_constant(order).tolist()))


def as_stack(
    out: Builder, op: str, result: Stored, options: Any, x: Stored, order: Stored
) -> Stored:
    x = _flat(out, x, (math.prod(x.shape[:-2]), *x.shape[-2:]))
    return out.emit(op, [x, integers((0, 2, 1))], x, options, order=(0, 2, 1))


def axis_by_axis(
    out: Builder, op: str, result: Stored, options: Any, x: Stored, widths: Stored, *fill: Stored
) -> Stored:
    value = _constant(fill[0]).item() if fill else 0
    for axis, sides in enumerate(_constant(widths).tolist()):
        if any(sides):
            x = along(out, x, axis, pad_constant, [(0, 0), sides, (0, 0)], value)
    return x


def as_products(
    out: Builder, op: str, result: Stored, options: Any, x: Stored, _: Stored
) -> Stored:
    grid = "half_pixel" if options.halfPixelCenters else "asymmetric"
    how = Resampling("linear", "align_corners" if options.alignCorners else grid)
    for axis in (1, 2):
        if (length := x.shape[axis]) != (size := result.shape[axis]):
            x = mix_taps(out, x, how.taps(length, size, size / length), axis)
    return out.arrange(x, plain(4))


def _broadcast(out: Builder, x: Stored, shape: tuple[int, ...]) -> Stored:
    if math.prod(x.shape) == math.prod(shape):
        return x
    return out.emit("BROADCAST_TO", [x, integers(shape)], x, None, 3, shape=shape)


def flat(out: Builder, op: str, result: Stored, options: Any, *operands: Stored) -> Stored:
    whole = (x if math.prod(x.shape) == 1 else _broadcast(out, x, result.shape) for x in operands)
    inputs = [_flat(out, x, (math.prod(x.shape),)) for x in whole]
    return out.emit(op, inputs, result, options, shape=(math.prod(result.shape),), order=(0,))


def equal_batches(
    out: Builder, op: str, result: Stored, options: Any, left: Stored, right: Stored
) -> Stored:
    *batches, rows, columns = result.shape
    count = math.prod(batches)
    if math.prod(right.shape[:-2]) == 1:
        count, rows = 1, count * rows
    else:
        left, right = (_broadcast(out, x, (*batches, *x.shape[-2:])) for x in (left, right))
    inputs = [
        _flat(out, left, (count, rows, left.shape[-1])),
        _flat(out, right, (count, *right.shape[-2:])),
    ]
    return out.emit(op, inputs, result, options, shape=(count, rows, columns), order=plain(3))


DETOURS: dict[str, Detour] = {
    "as a convolution": as_convolution,
    "group by group": group_by_group,
    "fitted": fitted,
    "in pairs": in_pairs,
    "in halves": in_halves,
    "longer kernel": longer_kernel,
    "one axis first": one_axis_first,
    "as a stack": as_stack,
    "axis by axis": axis_by_axis,
    "as products": as_products,
    "flat": flat,
    "equal batches": equal_batches,
}
