"""Which samples calibrate, which steer a budget's search, and which the report sees."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from edge8.calibration.data.read import DataOptions, Samples, read_samples
from edge8.exporters.errors import Edge8Error
from edge8.exporters.sources.source import Captured
from edge8.reports.metrics.budget import Budget

HELD_BACK_SHARE, MOST_HELD_BACK = 0.2, 1000


@dataclass(frozen=True)
class Split:
    """`validation` is called last, so that no choice can depend on what it reads."""

    calibration: Samples
    trial: Samples | None
    validation: Callable[[], Samples]

    @classmethod
    def of(
        cls,
        samples: Samples,
        model: Captured,
        budget: Budget,
        validate: Any,
        labels: Any,
        options: DataOptions,
    ) -> Self:
        calibration, trial, held_back = _with_true_labels(samples, model), None, None
        if validate is None:
            calibration, held_back = _take(calibration, "for the report, which has no --validate")
        if set(budget.limits) - {"max_ram", "max_flash"}:
            budget.check_labels(calibration, "--data-labels")
            calibration, trial = _take(calibration, "for the budget's search")

        def validation() -> Samples:
            found = held_back or _with_true_labels(
                read_samples(
                    validate, model.inputs, replace(options, samples=None), labels, samples
                ),
                model,
            )
            budget.check_labels(found)
            return found

        if isinstance(validate, str | os.PathLike):
            validation()  # only to find its faults before the long work
        return cls(calibration, trial, validation)


def _with_true_labels(samples: Samples, model: Captured) -> Samples:
    """Folders are classes only if the model has as many."""
    widths = model.outputs[0].shape[-1:]
    if samples.classes and widths != (len(samples.classes),):
        return replace(samples, labels=None, classes=())
    return samples


def _take(samples: Samples, purpose: str) -> tuple[Samples, Samples]:
    """What is left, and the share that is held back."""
    if len(samples) < 2:
        raise Edge8Error(f"there are too few samples to hold some back {purpose}. Give more.")
    taken = samples.spread(min(max(round(HELD_BACK_SHARE * len(samples)), 1), MOST_HELD_BACK))
    rows = set(taken.rows)
    return samples.select(i for i, row in enumerate(samples.rows) if row not in rows), taken
