"""Arm's Ethos-U NPUs, on which a wide node runs in int16."""

from dataclasses import replace

from edge8.exporters.targets.tables import (
    EXTREMES,
    MEANS,
    MOVES,
    NORMS,
    RESHAPES,
    TFLITE_SPELLINGS,
    each,
    npu_layers,
    piece_costs,
    softmax_limit,
    widened_costs,
)
from edge8.exporters.targets.target import Ethos, Extra, LayerCost, Runtime, Target

SHARED_MODES = ("Shared_Sram", "Sram_Only")
DEDICATED_MODES = ("Dedicated_Sram", *(f"Dedicated_Sram_{size}KB" for size in (256, 384, 512)))
# Vela takes a plain Dedicated_Sram to be unlimited. This is what boards give the NPU.
BOARD_CACHE = "Dedicated_Sram_384KB"
SPELLINGS = (
    "softmax by parts", "patches as rows", "mean by columns", "mean by convolution",
    *TFLITE_SPELLINGS,
)  # fmt: skip

# The cycles that Vela's estimate grows by, between two convolutions. A kernel is a table, which
# is merged into the op before it.
_TABLES = ("LeakyRelu kernel", "unit Elu kernel", "Gelu kernel", "HardSwish kernel")
U55_WIDE_FORMS = {  # a U55 with 128 MACs
    "clip": 2.0,
    "LeakyRelu kernel": 2.25,
    "threshold": 2.25,
    "sigmoid gate": 2.8,
    "ramp": 3.0,
    "fixed kernel": 4.0,
    "cubic gate": 6.5,
    "bent gate": 7.3,
    "softened relu": 9.0,
    **piece_costs(3.75),
}
U55_FORMS = {
    "saturate": 0.0,
    **dict.fromkeys(_TABLES, 0.5),
    "clip": 1.0,
    "fixed kernel": 1.5,
    "scaled Elu": 1.5,
    "sigmoid gate": 1.75,
    "threshold": 2.25,
    "ramp": 3.0,
    "bent gate": 4.0,
    "softened relu": 6.0,
    **widened_costs(U55_WIDE_FORMS, 3.0),
}
U85_WIDE_FORMS = {  # a U85 with 256 MACs
    "LeakyRelu kernel": 0.0,
    "threshold": 0.5,
    "ramp": 0.75,
    "clip": 1.0,
    "sigmoid gate": 1.05,
    "bent gate": 1.8,
    "fixed kernel": 2.05,
    "cubic gate": 2.05,
    "softened relu": 2.85,
    **piece_costs(0.75),
}
U85_FORMS = {
    "saturate": 0.0,
    **dict.fromkeys(_TABLES, 0.0),
    "scaled Elu": 0.15,
    "threshold": 0.4,
    "clip": 0.5,
    "fixed kernel": 0.5,
    "sigmoid gate": 0.55,
    "ramp": 0.75,
    "bent gate": 1.05,
    "softened relu": 1.75,
    "lookup": 41.0,
    **widened_costs(U85_WIDE_FORMS, 1.55),
}

# Cycles, fitted to Vela's estimates for each layer on a U55-128 with its weights in flash.
ETHOS_U55 = Target(
    name="ethos-u55",
    description="Arm's Ethos-U55; integers only, compiled by Vela",
    runtime=Runtime.REFERENCE,
    extra=Extra("ethos-u", "ethosu", "Arm's Vela compiler"),
    npu=Ethos(128, (32, 64, 128, 256), "Ethos_U55_High_End_Embedded", "Shared_Sram", SHARED_MODES),
    layers=npu_layers(LayerCost(1 / 125, 0.0, 0.2, 0.95), LayerCost(1 / 24, 0.0, 0.1, 0.95), 2.0),
    narrow={
        **each(0.0, RESHAPES),
        **each(0.4, f"{MOVES} {EXTREMES} {MEANS} ArgMax"),
        **each(0.75, "Mul Neg"),
        **each(1.5, "Add Sub PRelu"),
        "Where": 2.3,
        **each(14.0, "Softmax LogSoftmax TopK"),  # the last two run on the CPU
        "MatMul": 0.82,
    },
    wide={
        **each(0.0, RESHAPES),
        **each(0.6, f"{MOVES} {EXTREMES} {MEANS}"),
        **each(0.75, "Mul Neg"),
        **each(1.5, "Add Sub Div"),
        **each(3.0, "Where PRelu"),
        **each(7.0, f"{NORMS} ReduceL2 Softmax"),
        "LogSoftmax": 12.0,
    },
    narrow_forms=U55_FORMS,
    wide_forms=U55_WIDE_FORMS,
    limits={"Softmax": softmax_limit},
    conversion=1.5,
    wide_bits=16,
    integer_boundary=True,
    streams_weights=True,
    aim=21.0,
    spare_time=1.2,
    # Here a MUL by a constant for each channel takes up to ten times as long as a depthwise layer.
    spellings=("depthwise gain", *SPELLINGS),
)
ETHOS_U65 = replace(
    ETHOS_U55,
    name="ethos-u65",
    description="Arm's Ethos-U65; integers only, compiled by Vela",
    npu=Ethos(256, (256, 512), "Ethos_U65_High_End", BOARD_CACHE, DEDICATED_MODES + SHARED_MODES),
)
# Likewise on a U85-256, whose large tensors pass through DRAM.
ETHOS_U85 = replace(
    ETHOS_U55,
    name="ethos-u85",
    description="Arm's Ethos-U85; integers only, compiled by Vela",
    npu=Ethos(
        256,
        (128, 256, 512, 1024, 2048),
        "Ethos_U85_SYS_DRAM_Low",
        BOARD_CACHE,
        DEDICATED_MODES + SHARED_MODES,
        has_bool=True,
    ),
    layers=npu_layers(LayerCost(1 / 250, 0.2, 0.2, 0.3), LayerCost(1 / 64, 0.1, 0.1, 0.3), 2.0),
    narrow={
        **each(0.0, RESHAPES),
        **each(0.3, f"{MOVES} {EXTREMES} {MEANS} ArgMax"),
        **each(0.4, "Add Sub Mul Neg PRelu"),
        "Where": 0.8,
        **each(6.0, "Softmax LogSoftmax TopK"),
        "MatMul": 1 / 120,
    },
    wide={
        **each(0.0, RESHAPES),
        **each(0.6, f"{MOVES} {EXTREMES} {MEANS}"),
        **each(0.8, "Add Sub Mul Neg"),
        **each(2.0, "Where PRelu Div"),
        **each(4.0, f"{NORMS} ReduceL2 Softmax"),
        "LogSoftmax": 7.0,
        "MatMul": 1 / 60,
    },
    narrow_forms=U85_FORMS,
    wide_forms=U85_WIDE_FORMS,
    conversion=0.6,
    spare_time=1.3,
    spellings=SPELLINGS,
)
