"""The ops that only forms use. Those on rows take a tensor as `tflite.rows.as_rows` gives it.

Convert(x)               round to the step's encoding
Relabel(x, factor)       keep the codes, which then mean `factor` times as much
Lookup(x, values, …)     index a table with the codes of x, whose scale and zero point are given
RowSum(x, factor), RowMax(x), Rsqrt(x), Standardize(x, epsilon)
Affine(x, gain, bias)    by channel, as one depthwise layer
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor
from torch.nn import functional as F

from edge8.exporters.ops.entry import Op
from edge8.exporters.tflite.builder import Stored, integers, literal
from edge8.exporters.tflite.elementwise import binary
from edge8.exporters.tflite.rows import by_channel, row_max, row_sum
from edge8.exporters.tflite.site import Site, fixed

# A lookup's indices take 8 bytes an element, so a large tensor goes through in parts.
LOOKUP_PART, MOST_PARTS = 2048, 8


def lookup(x: Tensor, values: Sequence[float], scale: float, zero_point: int) -> Tensor:
    return x.new_tensor(values)[(x / scale).round().long() + zero_point + 128]


def lookup_tflite(at: Site, x: Stored, values: Sequence[float], **_: float) -> Stored:
    out, table = at.out, replace(literal(values), encoding=at.writes)

    def gather(codes: Stored) -> Stored:
        signed = out.emit("CAST", [codes], codes, dtype=np.dtype(np.int32), encoding=None)
        indices, options = binary(out, "ADD", signed, integers(128)), schema.GatherOptionsT()
        return out.emit(
            "GATHER", [table, indices], indices, options, dtype=x.dtype, encoding=table.encoding
        )

    size = math.prod(x.shape)
    if (count := min(size // LOOKUP_PART, MOST_PARTS)) < 2:
        return gather(x)
    flat, parts = out.restate(x, (size,), (0,)), []
    for start, end in pairwise(size * i // count for i in range(count + 1)):
        inputs = [flat, integers([start]), integers([end - start])]
        parts.append(gather(out.emit("SLICE", inputs, flat, shape=(end - start,))))
    options = schema.ConcatenationOptionsT()
    joined = out.emit("CONCATENATION", parts, flat, options, encoding=table.encoding)
    return out.restate(joined, x.shape, x.order)


def affine_tflite(at: Site, x: Stored, gain: Stored, bias: Stored) -> Stored:
    assert at.writes
    return by_channel(at.out, x, fixed(gain, "gain"), fixed(bias, "bias"), at.writes)


OPS = {
    "Affine": Op(lambda x, gain, bias: x * gain + bias, affine_tflite),
    "Convert": Op(lambda x: x, lambda at, x: at.out.convert(x, at.writes)),
    "Lookup": Op(lookup, lookup_tflite),
    "Relabel": Op(lambda x, factor: x * factor),
    "RowMax": Op(lambda x: x.amax(-1, True), lambda at, x: row_max(at.out, x)),
    "RowSum": Op(
        lambda x, factor: factor * x.sum(-1, True),
        lambda at, x, factor: row_sum(at.out, x, factor, at.writes),
    ),
    "Rsqrt": Op(torch.rsqrt, lambda at, x: at.out.emit("RSQRT", [x], x, encoding=at.writes)),
    "Standardize": Op(lambda x, epsilon: F.layer_norm(x, x.shape[-1:], eps=epsilon)),
}
