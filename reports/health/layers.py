"""Turns the sums of each site into its figures."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from edge8.exporters.graph.nodes import name_of, op_of
from edge8.exporters.ops.function import function_of
from edge8.reports.health.record import LayerHealth
from edge8.reports.health.sums import Sums

# A channel whose slope never passes this is out in a flat tail.
DEAD_SLOPE = 1e-3
# An outlier's peak is this many times the median channel's, which then loses three of its bits.
OUTLIER_RATIO = 8.0


def describe_layers(
    tallies: Sequence[Sums], sqnr: Mapping[str, float | None], samples: int
) -> list[LayerHealth]:
    """`sqnr` is by the name of a site's tensor."""
    tallies = [tally for tally in tallies if tally.count]
    energies = [tally.gradient_energy for tally in tallies]
    strongest = max(filter(math.isfinite, energies), default=0.0)
    # Drift is measured from the first activation of the same function: gates go with gates.
    firsts = {t.site.op: t for t in reversed(tallies) if t.site.is_activation and _variance(t) > 0}
    return [_describe(t, firsts.get(t.site.op), strongest, sqnr, samples) for t in tallies]


def _describe(
    tally: Sums,
    first: Sums | None,
    strongest: float,
    sqnr: Mapping[str, float | None],
    samples: int,
) -> LayerHealth:
    site, tensor = tally.site, name_of(tally.site.value)
    if not tally.finite:
        return LayerHealth(
            site.name, tensor, site.op, site.is_activation, site.is_output, finite=False
        )
    dead = _dead(tally, samples)
    ratios = _peak_ratios(tally, dead)
    return LayerHealth(
        site.name,
        tensor,
        site.op,
        site.is_activation,
        site.is_output,
        channels=len(dead) or None,
        dead_channels=_indices(dead),
        outlier_channels=_indices(ratios > OUTLIER_RATIO),
        outlier_ratio=float(ratios.max()) if len(ratios) else None,
        saturated=None if tally.flat_below is None else tally.saturated / tally.count,
        sparsity=tally.zeros / tally.count,
        mean=tally.mean,
        variance=_variance(tally),
        mean_drift=(tally.mean - first.mean) / math.sqrt(_variance(first)) if first else None,
        variance_drift=_variance(tally) / _variance(first) if first else None,
        mean_slope=_finite(tally.slopes / tally.count) if site.is_activation else None,
        gradient=_finite(math.sqrt(tally.gradient_energy / strongest)) if strongest else None,
        int8_sqnr=sqnr.get(tensor),
    )


def _dead(tally: Sums, samples: int) -> Tensor:
    if tally.extremes is None:
        return torch.zeros(0, dtype=torch.bool)
    negated_low, high, steepest = tally.extremes
    still = (high + negated_low <= 1e-6 * high.abs()) & (samples > 1)
    node = tally.site.node
    jumps = op_of(node) == "Activation" and function_of(node).jumps
    dead: Tensor = still if jumps else still | (steepest < DEAD_SLOPE)
    return dead & tally.site.is_activation


def _peak_ratios(tally: Sums, dead: Tensor) -> Tensor:
    """Each channel's largest magnitude, over that of the median live channel."""
    if tally.extremes is not None:
        peaks = tally.extremes[:2].amax(0).double()
        live = peaks[~dead & (peaks > 0)]
        if len(live) > 2:
            return peaks / live.median()
    return torch.zeros(0)


def _variance(tally: Sums) -> float:
    return tally.deviations / tally.count


def _indices(mask: Tensor) -> tuple[int, ...]:
    return tuple(mask.nonzero().flatten().tolist())


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
