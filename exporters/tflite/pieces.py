"""Operators that cut, pad, pick from and join tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edge8.exporters.tflite.builder import Builder, Stored, integers, literal, plain
from edge8.exporters.tflite.elementwise import binary, predicate
from edge8.exporters.tflite.operators import MOST_AXES

# XNNPACK takes a concatenation of at most this many tensors.
MOST_PARTS = 4
# TFLite Micro's STRIDED_SLICE takes no more.
MOST_STRIDED_AXES = 4


def by_position(x: Stored, values: Sequence[object]) -> Stored:
    """A value for each of the source's axes, in the order in which `x` is stored."""
    return integers([values[axis] for axis in x.order])


def is_wide(x: Stored) -> bool:
    """TFLite Micro has no GATHER and no MIRROR_PAD for 16 bits."""
    return x.encoding is not None and x.encoding.bits == 16


def crop(out: Builder, x: Stored, starts: Sequence[int], shape: Sequence[int]) -> Stored:
    if tuple(shape) == x.shape:
        return x
    if x.rank > MOST_AXES["SLICE"]:
        return stride(out, x, [range(i, i + n) for i, n in zip(starts, shape, strict=True)])
    inputs = [x, by_position(x, starts), by_position(x, shape)]
    return out.emit("SLICE", inputs, x, shape=tuple(shape))


def stride(out: Builder, x: Stored, kept: Sequence[range]) -> Stored:
    if x.rank > MOST_STRIDED_AXES:
        for axis, run in enumerate(kept):
            if run != range(x.shape[axis]):
                x = along(out, x, axis, _stride_middle, run)
        return x
    # A stop of -1 means before the first element here, but the last element to TFLite.
    stops = [run.stop if run.stop >= 0 else -n - 1 for run, n in zip(kept, x.shape, strict=True)]
    columns = ([run.start for run in kept], stops, [run.step for run in kept])
    inputs = [x, *(by_position(x, column) for column in columns)]
    shape = tuple(map(len, kept))
    return out.emit("STRIDED_SLICE", inputs, x, schema.StridedSliceOptionsT(), shape=shape)


def _stride_middle(out: Builder, x: Stored, run: range) -> Stored:
    return stride(out, x, [range(x.shape[0]), run, range(x.shape[2])])


def along(out: Builder, x: Stored, axis: int, work: Callable[..., Stored], *rest: object) -> Stored:
    """Work on the middle of three axes, between all that is stored before it and after it."""
    sizes, place = x.stored_shape, x.position(axis)
    three = (math.prod(sizes[:place]), sizes[place], math.prod(sizes[place + 1 :]))
    y = work(out, out.restate(x, three, plain(3)), *rest)
    return out.restate(y, (*x.shape[:axis], y.shape[1], *x.shape[axis + 1 :]), x.order)


def join(out: Builder, parts: Sequence[Stored], axis: int) -> Stored:
    if len(parts) > MOST_PARTS:
        runs = [parts[i : i + MOST_PARTS] for i in range(0, len(parts), MOST_PARTS)]
        return join(out, [join(out, run, axis) for run in runs], axis)
    if len(parts) == 1:
        return parts[0]
    leader = max(parts, key=lambda x: (x.data is None, x.shape[axis]))
    shape = list(leader.shape)
    shape[axis] = sum(x.shape[axis] for x in parts)
    options = schema.ConcatenationOptionsT(leader.position(axis))
    inputs = [out.arrange(x, leader.order) for x in parts]
    return out.emit("CONCATENATION", inputs, leader, options, shape=tuple(shape))


def pad_constant(out: Builder, x: Stored, widths: Sequence[Sequence[int]], fill: float) -> Stored:
    shape = tuple(int(size + sum(width)) for size, width in zip(x.shape, widths, strict=True))
    if shape == x.shape:
        return x
    inputs = [x, by_position(x, widths)]
    if fill == 0:
        return out.emit("PAD", inputs, x, shape=shape)
    value = replace(literal([fill], x.dtype), encoding=x.encoding)
    return out.emit("PADV2", [*inputs, value], x, shape=shape)


def take(out: Builder, x: Stored, indices: Sequence[int], axis: int) -> Stored:
    """Pick known positions along an axis. A few runs are slices, which accelerators take."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    if len(runs) > 2 * MOST_PARTS and not is_wide(x):
        shape = (*x.shape[:axis], len(indices), *x.shape[axis + 1 :])
        options = schema.GatherOptionsT(x.position(axis))
        return out.emit("GATHER", [x, integers(indices)], x, options, shape=shape)
    parts = []
    for run in runs:
        starts, shape_ = [0] * x.rank, list(x.shape)
        starts[axis], shape_[axis] = run[0], len(run)
        parts.append(crop(out, x, starts, shape_))
    return join(out, parts, axis)


def look_up(out: Builder, x: Stored, indices: Stored, axis: int) -> Stored:
    """Gather, with indices that count from the start."""
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if indices.data is not None:
        return out.reshape(take(out, x, indices.data.ravel().tolist(), axis), shape)
    inputs = [out.arrange(operand, plain(operand.rank)) for operand in (x, indices)]
    options = schema.GatherOptionsT(axis)
    return out.emit("GATHER", inputs, x, options, shape=shape, order=plain(len(shape)))


def from_the_start(out: Builder, indices: Stored, lengths: int | tuple[int, ...]) -> Stored:
    """The indices as int32, with the length added to the negative ones, which TFLite refuses."""
    if indices.data is not None:
        return integers(indices.data + np.array(lengths) * (indices.data < 0))
    indices = out.cast(indices, np.int32)
    negative = out.cast(predicate(out, "LESS", indices, integers(0)), np.int32)
    return binary(out, "ADD", indices, binary(out, "MUL", negative, integers(lengths)))
