"""Activation, our own op: a function of one tensor, written as the steps of its form."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from torch import Tensor

from edge8.exporters.graph.nodes import operand, rank
from edge8.exporters.onnx.builder import OnnxBuilder, OnnxTensor, held
from edge8.exporters.onnx.site import OnnxSite
from edge8.exporters.ops.entry import Op, Trait, same_axes
from edge8.exporters.ops.function import function_from_json, function_of
from edge8.exporters.tflite.builder import Stored
from edge8.exporters.tflite.site import Site

# The op that each activation of the catalogue becomes, if it is no function of one number.
MIXING_ACTIVATIONS = {"prelu": "PRelu", "softmax": "Softmax", "maxout": "Max"}


def activation(x: Tensor, function: str) -> Tensor:
    return function_from_json(function)(x)


def activation_tflite(at: Site, x: Stored, function: str) -> Stored:
    return at.run(at.steps if at.choice.form else function_of(at.node).steps, x=x)


def activation_onnx(at: OnnxSite) -> OnnxTensor:
    out, x, name = at.out, at.read(0), at.name
    steps = at.steps if at.choice.form else function_of(at.node).steps
    float_reads = sum(step.operands.count("x") for step in steps if step.encoding is None)

    def fusable(codes: str) -> str:
        """ONNX Runtime gives each reader a DequantizeLinear of its own, and then cannot fuse
        x·σ(x). A Flatten in between costs nothing, and stops that."""
        real = out.real(OnnxTensor(f"{name}#input", codes, x.encoding))
        flat = out.emit("Flatten", [real], f"{name}#flat", axis=0)
        return at.run(steps, f"{name}#result", x=OnnxTensor(flat, flat)).stored

    def look_up(codes: str) -> str:
        """GatherElements is ten times as fast as Gather, but wants a flat tensor."""
        encoding = steps[0].encoding
        assert encoding
        table = held(encoding.encode(steps[0].attributes["values"]), encoding, out.signed)
        table = np.roll(table, 128 * out.signed)  # a negative index counts from the end
        flat = out.emit("Reshape", [codes, np.array([-1])], f"{name}#flat")
        indices = out.emit("Cast", [flat], f"{name}#indices", to=ir.DataType.INT32.value)
        return out.emit("GatherElements", [table, indices], f"{name}#found")

    depth = rank(operand(at.node))
    if steps and steps[0].op == "Lookup":
        y = OnnxTensor(
            name, _flatly(out, look_up, x, f"{name}#quantized", depth), steps[0].encoding
        )
    elif x.encoding and float_reads > 1 and not out.integer_only:
        y = OnnxTensor(name, _flatly(out, fusable, x, name, depth))
    else:
        y = at.run(steps, name, x=x)
    return out.convert(y, at.writes)


def _flatly(
    out: OnnxBuilder, work: Callable[[str], str], x: OnnxTensor, name: str, depth: int | None
) -> str:
    """Do work that flattens the codes, and restore their shape.

    Flattening channel-last lets ONNX Runtime cancel the transposes around its convolutions.
    """
    codes = x.stored
    if depth == 4:
        codes = out.emit("Transpose", [codes], f"{name}#last", perm=[0, 2, 3, 1])
    inputs = [work(codes), out.emit("Shape", [codes], f"{name}#shape")]
    if depth != 4:
        return out.emit("Reshape", inputs, name)
    restored = out.emit("Reshape", inputs, f"{name}#restored")
    return out.emit("Transpose", [restored], name, perm=[0, 3, 1, 2])


OPS = {
    "Activation": Op(
        activation,
        activation_tflite,
        Trait.MASKS,
        axes=same_axes,
        carries=lambda node: [0] if function_of(node).homogeneous else [],
        onnx=activation_onnx,
    )
}
