"""95% intervals over samples, so that chance is not read as a loss."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from edge8.exporters.boundary import Array

Z = float(special.ndtri(0.975))
EXACT_DB = 200.0  # stands for "no error at all", which JSON cannot hold


@dataclass(frozen=True)
class Estimate:
    """A figure and its 95% interval. One sample gives no interval."""

    value: float
    low: float | None = None
    high: float | None = None


def decibels(signal: float, noise: float) -> float:
    if noise <= 0:
        return EXACT_DB
    return float(np.clip(10 * math.log10(max(signal / noise, 1e-30)), -EXACT_DB, EXACT_DB))


def half_width(deviations: Array) -> float:
    """Student's interval for a mean."""
    count = len(deviations)
    return float(special.stdtrit(count - 1, 0.975) * deviations.std(ddof=1)) / math.sqrt(count)


def sqnr(signal: Array, noise: Array) -> Estimate:
    """From each sample's two energies; the interval is the delta method's.

    A sample's noise has a long tail, of which few samples show little. So the lower end also
    allows for one more sample that is as bad as the worst.
    """
    value = decibels(signal.sum(), noise.sum())
    if len(signal) < 2 or not signal.any() or not noise.any():
        return Estimate(value)
    half = 10 / math.log(10) * half_width(signal / signal.mean() - noise / noise.mean())
    unseen = decibels(noise.sum() + noise.max() - noise.mean(), noise.sum())
    return Estimate(value, value - half - unseen, value + half)


def mean_cosine(sums: Array, counts: Array) -> Estimate:
    value = float(sums.sum() / counts.sum())
    if len(sums) < 2:
        return Estimate(value)
    half = half_width((sums - value * counts) / counts.mean())
    return Estimate(value, max(value - half, -1.0), min(value + half, 1.0))


def percent(hits: Array, counts: Array) -> Estimate:
    """Wilson's interval. Positions within one sample count only as far as they are independent."""
    total = float(counts.sum())
    share = float(hits.sum()) / total
    variance = float(np.square(hits - share * counts).sum()) / total**2
    n = float(np.clip(share * (1 - share) / variance if variance else 0, len(hits), total))
    centre = (share + Z**2 / (2 * n)) / (1 + Z**2 / n)
    half = Z * math.sqrt(share * (1 - share) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return Estimate(100 * share, 100 * max(centre - half, 0.0), 100 * min(centre + half, 1.0))


def paired_drop(lost: Array, counts: Array) -> Estimate:
    """Points lost on the same samples. After Agresti and Min, it never has zero width."""
    total = float(counts.sum())
    share = float(lost.sum()) / total
    half = Z * math.sqrt(float(np.square(lost - share * counts).sum()) + 1) / total
    return Estimate(100 * share, 100 * max(share - half, -1.0), 100 * min(share + half, 1.0))
