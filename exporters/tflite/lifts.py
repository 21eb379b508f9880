"""Each TFLite operator in ONNX's ops. One that edge8 does not cover raises NotImplementedError."""

import struct
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
from ai_edge_litert import schema_py_generated as schema

from edge8.exporters.boundary import Array
from edge8.exporters.tflite.file import TYPE_NAMES
from edge8.exporters.tflite.lifting import TO_PLANAR, Lift, Operator


def _same(op: str, *constants: float, **settings: Any) -> Lift:
    def lift(at: Operator) -> ir.Value:
        at.follow()
        return at.out.add(op, *at.all(), *constants, **settings)

    return lift


def _then(first: Lift, op: str) -> Lift:
    return lambda at: at.out.add(op, first(at))


def _squared(first: Lift) -> Lift:
    return lambda at: at.out.add("Mul", y := first(at), y)


def _window(at: Operator, kernel: Sequence[int]) -> dict[str, Any]:
    options = at.options
    strides = np.array([options.strideH, options.strideW])
    dilations = [getattr(options, f"dilation{side}Factor", 1) for side in "HW"]
    reach = (np.array(kernel) - 1) * dilations + 1
    total = ((np.array(at.result[1:3]) - 1) * strides + reach - at.shape()[1:3]).clip(0)
    pads = [*(total // 2).tolist(), *(total - total // 2).tolist()]
    return {"strides": strides.tolist(), "dilations": dilations, "pads": pads}


def _bias(at: Operator, position: int = 2) -> Array:
    return at.fixed(position) if at.given(position) else np.zeros(at.result[-1])


def _convolution(perm: Sequence[int]) -> Lift:
    def lift(at: Operator) -> ir.Value:
        weight = at.fixed(1).transpose(perm)
        settings = _window(at, weight.shape[2:]) | {"group": at.shape()[3] // weight.shape[1]}
        return at.out.add("Conv", at.on_planes(), weight, _bias(at), **settings)

    return lift


def _transposed(at: Operator, position: int, strides: Sequence[int], bias: Array) -> ir.Value:
    at.planar, weight = True, at.fixed(1).transpose(3, 0, 1, 2)
    total = (np.array(at.shape(position)[1:3]) - 1) * strides + weight.shape[2:] - at.result[1:3]
    before = total.clip(0) // 2
    return at.out.add(
        "ConvTranspose", at.x(position), weight, bias, strides=[*strides],
        pads=[*before.tolist(), *(total.clip(0) - before).tolist()],
        output_padding=(-total).clip(0).tolist(),
    )  # fmt: skip


def _mediapipe_transposed(at: Operator) -> ir.Value:
    _, across, down = struct.unpack("<3i", at.options)
    return _transposed(at, 0, (down, across), _bias(at))


def _fully_connected(at: Operator) -> ir.Value:
    add, rows = at.out.add, (*at.result[:-1], at.shape(1)[1])
    x = at.x() if at.shape() == rows else add("Reshape", at.x(), rows)
    y = add("MatMul", x, add("Transpose", at.x(1)))
    return add("Add", y, at.x(2)) if at.given(2) else y


def _product(at: Operator) -> ir.Value:
    def factor(position: int, swapped: bool) -> ir.Value:
        *batch, rows, columns = range(len(at.shape(position)))
        x = at.x(position)
        return at.out.add("Transpose", x, perm=[*batch, columns, rows]) if swapped else x

    return at.out.add("MatMul", factor(0, at.options.adjX), factor(1, at.options.adjY))


def _pool(op: str) -> Lift:
    def lift(at: Operator) -> ir.Value:
        kernel = (at.options.filterHeight, at.options.filterWidth)
        if kernel == at.shape()[1:3] and at.result[1:3] == (1, 1):
            return at.out.add(f"Global{op}", at.on_planes())
        return at.out.add(op, at.on_planes(), kernel_shape=kernel, **_window(at, kernel))

    return lift


def _reduction(op: str) -> Lift:
    def lift(at: Operator) -> ir.Value:
        axes, keep = at.fixed(1).ravel(), bool(at.options and at.options.keepDims)
        if not keep and len(at.shape()) == 4 and sorted(axes % 4) == [1, 2]:
            x = at.out.read(at.inputs[0], planar=True)
            return at.out.add(op, x, [2, 3], keepdims=0)
        at.follow()
        return at.out.add(op, at.x(), np.unique(at.axes(axes)), keepdims=int(keep))

    return lift


def _resize(mode: str) -> Lift:
    def lift(at: Operator) -> ir.Value:
        corners, centres = at.options.alignCorners, at.options.halfPixelCenters
        grid = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
        return at.out.add(
            "Resize", at.on_planes(), None, None, at.by_axis(at.result), mode=mode,
            coordinate_transformation_mode=grid,
            nearest_mode="round_prefer_ceil" if corners or centres else "floor",
        )  # fmt: skip

    return lift


def _pad(at: Operator) -> ir.Value:
    at.follow()
    mirrored = isinstance(at.options, schema.MirrorPadOptionsT)
    if mirrored and at.options.mode == schema.MirrorPadMode.SYMMETRIC:
        y = at.x()
        for axis, widths in enumerate(at.fixed(1)):
            places = np.pad(np.arange(at.shape()[axis]), widths, "symmetric")
            y = at.out.add("Gather", y, places, axis=int(at.axes(axis))) if widths.any() else y
        return y
    fill = [at.fixed(2).reshape(())] if at.given(2) else []
    mode = "reflect" if mirrored else "constant"
    return at.out.add("Pad", at.x(), at.by_axis(at.fixed(1)).T.ravel(), *fill, mode=mode)


def _cut(at: Operator, runs: Sequence[range]) -> ir.Value:
    stops = [run.stop if run.stop >= 0 else -(2**62) for run in runs]
    columns = [run.start for run in runs], stops, [run.step for run in runs]
    starts, ends, steps = map(at.by_axis, columns)
    axes = np.flatnonzero(
        at.by_axis([run != range(n) for run, n in zip(runs, at.shape(), strict=True)])
    )
    return (
        at.out.add("Slice", at.x(), starts[axes], ends[axes], axes, steps[axes])
        if axes.size
        else at.x()
    )


def _slice(at: Operator) -> ir.Value:
    at.follow()
    return _cut(at, [range(i, i + n) for i, n in zip(at.fixed(1), at.result, strict=True)])


def _strided_slice(at: Operator) -> ir.Value:
    options, sizes, runs = at.options, at.shape(), list[range]()
    if not (options.newAxisMask or options.shrinkAxisMask):
        at.follow()
    bounds = [*zip(*map(at.fixed, (1, 2, 3)), strict=True)]
    for i, (start, end, step) in enumerate(bounds):
        if options.ellipsisMask >> i & 1:
            later = len(bounds) - i - 1 - (options.newAxisMask >> i).bit_count()
            runs += map(range, sizes[len(runs) : len(sizes) - later])
        elif not options.newAxisMask >> i & 1:
            whole = range(sizes[len(runs)])
            if options.shrinkAxisMask >> i & 1:
                runs.append(whole[start:][:1])
                continue
            end += start * options.offset
            start, end = (
                None if mask >> i & 1 else edge
                for mask, edge in ((options.beginMask, start), (options.endMask, end))
            )
            runs.append(whole[start:end:step])
    y = _cut(at, [*runs, *map(range, sizes[len(runs) :])])
    return y if at.planar else at.out.add("Reshape", y, np.array(at.result, np.int64))


def _split(at: Operator, data: int, axis: int) -> Sequence[ir.Value]:
    at.follow()
    sizes = [at.out.shapes[index][axis] for index in at.outputs]
    return at.out.several("Split", len(sizes), at.x(data), sizes, axis=int(at.axes(axis, data)))


def _unpack(at: Operator) -> list[ir.Value]:
    return [at.out.add("Gather", at.x(), i, axis=at.options.axis) for i in range(len(at.outputs))]


def _pack(at: Operator) -> ir.Value:
    axis = at.options.axis
    return at.out.add("Concat", *(at.out.add("Unsqueeze", x, [axis]) for x in at.all()), axis=axis)


def _concatenation(at: Operator) -> ir.Value:
    at.follow()
    return at.out.add("Concat", *at.all(), axis=int(at.axes(at.options.axis)))


def _blocks(op: str) -> Lift:
    return lambda at: at.out.add(op, at.on_planes(), blocksize=at.options.blockSize)


def _gather(at: Operator) -> ir.Value:
    if at.options and at.options.batchDims:
        raise NotImplementedError("it gathers by batch")
    return at.out.add("Gather", *at.all(), axis=at.options.axis if at.options else 0)


def _cast(at: Operator, y: ir.Value, kind: int) -> ir.Value:
    return at.out.add("Cast", y, to=ir.DataType.from_numpy(np.dtype(TYPE_NAMES[kind])).value)


def _arg(op: str) -> Lift:
    def lift(at: Operator) -> ir.Value:
        y = at.out.add(op, at.x(), axis=at.fixed(1).item(), keepdims=0)
        return _cast(at, y, at.options.outputType)

    return lift


def _top_k(at: Operator) -> list[ir.Value]:
    values, places = at.out.several("TopK", 2, at.x(), at.fixed(1).reshape(1))
    return [values, _cast(at, places, schema.TensorType.INT32)]


def _reverse(at: Operator) -> ir.Value:
    flipped = at.fixed(1) % len(at.shape())
    return _cut(
        at, [range(n)[:: -1 if axis in flipped else 1] for axis, n in enumerate(at.shape())]
    )


def _reshape(at: Operator) -> ir.Value:
    return at.out.add("Reshape", at.x(), np.array(at.result, np.int64))


def _softmax(at: Operator) -> ir.Value:
    at.follow()
    x = at.x() if at.options.beta == 1 else at.out.add("Mul", at.x(), at.options.beta)
    return at.out.add("Softmax", x, axis=int(at.axes(-1)))


def _unit_length(at: Operator) -> ir.Value:
    add = at.out.add
    return add("Div", at.x(), add("Max", add("ReduceL2", at.x(), [-1]), 1e-6))


# ONNX's name, for operators that differ in nothing else.
ALIKE = {
    "ABS": "Abs", "ADD": "Add", "CEIL": "Ceil", "COS": "Cos", "DIV": "Div", "ELU": "Elu",
    "EQUAL": "Equal", "EXP": "Exp", "FLOOR": "Floor", "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual", "HARD_SWISH": "HardSwish", "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual", "LOG": "Log", "LOGICAL_AND": "And", "LOGICAL_NOT": "Not",
    "LOGICAL_OR": "Or", "LOGISTIC": "Sigmoid", "MAXIMUM": "Max", "MINIMUM": "Min", "MUL": "Mul",
    "NEG": "Neg", "POW": "Pow", "PRELU": "PRelu", "RELU": "Relu", "ROUND": "Round",
    "SELECT_V2": "Where", "SIGN": "Sign", "SIN": "Sin", "SQRT": "Sqrt", "SUB": "Sub",
    "TANH": "Tanh", "DEQUANTIZE": "Identity",
}  # fmt: skip
# The clamps, which are also the activations that an operator may have fused into it.
CLAMPS = {
    "RELU": (0.0, np.inf),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
    "RELU_0_TO_1": (0.0, 1.0),
}
LIFTS: dict[str, Lift] = {
    **{name: _same("Clip", *bounds) for name, bounds in CLAMPS.items()},
    **{name: _same(op) for name, op in ALIKE.items()},
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), _reshape),
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD"), _pad),
    "ADD_N": lambda at: reduce(lambda a, b: at.out.add("Add", a, b), at.all()),
    "ARG_MAX": _arg("ArgMax"),
    "ARG_MIN": _arg("ArgMin"),
    "AVERAGE_POOL_2D": _pool("AveragePool"),
    "BATCH_MATMUL": _product,
    "BROADCAST_TO": lambda at: at.out.add("Expand", at.x(), at.result),
    "CAST": lambda at: _cast(at, at.x(), at.kind),
    "CONCATENATION": _concatenation,
    "CONV_2D": _convolution(TO_PLANAR),
    "CUMSUM": lambda at: at.out.add(
        "CumSum", *at.all(), exclusive=int(at.options.exclusive), reverse=int(at.options.reverse)
    ),
    "Convolution2DTransposeBias": _mediapipe_transposed,
    "DEPTHWISE_CONV_2D": _convolution((3, 0, 1, 2)),
    "DEPTH_TO_SPACE": _blocks("DepthToSpace"),
    "EMBEDDING_LOOKUP": lambda at: at.out.add("Gather", at.x(1), at.x(0)),
    "FULLY_CONNECTED": _fully_connected,
    "GATHER": _gather,
    "GATHER_ND": lambda at: at.out.add(
        "GatherND", at.x(), _cast(at, at.x(1), schema.TensorType.INT64)
    ),
    "GELU": lambda at: _same(
        "Gelu", approximate="tanh" if at.options and at.options.approximate else "none"
    )(at),
    "L2_NORMALIZATION": _unit_length,
    "LEAKY_RELU": lambda at: _same("LeakyRelu", alpha=float(at.options.alpha))(at),
    "LOG_SOFTMAX": lambda at: at.out.add("LogSoftmax", at.x(), axis=-1),
    "MAX_POOL_2D": _pool("MaxPool"),
    "MEAN": _reduction("ReduceMean"),
    "NOT_EQUAL": _then(_same("Equal"), "Not"),
    "PACK": _pack,
    "REDUCE_MAX": _reduction("ReduceMax"),
    "REDUCE_MIN": _reduction("ReduceMin"),
    "REDUCE_PROD": _reduction("ReduceProd"),
    "RESIZE_BILINEAR": _resize("linear"),
    "RESIZE_NEAREST_NEIGHBOR": _resize("nearest"),
    "REVERSE_V2": _reverse,
    "RSQRT": _then(_same("Sqrt"), "Reciprocal"),
    "SLICE": _slice,
    "SOFTMAX": _softmax,
    "SPACE_TO_DEPTH": _blocks("SpaceToDepth"),
    "SPLIT": lambda at: _split(at, 1, at.fixed(0).item()),
    "SPLIT_V": lambda at: _split(at, 0, at.fixed(2).item()),
    "SQUARE": _squared(_same("Identity")),
    "SQUARED_DIFFERENCE": _squared(_same("Sub")),
    "STRIDED_SLICE": _strided_slice,
    "SUM": _reduction("ReduceSum"),
    "TILE": lambda at: at.out.add("Tile", at.x(), at.fixed(1)),
    "TOPK_V2": _top_k,
    "TRANSPOSE": lambda at: at.out.add("Transpose", at.x(), perm=at.axes(at.fixed(1)).tolist()),
    "TRANSPOSE_CONV": lambda at: _transposed(
        at, 2, (at.options.strideH, at.options.strideW), _bias(at, 3)
    ),
    "UNPACK": _unpack,
}
