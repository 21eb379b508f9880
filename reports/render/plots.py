"""Where the marks of each plot go, in percent of its frame, so that text keeps its size on a phone.

The page's templates draw them as inline SVG.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from edge8.reports.diagnosis.record import Diagnosis, ValueCounts
from edge8.reports.metrics.intervals import Estimate
from edge8.reports.record import FileReport, FrontierPoint

CEILING_DB = 60.0  # above this an error is too small to matter, and would flatten the rest


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: tuple[float, ...]

    @classmethod
    def over(cls, values: Iterable[float], *, tight: bool = False) -> Axis:
        """About five round ticks. The axis ends on ticks, unless it is to be tight."""
        low, *_, high = sorted([*values] * 2)
        rough = (high - low or abs(high) or 1) / 5
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        first = math.floor(low / step)
        ticks = [n * step for n in range(first, max(math.ceil(high / step), first + 1) + 1)]
        if tight and high > low:
            return cls(low, high, tuple(tick for tick in ticks if low <= tick <= high))
        return cls(ticks[0], ticks[-1], tuple(ticks))

    def x(self, value: float) -> float:
        return round(100 * min(max((value - self.low) / (self.high - self.low), 0), 1), 2)

    def y(self, value: float) -> float:
        return round(100 - self.x(value), 2)


@dataclass(frozen=True)
class Plot:
    across: Axis
    up: Axis

    def path(self, xs: Iterable[float], ys: Iterable[float]) -> str:
        return " ".join(f"{self.across.x(x)},{self.up.y(y)}" for x, y in zip(xs, ys, strict=True))


@dataclass(frozen=True)
class TradeOff(Plot):
    """Each point is a file's position in the report, its latency and its accuracy."""

    label: str
    float_ms: float | None
    points: Sequence[tuple[int, float, Estimate]]


def trade_off(files: Sequence[FileReport]) -> TradeOff | None:
    """Latency from one machine only: the device if there is one, else this host."""
    on_device = any(file.device for file in files)
    timed = [
        (index, speed, file.fidelity)
        for index, file in enumerate(files)
        if file.fidelity and (speed := file.device if on_device else file.speed)
    ]
    if not timed:
        return None
    classes = all(found.class_scores for *_, found in timed)
    points = [(i, s.p50, (classes and found.agreement) or found.sqnr) for i, s, found in timed]
    ends = [end for *_, e in points for end in (e.value, e.low, e.high) if end is not None]
    ends = [*ends, 100] if classes else [0, *(min(end, 2 * CEILING_DB) for end in ends)]
    float_ms = timed[0][1].float_p50
    slowest = max(float_ms or 0, *(latency for _, latency, _ in points))
    label = "agreement with float, %" if classes else "SQNR, dB"
    return TradeOff(Axis.over([0, 1.05 * slowest]), Axis.over(ends), label, float_ms, points)


def frontier(points: Sequence[FrontierPoint]) -> Plot:
    return Plot(Axis.over(point.time for point in points), Axis.over(p.sqnr for p in points))


def along_network(diagnosis: Diagnosis) -> Plot:
    layers = diagnosis.layers
    levels = [level for layer in layers for level in (layer.added_sqnr, layer.piled_sqnr)]
    across = Axis.over([0.5, len(layers) + 0.5], tight=True)
    whole = tuple(tick for tick in across.ticks if tick == round(tick))
    up = Axis.over([0, *(min(max(level, -20), CEILING_DB) for level in levels)])
    return Plot(Axis(across.low, across.high, whole), up)


@dataclass(frozen=True)
class Distribution:
    across: Axis
    outline: str
    curve: str


def distribution(histogram: ValueCounts) -> Distribution:
    """Counts go on a log scale, where a lone outlier still shows."""
    across = Axis.over(histogram.span, tight=True)
    heights = [math.log1p(count) for count in histogram.counts]
    bars = Plot(Axis(0, len(heights), ()), Axis(0, 1.08 * max(heights), ()))
    edges = [edge for edge in range(len(heights) + 1) for _ in "ab"]
    outline = bars.path(edges, [0, *(height for height in heights for _ in "ab"), 0])
    curve = histogram.curve
    pairs = zip(curve.x, curve.y, strict=True) if curve else ()
    shown = [(x, y) for x, y in pairs if across.low <= x <= across.high]
    if not shown:
        return Distribution(across, outline, "")
    xs, ys = zip(*shown, strict=True)
    return Distribution(across, outline, Plot(across, Axis.over(ys, tight=True)).path(xs, ys))
