"""What a file must achieve, and by how much it falls short."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cache
from typing import cast

from edge8.calibration.data.samples import Samples
from edge8.exporters.boundary import Array, Feed
from edge8.exporters.errors import Edge8Error
from edge8.exporters.runtimes.runner import Runner
from edge8.reports.generation import Generation
from edge8.reports.metrics.fidelity import Fidelity
from edge8.reports.metrics.intervals import Estimate
from edge8.reports.tasks.metric import Metric, Score

OwnMetric = Callable[[Callable[[Feed], list[Array]], Samples], float]


@dataclass(frozen=True)
class Budget:
    """Limits in dB, percent, points of top-1, and bytes.

    `metric(run, samples)` is the user's own figure, higher being better; `run(feed)` gives the
    outputs for a batch. It is reported even without `min_metric`.
    """

    min_sqnr: float | None = None
    min_agreement: float | None = None
    max_drop: float | None = None
    max_ram: int | None = None
    max_flash: int | None = None
    metric: OwnMetric | None = None
    min_metric: float | None = None

    def __post_init__(self) -> None:
        for name, limit in self.limits.items():
            if not math.isfinite(limit):
                raise Edge8Error(f"{flag(name)} is {limit}. Give a finite number")
            if name in ("max_ram", "max_flash") and limit <= 0:
                raise Edge8Error(f"{flag(name)} is {limit}. Give a positive number of bytes")
        if self.min_agreement is not None and not 1 < self.min_agreement <= 100:
            raise Edge8Error(
                f"--min-agreement is {self.min_agreement:g}, but it is a percentage above 1 and "
                "up to 100. For 95%, give 95"
            )
        if self.min_metric is not None and self.metric is None:
            raise Edge8Error("min_metric has no metric to measure. Give metric= as well")

    @property
    def limits(self) -> dict[str, float]:
        """The limits that are set."""
        given = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "metric"}
        return {name: float(limit) for name, limit in given.items() if limit is not None}

    @property
    def accuracy_limits(self) -> dict[str, float]:
        return {k: limit for k, limit in self.limits.items() if k not in ("max_ram", "max_flash")}

    def check_labels(self, samples: Samples, option: str = "--labels") -> None:
        """The cheap check before long work."""
        if self.max_drop is not None and samples.labels is None and samples.truth is None:
            raise Edge8Error(
                f"--max-drop compares accuracy, which needs labels. Give {option}, "
                "or use --min-agreement"
            )


@dataclass(frozen=True)
class Shortfall:
    """`limit` is a field of `Budget`, or a ground of `verdict`. `gap` is in the limit's unit."""

    limit: str
    message: str
    gap: float | None = None


def flag(limit: str) -> str:
    return limit if limit == "min_metric" else "--" + limit.replace("_", "-")


def shortfalls(
    budget: Budget,
    fidelity: Fidelity | Generation,
    *,
    metric: float | None = None,
    ram: int | None = None,
    flash: int | None = None,
) -> list[Shortfall]:
    """The limits that a measured file misses.

    Memory limits are checked only where `ram` and `flash` are given.
    """
    found = []
    if isinstance(fidelity, Generation):
        kept, accuracy, sqnr = (
            cast(Score | None, Score("agreement", fidelity.agreement)),
            None,
            None,
        )
    else:
        kept, accuracy, sqnr = fidelity.kept, fidelity.accuracy, fidelity.worst_sqnr
    agreement = kept.value.value if kept else None
    drop = accuracy.drop.value if accuracy and accuracy.drop else None
    figure, unit = (kept.name, kept.unit) if kept else ("agreement", "%")
    figures = {
        "min_sqnr": ("SQNR", sqnr, "{:.2f} dB", "{:.2f} dB"),
        "min_agreement": (figure, agreement, "{:.2f}" + unit, "{:.2f} points"),
        "max_drop": (
            f"the drop in {accuracy.name if accuracy else 'accuracy'}",
            drop,
            "{:.2f} points",
            "{:.2f} points",
        ),
        "max_ram": ("RAM", ram, "{:,.0f} bytes", "{:,.0f} bytes"),
        "max_flash": ("flash", flash, "{:,.0f} bytes", "{:,.0f} bytes"),
        "min_metric": ("your metric", metric, "{:.4g}", "{:.4g}"),
    }
    for name, limit in budget.limits.items():
        noun, value, form, gap_form = figures[name]
        if value is None and name in ("max_ram", "max_flash"):
            continue
        if value is None or not math.isfinite(value):
            found.append(unmeasured(name, f"{noun} has no value for this model and data"))
            continue
        floor = name.startswith("min")
        gap = limit - value if floor else value - limit
        if gap > 1e-9:
            miss = f"{gap_form.format(gap)} {'short of' if floor else 'over'}"
            message = f"{noun} is {form.format(value)}, {miss} {flag(name)} {limit:.10g}"
            found.append(Shortfall(name, message, gap))
    return found


def unmeasured(limit: str, why: str) -> Shortfall:
    """A limit that cannot be checked is not met."""
    return Shortfall(limit, f"{flag(limit)} cannot be checked: {why}")


def own_score(
    budget: Budget, runner: Runner, samples: Samples, interval: bool = False
) -> Estimate | None:
    """The user's metric runs the file itself, so a sample's record is only its place."""
    if not (metric := budget.metric):
        return None

    @cache
    def total(rows: tuple[int, ...]) -> float:
        if len(rows) < len(samples) and not interval:
            return math.nan
        runner.session.rewind()
        # A fold may lack what the metric needs, such as a second class.
        with suppress(*[Exception] * (len(rows) < len(samples))):
            return float(metric(runner.run, samples.select(rows)))
        return math.nan

    own = Metric("your metric", lambda *_: None, lambda rows: total((*rows,)), unit="")
    score = own.score(range(len(samples)), samples.scene_numbers)
    return score.value if score else None
