"""What the study finds. A later release may add fields, but never renames or removes one."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal


@dataclass(frozen=True)
class Spread:
    """A figure for each seed, their mean, and their standard deviation if there are several."""

    values: tuple[float, ...]
    mean: float
    deviation: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> Spread:
        return cls(tuple(values), fmean(values), stdev(values) if len(values) > 1 else None)

    def __format__(self, form: str) -> str:
        spread = "" if self.deviation is None else f" ± {self.deviation:{form.lstrip('+')}}"
        return f"{self.mean:{form}}{spread}"


@dataclass(frozen=True)
class Time:
    """Nanoseconds on this machine, or the cycles that a compiler estimates."""

    value: float
    unit: Literal["ns", "estimated cycles"]

    def __str__(self) -> str:
        if self.unit == "ns" and self.value >= 1000:
            return f"{self.value / 1000:,.1f} µs"
        return f"{self.value:,.{0 if self.value >= 100 else 2}f} {self.unit}"


@dataclass(frozen=True)
class FormResult:
    """One form on all 256 codes of an input range. Errors are in steps of the output, against
    the unrounded function, so that rounding alone gives a worst of 0.5.
    """

    form: str
    input_range: tuple[float, float]
    ops: tuple[str, ...]
    worst_error: float
    rms_error: float
    time_per_element: Time | None
    inputs: tuple[float, ...]
    outputs: tuple[float, ...]


@dataclass(frozen=True)
class NetworkResult:
    """Accuracies are percentages of the `samples` that ran; `drop` is float's less int8's."""

    samples: int
    accuracy: Spread
    drop: Spread
    agreement: Spread
    sqnr: Spread
    latency: Time | None


@dataclass(frozen=True)
class OnTarget:
    target: str
    forms: tuple[FormResult, ...]
    network: NetworkResult | None
    failure: str | None = None


@dataclass(frozen=True)
class CurveAndSlope:
    x: tuple[float, ...]
    y: tuple[float, ...]
    slope: tuple[float, ...]


@dataclass(frozen=True)
class ActivationResult:
    """An activation that mixes elements, or has weights, has no curve and no forms."""

    name: str
    curve: CurveAndSlope | None
    float_accuracy: Spread
    targets: tuple[OnTarget, ...]
