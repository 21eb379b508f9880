"""Ops that place elements by index."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from edge8.exporters.ops.arithmetic import where_tflite
from edge8.exporters.ops.entry import Op
from edge8.exporters.ops.indexing import element_places, merge_axes, nonnegative, row_places
from edge8.exporters.tflite.builder import Stored, integers, literal, plain
from edge8.exporters.tflite.elementwise import binary, clamp, predicate, reduce_axes
from edge8.exporters.tflite.pieces import join, look_up, pad_constant, take
from edge8.exporters.tflite.site import Site, fixed
from edge8.exporters.tflite.windows import Ints

# By ONNX's name for a reduction: torch's, and TFLite's operators over segments and over pairs.
REDUCTIONS = {
    "add": ("sum", "UNSORTED_SEGMENT_SUM", "ADD"),
    "mul": ("prod", "UNSORTED_SEGMENT_PROD", "MUL"),
    "max": ("amax", "UNSORTED_SEGMENT_MAX", "MAXIMUM"),
    "min": ("amin", "UNSORTED_SEGMENT_MIN", "MINIMUM"),
}


def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    indices = nonnegative(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    if reduction not in REDUCTIONS:
        raise NotImplementedError
    return x.scatter_reduce(axis, indices, updates, REDUCTIONS[reduction][0])


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if reduction not in ("none", "add"):
        raise NotImplementedError
    return x.index_put(indices.unbind(-1), updates, reduction == "add")


def fold(
    x: Tensor,
    size: Tensor,
    block: Tensor,
    *,
    dilations: Ints = (1, 1),
    pads: Ints = (0, 0, 0, 0),
    strides: Ints = (1, 1),
) -> Tensor:
    if len(size) != 2 or pads[:2] != pads[2:]:
        raise NotImplementedError
    return F.fold(x, *map(tuple, (size.tolist(), block.tolist(), dilations, pads[:2], strides)))


def _by_segment(at: Site, op: str, rows: Stored, places: Stored, count: int) -> Stored:
    """Reduce the rows that have one place. A place with none gets the reduction's identity."""
    out = at.out
    inputs = [out.arrange(rows, plain(rows.rank)), places, integers([count])]
    return out.emit(op, inputs, inputs[0], shape=(count, *rows.shape[1:]))


def _scatter(at: Site, rows: Stored, places: Stored, updates: Stored, reduction: str) -> Stored:
    """Of several updates that overwrite one row, the last stays."""
    out, count, size = at.out, rows.shape[0], math.prod(places.shape)
    places, updates = out.reshape(places, (size,)), out.reshape(updates, (size, *rows.shape[1:]))
    if reduction != "none":
        if rows.dtype.name not in ("float32", "int32") or reduction not in REDUCTIONS:
            raise NotImplementedError(f"TFLite has no scatter of {rows.dtype.name} by {reduction}")
        _, over_segments, over_pairs = REDUCTIONS[reduction]
        return binary(out, over_pairs, rows, _by_segment(at, over_segments, updates, places, count))
    if places.data is not None:
        sources = np.arange(count)
        sources[places.data] = count + np.arange(size)
        return take(out, join(out, [rows, updates], 0), sources.tolist(), 0)
    last = _by_segment(at, "UNSORTED_SEGMENT_MAX", integers(np.arange(size)), places, count)
    written = predicate(out, "GREATER_EQUAL", last, integers(0))
    written = out.reshape(written, (count,) + (1,) * (rows.rank - 1))
    return where_tflite(at, written, look_up(out, updates, clamp(out, last, 0, math.inf), 0), rows)


def scatter_elements_tflite(
    at: Site, x: Stored, indices: Stored, updates: Stored, axis: int = 0, reduction: str = "none"
) -> Stored:
    out, axis = at.out, axis % x.rank
    if indices.data is not None:
        lines = np.moveaxis(indices.data, axis, 0).reshape(indices.shape[axis], -1)
        if lines.shape[1] * x.shape[axis] == math.prod(x.shape) and (lines == lines[:, :1]).all():
            # Whole slices are assigned, which needs no index for each element.
            perm = [axis, *(other for other in range(x.rank) if other != axis)]
            places = integers(lines[:, 0] % x.shape[axis])
            y = _scatter(at, x.permuted(perm), places, updates.permuted(perm), reduction)
            return y.permuted(np.argsort(perm).tolist())
    places = element_places(out, x.shape, indices, axis)
    y = _scatter(at, merge_axes(out, x, x.rank), places, updates, reduction)
    return out.reshape(y, x.shape)


def scatter_nd_tflite(
    at: Site, x: Stored, indices: Stored, updates: Stored, reduction: str = "none"
) -> Stored:
    out, places = at.out, row_places(at.out, x.shape, indices, 0)
    y = _scatter(at, merge_axes(out, x, indices.shape[-1]), places, updates, reduction)
    return out.reshape(y, x.shape)


def unpool_tflite(
    at: Site, x: Stored, indices: Stored, size: Stored | None = None, **window: Ints
) -> Stored:
    """The indices count through the whole result, batch and channels too."""
    count = math.prod(at.shape)
    if size is not None:
        fixed(size, "size")
    nothing = replace(literal(np.zeros(count, x.dtype)), encoding=x.encoding)
    y = _scatter(at, nothing, at.out.cast(indices, np.int32), x, "none")
    return at.out.reshape(y, at.shape)


def fold_tflite(
    at: Site,
    x: Stored,
    size: Stored,
    block: Stored,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Stored:
    """Each pixel sums the taps that fall on it, which are looked up."""
    out, sizes, kernel = at.out, fixed(size, "size"), fixed(block, "block")
    depth = len(sizes)
    before, after = np.reshape(pads or [0] * 2 * depth, (2, -1))
    step, spacing = (np.array(given or [1] * depth) for given in (strides, dilations))
    blocks = (sizes + before + after - spacing * (kernel - 1) - 1) // step + 1
    taps, pixels = (np.indices([*shape]).reshape(depth, -1).T for shape in (kernel, sizes))
    which, rest = np.divmod(pixels + before - taps[:, None] * spacing, step)
    falls = ((rest == 0) & (which >= 0) & (which < blocks)).all(-1)
    places = np.ravel_multi_index(tuple(np.moveaxis(which, -1, 0)), blocks, "clip")
    count = len(taps) * x.shape[2]
    places = np.where(falls, places + np.arange(len(taps))[:, None] * x.shape[2], count)
    places = np.sort(places, 0)[: falls.sum(0).max()]
    x = pad_constant(out, out.reshape(x, (*at.shape[:2], count)), [(0, 0), (0, 0), (0, 1)], 0)
    picked = look_up(out, x, integers(places), 2)
    return out.reshape(reduce_axes(out, "SUM", picked, [2]), at.shape)


OPS = {
    "Col2Im": Op(fold, fold_tflite),
    "MaxUnpool": Op(None, unpool_tflite),
    "ScatterElements": Op(scatter_elements, scatter_elements_tflite),
    "ScatterND": Op(scatter_nd, scatter_nd_tflite),
}
