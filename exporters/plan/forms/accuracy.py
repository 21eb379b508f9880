"""What a form's steps compute, and how far that is from the function."""

from collections.abc import Callable, Mapping
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from edge8.exporters.boundary import Array
from edge8.exporters.ops.function import Function
from edge8.exporters.ops.table import STEPS
from edge8.exporters.plan.choice import Step, Steps
from edge8.exporters.plan.encoding import Encoding

# How far, in codes, a kernel's fixed-point arithmetic may stray before it rounds.
PLAY = 0.3
# The 16-bit sigmoid and tanh interpolate in a table, and stray further.
TABLE_PLAY = 14.0
# The least distance between points of a 16-bit grid, in codes.
STRIDE = 8


@lru_cache(maxsize=256)
def grid(reads: Encoding) -> Array:
    """All 256 values of an int8 input. Of an int16 one, 1,500, most where functions bend."""
    if reads.bits == 8:
        return reads.levels
    sizes = np.linspace(0, -reads.low, 257), np.linspace(0, 12, 385), 1.1 ** np.arange(20, 109)
    positive = np.concatenate([*sizes[:2], sizes[2] * reads.scale])
    codes = reads.encode(np.append(-positive, positive)) // STRIDE * STRIDE
    return np.asarray(np.unique(codes) * reads.scale)


@lru_cache(maxsize=64)
def wanted(function: Function, reads: Encoding, writes: Encoding) -> Array:
    """The function on the grid, as far as the output can hold it.

    Where it is undefined any value will do, so the gap is bridged.
    """
    x = grid(reads)
    y = function.at(x).clip(writes.low, writes.high)
    defined = ~np.isnan(y)
    return np.interp(x, x[defined], y[defined]) if defined.any() else np.zeros_like(x)


def run_form(steps: Steps, x: Tensor, finish: Callable[[Tensor, Step], Tensor]) -> Tensor:
    """The result before the last rounding. `finish` rounds the result of each earlier step."""
    results, y = {"x": x}, x
    for step in steps:
        y = apply(step, results)
        results[step.name] = finish(y, step) if step is not steps[-1] else y
    return y


def apply(step: Step, results: Mapping[str, Tensor]) -> Tensor:
    given = [
        results[o] if isinstance(o, str) else results["x"].new_tensor(o) for o in step.operands
    ]
    evaluate = STEPS[step.op].evaluate
    return evaluate(*given, **step.attributes) if evaluate else given[0].to(results["x"].dtype)


def simulate(steps: Steps, x: Array, lean: int = 0) -> Array:
    """What the steps give for values on the input's grid, before the last rounding.

    With a `lean` of 1 or -1, every kernel strays as far as it may in that direction.
    """

    def stray(step: Step) -> float:
        if step.encoding is None or step.op in ("Lookup", "Relabel"):
            return 0.0
        interpolates = step.encoding.bits == 16 and STEPS[step.op].fixed
        return lean * (TABLE_PLAY if interpolates else PLAY) * step.encoding.scale

    def finish(y: Tensor, step: Step) -> Tensor:
        return (
            torch.from_numpy(step.encoding.round(y.numpy() + stray(step))) if step.encoding else y
        )

    y = run_form(steps, torch.from_numpy(x), finish).numpy()
    return y + stray(steps[-1]) if steps else y


def deviation(steps: Steps, function: Function, reads: Encoding, writes: Encoding) -> float:
    """The form's largest error before the last rounding, in steps of the output."""
    y = simulate(steps, grid(reads)).clip(writes.low, writes.high)
    errors = np.nan_to_num(y - wanted(function, reads, writes))
    return float(np.abs(errors).max() / writes.scale)


def bound(steps: Steps, function: Function, reads: Encoding, writes: Encoding) -> int:
    """By how many codes a runtime's result can differ from the exactly rounded function.

    It is never under 1: a result that falls midway between two codes may go to either.
    """
    exact = writes.encode(wanted(function, reads, writes)).astype(int)
    results = [np.nan_to_num(simulate(steps, grid(reads), lean)) for lean in (-1, 0, 1)]
    return max(int(np.abs(writes.encode(results) - exact).max()), 1)
