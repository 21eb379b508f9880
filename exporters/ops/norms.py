"""Normalisations and softmax.

In integers a norm's form has two parts: the steps that make rows of unit size, and `gain_steps`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor
from torch.nn import functional as F

from edge8.exporters.boundary import Array
from edge8.exporters.graph.nodes import (
    attributes,
    constant_operand,
    is_live,
    op_of,
    operand,
    parameter,
    rank,
    shape_of,
)
from edge8.exporters.onnx.builder import OnnxBuilder, OnnxTensor
from edge8.exporters.onnx.site import OnnxSite
from edge8.exporters.ops.curves import PROBABILITIES
from edge8.exporters.ops.entry import Op, Trait, same_axes
from edge8.exporters.plan.choice import Choice, Step, Steps
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.plan.forms.rows import RowSteps, up_to
from edge8.exporters.tflite.builder import Builder, Stored, channel_last, literal, plain
from edge8.exporters.tflite.elementwise import binary, reduce_axes, unary
from edge8.exporters.tflite.rows import as_rows
from edge8.exporters.tflite.site import Lowering, Site, fixed

# At this depth the exponential rounds to zero, so a masked score has no weight at all.
DEPTH = 12.0
# The sum of a longer row would be too coarse in 16 bits.
LONGEST_ROW = 512
# What the one integer LOG_SOFTMAX kernel writes.
LOG_PROBABILITIES = {8: Encoding(1 / 16, 127)}


def layer_norm(
    x: Tensor, gain: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> Tensor:
    shape = x.shape[axis:]
    if gain.shape != shape or (bias is not None and bias.shape != shape):
        raise NotImplementedError
    return F.layer_norm(x, shape, gain, bias, epsilon)


def group_norm(
    x: Tensor, gain: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> Tensor:
    return F.group_norm(x, num_groups, gain, bias, epsilon)


def instance_norm(x: Tensor, gain: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return F.group_norm(x.contiguous(), x.shape[1], gain, bias, epsilon)


def rms_norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return F.rms_norm(x, gain.shape, gain, epsilon)


def _over_rms(out: Builder, x: Stored, axes: Sequence[int], epsilon: float) -> Stored:
    power = reduce_axes(out, "MEAN", binary(out, "MUL", x, x), axes)
    return binary(out, "MUL", x, unary(out, "RSQRT", binary(out, "ADD", power, epsilon)))


def _standardize(out: Builder, x: Stored, axes: Sequence[int], epsilon: float) -> Stored:
    return _over_rms(out, binary(out, "SUB", x, reduce_axes(out, "MEAN", x, axes)), axes, epsilon)


def _affine(out: Builder, x: Stored, gain: Stored, bias: Stored | None) -> Stored:
    for op, term, neutral in (("MUL", gain, 1), ("ADD", bias, 0)):
        if term is not None and (term.data is None or (term.data != neutral).any()):
            x = binary(out, op, x, term)
    return x


def layer_norm_tflite(
    at: Site,
    x: Stored,
    gain: Stored,
    bias: Stored | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> Stored:
    unit = _standardize(at.out, x, range(axis % x.rank, x.rank), epsilon)
    return _affine(at.out, unit, gain, bias)


def rms_norm_tflite(at: Site, x: Stored, gain: Stored, epsilon: float) -> Stored:
    return _affine(at.out, _over_rms(at.out, x, [-1], epsilon), gain, None)


def group_norm_tflite(
    at: Site, x: Stored, gain: Stored, bias: Stored, num_groups: int = 0, epsilon: float = 1e-5
) -> Stored:
    """With no number of groups, each channel is one: that is InstanceNormalization."""
    out, (batch, channels, *space) = at.out, x.shape
    groups = num_groups or channels
    grouped = out.reshape(x, (batch, groups, channels // groups, int(np.prod(space))))
    unit = out.reshape(_standardize(out, grouped, [2, 3], epsilon), x.shape)
    gain, bias = (out.reshape(vector, (channels, *(1 for _ in space))) for vector in (gain, bias))
    return _affine(out, unit, gain, bias)


def response_norm_tflite(
    at: Site, x: Stored, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Stored:
    if size % 2 == 0 or x.rank != 4:
        raise NotImplementedError("TFLite's takes an image, and a window of odd size")
    x = at.out.arrange(x, channel_last(4))
    options = schema.LocalResponseNormalizationOptionsT(size // 2, bias, alpha / size, beta)
    return unary(at.out, "LOCAL_RESPONSE_NORMALIZATION", x, options)


def row_width(node: ir.Node) -> int:
    """How many elements a norm takes together."""
    sizes, settings = shape_of(operand(node)), attributes(node)
    if OPS[op_of(node)].channels == 1:
        return math.prod(sizes[1:]) // int(settings.get("num_groups", sizes[1]))
    return math.prod(sizes[settings.get("axis", -1) :])


def _with_gain(add: RowSteps, unit: str, node: ir.Node, writes: Encoding, depthwise: bool) -> Steps:
    bias = constant_operand(node, 2)
    if depthwise:
        return (*add.steps, Step("y", "Affine", (unit, "x1", "x2"), encoding=writes))
    if bias is None or not bias.any():
        return (*add.steps, Step("y", "Mul", (unit, "x1"), encoding=writes))
    room = up_to(writes.high + float(np.abs(bias).max()))
    scaled = Step("scaled", "Mul", (unit, "x1"), encoding=room)
    return (*add.steps, scaled, Step("y", "Add", ("scaled", "x2"), encoding=writes))


def _parts(steps: Steps) -> tuple[Steps, Steps]:
    """A norm's steps before its gain, and from there on."""
    cut = next(i for i, step in enumerate(steps) if "x1" in step.operands)
    return steps[:cut], steps[cut:]


def norm_by_rows(node: ir.Node, choice: Choice, depthwise: bool = False) -> Steps | None:
    reads, width = choice.read(0), row_width(node)
    if not (reads and choice.writes) or (depthwise and rank(node.outputs[0]) != 4):
        return None
    add, x = RowSteps(reads), "x"
    if op_of(node) != "RMSNorm":
        # Releases of TFLite Micro round a SUB in different ways, and an ADD alike.
        less_mean = add("RowSum", x, factor=-1 / width, into=reads)
        x = add("Add", x, less_mean, into=reads.times(4 / 3))
    unit = add.over_rms(x, width, attributes(node).get("epsilon", 1e-5))
    return _with_gain(add, unit, node, choice.writes, depthwise)


def _gained(at: Site, unit: Stored, gain: Stored, bias: Stored | None) -> Stored:
    """`unit` is in rows whose last axis is the gain's."""
    before, steps = _parts(at.steps)
    gains = fixed(gain, "gain").ravel()
    offsets = 0 * gains if bias is None else fixed(bias, "bias").ravel()
    return at.run(steps, **{before[-1].name: unit}, x1=literal(gains), x2=literal(offsets))


def layer_norm_in_integers(
    at: Site, x: Stored, gain: Stored, bias: Stored | None = None, axis: int = -1, **_: float
) -> Stored:
    out = at.out
    merged = out.last(out.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:]))), -1)
    y = _gained(at, at.run(_parts(at.steps)[0], x=as_rows(out, merged)), gain, bias)
    return out.reshape(out.restate(y, merged.shape, merged.order), x.shape)


def group_norm_in_integers(at: Site, x: Stored, gain: Stored, bias: Stored, **_: float) -> Stored:
    out, width = at.out, row_width(at.node)
    shape = (1, x.shape[0], math.prod(x.shape[1:]) // width, width)
    rows = out.restate(out.arrange(x, plain(x.rank)), shape, plain(4))
    unit = out.restate(at.run(_parts(at.steps)[0], x=rows), x.shape, plain(x.rank))
    unit = out.arrange(unit, channel_last(x.rank))
    return out.restate(_gained(at, as_rows(out, unit), gain, bias), unit.shape, unit.order)


def groups_as_rows(node: ir.Node, choice: Choice) -> Steps | None:
    """QNN has no integer GroupNormalization, so each group is one row of a LayerNorm."""
    if not choice.writes or any(map(is_live, node.inputs[1:])):
        return None
    add, epsilon = RowSteps(), attributes(node).get("epsilon", 1e-5)
    unit = add("Standardize", "x", epsilon=epsilon, into=up_to(math.sqrt(row_width(node))))
    return _with_gain(add, unit, node, choice.writes, depthwise=False)


def _codes(out: OnnxBuilder, *arrays: Array) -> list[OnnxTensor]:
    """On an NPU the gain and the bias are codes too."""
    return [out.literal(array, Encoding.of_constant(array, bits=16)) for array in arrays]


def _layer_norm_onnx(
    at: OnnxSite, x: OnnxTensor, gain: Array, bias: Array, into: Encoding | None, **settings: Any
) -> OnnxTensor:
    inputs = map(at.out.real, [x, *_codes(at.out, gain, bias)])
    y = at.out.emit("LayerNormalization", [*inputs], f"{at.name}#unit", **settings)
    return at.out.quantize(y, y, into)


def layer_norm_onnx(at: OnnxSite) -> OnnxTensor | None:
    if not at.writes or any(map(is_live, at.node.inputs[1:])):
        return None
    gains = _codes(at.out, parameter(at.node, 1), parameter(at.node, 2))
    inputs = [*map(at.out.real, [at.read(0), *gains])]
    return at.finish("LayerNormalization", inputs, **attributes(at.node))


def group_norm_onnx(at: OnnxSite) -> OnnxTensor | None:
    if not at.steps:
        return None
    out, sizes, width = at.out, shape_of(operand(at.node)), row_width(at.node)
    (first,), rest = _parts(at.steps)
    shape = np.array([sizes[0], -1, width])
    rows = out.view("Reshape", at.read(0), [shape], f"{at.name}#rows")
    unit = _layer_norm_onnx(
        at, rows, np.ones(width), np.zeros(width), first.encoding, **first.attributes
    )
    unit = out.view("Reshape", unit, [np.array(sizes)], f"{at.name}#whole")
    gain, bias = _codes(
        out, *(parameter(at.node, i).reshape(-1, *[1] * len(sizes[2:])) for i in (1, 2))
    )
    return at.run(rest, at.name, **{first.name: unit}, x1=gain, x2=bias)


def rms_norm_onnx(at: OnnxSite) -> OnnxTensor:
    out, x, name, gain = at.out, at.read(0), at.name, parameter(at.node, 1)
    if at.writes:  # a row beside its negative has mean zero, so their LayerNorm is its RMSNorm
        negative = out.real(out.view("Neg", x, [], f"{name}#neg"))
        pair = out.view("Concat", x, [negative], f"{name}#pair", axis=-1)
        gains = np.tile(gain, 2)
        both = _layer_norm_onnx(at, pair, gains, 0 * gains, at.writes, **attributes(at.node))
        return out.view("Slice", both, [np.array([bound]) for bound in (0, len(gain), -1)], name)
    if out.own_ops:
        return at.finish(
            "SimplifiedLayerNormalization", [out.shielded(x), gain], **attributes(at.node)
        )
    real = out.shielded(x)  # ONNX Runtime fuses this spelling into one kernel
    squares = out.emit("Pow", [real, 2.0], f"{name}#squares")
    mean = out.emit("ReduceMean", [squares, np.array([-1])], f"{name}#mean")
    padded = out.emit("Add", [mean, attributes(at.node)["epsilon"]], f"{name}#padded")
    unit = out.emit("Div", [real, out.emit("Sqrt", [padded], f"{name}#rms")], f"{name}#unit")
    return at.finish("Mul", [unit, gain])


def softmax_by_parts(node: ir.Node, choice: Choice) -> Steps | None:
    reads, width = choice.read(0), shape_of(operand(node))[attributes(node).get("axis", -1)]
    if not (reads and choice.writes) or reads.bits != 16 or width > LONGEST_ROW:
        return None
    add = RowSteps(reads)
    below = add("Sub", "x", add("RowMax", "x", into=reads), into=up_to(DEPTH))
    weights = add("Exp", below, into=up_to(1.0))
    root = add.rsqrt(add("RowSum", weights, factor=1.0, into=up_to(width)))
    add("Mul", weights, add.product(root, root, 1.0), into=choice.writes)
    return add.steps


def softmax_kernel(node: ir.Node, choice: Choice) -> Steps | None:
    """TFLite's own kernel, whose encoding is fixed."""
    if (reads := choice.read(0)) is None:
        return None
    return (Step("y", op_of(node), ("x",), encoding=OPS[op_of(node)].fixed[reads.bits]),)


def log_softmax_by_kernel(node: ir.Node, choice: Choice) -> Steps | None:
    """The int8 kernel stops at -16. In 16 bits it is x - max(x) + ln(max(softmax(x)))."""
    if not (choice.writes and (reads := choice.read(0)) and reads.bits == 16):
        return softmax_kernel(node, choice)
    add, unit = RowSteps(reads), PROBABILITIES[16]
    top = add.log(add("RowMax", add("Softmax", "x", into=unit), into=unit))
    below = add("Sub", "x", add("RowMax", "x", into=reads), into=choice.writes)
    add("Add", below, top, into=choice.writes)
    return add.steps


def softmax_tflite(at: Site, x: Stored, axis: int = -1) -> Stored:
    x = at.out.last(x, axis)
    return at.out.emit("SOFTMAX", [x], x, schema.SoftmaxOptionsT(1.0), encoding=at.writes)


def log_softmax_tflite(at: Site, x: Stored, axis: int = -1) -> Stored:
    x = at.out.last(x, axis)
    return at.out.emit("LOG_SOFTMAX", [x], x, encoding=at.writes)


def softmax_in_integers(at: Site, x: Stored, axis: int = -1) -> Stored:
    out, x = at.out, at.out.last(x, axis)
    rows = as_rows(out, x) if len(at.steps) > 1 else out.restate(x, x.stored_shape, plain(x.rank))
    return out.restate(at.run(at.steps, x=rows), x.shape, x.order)


def _norm(evaluate: Callable[..., Tensor], tflite: Lowering, **rest: Any) -> Op:
    forms: dict[str, Any] = {
        "depthwise gain": partial(norm_by_rows, depthwise=True),
        "norm by rows": norm_by_rows,
    }
    forms |= rest.pop("forms", {})
    return Op(evaluate, tflite, Trait.NORM, data=1, forms=forms, **rest)


def _softmax(evaluate: Callable[..., Tensor], tflite: Lowering, **rest: Any) -> Op:
    traits = Trait.SOFTMAX | Trait.STEEP
    return Op(evaluate, tflite, traits, axes=same_axes, integer_tflite=softmax_in_integers, **rest)


_ON_ROWS: dict[str, Any] = {"channels": -1, "integer_tflite": layer_norm_in_integers}
_ON_GROUPS: dict[str, Any] = {
    "channels": 1,
    "axes": same_axes,
    "integer_tflite": group_norm_in_integers,
    "onnx": group_norm_onnx,
    "forms": {"groups as rows": groups_as_rows},
}

OPS: dict[str, Op] = {
    "GroupNormalization": _norm(group_norm, group_norm_tflite, **_ON_GROUPS),
    "InstanceNormalization": _norm(instance_norm, group_norm_tflite, **_ON_GROUPS),
    "LRN": Op(None, response_norm_tflite, axes=same_axes),
    "LayerNormalization": _norm(layer_norm, layer_norm_tflite, onnx=layer_norm_onnx, **_ON_ROWS),
    "LogSoftmax": _softmax(
        lambda x, axis=-1: x.log_softmax(axis), log_softmax_tflite, fixed=LOG_PROBABILITIES,
        forms={"softmax kernel": log_softmax_by_kernel},
    ),
    "RMSNorm": _norm(rms_norm, rms_norm_tflite, onnx=rms_norm_onnx, **_ON_ROWS),
    "Softmax": _softmax(
        lambda x, axis=-1: x.softmax(axis), softmax_tflite, fixed=PROBABILITIES,
        forms={"softmax by parts": softmax_by_parts, "softmax kernel": softmax_kernel},
    ),
}  # fmt: skip
