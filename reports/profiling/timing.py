"""What rounds of timing say of each file's latency."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy import special

from edge8.exporters.boundary import Feed
from edge8.exporters.errors import Edge8Error
from edge8.exporters.runtimes.runner import Runner
from edge8.reports.profiling.item import Item
from edge8.reports.profiling.rounds import Rounds, interleave


@dataclass(frozen=True)
class Latency:
    """Milliseconds a run. `ratio` is this file's time over the first's, with a 95% interval."""

    p50: float
    p90: float
    p99: float
    runs: int
    ratio: float
    ratio_low: float
    ratio_high: float

    @classmethod
    def of(cls, times: Any, first: Any) -> Self:
        """From the milliseconds of this file and of the first, in the same rounds."""
        p50, p90, p99 = (float(value) for value in np.percentile(times, (50, 90, 99)))
        # A round's two times met the same load, so their ratio is far steadier than either.
        ratios = np.sort(np.asarray(times) / np.asarray(first))
        # The sign test says how many to drop at each end, for a 95% interval on the median.
        cut = max(
            int((special.bdtr(np.arange(len(ratios)), len(ratios), 0.5) <= 0.025).sum()) - 1, 0
        )
        low, high = float(ratios[cut]), float(ratios[-1 - cut])
        return cls(p50, p90, p99, len(ratios), float(np.median(ratios)), low, high)


def latencies(rounds: Rounds) -> list[Latency]:
    columns = np.array(rounds).T
    return [Latency.of(column, columns[0]) for column in columns]


def time_files(runners: Sequence[Runner], feed: Feed, seconds: float = 2.0) -> list[Latency]:
    """Time the files in turn, for about `seconds` in all. Ratios are to the first."""
    for runner in runners:
        if not runner.timeable:
            raise Edge8Error(
                f"{runner.path}: time on {runner.runtime} is not the device's latency. "
                "Profile the file on the device."
            )
    return latencies(interleave([runner.bind(feed) for runner in runners], seconds))


def item_with_inputs(runner: Runner, feed: Feed, inputs: Path) -> Item:
    """Write the feed to `inputs` in the form that the runner's file stores."""
    np.savez(inputs, *runner.stored_inputs(feed))
    return Item(str(runner.path), str(runner.path), str(inputs))
