"""Every op's entry, and the questions that passes ask of a node."""

import onnx_ir as ir

from edge8.exporters.graph.nodes import attributes, constant, constant_operand, is_float, op_of
from edge8.exporters.ops import (
    activation,
    arithmetic,
    attention,
    control,
    curves,
    indexing,
    layers,
    movement,
    norms,
    pools,
    products,
    recurrent,
    reductions,
    resampling,
    scatters,
    selection,
    spectra,
    steps,
)
from edge8.exporters.ops.entry import Op, Scale, Trait
from edge8.exporters.ops.function import function_of

FAMILIES = (
    activation, arithmetic, attention, control, curves, indexing, layers, movement, norms, pools,
    products, recurrent, reductions, resampling, scatters, selection, spectra,
)  # fmt: skip
OPS: dict[str, Op] = {name: op for family in FAMILIES for name, op in family.OPS.items()}
# What a step of a form may be.
STEPS = OPS | steps.OPS
UNKNOWN = Op()


def entry(node: ir.Node | None) -> Op:
    return OPS.get(op_of(node), UNKNOWN)


def has(node: ir.Node | None, traits: Trait) -> bool:
    """Whether the node's op has any of the traits."""
    return bool(entry(node).traits & traits)


def is_view(node: ir.Node | None) -> bool:
    """Whether every value of the node's result is zero, a value of its input, or between two."""
    return node is not None and entry(node).scale == Scale.KEPT and entry(node).bounded(node)


def is_assembly(node: ir.Node | None) -> bool:
    """Whether the node only rearranges or joins its operands."""
    return has(node, Trait.MOVES) or op_of(node) == "Concat"


def is_recurrent(node: ir.Node) -> bool:
    """Whether the node is a recurrent layer with constant weights."""
    weights = (constant_operand(node, position) for position in entry(node).weights)
    return has(node, Trait.RECURRENT) and all(weight is not None for weight in weights)


def data_operands(node: ir.Node) -> list[int]:
    """The positions of the operands that an integer kernel reads as codes."""
    inputs = () if indexing.is_embedding(node) else node.inputs[: entry(node).data]
    return [position for position, value in enumerate(inputs) if is_float(value)]


def channel_axis(node: ir.Node) -> int | None:
    """The axis along which the node's constants can scale its result, if there is one."""
    if layers.is_layer(node):
        return entry(node).channels
    vectors = map(constant, node.inputs[1:])
    by_channel = all(v is not None and v.ndim == 1 and len(v) > 1 for v in vectors)
    usable = has(node, Trait.NORM) and by_channel and attributes(node).get("axis", -1) == -1
    return entry(node).channels if usable else None


def label_of(node: ir.Node) -> str:
    """What users call the op: an activation goes by its function."""
    return function_of(node).name if op_of(node) == "Activation" else op_of(node)
