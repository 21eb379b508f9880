"""What a plan holds for one node, and for one tensor of weights."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from edge8.exporters.boundary import Array
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.plan.formats import FLOAT, Kernel


@dataclass(frozen=True)
class Step:
    """`name = op(*operands)`. An operand is a number, an earlier step's name, or one of the node's
    own: "x", "x1" and so on. A step with an encoding runs in integers; one without, in float.
    """

    name: str
    op: str
    operands: tuple[str | float, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    encoding: Encoding | None = None


Steps = tuple[Step, ...]


@dataclass(frozen=True)
class Form:
    """How a node is spelt in integers. After the steps it is converted to its own encoding."""

    name: str
    steps: Steps


@dataclass(frozen=True, eq=False)
class Weights:
    """Codes shaped as the float weights, with a scale for each output channel or row."""

    codes: Array
    scales: Array


@dataclass(frozen=True, eq=False)
class Choice:
    """How one node runs. `reads` has an encoding for each operand; None leaves it unrounded.

    `bias` is a layer's own, corrected for the rounding of its weights.
    """

    kernel: Kernel = FLOAT
    reads: tuple[Encoding | None, ...] = ()
    writes: Encoding | None = None
    form: Form | None = None
    bias: Array | None = None

    def read(self, position: int) -> Encoding | None:
        return self.reads[position] if position < len(self.reads) else None

    @property
    def steps(self) -> Steps:
        return self.form.steps if self.form else ()


@dataclass(frozen=True)
class Swap:
    """An activation of the source, and the one that stands in for it."""

    layer: str
    original: str
    stand_in: str


def integer_bias(bias: Array, reads: Encoding, scales: Array) -> tuple[Array, Array]:
    """Its codes and their scales, which are those of the sums that it is added to."""
    steps = np.float32(reads.scale) * scales.astype(np.float32)
    return np.rint(bias / steps.astype(float)).astype(f"int{4 * reads.bits}"), steps
