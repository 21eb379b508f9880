"""The one interface of a metric, which budgets, verdicts and reports all use."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edge8.exporters.boundary import Array
from edge8.reports.metrics import intervals
from edge8.reports.metrics.intervals import Estimate

# A figure's spread comes from so many folds of the samples, if each then has a few.
FOLDS, SMALLEST_FOLD = 10, 3


@dataclass(frozen=True)
class Score:
    """Against labels, it also has the float model's figure, and what the file loses of that."""

    name: str
    value: Estimate
    unit: str = "%"
    reference: float | None = None
    drop: Estimate | None = None
    detail: str = ""


@dataclass(frozen=True)
class Metric:
    """`compare(wanted, got)` makes a record of one sample, and `total` a figure of many records.

    The figure is NaN where the records cannot give one.
    """

    name: str
    compare: Callable[[Any, Any], Any]
    total: Callable[[Sequence[Any]], float]
    unit: str = "%"
    detail: Callable[[Sequence[Any]], str] = lambda _: ""
    sign: int = 1  # -1 if less is better

    def loss(self, record: Any) -> float:
        """It ranks the samples."""
        return -self.sign * float(np.nan_to_num(self.total([record]), nan=self.sign * math.inf))

    def estimate(self, records: Sequence[Any], scenes: Array) -> Estimate:
        return by_folds(lambda rows: self.total([records[i] for i in rows]), scenes)

    def drop(self, before: Sequence[Any], after: Sequence[Any], scenes: Array) -> Estimate:
        def lost(rows: Sequence[int]) -> float:
            one, other = (self.total([records[i] for i in rows]) for records in (before, after))
            return self.sign * (one - other)

        return by_folds(lost, scenes)

    def score(
        self, records: Sequence[Any], scenes: Array, before: Sequence[Any] | None = None
    ) -> Score | None:
        """`before` are the float model's records, where both are held to labels."""
        if not math.isfinite(self.total(records)):
            return None
        score = Score(
            self.name, self.estimate(records, scenes), self.unit, detail=self.detail(records)
        )
        if before is None:
            return score
        return replace(score, reference=self.total(before), drop=self.drop(before, records, scenes))


def _percent(records: Sequence[Sequence[float]]) -> float:
    hits, count = np.sum([record[:2] for record in records], 0)
    return 100 * hits / count if count else math.nan


@dataclass(frozen=True)
class Share(Metric):
    """A record begins with its hits and its count."""

    total: Callable[[Sequence[Any]], float] = _percent

    def loss(self, record: Any) -> float:
        return float(record[1] - record[0])

    def estimate(self, records: Sequence[Any], scenes: Array) -> Estimate:
        hits, counts = _by_scene(records, scenes)
        return intervals.percent(hits[counts > 0], counts[counts > 0])

    def drop(self, before: Sequence[Any], after: Sequence[Any], scenes: Array) -> Estimate:
        (right, counts), (still, _) = (_by_scene(records, scenes) for records in (before, after))
        return intervals.paired_drop(right - still, counts)


def _by_scene(records: Sequence[Any], scenes: Array) -> list[Array]:
    return [np.bincount(scenes, [record[column] for record in records]) for column in (0, 1)]


def by_folds(figure: Callable[[Sequence[int]], float], scenes: Array) -> Estimate:
    """The figure of all samples, with the interval that its spread between folds gives."""
    value, count = float(figure(range(len(scenes)))), min(FOLDS, len({*scenes}) // SMALLEST_FOLD)
    folds = np.array(
        [figure(np.flatnonzero(scenes % count == i).tolist()) for i in range(count * (count > 1))]
    )
    if len(folds := folds[np.isfinite(folds)]) < 2:
        return Estimate(value)
    half = intervals.half_width(folds)
    return Estimate(value, value - half, value + half)
