"""What any error in a tensor would cost, in constant memory, and the range that costs least.

Gradients are summed, with their signs, into bins of the tensor's value. An error that depends
only on the value, e(x), then costs ‖G·e‖². Unlike a sum of squared gradients, this counts errors
that pull together, as those of clipping do. Batches share rows: their signs are independent, so
adding them changes no expectation.
"""

import heapq
import math
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from edge8.exporters.boundary import Array
from edge8.exporters.ops.function import Function
from edge8.exporters.plan.encoding import Encoding

# Batches are added into so many rows. More would only steady an estimate that is steady enough.
ROWS = 32
# A bin is a float's sign, exponent and first four bits, so no range is needed in advance.
BINS = slice(16 * (127 - 24), 16 * (127 + 24))
_SIZES = ((np.arange(4096, dtype=np.int32)[BINS] << 19) + (1 << 18)).view(np.float32)
CENTRES = np.concatenate([_SIZES, -_SIZES]).astype(float)
# Candidate ranges, as fractions of the widest.
FRACTIONS = 2.0 ** -(np.arange(96) / 8)
HUGE = 1e30  # beyond this, a value is a mask
# In 16 bits there is room to spare, for inputs this many times as large as those seen.
WIDE_HEADROOM = 1.5
# Candidates reach this many times beyond what was seen.
HEADROOMS = 2.0 ** (np.arange(16, 0, -1) / 8)
# The gaps between the top quarter of the batches' peaks, or so many, show how far others may go.
TAIL_PEAKS = 12
# An unseen sample is a seen one, grown by e^(t·tail). These are the t, and their Laplace weights.
GROWTHS = np.arange(-4, 10.1, 0.5)
CHANCES = np.exp(-np.abs(GROWTHS)) / np.exp(-np.abs(GROWTHS)).sum()
# A range that is not priced leaves so many tails of room.
SAFE_TAILS = 3.0


def _bins(x: Array) -> Array:
    return np.asarray(x.view(np.uint32) >> 19).view(np.int32)


def _flat(*tensors: Tensor) -> list[Array]:
    """The elements of each, in the order in which the first lies in memory."""
    order = sorted(range(tensors[0].ndim), key=tensors[0].stride().__getitem__, reverse=True)
    return [x.cpu().numpy().transpose(order).ravel() for x in tensors]


class Histogram:
    """With a function, the gradients are those of its result, and errors are taken after it."""

    def __init__(self, function: Function | None = None, mask_below: float = -HUGE) -> None:
        self.function, self._mask_below = function, mask_below
        self.low, self.high = math.inf, -math.inf
        self.masked = False
        self.bounds = -math.inf, math.inf  # what no value can pass
        # The least tail that so few samples leave room for. With None, no others will come.
        self.doubt: float | None = None
        self._tops: tuple[list[float], list[float]] = [], []  # heaps, of the lows negated
        # The range must hold these, for the gradient does not show what clipping them costs.
        self.firm_low = self.firm_high = 0.0
        self._sums = np.zeros((ROWS, 2, BINS.stop - BINS.start), np.float32)
        # How often each bin held the largest value that the output felt.
        self._peaks = np.zeros(self._sums.shape[1:])
        self._peak_energy = [0.0, 0.0]
        self._batches = self._elements = 0

    def add(self, x: Tensor, gradient: Tensor) -> None:
        self._elements += x.numel()
        self._batches += 1
        if not x.numel():
            return
        values, gradients = _flat(x, gradient)
        self._extend(values)
        bins, weights = torch.from_numpy(_bins(values)), torch.from_numpy(gradients)
        sums = torch.bincount(bins, weights, minlength=8192).numpy().reshape(2, -1)[:, BINS]
        self._sums[self._batches % ROWS] += sums
        for side, felt in enumerate(sums):
            for peak in felt.nonzero()[0][-1:]:
                self._peaks[side, peak] += 1
                self._peak_energy[side] += float(felt[peak]) ** 2

    def extend(self, x: Tensor) -> None:
        """Note the extremes alone, for a histogram that will `follow` another."""
        self._extend(*_flat(x))

    def _extend(self, x: Array) -> None:
        low, high = map(float, torch.from_numpy(x).aminmax())
        if not (low > self._mask_below and high < HUGE):
            self.masked = True
            x = np.where((x > self._mask_below) & (x < HUGE), x, 0)
            low, high = float(x.min()), float(x.max())
        self.low, self.high = min(self.low, low), max(self.high, high)
        for tops, peak in zip(self._tops, (-low, high), strict=True):
            (heapq.heappush if len(tops) <= TAIL_PEAKS else heapq.heappushpop)(tops, max(peak, 0))

    def follow(self, source: Self) -> None:
        """Take the sums of a function's input, and move each to the bin of its result."""
        results = source._after(CENTRES.clip(*source.extremes)).astype(np.float32)
        side, size = np.divmod(_bins(results), 4096)
        kept = np.flatnonzero(source._used & (size >= BINS.start) & (size < BINS.stop))
        place = (side[kept], size[kept] - BINS.start)
        np.add.at(self._sums.transpose(1, 2, 0), place, source._sums.reshape(ROWS, -1).T[kept])
        np.add.at(self._peaks, place, source._peaks.ravel()[kept])
        self._peak_energy, self._batches = source._peak_energy, source._batches
        self._elements = source._elements

    def hold(self, share: float) -> None:
        """Let no range cut the values that the output felt to under this share of their size."""
        low, high = self.function.active if self.function else (-math.inf, math.inf)
        felt = CENTRES[self._peaks.ravel() > 0].clip(max(self.low, low), min(self.high, high))
        self.firm_low = min(self.firm_low, share * felt.min(initial=0))
        self.firm_high = max(self.firm_high, share * felt.max(initial=0))

    @property
    def extremes(self) -> tuple[float, float]:
        """The range that holds zero and everything seen, masks apart."""
        return min(self.low, self.firm_low), max(self.high, self.firm_high)

    def tail(self, side: int) -> float:
        """By what share of the extreme a new peak passes it, if it does. Side 0 is the low one."""
        tops = sorted(self._tops[side])[-max(self._batches // 4, 2) - 1 :]
        excess = float(np.mean(tops[1:]) - tops[0]) / tops[-1] if tops[1:] and tops[-1] else 0.0
        return 0.0 if self.doubt is None else max(excess, self.doubt)

    @property
    def likely(self) -> tuple[float, float]:
        """The range that nearly every new sample stays in."""
        ends = [end * (1 + SAFE_TAILS * self.tail(side)) for side, end in enumerate(self.extremes)]
        return max(ends[0], self.bounds[0]), min(ends[1], self.bounds[1])

    @cached_property
    def _table(self) -> tuple[Array, Array]:
        sums = self._sums.reshape(ROWS, -1) / math.sqrt(max(self._batches, 1))
        return CENTRES[self._used].clip(*self.extremes), sums[:, self._used].astype(float)

    @cached_property
    def _used(self) -> Array:
        return np.asarray(self._sums.any(0).ravel())

    @property
    def values(self) -> Array:
        """The values for which `noise` wants errors."""
        return self._table[0]

    def noise(self, errors: Array) -> Array:
        """The cost of each column of errors."""
        return np.asarray(np.square(self._table[1] @ np.nan_to_num(errors)).sum(0))

    @cached_property
    def sensitivity(self) -> float:
        """The cost of independent errors of variance 1."""
        return float(np.square(self._table[1]).sum())

    @cached_property
    def best(self) -> tuple[Encoding, float]:
        """The int8 encoding of least noise, and that noise. Each is scored as it will be used."""
        low, high = self.extremes
        widest = Encoding.covering(low, high)
        if not len(self.values) or low == high:
            return widest, 0.0
        scales = widest.scale * np.append(HEADROOMS, FRACTIONS)
        below = np.arange(0 if high > 0 else 255, 256 if low < 0 else 1)[:, None]
        lows, highs = -below * scales, (255 - below) * scales
        noise = self._rounding(scales) + self._clipping(low, lows) + self._clipping(high, highs)
        noise[(lows > 0.99 * self.firm_low) | (highs < 0.99 * self.firm_high)] = np.inf
        if self.bounds[1] < math.inf and low == 0:  # a clip may count on its range to saturate
            noise[highs > max(self.bounds[1], 1.0001 * widest.high)] = np.inf
        # Where nothing tells candidates apart, as in a flat tail, clip the least.
        clipped = np.maximum(lows - low, 0) + np.maximum(high - highs, 0)
        score = (noise + 1e-30) * (1 + 1e-3 * clipped / (high - low))
        row, column = np.unravel_index(score.argmin(), score.shape)
        return Encoding(float(scales[column]), int(below[row, 0]) - 128), float(noise[row, column])

    @property
    def wide(self) -> Encoding:
        ends = np.array([self.extremes, np.divide(self.likely, WIDE_HEADROOM)])
        ends = ends.clip(*self.function.active) if self.function else ends
        return Encoding.of_constant(WIDE_HEADROOM * ends, bits=16)

    def _after(self, x: Array) -> Array:
        return np.nan_to_num(self.function.at(x), posinf=HUGE, neginf=-HUGE) if self.function else x

    def _rounding(self, scales: Array) -> Array:
        x, spread = self.values[:, None], scales / math.sqrt(12)
        weights = np.square(self._table[1]).sum(0)
        if self.function:
            sides = (
                self._after((x + side).clip(self.low, self.high)) for side in (spread, -spread)
            )
            return np.asarray(weights @ np.square(np.subtract(*sides) / 2))
        lost = np.abs(x) < scales / 2  # these become zero, all in the same direction
        return np.asarray(weights @ ~lost * spread**2 + self.noise(x * lost))

    def _clipping(self, extreme: float, limits: Array) -> Array:
        if extreme == 0:
            return np.zeros(limits.shape)
        fractions = np.append(FRACTIONS, 0)[::-1]
        x, marks = self.values[:, None], extreme * fractions
        errors = (self._after(marks) - self._after(x)) * (x / extreme > fractions)
        # A lone outlier's gradient is one noisy draw, so it counts at least as a typical one.
        typical = self._peak_energy[extreme < 0] / self._batches**2
        peaks = self._peaks.ravel()[self._used] * min(typical, self.sensitivity / self._elements)
        roots = np.sqrt(np.maximum(self.noise(errors), peaks @ errors**2))
        # Growing a sample is shrinking the limit, and growing the error.
        side, shares = int(extreme > 0), np.append(HEADROOMS, fractions[::-1])[::-1]
        growths = np.exp(self.tail(side) * GROWTHS).clip(max=max(self.bounds[side] / extreme, 1))
        noise = (growths * np.interp(shares[:, None] / growths, fractions, roots)) ** 2 @ CHANCES
        return np.asarray(np.interp(limits / extreme, shares, np.sqrt(noise)) ** 2)
