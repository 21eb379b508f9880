"""Linear maps along one axis that TFLite has no operator for, as products with a fixed matrix."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edge8.exporters.boundary import Array
from edge8.exporters.ops.taps import Taps
from edge8.exporters.tflite.builder import FLOAT32, Builder, Stored, layer_operands, literal

LARGEST_MATRIX = 1 << 24


def check_size(rows: int, columns: int) -> None:
    if rows * columns > LARGEST_MATRIX:
        raise NotImplementedError(f"it would need a matrix of {rows} by {columns}")


def mix(out: Builder, x: Stored, matrix: Array, axis: int) -> Stored:
    """`matrix @ x` along an axis. Codes keep their encoding, so rows should sum to about 1."""
    if x.dtype != FLOAT32:
        raise NotImplementedError("it averages integers")
    operands = [
        literal(matrix, FLOAT32),
        literal(np.zeros(len(matrix), FLOAT32)),
    ]
    if x.encoding:
        peaks = np.abs(matrix).max(1, keepdims=True)
        codes = np.rint(127 * matrix / np.where(peaks, peaks, 1)).astype(np.int8)
        totals = codes.sum(1)  # scaled to keep each row's sum, so that a flat input stays flat
        scales = np.divide(matrix.sum(1), totals, out=np.ones(len(totals)), where=totals != 0)
        operands = layer_operands(x, codes, scales, 0, np.zeros(len(matrix)))
    x, shape = out.last(x, axis), list(x.shape)
    shape[axis] = len(matrix)
    options = schema.FullyConnectedOptionsT(keepNumDims=True)
    return out.emit("FULLY_CONNECTED", [x, *operands], x, options, 5, shape=tuple(shape))


def mix_taps(out: Builder, x: Stored, taps: Taps, axis: int) -> Stored:
    check_size(len(taps.indices), x.shape[axis])
    matrix = np.zeros((len(taps.indices), x.shape[axis]))
    np.add.at(matrix, (np.arange(len(matrix))[:, None], taps.indices), taps.weights)
    return mix(out, x, matrix, axis)
