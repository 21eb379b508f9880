"""What each kernel takes from TFLite Micro's arena on a Cortex-M, in bytes.

From the sources of Micro 90b983c and CMSIS-NN 4ab83cc, and their allocations under emulation.
"""

from typing import TYPE_CHECKING

from edge8.exporters.targets.tables import each
from edge8.exporters.targets.target import Cortex

if TYPE_CHECKING:
    from edge8.exporters.tflite.calls import FileOp

# An op's options and its kernel's own record. One that is not listed takes the most of any.
RECORDS = {
    **each(0, "BROADCAST_TO MAXIMUM MINIMUM SLICE TRANSPOSE GATHER_ND"),
    **each(4, "ARG_MAX ARG_MIN CAST RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR"),
    **each(16, "LOGISTIC TANH RELU6"),
    **each(32, "ABS RSQRT QUANTIZE RELU PRELU LOG_SOFTMAX"),
    **each(36, "RESHAPE LEAKY_RELU MIRROR_PAD"),
    **each(52, "MUL MEAN SUM REDUCE_MAX REDUCE_MIN LESS GREATER EQUAL NOT_EQUAL"),
    **each(68, "ADD SUB SOFTMAX PAD PADV2"),
    **each(88, "FULLY_CONNECTED AVERAGE_POOL_2D MAX_POOL_2D"),
    **each(96, "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV"),
    "GATHER": 8, "CONCATENATION": 40, "BATCH_MATMUL": 84, "STRIDED_SLICE": 120, "ELU": 256,
}  # fmt: skip
LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED")
SOFTMAX_TABLE, HELIUM_CHANNELS = 1026, 124


def round_up(size: int, step: int = 16) -> int:
    return -(-size // step) * step


def kept_bytes(call: FileOp, core: Cortex) -> int:
    """What the op holds for as long as the interpreter lives."""
    y, sizes = call.outputs[0], []
    if call.op in LAYERS and y.scales:
        by_channel = call.op != "FULLY_CONNECTED" or call.inputs[1].scales > 1
        sizes = [4 * y.shape[-1]] * (2 * by_channel + (core.helium and _is_vector_product(call)))
    elif call.op == "SOFTMAX" and y.type == "int16":
        sizes = [SOFTMAX_TABLE] * 2
    elif call.op in ("GATHER", "GATHER_ND", "BATCH_MATMUL"):
        sizes = [4 * (y.rank + 1)]  # a copy of the result's shape
    if call.op == "BATCH_MATMUL":
        turned = zip(call.inputs, (call.options.adjX, not call.options.adjY), strict=True)
        sizes += [n for x, copied in turned if copied for n in (12, 4 * (x.rank + 1), x.bytes)]
    return int(RECORDS.get(call.op, max(RECORDS.values()))) + sum(map(round_up, sizes))


def scratch_bytes(call: FileOp, core: Cortex) -> list[int]:
    """The buffers that it needs while it runs."""
    x, y = call.inputs[0], call.outputs[0]
    match call.op:
        case "CONV_2D":
            return [size] if (size := _convolution(call, core)) else []
        case "DEPTHWISE_CONV_2D":
            return [size] if (size := _depthwise(call, core)) else []
        case "TRANSPOSE_CONV":
            return _transposed(call, core)
        case "FULLY_CONNECTED" if y.type == "int8" and not _is_vector_product(call):
            return [4 * x.shape[-1]] * (core.armclang and not core.helium)
        case "BATCH_MATMUL" if core.helium and y.type == "int8":
            return [4 * y.shape[-1]]
        case "AVERAGE_POOL_2D" if not core.helium:
            return [4 * y.shape[-1]]
        case "MEAN" | "SUM":
            return [4 * y.size, 4 * x.rank, 4 * call.inputs[1].size]
        case "REDUCE_MAX" | "REDUCE_MIN" | "MIRROR_PAD":
            return [4 * x.rank] * 2
    return []


def _is_vector_product(call: FileOp) -> bool:
    """Otherwise a FULLY_CONNECTED runs as a convolution."""
    as_convolution = call.outputs[0].rank > 2 and call.inputs[1].shape[-1] % 4 == 0
    return call.op == "FULLY_CONNECTED" and call.type == "int8" and not as_convolution


def _patches(depth: int, kind: str, core: Cortex) -> int:
    """Helium gathers four patches at a time, and the DSP kernels two, widened to 16 bits."""
    if kind == "int16":
        return 8 * round_up(depth, 8) if core.helium else 4 * depth
    return 4 * round_up(depth, 16 if core.helium else 4)


def _convolution(call: FileOp, core: Cortex) -> int:
    (_, height, width, channels), (_, rows, taps, depth) = (x.shape for x in call.inputs[:2])
    options, columns = call.options, call.outputs[0].shape[2]
    if call.type == "int8" and depth == channels and options.dilationWFactor == 1:
        if rows == taps == options.dilationHFactor == 1:
            unit_strides = options.strideH == options.strideW == 1
            return 4 * channels * (unit_strides and core.armclang and not core.helium)
        if core.helium and height == rows == 1 and options.strideW * channels % 4 == 0:
            padding = max((columns - 1) * options.strideW + taps - width, 0)
            if padding <= columns:
                return (taps + padding // 2) * channels
    return _patches(rows * taps * channels, call.type, core)


def _depthwise(call: FileOp, core: Cortex) -> int:
    (batch, *_, channels), (_, rows, taps, width) = (x.shape for x in call.inputs[:2])
    dilation = max(call.options.dilationHFactor, call.options.dilationWFactor)
    if call.type != "int8" or channels != width or max(batch, dilation) > 1:
        return 0
    if core.helium:
        return 4 * HELIUM_CHANNELS * rows * taps
    return 0 if rows == taps == 3 else 2 * channels * rows * taps


def _transposed(call: FileOp, core: Cortex) -> list[int]:
    _, weights, x, *_ = call.inputs
    (width, rows, taps, channels), options = weights.shape, call.options
    if call.type == "int16":
        return [8 * call.outputs[0].size]
    if max(options.strideH, options.strideW) <= 2 and channels > 16:  # it runs as a convolution
        return [_patches(rows * taps * channels, call.type, core), weights.size]
    line = (x.shape[2] - 1) * options.strideW + max(taps, options.strideH)
    return [4 * line * width * max(rows, options.strideH), 0]
