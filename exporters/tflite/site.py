"""What a lowering is told about its node."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir

from edge8.exporters.boundary import Array
from edge8.exporters.plan.choice import Choice, Steps, Weights
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.tflite.builder import Builder, Shape, Stored


class StepWriter(Protocol):
    def __call__(self, steps: Steps, /, **operands: Stored) -> Stored: ...


@dataclass(frozen=True)
class Site:
    """A node, what the plan has for it, and the shapes of its results. `run` writes steps."""

    out: Builder
    node: ir.Node
    choice: Choice
    weights: Mapping[int, Weights]
    shapes: tuple[Shape, ...]
    run: StepWriter

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def writes(self) -> Encoding | None:
        return self.choice.writes

    @property
    def steps(self) -> Steps:
        return self.choice.steps


# Called as `lower(site, *operands, **attributes)`: its signature is the op's schema. It raises
# NotImplementedError, with the reason, for a case that it does not cover.
Lowering = Callable[..., Stored | list[Stored]]


def fixed(operand: Stored, what: str) -> Array:
    """An operand that TFLite needs to be constant."""
    if operand.data is None:
        raise NotImplementedError(f"its {what} depends on the input")
    return operand.data
