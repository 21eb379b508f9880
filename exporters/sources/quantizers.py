"""A model's own quantisers, from training or from another tool, and the scales that they hold.

    x -> Quantize -> Dequantize  =>  x -> Div -> Round -> Clip -> Mul  =>  x, with an encoding

The middle form is the reference: it is exact on any processor. The last is what gets a plan.
"""

import json
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from edge8.exporters.boundary import Array
from edge8.exporters.errors import Edge8Error
from edge8.exporters.graph.nodes import (
    add_constant,
    attributes,
    constant,
    constant_operand,
    insert,
    name_of,
    op_of,
    operand,
    parameter,
    rank,
    replace,
    sole_reader,
)
from edge8.exporters.ops.versions import DEQUANTIZE, QUANTIZE
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.sources.limits import ALREADY_QUANTIZED

# In a node's metadata: the encoding that it rounds to, and the scales of its weights.
ENCODING, SCALES = "learnt encoding", "learnt scales"


def spell_out_quantizers(model: ir.Model) -> bool:
    """Returns whether there were any."""
    if not _quantizers(model):
        return False
    from onnxscript.optimizer import fold_constants

    spared = lambda node: False if op_of(node) in (QUANTIZE, DEQUANTIZE) else None  # noqa: E731
    fold_constants(model, input_size_limit=1 << 62, output_size_limit=1 << 62, should_fold=spared)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    for node in _quantizers(model):
        if op_of(node) == DEQUANTIZE:
            _spell_out(node)
    common.RemoveUnusedNodesPass()(model)
    for node in _quantizers(model):
        raise _refusal(node, "is read as integers")
    return True


def _quantizers(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if op_of(node) in (QUANTIZE, DEQUANTIZE)]


def _refusal(node: ir.Node, fault: str) -> Edge8Error:
    return Edge8Error(ALREADY_QUANTIZED.format(f"its {node.op_type} {node.name!r} {fault}"))


def _terms(node: ir.Node, depth: int) -> tuple[Array, Array]:
    """The scale and the zero point, shaped to meet the tensor."""
    given = [value for value in node.inputs[1:] if value]
    if any(constant(value) is None for value in given) or attributes(node).get("block_size"):
        raise _refusal(node, "has no fixed scale for each tensor or channel")
    axis, scale = attributes(node).get("axis", 1), parameter(node, 1)
    shape = (-1,) + (1,) * (depth - axis % depth - 1) if scale.size > 1 else ()
    zero = parameter(node, 2) if given[1:] else np.zeros(scale.shape, np.uint8)
    if zero.dtype.kind not in "iu":
        raise _refusal(node, f"has codes of type {zero.dtype}")
    return scale.reshape(shape), zero.reshape(shape)


def _spell_out(node: ir.Node) -> None:
    codes, y = operand(node), node.outputs[0]
    scale, zero = _terms(node, rank(codes) or rank(y) or 1)
    if (stored := constant(codes)) is not None:
        _fold_weights(node, stored.astype(np.int64) - zero, scale)
        return
    clip = codes.producer() if op_of(codes.producer()) == "Clip" else None
    quantize = (operand(clip) if clip else codes).producer()
    if quantize is None or op_of(quantize) != QUANTIZE:
        raise _refusal(node, "reads integers that another op made")
    if not all(map(np.array_equal, _terms(quantize, rank(y) or 1), (scale, zero), strict=True)):
        raise _refusal(node, "has another scale than its codes were made with")
    whole = np.iinfo(zero.dtype)
    bounds = [constant_operand(clip, position) if clip else None for position in (1, 2)]
    ends = zip(bounds, (whole.min, whole.max), strict=True)
    low, high = (
        int(end if bound is None else bound) - zero.astype(np.int64) for bound, end in ends
    )
    if (weights := constant(x := operand(quantize))) is not None:
        _fold_weights(node, np.rint(weights / scale).clip(low, high), scale)
        return
    if scale.size > 1:
        raise _refusal(node, "gives each channel of an activation a scale, as no target does")
    steps = insert(node, "Div", [x, scale], y, f"{name_of(y)}#steps")
    steps = insert(node, "Round", [steps], y, f"{name_of(y)}#rounded")
    steps = insert(node, "Clip", [steps, float(low), float(high)], y, f"{name_of(y)}#clipped")
    held = [float(scale), int(zero) - whole.min - 2 ** (whole.bits - 1), whole.bits]
    replace(node, "Mul", [steps, scale]).metadata_props[ENCODING] = json.dumps(held)


def _fold_weights(node: ir.Node, steps: Array, scale: Array) -> None:
    readers = list(node.outputs[0].consumers())
    node.outputs[0].replace_all_uses_with(add_constant(node, steps * scale))
    for reader in readers if steps.ndim > 1 else ():
        reader.metadata_props[SCALES] = json.dumps(scale.ravel().tolist())
        readers += reader.successors() if op_of(reader) == "Transpose" else ()


def learnt_scales(node: ir.Node) -> Array | None:
    """Those that a layer's weights came with: one, or one for each channel."""
    text = node.metadata_props.get(SCALES)
    return np.array(json.loads(text), np.float32) if text else None


def has_quantizers(model: ir.Model) -> bool:
    return any({ENCODING, SCALES} & node.metadata_props.keys() for node in model.graph)


def without_quantizers(model: ir.Model) -> tuple[ir.Model, dict[str, Encoding]]:
    """A copy that rounds nothing, and the int8 encoding that each tensor had."""
    model, learnt = model.clone(), dict[ir.Value, Encoding]()
    for node in [node for node in model.graph if ENCODING in node.metadata_props]:
        scale, zero, bits = json.loads(node.metadata_props.pop(ENCODING))
        clip: Any = operand(node).producer()
        x, y = operand(operand(operand(clip).producer()).producer()), node.outputs[0]  # type: ignore[arg-type]
        low, high = (scale * float(parameter(clip, position)) for position in (1, 2))
        writer, narrowed = x.producer(), bits == 8 and high - low < 254.5 * scale
        if op_of(writer) == "Relu" and writer and narrowed and sole_reader(x) and not low:
            x = operand(writer)
        # A range that begins at zero may be all that is left of a ReLU.
        if narrowed or (not low and _may_be_negative(writer, learnt)):
            y = replace(node, "Clip", [x, low, high]).outputs[0]
        elif y.is_graph_output():
            y = replace(node, "Identity", [x]).outputs[0]
        else:
            y.replace_all_uses_with(y := x)
        if bits == 8:
            learnt.setdefault(y, Encoding(scale, zero))
    common.RemoveUnusedNodesPass()(model)
    return model, {name_of(value): encoding for value, encoding in learnt.items()}


def _may_be_negative(writer: ir.Node | None, learnt: dict[ir.Value, Encoding]) -> bool:
    """As far as a glance shows: a clip gives no such value, nor an op that moves rounded ones."""
    if writer is None or op_of(writer) == "Relu" or op_of(writer) == "Clip":
        return False
    rounded = [learnt.get(x) for x in writer.inputs if x and x.dtype == ir.DataType.FLOAT]
    return not all(encoding and not encoding.low for encoding in rounded) or op_of(writer) == "Sub"
