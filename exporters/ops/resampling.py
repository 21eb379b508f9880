"""Resize and GridSample."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor
from torch.nn import functional as F

from edge8.exporters.boundary import Array
from edge8.exporters.graph.nodes import attributes
from edge8.exporters.ops.entry import Op, same_axes, view
from edge8.exporters.ops.pools import image_carries
from edge8.exporters.ops.taps import Resampling, Taps
from edge8.exporters.tflite.builder import FLOAT32, Stored, integers, literal
from edge8.exporters.tflite.elementwise import binary, clamp, unary
from edge8.exporters.tflite.matrices import mix_taps
from edge8.exporters.tflite.pieces import crop, look_up, take
from edge8.exporters.tflite.site import Site, fixed
from edge8.exporters.tflite.windows import as_image, from_image, image_shape

# TFLite's (align_corners, half_pixel_centers), by ONNX's name for the grid.
GRIDS = {"asymmetric": (False, False), "half_pixel": (False, True), "align_corners": (True, False)}


def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    **settings: Any,
) -> Tensor:
    if not x.is_floating_point():
        raise NotImplementedError
    given: list[list[Any]] = [[] if v is None else v.tolist() for v in (scales, sizes)]
    for axis, taps in Resampling(**settings).by_axis(x.shape, *given).items():
        picked = x.movedim(axis, 0)[torch.from_numpy(taps.indices).to(x.device)]
        weights = x.new_tensor(taps.weights).reshape(taps.weights.shape + (1,) * (x.ndim - 1))
        x = (picked * weights).sum(1).movedim(0, axis)
    return x


def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    mode = mode if mode == "nearest" else f"bi{mode}"
    return F.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


def stays_between(node: ir.Node) -> bool:
    return not {"cubic", "tf_crop_and_resize"} & {*map(str, attributes(node).values())}


def resize_tflite(
    at: Site,
    x: Stored,
    roi: Stored | None = None,
    scales: Stored | None = None,
    sizes: Stored | None = None,
    **settings: Any,
) -> Stored:
    """TFLite's own op where it picks the same places; else gathers, or a matrix for each axis."""
    how = Resampling(**settings)
    given: list[list[Any]] = [
        [] if v is None else fixed(v, "size").tolist() for v in (scales, sizes)
    ]
    changes = how.by_axis(x.shape, *given)
    if changes and x.rank in (3, 4) and min(changes) >= 2 and x.dtype == FLOAT32:
        for grid in GRIDS:
            if how.mode != "cubic" and _is_built_in(how.mode, grid, x, changes):
                return _built_in(at, x, how.mode, grid)
    for axis, taps in changes.items():
        if how.mode == "nearest":
            x = take(at.out, x, taps.indices.ravel().tolist(), axis)
        else:
            x = mix_taps(at.out, x, taps, axis)
    return x


def _is_built_in(mode: str, grid: str, x: Stored, changes: Mapping[int, Taps]) -> bool:
    for axis, taps in changes.items():
        length, size = x.shape[axis], len(taps.indices)
        if mode == "linear":
            own = Resampling(mode, grid).taps(length, size, size / length)
        else:
            own = Taps(_nearest(grid, length, size)[:, None], np.ones((size, 1)))
        if not taps.same_as(own) or (grid == "align_corners" and size == 1):
            return False
    return True


def _nearest(grid: str, length: int, size: int) -> Array:
    """In float32, as the kernel has it, for that decides its ties."""
    corners, centres = GRIDS[grid]
    step = np.float32(length - corners) / np.float32(max(size - corners, 1))
    places = (np.arange(size, dtype=np.float32) + np.float32(centres / 2)) * step
    return np.asarray(np.floor(places.astype(float) + corners / 2).clip(0, length - 1), int)


def _built_in(at: Site, x: Stored, mode: str, grid: str) -> Stored:
    op, options = {
        "nearest": ("RESIZE_NEAREST_NEIGHBOR", schema.ResizeNearestNeighborOptionsT()),
        "linear": ("RESIZE_BILINEAR", schema.ResizeBilinearOptionsT()),
    }[mode]
    options.alignCorners, options.halfPixelCenters = GRIDS[grid]
    x, shape = as_image(at.out, x), image_shape(at.shape)
    version = 1 if grid == "asymmetric" else 3
    y = at.out.emit(op, [x, integers(shape[2:])], x, options, version, shape=shape)
    return from_image(at, y)


def grid_sample_tflite(
    at: Site,
    x: Stored,
    grid: Stored,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Stored:
    """Look up the pixels around each place, and weigh them."""
    if x.rank != 4 or mode == "cubic" or padding_mode == "reflection":
        raise NotImplementedError("edge8 samples 2-D images, nearest or linear, with no reflection")
    out, (batch, channels, height, width) = at.out, x.shape

    def neighbours(column: int, length: int) -> list[tuple[Stored, Stored]]:
        """Along one axis: each neighbour's index and its weight."""
        place = crop(out, grid, (0, 0, 0, column), (*grid.shape[:3], 1))
        place = binary(out, "MUL", place, (length - align_corners) / 2)
        place = binary(out, "ADD", place, (length - 1) / 2)
        if mode == "nearest":
            place = unary(out, "ROUND", place)
        if padding_mode == "border":
            place = clamp(out, place, 0, length - 1)
        found, below = [], unary(out, "FLOOR", place)
        for exact in [below] if mode == "nearest" else [below, binary(out, "ADD", below, 1)]:
            inside = clamp(out, exact, 0, length - 1)
            away, beyond = (
                unary(out, "ABS", binary(out, "SUB", exact, v)) for v in (place, inside)
            )
            weight = binary(out, "SUB", literal(1.0), binary(out, "MAXIMUM", away, beyond))
            found.append((out.cast(inside, np.int32), unary(out, "RELU", weight)))
        return found

    pixels = out.reshape(x.permuted((0, 2, 3, 1)), (batch * height * width, channels))
    first = integers(np.arange(batch).reshape(-1, 1, 1, 1) * height * width)
    total = None
    for (row, a), (column, b) in itertools.product(neighbours(1, height), neighbours(0, width)):
        index = binary(out, "ADD", binary(out, "MUL", row, integers(width)), column)
        index = out.reshape(binary(out, "ADD", index, first), grid.shape[:3])
        part = binary(out, "MUL", look_up(out, pixels, index, 0), binary(out, "MUL", a, b))
        total = part if total is None else binary(out, "ADD", total, part)
    assert total is not None
    return total.permuted((0, 3, 1, 2))


OPS = {
    "GridSample": Op(grid_sample, grid_sample_tflite),
    "Resize": view(
        resize, resize_tflite, bounded=stays_between, axes=same_axes, carries=image_carries
    ),
}
