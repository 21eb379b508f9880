"""Elementwise functions of one operand."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor
from torch.nn import functional as F

from edge8.exporters.ops.arithmetic import where_tflite
from edge8.exporters.ops.entry import Op, Scale, Trait, elementwise
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.tflite.builder import FLOAT32, Builder, Stored, literal
from edge8.exporters.tflite.elementwise import binary, clamp, predicate, unary
from edge8.exporters.tflite.site import Site

SELU_ALPHA, SELU_GAIN = 1.6732632423543772, 1.0507009873554805
# The encodings that TFLite's kernels write, by their number of bits.
PROBABILITIES = {8: Encoding(1 / 256, -128), 16: Encoding(1 / 32768, 0, 16)}
TANGENTS = {8: Encoding(1 / 128), 16: PROBABILITIES[16]}


def selu(x: Tensor, alpha: float = SELU_ALPHA, gamma: float = SELU_GAIN) -> Tensor:
    return gamma * F.elu(x, alpha)


def selu_tflite(at: Site, x: Stored, alpha: float = SELU_ALPHA, gamma: float = SELU_GAIN) -> Stored:
    return binary(at.out, "MUL", elu_tflite(at, x, alpha), gamma)


def celu_tflite(at: Site, x: Stored, alpha: float = 1.0) -> Stored:
    return binary(at.out, "MUL", elu_tflite(at, binary(at.out, "MUL", x, 1 / alpha)), alpha)


def leaky_relu_tflite(at: Site, x: Stored, alpha: float = 0.01) -> Stored:
    return at.out.emit("LEAKY_RELU", [x], x, schema.LeakyReluOptionsT(alpha), encoding=at.writes)


def elu_tflite(at: Site, x: Stored, alpha: float = 1.0) -> Stored:
    y = at.out.emit("ELU", [x], x, encoding=at.writes)
    return y if alpha == 1 else leaky_relu_tflite(at, y, alpha)


def gelu_tflite(at: Site, x: Stored, approximate: str = "none") -> Stored:
    options = schema.GeluOptionsT(approximate == "tanh")
    return at.out.emit("GELU", [x], x, options, encoding=at.writes)


def hard_sigmoid_tflite(at: Site, x: Stored, alpha: float = 0.2, beta: float = 0.5) -> Stored:
    return clamp(at.out, binary(at.out, "ADD", binary(at.out, "MUL", x, alpha), beta), 0.0, 1.0)


def softplus_tflite(at: Site, x: Stored) -> Stored:
    """relu(x) + ln(1 + e^-|x|), which cannot overflow."""
    out = at.out
    decay = unary(out, "EXP", unary(out, "NEG", unary(out, "ABS", x)))
    return binary(
        out, "ADD", unary(out, "RELU", x), unary(out, "LOG", binary(out, "ADD", decay, 1))
    )


def erf_tflite(at: Site, x: Stored) -> Stored:
    """Abramowitz and Stegun's 7.1.26, which is good to 1.5e-7."""
    out = at.out
    spread = binary(out, "ADD", binary(out, "MUL", unary(out, "ABS", x), 0.3275911), 1)
    t = binary(out, "DIV", literal(1.0), spread)
    tail = binary(out, "MUL", t, 1.061405429)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        tail = binary(out, "MUL", binary(out, "ADD", tail, coefficient), t)
    bell = unary(out, "EXP", unary(out, "NEG", binary(out, "MUL", x, x)))
    size = binary(out, "SUB", literal(1.0), binary(out, "MUL", tail, bell))
    return binary(out, "MUL", size, unary(out, "SIGN", x))


def thresholded_relu_tflite(at: Site, x: Stored, alpha: float = 1.0) -> Stored:
    return where_tflite(at, predicate(at.out, "GREATER", x, literal(alpha)), x, literal(0.0))


def _cosine_of(out: Builder, sine: Stored) -> Stored:
    more, less = (binary(out, op, literal(1.0), sine) for op in ("ADD", "SUB"))
    return unary(out, "SQRT", binary(out, "MUL", more, less))


def cosh_tflite(at: Site, x: Stored) -> Stored:
    rise, fall = (unary(at.out, "EXP", side) for side in (x, unary(at.out, "NEG", x)))
    return binary(at.out, "MUL", binary(at.out, "ADD", rise, fall), 0.5)


def _builtin(
    evaluate: Callable[..., Tensor], op: str, traits: Trait = Trait.NONE, **rest: Any
) -> Op:
    return elementwise(
        evaluate, lambda at, x: at.out.emit(op, [x], x, encoding=at.writes), traits, **rest
    )


def _binary(evaluate: Callable[..., Tensor], op: str, operands: Callable[..., Any]) -> Op:
    """One operator on two operands, which `operands(at, x)` makes."""
    return elementwise(evaluate, lambda at, x: binary(at.out, op, *operands(at, x)))


OPS = {
    "Abs": _builtin(torch.abs, "ABS", scale=Scale.SUM),
    "Acos": _binary(torch.acos, "ATAN2", lambda at, x: (_cosine_of(at.out, x), x)),
    "Asin": _binary(torch.asin, "ATAN2", lambda at, x: (x, _cosine_of(at.out, x))),
    "Atan": _binary(torch.atan, "ATAN2", lambda at, x: (x, literal(np.ones(x.shape, FLOAT32)))),
    "Ceil": _builtin(torch.ceil, "CEIL", Trait.JUMPS),
    "Celu": elementwise(lambda x, alpha=1.0: F.celu(x, alpha), celu_tflite),
    "Cos": _builtin(torch.cos, "COS"),
    "Cosh": elementwise(torch.cosh, cosh_tflite),
    "Elu": elementwise(lambda x, alpha=1.0: F.elu(x, alpha), elu_tflite),
    "Erf": elementwise(torch.erf, erf_tflite),
    "Exp": _builtin(torch.exp, "EXP"),
    "Floor": _builtin(torch.floor, "FLOOR", Trait.JUMPS),
    "Gelu": elementwise(
        lambda x, approximate="none": F.gelu(x, approximate=approximate), gelu_tflite
    ),
    "HardSigmoid": elementwise(
        lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1), hard_sigmoid_tflite
    ),
    "HardSwish": _builtin(F.hardswish, "HARD_SWISH", scale=Scale.SUM),
    "LeakyRelu": elementwise(
        lambda x, alpha=0.01: F.leaky_relu(x, alpha), leaky_relu_tflite, scale=Scale.SUM
    ),
    "Log": _builtin(torch.log, "LOG"),
    "Mish": _binary(
        F.mish, "MUL", lambda at, x: (x, unary(at.out, "TANH", softplus_tflite(at, x)))
    ),
    "Neg": _builtin(
        torch.neg,
        "NEG",
        Trait.ARITHMETIC,
        integer_tflite=lambda at, x: binary(at.out, "MUL", x, -1.0, at.writes),
    ),
    "Reciprocal": _binary(torch.reciprocal, "DIV", lambda at, x: (literal(1.0), x)),
    "Relu": _builtin(torch.relu, "RELU", scale=Scale.SUM),
    "Round": _builtin(torch.round, "ROUND", Trait.JUMPS),
    "Selu": elementwise(selu, selu_tflite),
    "Sigmoid": _builtin(torch.sigmoid, "LOGISTIC", fixed=PROBABILITIES),
    "Sign": _builtin(torch.sign, "SIGN", Trait.JUMPS),
    "Sin": _builtin(torch.sin, "SIN"),
    "Sinh": _binary(
        torch.sinh, "MUL", lambda at, x: (unary(at.out, "TANH", x), cosh_tflite(at, x))
    ),
    "Softplus": elementwise(F.softplus, softplus_tflite),
    "Softsign": _binary(
        F.softsign, "DIV", lambda at, x: (x, binary(at.out, "ADD", unary(at.out, "ABS", x), 1))
    ),
    "Sqrt": _builtin(torch.sqrt, "SQRT"),
    "Tan": _binary(torch.tan, "DIV", lambda at, x: (unary(at.out, op, x) for op in ("SIN", "COS"))),
    "Tanh": _builtin(torch.tanh, "TANH", fixed=TANGENTS),
    "ThresholdedRelu": elementwise(
        lambda x, alpha=1.0: x * (x > alpha), thresholded_relu_tflite, Trait.JUMPS
    ),
}
