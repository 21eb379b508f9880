"""The error of one output, or of one part of it. Only a few numbers a sample are ever kept."""

from dataclasses import dataclass

import numpy as np

from edge8.calibration.statistics.signal import ALLOWANCE, Signal, column_axis
from edge8.exporters.boundary import Array
from edge8.reports.metrics import intervals
from edge8.reports.metrics.intervals import Estimate, decibels

# A sample of fewer values, or one this much fainter than the mean, is no yardstick for its error.
FEWEST_VALUES, FAINTEST = 16, 1e-3


@dataclass(frozen=True)
class PartError:
    """`varying_sqnr` counts as signal only what varies between samples. `columns` has the same
    for each column or channel, if there are few. Both are None where nothing varies.
    """

    name: str
    sqnr: Estimate
    largest_error: float
    varying_sqnr: float | None = None
    columns: tuple[float | None, ...] = ()


def dots(left: Array, right: Array) -> Array:
    return np.asarray(np.einsum("...i,...i->...", left, right, dtype="f8"))


class NoiseTally:
    def __init__(self, name: str) -> None:
        self.name, self.signal = name, Signal()
        self.rows: list[tuple[float, float, float]] = []  # signal, noise, the largest error
        self._by_column, self._values = np.zeros(1), 0

    def add(self, reference: Array, result: Array) -> None:
        errors = reference - result
        signal, error = reference.ravel(), errors.ravel()
        largest = max(error.max(initial=0), -error.min(initial=0))
        self.rows.append((float(dots(signal, signal)), float(dots(error, error)), float(largest)))
        self.signal.add(reference)
        self._values += reference.size
        if reference.size and (axis := column_axis(reference.shape)):
            columns = np.moveaxis(errors, axis, 0).reshape(reference.shape[axis], -1)
            if len(self._by_column) in (1, len(columns)):  # else the signal has no columns either
                self._by_column = self._by_column + dots(columns, columns)

    def error(self, scenes: Array) -> PartError:
        signal, noise, largest = np.array(self.rows).T
        share, columns = self.signal.share, self.signal.columns
        pairs = () if columns is None else zip(columns, self._by_column, strict=True)
        return PartError(
            self.name,
            intervals.sqnr(np.bincount(scenes, signal), np.bincount(scenes, noise)),
            float(largest.max()),
            share and decibels(share * signal.sum(), noise.sum()),
            tuple(None if np.isnan(energy) else decibels(energy, own) for energy, own in pairs),
        )

    def aimed_sqnr(self, error: PartError) -> float:
        """What calibration aims at: each quantity of a row at its own spread, else the whole."""
        whole = decibels(self.signal.yardstick, sum(noise for _, noise, _ in self.rows))
        allowance = 0 if self.signal.is_row else decibels(ALLOWANCE, 1)
        return min([whole, *(level + allowance for level in error.columns if level is not None)])

    def sample_levels(self) -> Array:
        """Each sample's SQNR."""
        signal, noise, _ = np.array(self.rows).T
        own = self._values >= FEWEST_VALUES * len(signal) and not self.signal.holds_probabilities
        signal = np.maximum(signal, FAINTEST * signal.mean()) if own else 0 * signal + signal.mean()
        return np.array([*map(decibels, signal, noise, strict=True)])
