"""Op names that matter before a graph is canonical. Reading a file needs these, but no torch."""

import re

import onnx_ir as ir

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
QUANTIZED_OPS = re.compile(
    r"(Dynamic)?Quantize.*|Dequantize.*|QLinear.*|.*Integer.*|Q(Gemm|Attention|MoE|Embed.*)"
    r"|MatMul(NBits|Bnb4)|GatherBlockQuantized"
)
# The other ops have only gained types and optional attributes.
CHANGED_SINCE_18 = ("DFT", "GridSample", "GroupNormalization")
# Ours, which live in a domain of their own. No written file holds one.
OWN_OPS = ("Activation", "CausalAttention", "Linear", "RMSNorm")


RANDOM_OPS = (
    "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike",
)  # fmt: skip


def is_training(node: ir.Node) -> bool:
    """Whether it drops values at random, or normalises by the statistics of its batch."""
    if node.op_type == "BatchNormalization":
        return bool(node.attributes.get_int("training_mode", len(node.outputs) - 1))
    if node.op_type != "Dropout" or len(node.inputs) < 3 or node.inputs[2] is None:
        return False
    ratio, mode = (ir.convenience.get_const_tensor(v) if v else None for v in node.inputs[1:])
    return mode is not None and bool(mode.numpy()) and (ratio is None or bool(ratio.numpy()))
