"""Qualcomm's Hexagon NPU, on which a wide node runs in int16."""

from typing import TYPE_CHECKING

from edge8.exporters.targets.tables import (
    EXTREMES,
    MEANS,
    MOVES,
    NORMS,
    RESHAPES,
    each,
    npu_layers,
    piece_costs,
    widened_costs,
)
from edge8.exporters.targets.target import Extra, LayerCost, Runtime, Target

if TYPE_CHECKING:
    import onnx_ir as ir

# The ops that QNN folds into the rounding after them.
FOLDED = ("Relu", "Clip")

# Counts of ops, since the emulator has no clock: an int8 one costs 1, and an int16 one 2.
_HEXAGON = {
    "clip": 0.5,
    **{f"{op} kernel": 1.0 for op in ("LeakyRelu", "Elu", "Gelu", "HardSwish")},
    "threshold": 2.0,
    "sigmoid gate": 2.0,
    "ramp": 2.0,
    "bent gate": 5.0,
    "softened relu": 7.0,
}
# In 16 bits, QNN too fixes the encoding of a sigmoid and a tanh.
WIDE_FORMS = {name: 2 * ops for name, ops in _HEXAGON.items()}
WIDE_FORMS |= {"fixed kernel": 4.0, "cubic gate": 12.0, **piece_costs(6.0)}
FORMS = {"saturate": 0.0, "Sigmoid kernel": 1.0, "Tanh kernel": 1.0, "scaled Elu": 3.0}
FORMS |= _HEXAGON | widened_costs(WIDE_FORMS, 3.0)


def _pool_limit(node: ir.Node, bits: int) -> str | None:
    settings = node.attributes
    if len(settings["kernel_shape"].value) > 2:
        return "it pools along three axes"
    overhangs = settings.get_int("ceil_mode") and settings.get_int("count_include_pad")
    return "it rounds its size up and counts its padding" if overhangs else None


def _resize_limit(node: ir.Node, bits: int) -> str | None:
    """QNN takes the ratio of the sizes for the scale."""
    x, _, scales = (*node.inputs, None, None)[:3]
    factors = scales.const_value.numpy() if scales and scales.const_value else ()
    sizes = zip(factors, x.shape if x and x.shape else (), strict=False)
    uneven = any(isinstance(size, int) and factor * size % 1 for factor, size in sizes)
    cornered = node.attributes.get_string("coordinate_transformation_mode") == "align_corners"
    return "its scale gives no whole size; give the size" if uneven and not cornered else None


# Estimates, in which an int8 Add costs 1: the emulator has no clock.
QNN = Target(
    name="qnn",
    description="Qualcomm's Hexagon NPU, through ONNX Runtime's QNN provider",
    runtime=Runtime.QNN,
    layers=npu_layers(LayerCost(1 / 200, 0.2, 0.5, 0.3), LayerCost(1 / 10, 0.2, 0.5), 2.0),
    narrow={
        **each(0.0, RESHAPES),
        **each(1.0, f"{MOVES} {EXTREMES} {MEANS} ArgMax ArgMin Add Sub Mul Neg PRelu Where"),
        **each(4.0, "Softmax TopK"),
        "MatMul": 1 / 100,
    },
    wide={
        **each(0.0, RESHAPES),
        **each(2.0, f"{MOVES} {EXTREMES} {MEANS} Add Sub Mul Neg PRelu Where"),
        **each(6.0, f"{NORMS} ReduceL2 Softmax LogSoftmax Div"),
    },
    narrow_forms=FORMS,
    wide_forms=WIDE_FORMS,
    limits={"AveragePool": _pool_limit, "Resize": _resize_limit},
    conversion=1.0,
    extra=Extra("qnn", "onnxruntime_qnn", "Qualcomm's QNN"),
    spellings=("groups as rows", "scaled rows"),
    # Hexagon v68 holds it in half precision, and multiplies the output's zero point by its error.
    multiplier_bits=11,
    wide_bits=16,
    aim=21.0,
)
