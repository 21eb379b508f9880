"""Any function as straight pieces, in 16-bit adds and products, which every NPU has.

A piece is an add that saturates at its two knots, times its slope. The form is their sum.
"""

from itertools import pairwise

import numpy as np

from edge8.exporters.boundary import Array
from edge8.exporters.ops.function import Function
from edge8.exporters.plan.choice import Step, Steps
from edge8.exporters.plan.encoding import Encoding, in_16_bits
from edge8.exporters.plan.forms.accuracy import grid, wanted
from edge8.exporters.plan.forms.recipe import FormBuilder

# No knot is added for an error of fewer codes than this, in an output of 8 or 16 bits.
CLOSE_ENOUGH = {8: 0.25, 16: 8.0}
# Pieces err all over the range, so they are not offered beyond this error while more would do.
TOO_ROUGH = {8: 2.0, 16: 512.0}
COUNTS = (4, 8, 16, 32, 64)


def pieces(count: int) -> FormBuilder:
    """At most this many pieces, for an input and output of either width."""

    def build(function: Function, reads: Encoding, writes: Encoding) -> Steps | None:
        wide_in, wide_out = (in_16_bits(reads), in_16_bits(writes))
        x, y = grid(reads), wanted(function, reads, writes)
        knots = _knots(x, y, count, CLOSE_ENOUGH[writes.bits] * writes.scale)
        heights = _heights(x, y, knots)
        error = np.abs(y - np.interp(x, x[knots], heights)).max() / writes.scale
        if error > TOO_ROUGH[writes.bits] and count < COUNTS[-1]:
            return None
        steps = [] if reads == wide_in else [Step("wide", "Convert", ("x",), encoding=wide_in)]
        source = steps[0].name if steps else "x"
        steps += _sum(source, x[knots], heights, wide_in, wide_out)
        if writes != wide_out:
            steps.append(Step("narrow", "Convert", (steps[-1].name,), encoding=writes))
        return tuple(steps)

    return build


def _knots(x: Array, y: Array, count: int, tolerance: float) -> list[int]:
    """Put each next knot where the pieces so far are furthest from the function."""
    knots = [0, len(x) - 1]
    while len(knots) <= count:
        errors = np.abs(y - np.interp(x, x[knots], y[knots]))
        if errors[worst := int(errors.argmax())] <= tolerance:
            break
        knots = sorted([*knots, worst])
    return knots


def _heights(x: Array, y: Array, knots: list[int]) -> Array:
    """Chords lie all on one side of a curve; moving them halves the error.

    A knot moves only as far as both its pieces gain, so straight stretches stay exact.
    """
    errors = y - np.interp(x, x[knots], y[knots])
    bows = np.array([(errors[a:b].max() + errors[a:b].min()) / 2 for a, b in pairwise(knots)])
    left, right = np.append(bows[0], bows), np.append(bows, bows[-1])
    return np.asarray(y[knots] + np.median([left, right, np.zeros_like(left)], axis=0))


def _sum(
    source: str, knots: Array, heights: Array, reads: Encoding, writes: Encoding
) -> list[Step]:
    """Each piece runs from minus to plus half its rise, so a constant is left to add."""
    rises = np.diff(heights)
    offset = float(heights[0] + rises.sum() / 2)
    sloping = np.flatnonzero(rises) if rises.any() else [0]
    # Saturating in mid-sum would be an error, and pieces reach at most this far.
    total = Encoding.covering(0, max(np.ptp(heights), writes.high / 2), bits=16)
    steps: list[Step] = []
    for i in sloping:
        half = float(knots[i + 1] - knots[i]) / 2
        span, slope = Encoding.covering(-half, half, bits=16), float(rises[i]) / (2 * half)
        # QNN drops an add of zero, and its saturation with it.
        shift = -float(knots[i]) - half or reads.scale / 32
        before = steps[-1].name if steps else None
        steps += [
            Step(f"ramp{i}", "Add", (source, shift), encoding=span),
            Step(f"piece{i}", "Mul", (f"ramp{i}", slope), encoding=total),
        ]
        if before:
            steps.append(Step(f"sum{i}", "Add", (before, f"piece{i}"), encoding=total))
    return [*steps, Step("y", "Add", (steps[-1].name, offset), encoding=writes)]
