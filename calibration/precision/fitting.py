"""Fits a target's costs to the measured times of plans."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import optimize

from edge8.exporters.boundary import Array
from edge8.exporters.targets.target import Target, Work

# A cost that is e times its usual value counts as much as one plan's time being off by this share.
STIFFNESS = 0.08
# Beyond this share a plan's miss counts less, as the machine may have been disturbed.
OUTLIER = 0.05


def fit_rates(
    target: Target, works: Sequence[Work], times: Sequence[float]
) -> tuple[Mapping[str, float], float]:
    """The time for each unit of work, and the root mean square of the misses, in percent.

    Each cost is its usual value, times a factor for the machine and one of its own. So a cost that
    the plans say little about stays in proportion to the others.
    """
    kinds = sorted({*target.usual_rates, *(kind for work in works for kind in work)})
    usual = np.array([target.usual_rate(kind) for kind in kinds])
    shares = np.array([[work.get(kind, 0) for kind in kinds] for work in works]) * usual
    shares /= np.array(times)[:, None]
    used = shares.any(0)

    def factors(logs: Array) -> Array:
        own = np.zeros(len(kinds))
        own[used] = logs[1:]
        return np.asarray(np.exp(logs[0] + own))

    def misses(logs: Array) -> Array:
        return np.concatenate([np.log(shares @ factors(logs)), STIFFNESS * logs[1:]])

    start = np.r_[-np.median(np.log(shares.sum(1))), np.zeros(used.sum())]
    logs = optimize.least_squares(misses, start, loss="soft_l1", f_scale=OUTLIER).x
    rates = {
        kind: float(f"{rate:.3g}") for kind, rate in zip(kinds, usual * factors(logs), strict=True)
    }
    return rates, round(100 * float(np.sqrt(np.mean(misses(logs)[: len(works)] ** 2))), 1)
