"""One target's share of `quantize`: the files that the search measures, and the one kept."""

import math
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from weakref import WeakKeyDictionary

from edge8.calibration.pipeline import Alternative, Goal, Pipeline
from edge8.calibration.statistics.probe import MOST_ELEMENTS
from edge8.calibration.swapping.choose import saving_from_swaps
from edge8.calibration.training.prepared import Prepared
from edge8.calibration.training.rounds import Training, draft_of, train
from edge8.deployment import Hardware
from edge8.exporters.plan.plan import Plan
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.targets.target import Target
from edge8.exporters.write import deploy, write_file
from edge8.reports.candidate import Written
from edge8.reports.metrics.speed import memory_of
from edge8.reports.metrics.verdict import COLLAPSED_SQNR, collapses, flaws
from edge8.reports.record import FrontierPoint
from edge8.trial import Outcome, Trial

# Above this, one plan is as good as another.
LOSSLESS_SQNR = 60
# Points of the frontier that are closer than this, in dB, are not worth telling apart.
LEAST_STEP = 2
UNTRAINED = "Training gained nothing on the samples held out from it, so this file is untrained."


@dataclass(frozen=True)
class Job:
    """What all targets share."""

    pipelines: Mapping[Target, Pipeline]
    trial: Trial
    scratch: Path
    hardware: Hardware
    training: Training | None = None
    prepared: Prepared | None = None

    def run(self, target: Target, path: Path, limit_memory: bool) -> Written:
        """Write the file at `path`, and whatever goes with it beside it."""
        if self.prepared:
            path.parent.mkdir(exist_ok=True)
            file = Written(path, target, plan := self.prepared.plan(), deploy(plan, path))
            return self.hardware.tried(file, self.trial, self.prepared.origin.example)
        pipeline, budget = self.pipelines[target], self.trial.budget
        outcomes = WeakKeyDictionary[Plan, Outcome]()

        def tried(plan: Plan) -> Outcome:
            if plan not in outcomes:
                with TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True) as folder:
                    write_file(plan, draft := Path(folder, path.name))
                    outcomes[plan] = self.trial(draft, target)
            return outcomes[plan]

        @cache
        def built(plan: Plan) -> Written:
            own = Path(mkdtemp(dir=self.scratch), path.name)
            return Written(own, target, plan, deploy(plan, own))

        limited = limit_memory and (budget.max_ram or budget.max_flash)
        fits = (lambda plan: self._fits(built(plan))) if limited else None
        goal = Goal(
            lambda plan: tried(plan).gap,
            budget.min_sqnr,
            bool(budget.accuracy_limits),
            fits,
            lambda plan: tried(plan).level,
        )
        found = untrained = pipeline.select(target, goal)
        if self.training:
            found = train(untrained, goal, self.training)
        plan, notes = found.plan, (UNTRAINED,) * bool(self.training and found is untrained)
        file = self.hardware.tried(built(plan), self.trial, pipeline.example)
        shutil.copytree(file.path.parent, path.parent, dirs_exist_ok=True)
        outcome, advice = tried(plan), None
        if any(flaws(outcome.fidelity)) or any(collapses(outcome.fidelity)):
            advice = _advice(pipeline, target, tried, bool(limited))
        return replace(
            file,
            path=path,
            notes=(*file.notes, *notes),
            draft=draft_of(found),
            frontier=tuple(_frontier(outcome, found.alternatives)),
            swap_saving=None if self.training and self.training.swaps else saving_from_swaps(found),
            advice=advice,
            vast=sum(pipeline.statistics.sizes.values()) > MOST_ELEMENTS,
        )

    def _fits(self, file: Written) -> bool:
        used, budget = memory_of(file.vela or open_file(file.path), file.plan), self.trial.budget
        pairs = zip(used, (budget.max_ram, budget.max_flash), strict=True)
        return all(size <= limit for size, limit in pairs if size and limit)


def _frontier(outcome: Outcome, others: Sequence[Alternative]) -> Iterator[FrontierPoint]:
    """The measured file anchors the predictions."""
    last = -math.inf
    by_signal = not any(output.by_task for output in outcome.fidelity.outputs)
    for other in others if by_signal and outcome.fidelity.aimed_sqnr is not None else ():
        sqnr = outcome.fidelity.worst_sqnr + other.gain
        if other.chosen:
            yield FrontierPoint(1.0, sqnr, None)
        elif (
            COLLAPSED_SQNR < sqnr < LOSSLESS_SQNR and min(abs(other.gain), sqnr - last) > LEAST_STEP
        ):
            last = sqnr
            yield FrontierPoint(other.time, sqnr, f"--min-sqnr {int(sqnr - outcome.margin - 0.5)}")


def _advice(
    pipeline: Pipeline, target: Target, tried: Callable[[Plan], Outcome], limited: bool
) -> str | None:
    """The flags that keep the file from being sound, if a file without them proves to be."""
    request = pipeline.request
    flags = {"--precision int8": request.only_int8, "--io": request.io_bits}
    named = [flag for flag, given in {**flags, "the memory limits": limited}.items() if given]
    if not named:
        return None
    free = pipeline.asked(replace(request, only_int8=False, io_bits=None))
    found = tried(free.select(target, Goal(lambda plan: tried(plan).gap)).plan).fidelity
    if any(flaws(found)) or any(collapses(found)):
        return None
    return f"Without {' and '.join(named)}, a trial file was sound, at {found.worst_sqnr:.1f} dB."
