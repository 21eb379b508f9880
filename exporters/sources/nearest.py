"""Keeps torch's choice of rows in a nearest resize.

Torch multiplies by a float32 ratio and ONNX Runtime divides by its inverse. Where a place falls
exactly on a row, as in 14 rows to 16, they can round to different ones.
"""

import numpy as np
import onnx_ir as ir
import torch
from torch.nn import functional as F

from edge8.exporters.graph.nodes import attributes, bypass, insert, op_of, operand
from edge8.exporters.ops.taps import nearest_rows


def pin_nearest_rows(graph: ir.Graph) -> None:
    """Resize(nearest)  =>  a Gather on each axis, if the two would differ."""
    for node in graph:
        if op_of(node) != "Resize" or (settings := attributes(node)).get("mode") != "nearest":
            continue
        x, y, grid = operand(node), node.outputs[0], settings["coordinate_transformation_mode"]
        sizes = list(zip(x.shape or (), y.shape or (), strict=False))[2:]
        known = [(old, new) for old, new in sizes if isinstance(old, int) and isinstance(new, int)]
        given = ir.convenience.get_const_tensor(operand(node, 2)) if len(node.inputs) < 4 else None
        if known != sizes or (len(node.inputs) < 4 and given is None):
            continue
        scales = [None] * len(known) if given is None else given.numpy()[2:].tolist()
        axes = [(old, new, scale) for (old, new), scale in zip(known, scales, strict=True)]
        rows = [_torch(*axis, exact=grid != "asymmetric") for axis in axes]
        theirs = (
            nearest_rows(old, new, scale or new / old, grid, settings["nearest_mode"])
            for old, new, scale in axes
        )
        if all(map(np.array_equal, rows, theirs, strict=True)):
            continue
        for axis, picked in enumerate(rows, 2):
            x = insert(node, "Gather", [x, picked], y, f"{y.name}#{axis}", axis=axis)
            x.shape = None
        x.shape = y.shape
        bypass(node, x)


def _torch(old: int, new: int, scale: float | None, exact: bool) -> np.ndarray:
    x = torch.arange(old, dtype=torch.float32)[None, None]
    # The file's float32 scale can give one row fewer than the user's did.
    by_scale = scale is not None and int(old * scale) == new
    size, factor = (None, scale) if by_scale else (new, None)
    return np.asarray(F.interpolate(x, size, factor, "nearest" + "-exact" * exact)[0, 0], int)
