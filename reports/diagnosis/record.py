"""What a diagnosis finds. Plain data."""

from dataclasses import dataclass

from edge8.exporters.boundary import Range
from edge8.reports.diagnosis.drift import Drift


@dataclass(frozen=True)
class Curve:
    """The activation that reads a tensor, sampled across the tensor's extremes."""

    activation: str
    x: tuple[float, ...]
    y: tuple[float, ...]


@dataclass(frozen=True)
class ValueCounts:
    """A tensor's float values, counted in equal bins across `span`. Shares run from 0 to 1."""

    tensor: str
    span: Range
    counts: tuple[int, ...]
    chosen: Range | None = None
    clipped: float | None = None
    predicted_share: float | None = None
    curve: Curve | None = None


@dataclass(frozen=True)
class Finding:
    """`position` is its index in the diagnosis's layers.

    `alone_sqnr` is the output's SQNR when this layer's error is the only one. `remedy` is empty
    if none helps, and `gain` is the dB that it brought in simulation.
    """

    layer: str
    position: int
    ops: str
    kernel: str
    share: float
    alone_sqnr: float
    cause: str
    remedy: str
    histogram: ValueCounts
    gain: float | None = None


@dataclass(frozen=True)
class LayerError:
    """SQNRs in dB. `share` of the output's noise, from 0 to 1, is known where `alone_sqnr` is."""

    name: str
    ops: str
    kernel: str
    added_sqnr: float
    piled_sqnr: float
    alone_sqnr: float | None = None
    share: float | None = None


@dataclass(frozen=True)
class Diagnosis:
    """`layers` are those of the model's `total_layers` that could be matched in the file."""

    samples: int
    total_layers: int
    layers: tuple[LayerError, ...]
    findings: tuple[Finding, ...]
    drift: Drift
