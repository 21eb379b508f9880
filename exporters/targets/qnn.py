"""Qualcomm's Hexagon NPU, on which a wide node runs in int16."""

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

# Estimates, in which an int8 Add costs 1: the emulator has no clock.
QNN = Target(
    name="qnn",
    description="Qualcomm's Hexagon NPU, through ONNX Runtime's QNN provider",
    runtime=Runtime.QNN,
    layers=npu_layers(LayerCost(1 / 200, 0.2, 0.5, 0.3), LayerCost(1 / 10, 0.2, 0.5), 2.0),
    narrow={
        **each(0.0, RESHAPES),
        **each(1.0, f"{MOVES} {EXTREMES} {MEANS} ArgMax ArgMin Add Sub Mul Neg PRelu Where"),
        "Softmax": 4.0,
        "MatMul": 1 / 100,
    },
    wide={
        **each(0.0, RESHAPES),
        **each(2.0, f"{MOVES} {EXTREMES} {MEANS} Add Sub Mul Neg PRelu Where"),
        **each(6.0, f"{NORMS} ReduceL2 Softmax LogSoftmax Div"),
    },
    narrow_forms=FORMS,
    wide_forms=WIDE_FORMS,
    conversion=1.0,
    extra=Extra("qnn", "onnxruntime_qnn", "Qualcomm's QNN"),
    spellings=("groups as rows", "scaled rows"),
    # Hexagon v68 holds it in half precision, and multiplies the output's zero point by its error.
    multiplier_bits=11,
    wide_bits=16,
)
