"""Measures a plan's file on calibration samples, and says how far it is from what is asked."""

import hashlib
import math
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from edge8.calibration.data.samples import Samples
from edge8.calibration.pipeline import Effort
from edge8.exporters.boundary import Array, Feed
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.runtimes.runner import FEWEST_SAMPLES, Runner
from edge8.exporters.targets.target import Target
from edge8.reports.candidate import fitting
from edge8.reports.metrics.budget import Budget, own_score, shortfalls
from edge8.reports.metrics.fidelity import Fidelity
from edge8.reports.metrics.parts import Part
from edge8.reports.metrics.tally import Tally, side_by_side
from edge8.reports.metrics.verdict import UNPROVEN, collapses, falls_short, flaws, judged
from edge8.reports.tasks.task import Task

# Roughly what a file and the float model get through together, as `Probe.work` counts.
WORK_A_SECOND, MOST_TRIED = 1.5e9, 1000
# And what an emulator gets through in ten seconds or so.
EMULATED_WORK = 3e8
# What is asked of the default plan's decisions, near-ties apart, in percent.
NEEDED_AGREEMENT = 97.0
# The default keeps at most this many dB in hand for chance.
MOST_MARGIN = 0.6
# Calibration has seen these samples, so others may do this many dB worse.
OPTIMISM = 0.5
# Decisions are too few to show a margin, so a limit on them must hold at this many times the error.
STRESS = 2.0
# Boxes, edges and doubtful characters are few, so such a task is tried on more samples.
SPARSE = 3
KEPT_BYTES = 2**28


def trial_size(work: int, budget: Budget, effort: Effort, task: Task | None) -> int:
    """How many samples to try each plan on. A budget is worth more time than the default."""
    seconds = 8 if budget.accuracy_limits else 0.25 if effort.quick else 1
    seconds *= SPARSE if task and task.decisive and not budget.accuracy_limits else 1
    return min(
        max(int(seconds * WORK_A_SECOND / work), int(FEWEST_SAMPLES * max(seconds, 0.5))),
        MOST_TRIED,
    )


@dataclass(frozen=True)
class Outcome:
    """`gap` is in dB, and negative if there is room to spare; infinite if only its sign is known.

    `margin` is what a limit on the SQNR would keep in hand.
    """

    fidelity: Fidelity
    gap: float
    margin: float

    @property
    def level(self) -> float:
        """The SQNR that counts: what the task feels, or else that of the worst output."""
        aimed = self.fidelity.aimed_sqnr
        return self.fidelity.worst_sqnr if aimed is None else aimed


@dataclass(frozen=True)
class Trial:
    """`reported` is the number of samples that the report will have, as far as that is known."""

    reference: Runner
    parts: Sequence[Part]
    samples: Samples
    budget: Budget
    reported: int
    work: int
    task: Task | None = None
    optimism: float = OPTIMISM
    _known: dict[bytes, list[Array]] = field(default_factory=dict)

    def _expected(self, feed: Feed) -> list[Array]:
        """The float model's outputs are the same for every plan, so they are kept if small."""
        key = hashlib.sha1(pickle.dumps(feed)).digest()
        outputs = self._known.get(key) or self.reference.run(feed)
        small = sum(y.nbytes for y in outputs) * len(self.samples) < KEPT_BYTES
        if small and not self.reference.session.random:
            self._known[key] = outputs
        return outputs

    def __call__(self, path: Path, target: Target) -> Outcome:
        runner, budget = open_file(path, like=self.reference), self.budget
        samples = fitting(self.reference, runner, self.samples)
        if runner.session.emulated:
            fewest = FEWEST_SAMPLES * (SPARSE if self.task and self.task.decisive else 1)
            samples = samples.spread(max(int(EMULATED_WORK / self.work), fewest))
        limits = budget.accuracy_limits
        plain, stressed = (
            Tally(self.reference.outputs, samples, self.parts, self.task) for _ in range(2)
        )
        on_decisions = bool(limits.keys() & {"min_agreement", "max_drop"}) and not (
            self.task and self.task.ranked
        )
        step = f"Trying a plan for {target.name}"
        for feed, expected, (results,) in side_by_side(
            self.reference, [runner], samples, step, self._expected
        ):
            plain.add(feed, expected, results)
            if on_decisions:
                stressed.add(feed, expected, [*map(_stressed, expected, results, strict=True)])
        found = plain.result()
        chance = found.worst_sqnr - (found.worst.low or found.worst_sqnr)
        margin = self.optimism + chance * math.sqrt(1 + len(samples) / self.reported)
        if not limits:
            aim = target.aim + self.optimism + min(chance, MOST_MARGIN)
            return Outcome(found, _gap_to_aim(found, aim), margin)
        own = own_score(budget, runner, samples)
        missed = shortfalls(budget, found, metric=own.value if own else None)
        if on_decisions:
            missed += shortfalls(
                Budget(None, budget.min_agreement, budget.max_drop), stressed.result()
            )
        faults = {fault.limit for fault in judged(budget, found, missed)} - {UNPROVEN}
        gap = -math.inf if budget.min_sqnr is None else budget.min_sqnr + margin - found.worst_sqnr
        return Outcome(found, math.inf if faults and gap <= 0 else gap, margin)


def _gap_to_aim(found: Fidelity, aim: float) -> float:
    gap = -math.inf if found.aimed_sqnr is None else aim - found.aimed_sqnr
    decisions = found.clear_agreement
    short = decisions and (decisions.high or 0) < NEEDED_AGREEMENT
    short = short or any(falls_short(found, NEEDED_AGREEMENT - 2))
    return math.inf if gap <= 0 and (short or any(flaws(found)) or any(collapses(found))) else gap


def _stressed(expected: Array, result: Array) -> Array:
    if expected.dtype.kind != "f" or expected.shape != result.shape:
        return result
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(expected), expected + STRESS * (result - expected), result)
