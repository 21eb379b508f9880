"""Which kind of kernel runs an op. Runs on devices too."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Computation = Literal["integer", "float", "dynamic", "other"]

NARROW = {"int4", "uint4", "int8", "uint8", "int16", "uint16"}

# ONNX Runtime's kernels that multiply in integers, with scales that are found while running.
DYNAMIC = {
    "convinteger", "dynamicquantizelinear", "dynamicquantizelstm", "dynamicquantizematmul",
    "matmulinteger", "matmulnbits", "qattention",
}  # fmt: skip

# ONNX Runtime's integer kernels that may give a float result.
INTEGER = {"matmulintegertofloat", "qgemm"}

# Ops that convert or move data and do no arithmetic, as either format spells them.
PLUMBING = {
    "cast", "concat", "concatenation", "constant", "constantofshape", "depthtospace",
    "dequantize", "dequantizelinear", "embeddinglookup", "expand", "expanddims", "broadcastto",
    "flatten", "gather", "gathernd", "identity", "pack", "pad", "padv2", "quantize",
    "quantizelinear", "reorderinput", "reorderoutput", "reshape", "shape", "slice", "spacetodepth",
    "split", "splitv", "squeeze", "stridedslice", "tile", "transpose", "unpack", "unsqueeze",
}  # fmt: skip


@dataclass(frozen=True)
class PlacedOp:
    """An op as the runtime really runs it.

    `kernel` is "dynamic" for integer weights under float activations, and "other" for ops that
    only convert or move data, or work on indices. `delegated` means that XNNPACK, another
    delegate or an accelerator's provider took the op from the runtime's own kernels.
    """

    name: str
    op: str
    kernel: Computation
    delegated: bool


def kernel_of(op: str, input_types: Iterable[str], output_types: Iterable[str]) -> Computation:
    """Judge by the op's name and the types of its tensors, such as "uint8" or "float32"."""
    key, inputs, outputs = op.replace("_", "").lower(), set(input_types), set(output_types)
    if key in PLUMBING:
        return "other"
    if key in DYNAMIC:
        return "dynamic"
    if key in INTEGER or key.startswith("qlinear") or outputs & NARROW:
        return "integer"
    if any("float" in name or name == "double" for name in inputs | outputs):
        return "dynamic" if inputs & NARROW else "float"
    return "integer" if inputs & NARROW else "other"
