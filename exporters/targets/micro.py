"""TFLite Micro on a Cortex-M, where a wide node runs in int16."""

from typing import TYPE_CHECKING

from edge8.exporters.plan.formats import INT8, INT16
from edge8.exporters.targets.cmsis_limits import LIMITS
from edge8.exporters.targets.tables import (
    COPIES,
    DENSE,
    NORMS,
    RESHAPES,
    TFLITE_SPELLINGS,
    each,
    piece_costs,
    softmax_limit,
)
from edge8.exporters.targets.target import Cortex, Extra, LayerCost, Runtime, Target

if TYPE_CHECKING:
    import onnx_ir as ir

# MicroMutableOpResolver has a method AddNAME for each of these.
MICRO_OPS = """
    Abs Add AddN ArgMax ArgMin AssignVariable AveragePool2D BatchMatMul BatchToSpaceNd BroadcastArgs
    BroadcastTo CallOnce Cast Ceil CircularBuffer Concatenation Conv2D Cos CumSum DepthToSpace
    DepthwiseConv2D Dequantize DetectionPostprocess Div DynamicUpdateSlice Elu EmbeddingLookup Equal
    EthosU Exp ExpandDims Fill Floor FloorDiv FloorMod FullyConnected Gather GatherNd Greater
    GreaterEqual HardSwish If L2Normalization L2Pool2D LeakyRelu Less LessEqual Log LogSoftmax
    LogicalAnd LogicalNot LogicalOr Logistic MaxPool2D Maximum Mean Minimum MirrorPad Mul Neg
    NotEqual Pack Pad PadV2 Prelu Quantize ReadVariable ReduceAll ReduceMax ReduceMin Relu Relu6
    Reshape ResizeBilinear ResizeNearestNeighbor ReverseV2 Round Rsqrt SelectV2 Shape Sin Slice
    Softmax SpaceToBatchNd SpaceToDepth Split SplitV Sqrt Square SquaredDifference Squeeze
    StridedSlice Sub Sum Svdf Tanh Transpose TransposeConv UnidirectionalSequenceLSTM Unpack
    VarHandle While ZerosLike
"""

# Its int8 sigmoid and hardswish take hundreds of instructions, so a lookup serves for nearly all.
FORMS = {"saturate": 0.0, "unit Elu kernel": 4.0, "clip": 31.0, "lookup": 33.0}
WIDE_FORMS = {
    "clip": 32.0,
    "LeakyRelu kernel": 39.0,
    "fixed kernel": 51.0,
    "sigmoid gate": 55.0,
    "threshold": 108.0,
    "ramp": 144.0,
    "bent gate": 199.0,
    "cubic gate": 239.0,
    "softened relu": 303.0,
    **piece_costs(177.0),
}


def _gather_limit(node: ir.Node, bits: int) -> str | None:
    x, indices = (value and value.const_value is None for value in node.inputs)
    return "it looks up 16-bit values" if bits == 16 and x and indices else None


_MOVES = f"{COPIES} Pad MaxPool Max Min Where Cast SpaceToDepth GatherND"
MICRO = Target(
    name="tflite-micro",
    description="TensorFlow Lite Micro on a microcontroller; integers only, with a C array",
    runtime=Runtime.MICRO,
    layers={
        **{kind: {INT8: LayerCost(1.2, 1, 15), INT16: LayerCost(2.5, 2, 30)} for kind in DENSE},
        "depthwise": {INT8: LayerCost(3, 1, 15), INT16: LayerCost(6, 2, 30)},
        "embedding": {INT8: LayerCost(0, write=30), INT16: LayerCost(0, write=50)},
    },
    narrow={
        **each(0.0, RESHAPES),
        **each(5.0, f"{_MOVES} ReduceMax ReduceMin ArgMax ArgMin GlobalMaxPool"),
        **each(10.0, "GlobalAveragePool AveragePool ReduceMean ReduceSum"),
        **each(25.0, "Add Sub Mul Neg PRelu"),
        **each(150.0, "Softmax LogSoftmax TopK"),
        "MatMul": 1.5,
    },
    wide={
        **each(0.0, RESHAPES),
        **each(7.0, _MOVES),
        **each(12.0, "GlobalAveragePool AveragePool ReduceMean ReduceSum"),
        **each(30.0, "Add Sub Mul Neg"),
        **each(90.0, "PRelu Div Softmax"),
        **each(250.0, f"{NORMS} ReduceL2 LogSoftmax"),
        "MatMul": 3.0,
    },
    narrow_forms=FORMS,
    wide_forms=WIDE_FORMS,
    limits=dict.fromkeys(("Gather", "GatherND"), _gather_limit) | {"Softmax": softmax_limit},
    kernel_limits=LIMITS,
    cores={f"Cortex-M{number}": Cortex(helium=number > 50) for number in (4, 7, 33, 55, 85)},
    node_time=1000.0,
    conversion=20.0,
    wide_bits=16,
    integer_boundary=True,
    aim=21.0,
    extra=Extra("micro", "tflite_micro", "TFLite Micro"),
    spellings=TFLITE_SPELLINGS,
)
