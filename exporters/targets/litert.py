"""LiteRT with XNNPACK, and its older self. A wide node runs in float."""

from dataclasses import replace

from edge8.exporters.plan.formats import DYNAMIC, FLOAT, INT8
from edge8.exporters.targets.tables import COPIES, RESHAPES, TFLITE_SPELLINGS, each, in_float
from edge8.exporters.targets.target import Bundle, LayerCost, Runtime, Target

# XNNPACK makes one table of up to ten of these, conversions included, if each has one reader.
FUSABLE = {
    **dict.fromkeys(("Abs", "Add", "Cos", "Div", "Exp", "Gelu", "HardSwish", "LeakyRelu"), 1),
    **dict.fromkeys(("Log", "Max", "Min", "Mul", "Neg", "Relu", "Sigmoid", "Sin", "Sqrt"), 1),
    "Sub": 1, "Tanh": 1, "Clip": 2, "Elu": 2, "Selu": 3, "HardSigmoid": 4,
}  # fmt: skip
_XNNPACK_DENSE = {
    INT8: LayerCost(0.0021, 0.0, 0.07, 0.02),
    **in_float(LayerCost(0.0078, 0.0, 0.08, 0.08)),
}
_XNNPACK_DYNAMIC = {DYNAMIC: LayerCost(0.0021, 0.05, 0.08, 0.02, row=15)}
FORMS = {"saturate": 0.0, "fused table": 0.02, "fused gate": 0.02, "lookup": 2.9}
# TFLite's own kernels: 2.14 cannot be relied on to give int8 ops to XNNPACK.
OLD_FORMS = {
    "saturate": 0.0,
    "unit Elu kernel": 0.25,
    "Gelu kernel": 0.25,
    "sigmoid gate": 0.95,
    "fixed kernel": 1.0,
    "lookup": 2.9,
}

LITERT = Target(
    name="litert",
    description="LiteRT with XNNPACK, its default on phones, boards and PCs",
    runtime=Runtime.XNNPACK,
    bundle=Bundle(".litertlm", ("litert_lm", "litert_lm_builder")),
    layers={
        "linear": _XNNPACK_DENSE | _XNNPACK_DYNAMIC,
        "pointwise": _XNNPACK_DENSE | _XNNPACK_DYNAMIC,
        "conv": _XNNPACK_DENSE | {INT8: LayerCost(0.0021, 0.3, 0.07, 0.02)},
        "depthwise": {
            INT8: LayerCost(0.022, 0.0, 0.05),
            **in_float(LayerCost(0.043)),
        },
        "large depthwise": {INT8: LayerCost(0.4), **in_float(LayerCost(0.035, 0.3, 0.2))},
        "recurrent": _XNNPACK_DYNAMIC | {FLOAT: LayerCost(0.0078)},
        "transposed": _XNNPACK_DENSE,
        "embedding": in_float(LayerCost(0.0, write=0.3)),
    },
    narrow={
        **each(0.0, RESHAPES),
        **each(0.04, f"{COPIES} Pad MaxPool ReduceMax ReduceMin"),
        **each(0.04, "SpaceToDepth GlobalMaxPool"),
        **each(0.015, "GlobalAveragePool ReduceMean ReduceSum"),
        **each(0.07, "Add Sub"),
        "Mul": 0.2,
        **each(0.15, "Max Min"),
        "AveragePool": 0.5,
    },
    wide={
        **each(0.0, RESHAPES),
        **each(0.025, "Relu Clip GlobalAveragePool ReduceMean ReduceSum"),
        **each(0.06, "Add Sub Mul Neg HardSwish LeakyRelu"),
        **each(0.1, "Div Sigmoid Tanh"),
        **each(0.25, "Gelu Softmax RMSNorm MaxPool"),
        **each(0.55, "LayerNormalization Softplus Mish"),
        "MatMul": 0.0078,
        "*": 0.12,
    },
    narrow_forms=FORMS,
    conversion=0.035,
    call_time=1000.0,
    node_time=100.0,
    spellings=TFLITE_SPELLINGS,
    rewrites=("split large depthwise",),
)

# Its FULLY_CONNECTED has no version with both dynamic inputs and a scale for each channel.
TFLITE_RUNTIME = replace(
    LITERT,
    name="tflite-runtime",
    description="tflite-runtime 2.14, which Raspberry Pi and similar boards still have",
    layers={
        kind: {kernel: cost for kernel, cost in costs.items() if not kernel.dynamic}
        for kind, costs in LITERT.layers.items()
        if kind != "large depthwise"
    },
    runtime=Runtime.BUILTIN,  # 2.14 gives XNNPACK only float ops
    narrow_forms=OLD_FORMS,
    bundle=None,
    rewrites=(),
)
