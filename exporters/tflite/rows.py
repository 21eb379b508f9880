"""Int16 arithmetic along the last axis, in operators that TFLite Micro and every Ethos-U have.

All of it works on "rows": a tensor of four axes, stored as it is, whose last axis is the row.
"""

import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edge8.exporters.boundary import Array
from edge8.exporters.plan.encoding import SMALLEST_SCALE, Encoding
from edge8.exporters.tflite.builder import Builder, Stored, layer_operands, plain
from edge8.exporters.tflite.elementwise import binary
from edge8.exporters.tflite.pieces import crop


def encoding_of(x: Stored) -> Encoding:
    assert x.encoding
    return x.encoding


def as_rows(out: Builder, x: Stored) -> Stored:
    """The tensor as it is stored. An image keeps its shape, so that Vela can work in stripes."""
    *leading, width = x.stored_shape
    sizes = [size for size in leading if size > 1] or [1]
    return out.restate(x, (1, math.prod(sizes[:-1]), sizes[-1], width), plain(4))


def row_sum(out: Builder, x: Stored, factor: float, encoding: Encoding | None) -> Stored:
    """`factor` times each row's sum. A convolution takes an eighth of the cycles of MEAN."""
    ones = np.full((1, 1, 1, x.shape[-1]), np.sign(factor), np.int8)
    inputs = [x, *layer_operands(x, ones, np.abs([factor]), 0, np.zeros(1))]
    options = schema.Conv2DOptionsT(schema.Padding.VALID, 1, 1)
    return out.emit("CONV_2D", inputs, x, options, shape=(*x.shape[:-1], 1), encoding=encoding)


def by_channel(
    out: Builder, x: Stored, gain: Array, bias: Array, encoding: Encoding, height: int = 1
) -> Stored:
    """`x · gain + bias` as one depthwise layer, which can also sum `height` lines of the image."""
    least = np.abs(bias) / (encoding_of(x).scale * 2**30) + SMALLEST_SCALE
    scales = np.maximum(np.abs(gain) / 127, least)
    codes = np.tile(np.rint(gain / scales).astype(np.int8), (1, height, 1, 1))
    inputs = [x, *layer_operands(x, codes, scales, 3, bias)]
    options = schema.DepthwiseConv2DOptionsT(schema.Padding.VALID, 1, 1, depthMultiplier=1)
    shape = (x.shape[0], x.shape[1] - height + 1, *x.shape[2:])
    return out.emit("DEPTHWISE_CONV_2D", inputs, x, options, shape=shape, encoding=encoding)


def row_max(out: Builder, x: Stored) -> Stored:
    """Fold each row in halves. Micro has no int16 REDUCE_MAX, and Vela's is slow."""
    while (width := x.shape[-1]) > 1:
        half = (*x.shape[:-1], math.ceil(width / 2))
        first, second = (crop(out, x, (0, 0, 0, start), half) for start in (0, width // 2))
        x = binary(out, "MAXIMUM", first, second, x.encoding)
    return x
