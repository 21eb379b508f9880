"""Elementwise ops of several operands: arithmetic, comparison and selection."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir
import torch
from onnx.helper import tensor_dtype_to_np_dtype
from torch import Tensor

from edge8.exporters.graph.nodes import is_live, operand, rank
from edge8.exporters.onnx.builder import OnnxTensor
from edge8.exporters.onnx.site import OnnxSite
from edge8.exporters.ops.entry import Op, Scale, Trait, elementwise, same_axes
from edge8.exporters.ops.layers import is_layer
from edge8.exporters.plan.choice import Choice, Steps
from edge8.exporters.plan.encoding import WHOLE_NUMBERS, Encoding
from edge8.exporters.plan.forms.rows import RowSteps
from edge8.exporters.tflite.builder import FLOAT32, Builder, Stored, literal
from edge8.exporters.tflite.elementwise import align, binary, clamp, magnitude, predicate, unary
from edge8.exporters.tflite.rows import as_rows, by_channel, encoding_of
from edge8.exporters.tflite.site import Lowering, Site, fixed


def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return x if low is None and high is None else torch.clamp(x, low, high)


def divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def sum_carries(node: ir.Node) -> Sequence[int]:
    shapes = [value.shape if value and is_live(value) else None for value in node.inputs]
    return [0, 1] if shapes[0] is not None and shapes == [node.outputs[0].shape] * 2 else []


def product_carries(node: ir.Node) -> Sequence[int]:
    """One whole factor carries the scale: a layer's if there is one, for that can absorb it."""
    if not all(value and is_live(value) and value.shape for value in node.inputs):
        return []
    whole = [i for i in (0, 1) if _is_whole(operand(node, i), node.outputs[0])]
    return sorted(whole, key=lambda i: not is_layer(operand(node, i).producer()))[:1]


def _is_whole(factor: ir.Value, product: ir.Value) -> bool:
    """Whether it has every fixed axis of the product at its full size."""
    pairs = zip(factor.shape or (), product.shape or (), strict=False)
    return rank(factor) == rank(product) and all(a == b or not isinstance(b, int) for a, b in pairs)


def _variadic(op: str) -> Lowering:
    return lambda at, *xs: reduce(lambda a, b: binary(at.out, op, a, b, at.writes), xs)


def _sum(out: Builder, terms: Sequence[Stored]) -> Stored:
    return reduce(lambda a, b: binary(out, "ADD", a, b), terms)


def _predicate(op: str) -> Lowering:
    return lambda at, *xs: predicate(at.out, op, *xs)


def clip_tflite(
    at: Site, x: Stored, low: Stored | None = None, high: Stored | None = None
) -> Stored:
    bounds = [(op, bound) for op, bound in (("MAXIMUM", low), ("MINIMUM", high)) if bound]
    if any(bound.data is None for _, bound in bounds):
        return reduce(lambda y, step: binary(at.out, step[0], y, step[1]), bounds, x)
    least = -math.inf if low is None else fixed(low, "minimum").item()
    most = math.inf if high is None else fixed(high, "maximum").item()
    return clamp(at.out, x, least, most)


def power_tflite(at: Site, x: Stored, exponent: Stored) -> Stored:
    number = exponent.data.item() if exponent.data is not None and not exponent.rank else None
    if number in (2, 3):
        return reduce(lambda a, b: binary(at.out, "MUL", a, b), [x] * int(number))
    if x.dtype != FLOAT32:
        raise NotImplementedError("it raises integers to a power")
    if number in (0.5, -0.5):
        return unary(at.out, "SQRT" if number == 0.5 else "RSQRT", x)
    return binary(at.out, "POW", x, cast_tflite(at, exponent, to=1))


def prelu_tflite(at: Site, x: Stored, slope: Stored) -> Stored:
    out = at.out
    negative = binary(out, "MUL", binary(out, "MINIMUM", x, 0), slope)
    return binary(out, "ADD", unary(out, "RELU", x), negative)


def remainder_tflite(at: Site, a: Stored, b: Stored, fmod: int = 0) -> Stored:
    """It has the sign of the divisor, or with `fmod` that of the dividend."""
    out = at.out
    if not fmod:
        return binary(out, "FLOOR_MOD", a, b)
    size = binary(out, "FLOOR_MOD", magnitude(out, a), magnitude(out, b))
    return where_tflite(
        at, predicate(out, "LESS", a, literal(0, a.dtype)), unary(out, "NEG", size), size
    )


def is_infinite_tflite(
    at: Site, x: Stored, detect_negative: int = 1, detect_positive: int = 1
) -> Stored:
    sides = [(-math.inf, detect_negative), (math.inf, detect_positive)]
    tests = [predicate(at.out, "EQUAL", x, literal(end if on else math.nan)) for end, on in sides]
    return predicate(at.out, "LOGICAL_OR", *tests)


def cast_tflite(at: Site, x: Stored, to: int, saturate: int = 1) -> Stored:
    return at.out.cast(x, tensor_dtype_to_np_dtype(to))


def where_tflite(at: Site, condition: Stored, a: Stored, b: Stored) -> Stored:
    operands, like = align(at.out, [condition, a, b])
    return at.out.emit("SELECT_V2", operands, like, dtype=a.dtype, encoding=a.encoding)


def image_gain(node: ir.Node, choice: Choice) -> Steps | None:
    """It may apply a constant to each channel of an image, in 16 bits."""
    affine = choice.kernel.bits == 16 and not all(map(is_live, node.inputs))
    return () if affine and rank(node.outputs[0]) == 4 else None


def _in_integers(op: str) -> Lowering:
    """A constant for each channel of an image can be a depthwise layer."""

    def lower(at: Site, a: Stored, b: Stored) -> Stored:
        assert at.writes
        out, (x, other) = at.out, (a, b) if a.data is None else (b, a)
        if at.choice.form and other.data is not None and x.shape == at.shape and x.rank == 4:
            values = encoding_of(other).round(other.data.ravel())
            width, along = x.stored_shape[-1], align(out, [x, other])[0][1].stored_shape
            if along == (1, 1, 1, width) and min(x.stored_shape[1:]) > 1:
                gain, bias = (values, 0 * values) if op == "MUL" else (np.ones(width), values)
                y = by_channel(out, as_rows(out, x), gain, bias, at.writes)
                return out.restate(y, x.shape, x.order)
        return binary(out, op, a, b, at.writes)

    return lower


def division_by_roots(node: ir.Node, choice: Choice) -> Steps | None:
    """a / b = a · q · q · sign(b), with q = 1 / sqrt(|b|). No Ethos-U55 or Micro has int16 DIV."""
    (a, b), writes = choice.reads, choice.writes
    if not (a and b and writes and is_live(node.inputs[1])):
        return None
    add = RowSteps(a, b)
    root = add.rsqrt(add("Abs", "x1", into=b))
    signed = add.product(root, add.product("x1", 1 / b.scale, 1.0), add.encodings[root].high)
    scaled = add.product("x", root, math.sqrt(writes.high * a.high))  # (a·q)² = a · a / b
    add("Mul", scaled, signed, into=writes)
    return add.steps


def divide_in_integers(at: Site, a: Stored, b: Stored) -> Stored:
    if at.steps:
        return at.run(at.steps, x=a, x1=b)
    factor = at.out.encode_like(literal(1 / fixed(b, "divisor")), a)
    return binary(at.out, "MUL", a, factor, at.writes)


def divide_onnx(at: OnnxSite) -> OnnxTensor | None:
    """QNN can fail to compile a division that broadcasts a computed divisor."""
    out, shape, divisor = at.out, at.node.outputs[0].shape, operand(at.node, 1)
    if not (at.writes and is_live(divisor) and shape and divisor.shape != shape):
        return None
    whole = out.view("Expand", at.read(1), [np.array(shape.numpy())], f"{at.name}#divisor")
    return at.finish("Div", [out.real(at.read(0)), out.real(whole)])


def prelu_in_integers(at: Site, x: Stored, slope: Stored) -> Stored:
    out, reads = at.out, encoding_of(x)
    if reads.bits == 8:
        return out.emit("PRELU", *align(out, [x, slope]), encoding=at.writes)
    below, above = (binary(out, op, x, 0.0, reads) for op in ("MINIMUM", "MAXIMUM"))
    return binary(out, "ADD", above, binary(out, "MUL", below, slope, at.writes), at.writes)


def where_in_integers(at: Site, condition: Stored, a: Stored, b: Stored) -> Stored:
    """Only constants are selected, so a mask is prepared apart and the data stays on the NPU."""
    assert at.writes
    out, zero = at.out, literal(0.0)
    if a.data is not None and b.data is not None:
        return _select(out, condition, a, b, at.writes)

    def part(x: Stored, when: bool, writes: Encoding) -> Stored:
        """x where the condition is `when`, and zero elsewhere."""
        value = literal(1.0) if x.data is None else x
        if_true, if_false = (value, zero) if when else (zero, value)
        if x.data is not None:
            return _select(out, condition, if_true, if_false, writes)
        kept = _select(out, condition, if_true, if_false, Encoding.of_constant(1, writes.bits))
        return binary(out, "MUL", x, kept, writes)

    return binary(out, "ADD", part(a, True, at.writes), part(b, False, at.writes), at.writes)


def _select(out: Builder, condition: Stored, a: Stored, b: Stored, encoding: Encoding) -> Stored:
    assert a.data is not None and b.data is not None
    if condition.data is not None:
        return out.convert(literal(np.where(condition.data, a.data, b.data)), encoding)
    operands, like = align(out, [condition, out.convert(a, encoding), out.convert(b, encoding)])
    return out.emit("SELECT_V2", operands, like, dtype=FLOAT32, encoding=encoding)


def cast_in_integers(at: Site, x: Stored, to: int, saturate: int = 1) -> Stored:
    """Whole numbers and truth values are their own codes."""
    if x.encoding:
        return x
    if at.writes and at.writes.high > WHOLE_NUMBERS.high:
        raise NotImplementedError("it casts whole numbers that do not fit 16 bits")
    return at.out.emit("CAST", [x], x, dtype=FLOAT32, encoding=WHOLE_NUMBERS)


def _test(evaluate: Callable[..., Tensor], op: str, traits: Trait = Trait.JUMPS) -> Op:
    return elementwise(evaluate, _predicate(op), traits)


_AFFINE = Trait.ARITHMETIC | Trait.MASKS
_GAIN = {"depthwise gain": image_gain}

OPS = {
    "Add": elementwise(
        torch.add, _variadic("ADD"), _AFFINE | Trait.COMMUTES, scale=Scale.SUM, carries=sum_carries,
        integer_tflite=_in_integers("ADD"), forms=_GAIN,
    ),
    "And": _test(torch.logical_and, "LOGICAL_AND", Trait.NONE),
    "Cast": Op(None, cast_tflite, axes=same_axes, integer_tflite=cast_in_integers),
    "Clip": elementwise(clip, clip_tflite),
    "Div": elementwise(
        divide, _variadic("DIV"), Trait.ARITHMETIC | Trait.STEEP, onnx=divide_onnx,
        integer_tflite=divide_in_integers, forms={"division by roots": division_by_roots},
    ),
    "Equal": _test(torch.eq, "EQUAL", Trait.JUMPS | Trait.INDIFFERENT),
    "Greater": _test(torch.gt, "GREATER"),
    "GreaterOrEqual": _test(torch.ge, "GREATER_EQUAL"),
    "IsInf": Op(None, is_infinite_tflite, Trait.INDIFFERENT),
    "IsNaN": Op(None, lambda at, x: predicate(at.out, "NOT_EQUAL", x, x), Trait.INDIFFERENT),
    "Less": _test(torch.lt, "LESS"),
    "LessOrEqual": _test(torch.le, "LESS_EQUAL"),
    "Max": elementwise(
        lambda *xs: reduce(torch.maximum, xs), _variadic("MAXIMUM"), Trait.MASKS, scale=Scale.SHARED
    ),
    "Mean": Op(None, lambda at, *xs: binary(at.out, "MUL", _sum(at.out, xs), 1 / len(xs))),
    "Min": elementwise(
        lambda *xs: reduce(torch.minimum, xs), _variadic("MINIMUM"), scale=Scale.SHARED
    ),
    "Mod": Op(None, remainder_tflite),
    "Mul": elementwise(
        torch.mul, _variadic("MUL"), _AFFINE | Trait.COMMUTES, scale=Scale.PRODUCT,
        carries=product_carries, integer_tflite=_in_integers("MUL"), forms=_GAIN,
    ),
    "Not": _test(torch.logical_not, "LOGICAL_NOT", Trait.NONE),
    "Or": _test(torch.logical_or, "LOGICAL_OR", Trait.NONE),
    "PRelu": elementwise(
        lambda x, slope: torch.where(x > 0, x, slope * x), prelu_tflite, scale=Scale.PRODUCT,
        integer_tflite=prelu_in_integers,
    ),
    "Pow": elementwise(lambda x, y: torch.pow(x, y).to(x.dtype), power_tflite, Trait.STEEP),
    "Sub": elementwise(torch.sub, _variadic("SUB"), _AFFINE, scale=Scale.SUM),
    "Sum": Op(lambda *xs: reduce(torch.add, xs), _variadic("ADD")),
    "Where": elementwise(
        torch.where, where_tflite, Trait.STEEP | Trait.MASKS, scale=Scale.SHARED,
        integer_tflite=where_in_integers,
    ),
    "Xor": Op(None, _predicate("NOT_EQUAL")),
}  # fmt: skip
