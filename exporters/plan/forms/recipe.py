"""Writes a form step by step, giving each the finest encoding that holds its values."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.function import Function
from edge8.exporters.ops.table import STEPS
from edge8.exporters.plan.choice import Step, Steps
from edge8.exporters.plan.encoding import Encoding, in_16_bits
from edge8.exporters.plan.forms.accuracy import apply, grid

FormBuilder = Callable[[Function, Encoding, Encoding], Steps | None]

# Kernels refuse, or overflow, where a step's scale is this much finer than its operands'.
LARGEST_GAIN = {8: 127.0, 16: 2.0**13}
# LiteRT's int8 kernels wrap around, instead of saturating, this many steps beyond zero.
WRAPS_BEYOND = 32000


class Recipe:
    """Call it with an op and its operands to add a step; it gives the step's name."""

    def __init__(self, reads: Encoding) -> None:
        self.bits = reads.bits
        self._steps: list[Step] = []
        self._values, self._encodings = {"x": torch.from_numpy(grid(reads))}, {"x": reads}
        self._runs = True

    def __call__(
        self,
        op: str,
        *operands: str | float,
        into: Encoding | None = None,
        within: tuple[float, float] = (-math.inf, math.inf),
        **attributes: Any,
    ) -> str:
        """The step saturates at `within`, which in 16 bits must be symmetric."""
        step = Step(f"t{len(self._steps)}", op, operands, attributes)
        y, rule = apply(step, self._values).numpy(), STEPS[op]
        finest = self._operand_scale(step) / LARGEST_GAIN[self.bits]
        if (into := into or rule.fixed.get(self.bits)) is None:
            into = Encoding.of_constant(y.clip(*within), self.bits)
            into = replace(into, scale=max(into.scale, finest))
        wraps = (
            self.bits == 8
            and Trait.ARITHMETIC in rule.traits
            and abs(y).max() > WRAPS_BEYOND * into.scale
        )
        self._runs &= into.scale >= 0.999 * finest and not wraps
        self._steps.append(replace(step, encoding=into))
        self._values[step.name], self._encodings[step.name] = torch.from_numpy(into.round(y)), into
        return step.name

    def scaled(self, name: str, factor: float) -> str:
        """The same codes, meaning a positive `factor` times as much."""
        if math.isclose(factor, 1, rel_tol=1e-5):
            return name
        return self("Mul", name, factor, into=self._encodings[name].times(factor))

    def finish(self, writes: Encoding) -> Steps | None:
        """The steps, ending in `writes`; None if a kernel would refuse their scales."""
        last = self._steps[-1].name if self._steps else "x"
        if self._encodings[last] != writes:
            self._steps.append(Step("y", "Convert", (last,), encoding=writes))
        return tuple(self._steps) if self._runs else None

    def _operand_scale(self, step: Step) -> float:
        scales = [
            (self._encodings[o] if isinstance(o, str) else Encoding.of_constant(o, self.bits)).scale
            for o in step.operands
        ]
        return STEPS[step.op].scale.of_sums(scales)


def widened(build: FormBuilder) -> FormBuilder:
    """The 16-bit form between two conversions, for an int8 input and output."""

    def narrow(function: Function, reads: Encoding, writes: Encoding) -> Steps | None:
        inner = in_16_bits(reads), in_16_bits(writes)
        if not (steps := build(function, *inner)):
            return None
        if steps[-1].op == "Mul" and steps[-1].operands[1] == 1.0:  # it only converts
            steps = steps[:-1]
        steps = tuple(
            replace(step, operands=tuple("wide" if o == "x" else o for o in step.operands))
            for step in steps
        )
        first = Step("wide", "Convert", ("x",), encoding=inner[0])
        return (first, *steps, Step("narrow", "Convert", (steps[-1].name,), encoding=writes))

    return narrow
