"""Elementwise operators, with broadcasting."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.tflite.builder import FLOAT32, Builder, Stored, integers, literal, plain

BOOL = np.dtype(bool)
FUSED_CLAMPS = {(0.0, math.inf): "RELU", (0.0, 6.0): "RELU6"}
OPTIONS = {
    "ADD": partial(schema.AddOptionsT, potScaleInt16=False),
    "SUB": partial(schema.SubOptionsT, potScaleInt16=False),
    "MUL": schema.MulOptionsT,
    "DIV": schema.DivOptionsT,
}


def align(out: Builder, operands: Sequence[Stored]) -> tuple[list[Stored], Stored]:
    """Store broadcasting operands in the order of the largest. Also give the result's form."""
    if any(-1 in x.shape for x in operands):  # the kernel broadcasts as it runs
        columns = zip_longest(*(x.shape[::-1] for x in operands), fillvalue=1)
        shape = tuple(-1 if -1 in sizes else max(sizes) for sizes in columns)[::-1]
        like = replace(operands[0], shape=shape, order=plain(len(shape)))
        return [out.arrange(x, plain(x.rank)) for x in operands], like
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    padded = [
        out.reshape(x, (1,) * (len(shape) - x.rank) + x.shape) if x.rank < len(shape) else x
        for x in operands
    ]
    leader = max(padded, key=lambda x: (x.data is None, math.prod(x.shape)))
    return [out.arrange(x, leader.order) for x in padded], replace(leader, shape=shape)


def binary(
    out: Builder, op: str, a: Stored, b: Stored | float, encoding: Encoding | None = None
) -> Stored:
    if not isinstance(b, Stored):
        b = replace(literal(float(b)), encoding=_number_encoding(b, op, a.encoding))
    operands, like = align(out, [a, b])
    options = OPTIONS[op]() if op in OPTIONS else None
    return out.emit(op, operands, like, options, encoding=encoding)


def _number_encoding(number: float, op: str, beside: Encoding | None) -> Encoding | None:
    if beside is None or op in ("MAXIMUM", "MINIMUM"):
        return beside
    return Encoding.of_constant(number, beside.bits)


def unary(out: Builder, op: str, x: Stored, options: Any = None) -> Stored:
    return out.emit(op, [x], x, options)


def predicate(out: Builder, op: str, *operands: Stored) -> Stored:
    return out.emit(op, *align(out, operands), dtype=BOOL, encoding=None)


def magnitude(out: Builder, x: Stored) -> Stored:
    if x.dtype.kind == "i":  # ABS takes no int64
        return binary(out, "MAXIMUM", x, unary(out, "NEG", x))
    return unary(out, "ABS", x) if x.dtype.kind == "f" else x


def clamp(out: Builder, x: Stored, low: float, high: float) -> Stored:
    if x.data is not None:
        return replace(x, data=np.asarray(x.data.clip(low, high), x.dtype))
    if (op := FUSED_CLAMPS.get((low, high))) and x.dtype == FLOAT32:
        return unary(out, op, x)
    for op, bound in (("MAXIMUM", low), ("MINIMUM", high)):
        if math.isfinite(bound):
            x = binary(
                out, op, x, replace(literal(bound, x.dtype), encoding=x.encoding), x.encoding
            )
    return x


def reduce_axes(
    out: Builder, op: str, x: Stored, axes: Sequence[int], encoding: Encoding | None = None
) -> Stored:
    """The reduced axes stay, with size 1, so that the order of axes does too."""
    if not (axes := [axis % x.rank for axis in axes]):
        return x
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    inputs = [x, integers(sorted(map(x.position, axes)))]
    return out.emit(op, inputs, x, schema.ReducerOptionsT(True), shape=shape, encoding=encoding)
