"""What CMSIS-NN's kernels refuse or get wrong, though TFLite Micro's reference kernels do not.

From the sources of Micro 90b983c and CMSIS-NN 4ab83cc. Images are channel-last.
"""

import math
from typing import TYPE_CHECKING

from edge8.exporters.targets.target import KernelLimit

if TYPE_CHECKING:
    from edge8.exporters.tflite.calls import FileOp

MOST_AXES = 4
# Positions in an image are held in 16 bits.
LONGEST_SIDE = 2**15 - 1
# Helium gathers eight rows at once, at offsets of 16 bits.
LONGEST_TRANSPOSED_ROW = 2**16 // 7


def _is_odd_matrix(call: FileOp) -> bool:
    scales, rank = call.inputs[1].scales, call.outputs[0].rank
    if not 2 <= rank <= MOST_AXES:
        return True
    return scales > 1 if call.type == "int16" else scales == 1 and rank > 2


def _has_wide_groups(call: FileOp) -> bool:
    return call.type == "int16" and call.inputs[0].shape[3] != call.inputs[1].shape[3]


def _has_ragged_row(call: FileOp) -> bool:
    (_, height, width, _), (_, rows, taps, _) = call.inputs[0].shape, call.inputs[1].shape
    stride, dilation = call.options.strideW, call.options.dilationWFactor
    reach = (call.outputs[0].shape[2] - 1) * stride + taps
    one_row = height == rows == dilation == 1 and taps > 1
    return call.type == "int8" and one_row and stride > 1 and reach != width


def _may_overflow(call: FileOp) -> bool:
    weights = call.inputs[1]
    if (
        call.type != "int16"
        or weights.data is None
        or not math.prod(call.outputs[0].shape[1:3]) % 2
    ):
        return False
    sums = abs(weights.data.view("i1").astype("i4")).reshape(weights.shape[0], -1).sum(1)
    return bool(sums.max() >= 2**16)


def _is_too_long(call: FileOp) -> bool:
    lengths, taps = call.inputs[0].shape[1:3], call.inputs[1].shape[1:3]
    pointwise = call.op == "CONV_2D" and taps == (1, 1)
    return max(lengths) > LONGEST_SIDE and not pointwise


def _has_short_kernel(call: FileOp) -> bool:
    _, rows, columns, _ = call.inputs[1].shape
    return call.type == "int8" and (rows < call.options.strideH or columns < call.options.strideW)


def _has_many_axes(call: FileOp) -> bool:
    return call.type == "int8" and call.outputs[0].rank > MOST_AXES


def _has_long_rows(call: FileOp) -> bool:
    x, order = call.inputs
    axes = () if order.data is None else tuple(order.data.view("i4"))
    if call.type != "int8" or axes not in ((1, 0), (0, 1, 3, 2)):
        return False
    return x.shape[-1] > LONGEST_TRANSPOSED_ROW or x.shape[-2] >= 2**16


def _broadcasts(call: FileOp) -> bool:
    partly = any(x.size not in (1, call.outputs[0].size) for x in call.inputs)
    return _has_many_axes(call) or (call.type == "int8" and partly)


def _has_unlike_batches(call: FileOp) -> bool:
    left, right = call.inputs
    return left.rank > MOST_AXES or left.shape[:-2] != right.shape[:-2]


_LONG = KernelLimit("in halves", f"it is over {LONGEST_SIDE} positions long", _is_too_long)
_PADDING = KernelLimit("axis by axis", "it pads over four axes", _has_many_axes)
_EXTREMES = KernelLimit("flat", "it broadcasts, or has over four axes", _broadcasts)
LIMITS = {
    "FULLY_CONNECTED": (
        KernelLimit("as a convolution", "it takes no such scales or rank", _is_odd_matrix),
    ),
    "CONV_2D": (
        KernelLimit("group by group", "it has groups in 16 bits", _has_wide_groups),
        _LONG,
        KernelLimit("fitted", "on Helium, its one row must end with a window", _has_ragged_row),
        KernelLimit("in pairs", "its last pixel is summed in 32 bits", _may_overflow),
    ),
    "DEPTHWISE_CONV_2D": (_LONG,),
    "TRANSPOSE_CONV": (
        KernelLimit("longer kernel", "its kernel is shorter than its stride", _has_short_kernel),
    ),
    "TRANSPOSE": (
        KernelLimit("one axis first", "it moves over four axes", _has_many_axes),
        KernelLimit("as a stack", "its rows are too long", _has_long_rows),
    ),
    "RESIZE_BILINEAR": (
        KernelLimit("as products", "it has no kernel for 16 bits", lambda x: x.type == "int16"),
    ),
    "BATCH_MATMUL": (
        KernelLimit("equal batches", "it broadcasts, or has over four axes", _has_unlike_batches),
    ),
    **dict.fromkeys(("PAD", "PADV2"), (_PADDING,)),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), (_EXTREMES,)),
}
