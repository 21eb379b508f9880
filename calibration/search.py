"""Looks along a frontier for the fastest plan that a measurement passes."""

import bisect
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def first_passing(candidates: Sequence[T], passes: Callable[[T], bool]) -> T:
    """By bisection; the last if none passes."""
    return candidates[bisect.bisect_left(candidates, True, hi=len(candidates) - 1, key=passes)]


def search(
    frontier: Sequence[T],
    default: T,
    is_accurate: Callable[[T], bool] | None,
    fits: Callable[[T], bool] | None,
) -> T:
    """`frontier` runs from the fastest to the most accurate, which also needs the most memory."""
    if is_accurate:
        return first_passing(frontier, is_accurate)
    if fits and not fits(default) and fits(frontier[0]):
        return first_passing(frontier[: frontier.index(default)][::-1], fits)
    return default
