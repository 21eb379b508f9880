"""Walks the frontier for the fastest plan that a measurement passes.

A prediction only says where to look next.
"""

import bisect
import math
from collections.abc import Callable, Sequence

from edge8.calibration.precision.frontier import Assignment, Frontier

# A plan with no more than this to spare, in dB, is near enough; the next try aims at a third of it.
SLACK = 0.9
# A plan is worth trying if it takes at most this share of the time of one that has passed.
WORTH_TRYING = 0.98
# A prediction may overstate the noise by this factor, which is one dB.
DOUBT = 1.26


def first_passing[T](candidates: Sequence[T], passes: Callable[[T], bool]) -> T:
    """By bisection; the last if none passes."""
    return candidates[bisect.bisect_left(candidates, True, hi=len(candidates) - 1, key=passes)]


def search(
    frontier: Frontier,
    start: Assignment,
    least_cost: float,
    gap: Callable[[Assignment], float],
    slack: float = SLACK,
) -> dict[Assignment, float]:
    """The gap of each assignment that was tried. None is cheaper than `least_cost`."""
    gaps: dict[Assignment, float] = {}
    trying: Assignment | None = start
    while trying:
        found = gaps[trying] = gap(trying)
        if -slack <= found <= 0:
            break
        wanted = trying.noise * 10 ** (-(found + slack / 3) / 10) if math.isfinite(found) else None
        failed = max((a.cost for a in gaps if gaps[a] > 0), default=-math.inf)
        passed = min((a.cost for a in gaps if gaps[a] <= 0), default=math.inf)
        if wanted and (found > 0 or trying.cost > least_cost):
            frontier.sharpen(wanted)
        left = [a for a in frontier if least_cost <= a.cost < WORTH_TRYING * passed]
        left = [a for a in left if a.cost > failed]
        if wanted is None:
            trying = left[len(left) // 2] if left else None
        else:
            near = left and (passed == math.inf or left[-1].noise <= DOUBT * wanted)
            last_resort = left[-1] if near else None
            trying = next((a for a in left if a.noise <= wanted), last_resort)
    return gaps
