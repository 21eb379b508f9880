"""A layer that does damage: its worst tensor, the likely cause, and the flags that mend it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from edge8.exporters.boundary import Array, Range
from edge8.exporters.graph.nodes import name_of
from edge8.exporters.ops.function import following_function
from edge8.exporters.plan.plan import Forecast
from edge8.reports.diagnosis.matching import by_channel
from edge8.reports.diagnosis.record import Curve, ValueCounts

BINS = 72
FEW_LEVELS = 16
OUTLIER = 10
COARSE_STEP = 0.25


@dataclass(frozen=True)
class RoundedTensor:
    """`chosen` is the range that the integers cover. Only our own files have a forecast."""

    chosen: Range
    forecast: Forecast | None = None

    @property
    def share(self) -> float | None:
        return self.forecast.share if self.forecast else None


def channel_spans(arrays: Sequence[Array]) -> tuple[float, float]:
    """How far the median channel reaches, and the widest."""
    alike = [rows for rows in map(by_channel, arrays) if len(rows) == len(by_channel(arrays[0]))]
    channels = np.concatenate(alike, axis=1)
    spans = channels.max(1, initial=0) - channels.min(1, initial=0)
    return (float(np.median(spans[spans > 0])), float(spans.max())) if spans.any() else (0, 0)


def worst_tensor(
    names: Sequence[str], rounded: Mapping[str, RoundedTensor], values: Mapping[str, list[Array]]
) -> str:
    """The planner's choice if it made one, else the tensor whose range suits it least."""

    def badness(name: str) -> tuple[float, float]:
        low, high = rounded[name].chosen
        return rounded[name].share or 0, (high - low) / (channel_spans(values[name])[0] or np.inf)

    return max((name for name in names if name in rounded), key=badness, default=names[-1])


def count_values(
    value: ir.Value, arrays: Sequence[Array], rounded: RoundedTensor | None
) -> ValueCounts:
    values = np.concatenate([array.ravel() for array in arrays]).astype("f8")
    ends = [values.min(), values.max(), *(rounded.chosen if rounded else ())]
    counts, edges = np.histogram(values, BINS, (min(ends), max(ends)))
    shown = name_of(value), (float(edges[0]), float(edges[-1])), tuple(counts.tolist())
    if rounded is None:
        return ValueCounts(*shown)
    low, high = rounded.chosen
    half_step = (high - low) / 510
    clipped = float(np.mean((values < low - half_step) | (values > high + half_step)))
    x, curve = np.linspace(edges[0], edges[-1], BINS + 1), None
    if function := following_function(value):
        curve = Curve(
            function.name, tuple(x.tolist()), tuple(np.nan_to_num(function.at(x)).tolist())
        )
    return ValueCounts(*shown, rounded.chosen, clipped, rounded.share, curve)


def cause(shown: ValueCounts, arrays: Sequence[Array], kernel: str, curved: bool) -> str:
    if shown.chosen is None:
        return "Its output is not rounded: the error comes from its weights or its rounded inputs."
    low, high = shown.chosen
    step = (high - low) / (65535 if kernel == "int16" else 255)
    typical, widest = channel_spans(arrays)
    levels, span = typical / (step or np.inf), f"{low:.3g} to {high:.3g}"
    # Below its range an activation is usually flat, so that clipping there is free.
    above = any(array.max() > high + step for array in arrays)
    clips = (shown.clipped or 0) > 0.001 and (above or shown.curve is None)
    if clips and widest > OUTLIER * typical and widest > 2 * (high - low):
        return (
            f"An outlier channel spans {widest:.3g}, {widest / typical:,.0f} times the typical "
            f"one. The range, {span}, serves the others and clips it."
        )
    if levels < FEW_LEVELS:
        return (
            f"A few large values set the range, {span}, and leave the typical channel only "
            f"{1 + int(levels)} of the integer levels."
        )
    if step > COARSE_STEP and curved:
        return (
            f"Its range, {span}, gives steps of {step:.2g}: too coarse for the activation that "
            "reads it, which bends near zero."
        )
    if clips:
        return f"{shown.clipped:.1%} of its values lie outside the range, and are clipped."
    return "No outlier stands out: the output is sensitive to ordinary rounding in this layer."
