"""Shorthands for the targets' tables of costs."""

from typing import TYPE_CHECKING

from edge8.exporters.plan.formats import FLOAT, INT8, INT8_WEIGHTS, INT16, Kernel
from edge8.exporters.targets.target import LayerCost, LayerCosts

if TYPE_CHECKING:
    import onnx_ir as ir

RESHAPES = "Identity Reshape Flatten Squeeze Unsqueeze"
NORMS = "LayerNormalization RMSNorm GroupNormalization InstanceNormalization"
DENSE = ("linear", "pointwise", "conv", "transposed")
COPIES = "Transpose Slice Split Gather Expand Tile DepthToSpace Concat Resize"
MOVES = f"{COPIES} Pad Cast SpaceToDepth GatherND GatherElements"
EXTREMES = "Max Min MaxPool ReduceMax ReduceMin GlobalMaxPool"
MEANS = "GlobalAveragePool AveragePool ReduceMean ReduceSum"
# The forms that TFLite's integer operators need, whichever kernels run them.
TFLITE_SPELLINGS = (
    "norm by rows",
    "division by roots",
    "softmax kernel",
    "scaled rows",
    "pool in 16 bits",
)


def softmax_limit(node: ir.Node, bits: int) -> str | None:
    """The 16-bit kernel takes no exponent under -10, and thousands of those outweigh the rest."""
    shape = node.outputs[0].shape
    width = shape[node.attributes.get_int("axis", -1)] if shape else None
    return (
        "its rows are too long for 16 bits"
        if bits == 16 and isinstance(width, int) and width > 2048
        else None
    )


def each(cost: float, ops: str) -> dict[str, float]:
    return dict.fromkeys(ops.split(), cost)


def in_float(cost: LayerCost) -> dict[Kernel, LayerCost]:
    """Both runtimes expand int8 weights once, as they load a file."""
    return {INT8_WEIGHTS: cost, FLOAT: cost}


def npu_layers(dense: LayerCost, depthwise: LayerCost, row: float) -> LayerCosts:
    """Sixteen bits take two passes through the multipliers, and twice the traffic."""

    def both(cost: LayerCost) -> dict[Kernel, LayerCost]:
        twice = LayerCost(2 * cost.mac, 2 * cost.read, 2 * cost.write, cost.weight)
        return {INT8: cost, INT16: twice}

    kinds = {"depthwise": depthwise, "embedding": LayerCost(0.0, write=row)}
    return {kind: both(cost) for kind, cost in (dict.fromkeys(DENSE, dense) | kinds).items()}


def piece_costs(each: float) -> dict[str, float]:
    return {f"{count} pieces": count * each for count in (4, 8, 16, 32, 64)}


def widened_costs(wide: dict[str, float], conversions: float) -> dict[str, float]:
    """The 16-bit forms for an int8 input and output, where 16 bits make them more accurate."""
    return {
        name if name.endswith("pieces") else f"{name} in int16": time + conversions
        for name, time in wide.items()
        if name.endswith(("pieces", "gate", "ramp", "fixed kernel", "softened relu"))
    }
