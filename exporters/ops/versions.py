"""Op names that matter before a graph is canonical. Reading a file needs these, but no torch."""

import re

QUANTIZED_OPS = re.compile(
    r"(Dynamic)?Quantize.*|Dequantize.*|QLinear.*|.*Integer.*|Q(Gemm|Attention|MoE|Embed.*)"
    r"|MatMul(NBits|Bnb4)|GatherBlockQuantized"
)
# The other ops have only gained types and optional attributes.
CHANGED_SINCE_18 = ("DFT", "GridSample", "GroupNormalization")
# Ours, which live in a domain of their own. No written file holds one.
OWN_OPS = ("Activation", "Linear", "RMSNorm")
