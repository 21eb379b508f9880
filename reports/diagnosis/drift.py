"""Whether validation data lies where calibration data did. If not, preprocessing often differs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from edge8.exporters.boundary import Array, Range

SLACK = 0.05  # of the calibrated span: new samples always reach a little further
ALARMING_SHARE = 0.02
NARROW = 0.25


@dataclass(frozen=True)
class TensorDrift:
    """`outside` is the share of values, from 0 to 1, clearly beyond the calibrated range."""

    name: str
    calibrated: Range
    seen: Range
    outside: float


@dataclass(frozen=True)
class Drift:
    inputs: tuple[TensorDrift, ...]
    inner_checked: int
    inner_outside: int
    warning: str | None


def drift_of(name: str, calibrated: Range, arrays: Iterable[Array]) -> TensorDrift:
    low, high = calibrated
    slack = SLACK * (high - low)
    least, most, outside, total = np.inf, -np.inf, 0, 0
    for array in arrays:
        smallest, largest = float(array.min()), float(array.max())
        least, most, total = min(least, smallest), max(most, largest), total + array.size
        if smallest < low - slack or largest > high + slack:
            outside += int(np.count_nonzero((array < low - slack) | (array > high + slack)))
    return TensorDrift(name, calibrated, (least, most), outside / total)


def find_drift(
    inputs: Sequence[TensorDrift], extremes: Mapping[str, Range], values: Mapping[str, list[Array]]
) -> Drift:
    inner = [drift_of(name, extremes[name], values[name]) for name in extremes if name in values]
    outside = sum(tensor.outside > ALARMING_SHARE for tensor in inner)
    signs = [sign for sign in map(input_sign, inputs) if sign]
    if outside > max(len(inner) / 4, 1):
        signs.append(f"{outside} of {len(inner)} inner tensors go beyond their calibrated ranges")
    advice = "Check that calibration and validation data are preprocessed alike."
    warning = f"{signs[0]}. {advice}" if signs else None
    return Drift(tuple(inputs), len(inner), outside, warning)


def input_sign(tensor: TensorDrift) -> str | None:
    (low, high), (least, most) = tensor.calibrated, tensor.seen
    spans = f"spans {least:.3g} to {most:.3g}, but was calibrated on {low:.3g} to {high:.3g}"
    if tensor.outside > ALARMING_SHARE:
        return f"Input {tensor.name!r} {spans}: {tensor.outside:.0%} of its values fall outside"
    if max(most, 0) - min(least, 0) < NARROW * (high - low):
        return f"Input {tensor.name!r} only {spans}"
    return None
