"""What an op's entry holds, and the rules that entries share."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, Flag, auto
from typing import Any

import onnx_ir as ir

from edge8.exporters.graph.nodes import operand, rank
from edge8.exporters.onnx.builder import OnnxTensor
from edge8.exporters.onnx.site import OnnxSite
from edge8.exporters.plan.choice import Choice, Steps
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.tflite.site import Lowering

Axes = dict[int, int]


class Trait(Flag):
    """What passes may ask of an op, in place of its name."""

    NONE = 0
    ELEMENTWISE = auto()  # it can be a step of an activation
    ARITHMETIC = auto()  # it adds, subtracts, multiplies or divides
    COMMUTES = auto()
    JUMPS = auto()  # its result may change where its slope does not say so
    STEEP = auto()  # its slope may be infinite or NaN
    MASKS = auto()  # it may carry or apply an attention mask
    MOVES = auto()  # its result has each element of its operand once
    RESHAPES = auto()  # and has them in the same sequence
    PICKS = auto()  # its result has only elements of its first operand
    EXPANDS = auto()  # its last operand can make its result vast
    BROADCASTS = auto()  # and is that result's shape
    LAYER = auto()  # with constant weights, it is a convolution or a linear layer
    WINDOW = auto()  # it slides a kernel
    PRODUCT = auto()  # it multiplies matrices
    RECURRENT = auto()
    SPECTRUM = auto()
    ATTENDS = auto()
    POOLS = auto()
    REDUCES = auto()
    NORM = auto()
    SOFTMAX = auto()
    LOCATES = auto()  # its result is the index of an extreme
    RANKS = auto()  # the order of its results depends on values
    SELECTS = auto()  # and so does their number
    SIZES = auto()  # it reads only its operand's shape
    INDIFFERENT = auto()  # what it reads need not be accurate
    RANDOM = auto()
    SEVERAL = auto()  # `evaluate` gives all its results, not only the first


class Scale(Enum):
    """How the encoding of an integer result follows from the operands'."""

    FREE = auto()
    KEPT = auto()  # it is the first operand's, for values are only moved or picked
    SHARED = auto()  # the operands take the result's
    SUM = auto()  # free, but not far finer than the coarsest operand's
    PRODUCT = auto()  # free, but not far finer than the product of the operands'

    def of_sums(self, scales: Sequence[float]) -> float:
        """The scale from which a kernel must reach its result's; zero if it has none."""
        return {Scale.SUM: max(scales, default=0.0), Scale.PRODUCT: math.prod(scales)}.get(
            self, 0.0
        )


def no_axes(node: ir.Node, position: int) -> Axes:
    return {}


def same_axes(node: ir.Node, position: int) -> Axes:
    """Aligned at the end, as in broadcasting."""
    before, after = rank(operand(node, position)) or 0, rank(node.outputs[0]) or 0
    return {axis: axis + after - before for axis in range(before if after >= before else 0)}


def first_operand(node: ir.Node) -> Sequence[int]:
    return [0]


@dataclass(frozen=True)
class Op:
    """The signatures of `evaluate` and `tflite` are the op's schema.

    Each raises NotImplementedError at a case that it does not cover. ONNX Runtime then evaluates
    the node, as it does an op with no `evaluate`; TFLite refuses it, with that reason.
    """

    evaluate: Callable[..., Any] | None = None
    tflite: Lowering | None = None
    traits: Trait = Trait.NONE
    # The scale rule, the cases in which it holds, and the encodings that kernels force, by bits.
    scale: Scale = Scale.FREE
    bounded: Callable[[ir.Node], bool] = lambda _: True
    fixed: Mapping[int, Encoding] = field(default_factory=dict)
    # How many leading operands an integer kernel reads as codes, if not all; and which are weights.
    data: int | None = None
    weights: tuple[int, ...] = ()
    # The channel rule: where each axis of an operand goes, the operands from which a scale for
    # each channel passes to the result, and the axis on which the op's own constants can set one.
    axes: Callable[[ir.Node, int], Axes] = no_axes
    carries: Callable[[ir.Node], Sequence[int]] = lambda _: ()
    channels: int | None = None
    # Where the integer or the ONNX spelling differs. Without `onnx`, the node is copied.
    integer_tflite: Lowering | None = None
    onnx: Callable[[OnnxSite], OnnxTensor | None] | None = None
    # For tensors whose lengths depend on values. Elementwise ops and reductions need none.
    unsized: Lowering | None = None
    # The forms that a target may name. Each gives its steps, or None where it does not apply.
    forms: Mapping[str, Callable[[ir.Node, Choice], Steps | None]] = field(default_factory=dict)


def elementwise(
    evaluate: Callable[..., Any], tflite: Lowering, traits: Trait = Trait.NONE, **rest: Any
) -> Op:
    return Op(evaluate, tflite, traits | Trait.ELEMENTWISE, axes=same_axes, **rest)


def view(
    evaluate: Callable[..., Any], tflite: Lowering, traits: Trait = Trait.NONE, **rest: Any
) -> Op:
    return Op(evaluate, tflite, traits, Scale.KEPT, data=1, **rest)
