"""ONNX Runtime's CPU provider, on which a wide node runs in float."""

from dataclasses import replace

from edge8.exporters.plan.formats import INT8, INT8_TO_FLOAT, SYMMETRIC_DYNAMIC
from edge8.exporters.targets.tables import COPIES, RESHAPES, each, in_float
from edge8.exporters.targets.target import Bundle, LayerCost, Runtime, Target

_FLOAT_CONV = in_float(LayerCost(0.0078, 0.15, 0.25, 0.08))
# Nanoseconds on one x86-64 core, less the time that a call takes.
FORMS = {
    "saturate": 0.0,
    "saturating gate": 0.25,
    "Sigmoid kernel": 0.25,
    "LeakyRelu kernel": 0.25,
    "lookup": 0.62,
}

ONNXRUNTIME = Target(
    name="onnxruntime",
    description="ONNX Runtime's CPU provider; a standard QDQ file",
    runtime=Runtime.ORT,
    bundle=Bundle("", ("onnxruntime_genai",)),
    layers={
        "linear": {
            INT8: LayerCost(0.0022, 0.05, 0.15, 0.02),
            INT8_TO_FLOAT: LayerCost(0.0022, 0.05, 0.13, 0.02),
            SYMMETRIC_DYNAMIC: LayerCost(0.0022, 0.35, 0.35, 0.02, row=20),
            **in_float(LayerCost(0.0078, 0.0, 0.1, 0.08)),
        },
        # A float convolution also pays to change layout. An integer one gathers its patches.
        "pointwise": {INT8: LayerCost(0.0022, 0.03, 0.15, 0.02), **_FLOAT_CONV},
        "conv": {INT8: LayerCost(0.0022, 0.7, 0.15, 0.02), **_FLOAT_CONV},
        "depthwise": {
            INT8: LayerCost(0.018, 0.0, 0.12),
            **in_float(LayerCost(0.03, 0.15, 0.25)),
        },
        "recurrent": in_float(LayerCost(0.0078)),
        "transposed": in_float(LayerCost(0.012, 0.25, 0.5, 0.08)),
        "embedding": in_float(LayerCost(0.0, write=0.3)),
    },
    narrow={
        **each(0.0, RESHAPES),
        **each(0.06, COPIES),
        **each(0.1, "Add GlobalAveragePool AveragePool MaxPool ReduceMax ReduceMin"),
        "Mul": 0.26,
        "MatMul": 0.0078,
    },
    wide={
        **each(0.0, RESHAPES),
        **each(0.12, COPIES),
        **each(0.14, "Add Sub Mul Div Relu Clip Neg Sigmoid Tanh HardSigmoid LeakyRelu"),
        **each(0.3, "HardSwish Softmax RMSNorm"),
        **each(0.38, "Gelu LayerNormalization MaxPool"),
        **each(2.0, "Elu Selu Celu"),
        **each(10.0, "Softplus Mish"),
        "silu": 0.17,
        "gelu_tanh": 0.24,
        "MatMul": 0.0078,
        "*": 0.25,
    },
    narrow_forms=FORMS,
    approximations={"gelu": "gelu_tanh"},
    after_float={"MaxPool": 4.0},  # it then stays channel-first, where it has no vector kernel
    conversion=0.1,
    call_time=3000.0,
    node_time=700.0,
    saturating_pairs=True,
    rewrites=("keep norms apart", "pad depthwise channels"),
)
ONNXRUNTIME_ARM = replace(
    ONNXRUNTIME,
    name="onnxruntime-arm",
    description="ONNX Runtime on Arm processors, and its XNNPACK provider; signed activations",
    saturating_pairs=False,
    signed_activations=True,
)
