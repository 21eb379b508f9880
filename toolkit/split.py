"""Which samples calibrate, and which the report sees."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np

from edge8.calibration.data.samples import Samples, turns_within
from edge8.calibration.data.scenes import with_scenes
from edge8.exporters.boundary import Array
from edge8.exporters.errors import Edge8Error
from edge8.exporters.runtimes.runner import Runner
from edge8.reports.metrics.budget import Budget
from edge8.reports.metrics.labels import with_true_labels
from edge8.reports.metrics.verdict import FEWEST_IN_ALL, FEWEST_MEASURED
from edge8.reports.tasks.task import Task

HELD_BACK_SHARE, MOST_HELD_BACK = 0.2, 1000


@dataclass(frozen=True)
class Split:
    """`validation` is called last, so that no choice can depend on what it reads."""

    calibration: Samples
    validation: Callable[[], Samples]

    @classmethod
    def of(
        cls,
        samples: Samples,
        reference: Runner,
        budget: Budget,
        validate: Any,
        read: Callable[[], Samples],
        task: Task | None,
    ) -> Self:
        option = "--labels" if validate is None else "--data-labels"
        own = with_true_labels(with_scenes(samples), reference, budget, option, task)
        if validate is None:
            calibration, held_back = hold_back(own)
            return cls(calibration, lambda: held_back)

        def validation() -> Samples:
            return with_true_labels(with_scenes(read()), reference, budget, "--labels", task)

        if isinstance(validate, str | os.PathLike):
            (validation := cache(validation))()  # only to find its faults before the long work
        return cls(own, validation)


def _hold_back_streams(samples: Samples, streams: Array) -> tuple[Samples, Samples]:
    """Whole streams; or, where there are few, their ends."""
    names, places, sizes = np.unique(streams, return_inverse=True, return_counts=True)
    taken = turns_within(streams) >= np.floor((1 - HELD_BACK_SHARE) * sizes[places]).clip(1)
    if len(names) >= FEWEST_MEASURED:
        chosen = np.random.default_rng(0).permutation(names)[: round(HELD_BACK_SHARE * len(names))]
        taken = np.isin(streams, chosen)
    return samples.select(np.flatnonzero(~taken)), samples.select(np.flatnonzero(taken))


def hold_back(samples: Samples) -> tuple[Samples, Samples]:
    """What is left, and a share of each class for the report. A scene stays on one side."""
    if len(samples) < 2:
        raise Edge8Error(
            "there are too few samples to hold some back for the report, which has no --validate. "
            "Give more."
        )
    assert samples.scenes is not None
    if samples.streams is not None:
        return _hold_back_streams(samples, samples.streams)
    scenes = samples.scenes if samples.distinct > 1 else np.arange(len(samples))
    firsts = np.random.default_rng(0).permutation(np.unique(scenes, return_index=True)[1])
    count = min(max(round(HELD_BACK_SHARE * len(firsts)), 1), MOST_HELD_BACK)
    count = max(count, FEWEST_MEASURED) if len(firsts) >= FEWEST_IN_ALL else count
    if samples.labels is not None:
        # The nth of a class of m has its turn at n / m, so a class's last is left to the end.
        _, classes, sizes = np.unique(
            samples.labels[firsts], return_inverse=True, return_counts=True
        )
        firsts = firsts[np.argsort((turns_within(classes) + 1) / sizes[classes], kind="stable")]
    taken = np.isin(scenes, scenes[firsts[:count]])
    return samples.select(np.flatnonzero(~taken)), samples.select(np.flatnonzero(taken))
