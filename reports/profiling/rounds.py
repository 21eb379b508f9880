"""Time several calls against each other. Runs on devices too."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial

from edge8.exporters.runtimes.session import milliseconds

MIN_ROUNDS, MAX_ROUNDS = 6, 1000  # six are the fewest that bound a median with 95% confidence
WARM_UP_SHARE = 0.1

Rounds = list[list[float]]  # in each, the milliseconds of each call


def interleave(calls: Sequence[Callable[[], object]], seconds: float) -> Rounds:
    """Warm up, then time the calls in turn for about `seconds` in all, or `MIN_ROUNDS` rounds."""
    start = time.perf_counter()
    for _ in range(MAX_ROUNDS):
        for call in calls:
            call()
        if time.perf_counter() - start >= WARM_UP_SHARE * seconds:
            break

    def measure(call: Callable[[], object]) -> float:
        if len(calls) > 1:
            call()  # refill the caches that the previous file took
        return milliseconds(call)

    left = seconds - (time.perf_counter() - start)
    return in_rounds([partial(measure, call) for call in calls], left)


def in_rounds(
    measures: Sequence[Callable[[], float]], seconds: float, fewest: int = MIN_ROUNDS
) -> Rounds:
    """Take each file's measure of milliseconds in turn, until the time is up."""
    end = time.perf_counter() + seconds
    rounds: Rounds = []
    while len(rounds) < fewest or (len(rounds) < MAX_ROUNDS and time.perf_counter() < end):
        rounds.append([measure() for measure in measures])
    return rounds
