"""What counts as an output's signal: what varies between samples, at the positions that are real.

Calibration weighs noise against it, and the report judges by it.
"""

import math
import re
from collections.abc import Mapping

import numpy as np

from edge8.exporters.boundary import Array

# So many columns of a row, or channels of a map, may each be a quantity with a unit of its own.
MOST_COLUMNS, MOST_CHANNELS = 64, 8
# So many of a wide output's elements tell how much of it varies.
WATCHED_ELEMENTS = 1 << 14
# A smaller share of the energy is float32's own rounding.
LEAST_SHARE = 1e-12
# A wide output, such as an embedding, may have 7 dB less on what varies than on the whole.
ALLOWANCE = 5.0
PADDING_MASK = re.compile(r"(?i)((attention|attn|input)_?)?mask")


def column_axis(shape: tuple[int, ...]) -> int | None:
    """Where an output of this shape has its few columns or channels, if it does."""
    if 0 < len(shape) <= 3 and shape[-1] <= MOST_COLUMNS:
        return -1
    axes = (1, -1) if len(shape) > 2 else ()
    return next((axis for axis in axes if shape[axis] <= MOST_CHANNELS), None)


def real_positions(feed: Mapping[str, Array], shape: tuple[int, ...]) -> Array | None:
    """Where an output has a row for each token, the mask that tells those from padding."""
    for name, mask in feed.items():
        if PADDING_MASK.fullmatch(name) and mask.ndim == 2 and mask.shape == shape[:2]:
            one_run = (np.abs(np.diff(mask.astype(int))).sum(1) <= 1).all()
            if one_run and np.isin(mask, (0, 1)).all() and mask.any(1).all():
                return mask.astype(bool)
    return None


class Signal:
    """Add one sample at a time. Each element has a mean of its own, as far as shapes agree."""

    def __init__(self) -> None:
        self.samples, self.energy = 0, 0.0
        self.is_row, self._has_columns = True, True
        self._sums = np.zeros((4, 0, 0))  # counts, values, squares and non-zeros
        self._unit_range = self._sums_to_one = True

    def add_batch(self, x: Array, feed: Mapping[str, Array]) -> None:
        x, size = np.nan_to_num(np.atleast_1d(x), True, 0, 0, 0), len(next(iter(feed.values())))
        real = real_positions(feed, x.shape)
        for row, sample in enumerate(x[:, None] if len(x) == size else [x]):
            self.add(sample if real is None else sample[:, real[row]])

    def add(self, x: Array) -> None:
        if not x.size:
            return
        axis, flat = column_axis(x.shape), x.ravel()
        self.energy += float(np.einsum("i,i", flat, flat, dtype=float))
        self.is_row &= x.size == x.shape[-1]
        self._has_columns &= axis is not None
        rows = np.moveaxis(x, axis or -1, -1).reshape(-1, x.shape[axis or -1])
        stride = math.ceil(x.size / WATCHED_ELEMENTS) | 1
        rows = (rows[:, ::stride] if axis is None else rows[::stride]).astype(float)
        self._unit_range &= bool(rows.min() >= 0 and rows.max() <= 1)
        self._sums_to_one &= self._unit_range and np.allclose(rows.sum(1), 1, atol=0.02)
        new = np.array([np.ones_like(rows), rows, rows**2, rows != 0])
        old = self._sums if self.samples else 0 * new
        differing = tuple(axis for axis in (1, 2) if old.shape[axis] != new.shape[axis])
        self._has_columns &= 2 not in differing
        self._sums = old.sum(differing, keepdims=True) + new.sum(differing, keepdims=True)
        self.samples += 1

    def _energies(self) -> tuple[Array, Array]:
        """By column: what varies, and all."""
        counts, values, squares, _ = self._sums
        varying = (squares - values**2 / counts) * counts / np.maximum(counts - 1, 1)
        return varying.sum(0), squares.sum(0)

    @property
    def share(self) -> float | None:
        """Of the energy, that which varies; None if none does."""
        varying, whole = (float(energies.sum()) for energies in self._energies())
        return (
            min(varying / whole, 1) if self.samples > 1 and varying > LEAST_SHARE * whole else None
        )

    @property
    def holds_probabilities(self) -> bool:
        """Those have one unit, so a rare class's small spread does not count."""
        counts, values, squares, _ = self._sums.sum(1)
        skewed = (squares * counts > 2 * values**2).any()
        return self._unit_range and bool(self._sums_to_one or skewed or len(counts) == 1)

    @property
    def columns(self) -> Array | None:
        """The energy that varies in each column; NaN in one that is constant or mostly zero."""
        if not self._has_columns or self.share is None or self.holds_probabilities:
            return None
        (varying, whole), (counts, *_, filled) = self._energies(), self._sums.sum(1)
        counted = (varying > LEAST_SHARE * whole) & (2 * filled > counts)
        return np.asarray(np.where(counted, varying * self.energy / whole.sum(), np.nan))

    @property
    def yardstick(self) -> float:
        """The energy that the noise of the whole is held against."""
        return self.energy * min(ALLOWANCE * (self.share or 1), 1)

    @property
    def weights(self) -> Array:
        """For each column or for all: the factor that makes an error a share of the signal."""
        if (columns := self.columns) is None or np.isnan(columns).all():
            return np.asarray(self.yardstick**-0.5)
        own = columns * np.count_nonzero(~np.isnan(columns)) * (1 if self.is_row else ALLOWANCE)
        return np.asarray(np.fmin(own, self.yardstick) ** -0.5)

    @property
    def is_settled(self) -> bool:
        """Whether more samples would hardly change the weights."""
        return self.samples >= 64 or (self.samples > 1 and int(self._sums[0].sum()) >= 2048)
