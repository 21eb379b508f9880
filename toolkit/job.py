"""One target's share of `quantize`: the files that the search measures, and the one kept."""

import shutil
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from edge8.calibration.data.samples import Samples
from edge8.calibration.pipeline import Pipeline
from edge8.deployment import Hardware
from edge8.exporters.plan.plan import Plan
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.targets.target import Target
from edge8.exporters.write import deploy, write_file
from edge8.reports.build import score
from edge8.reports.candidate import Written, size_and_parts
from edge8.reports.metrics.budget import Budget, shortfalls
from edge8.reports.metrics.fidelity import measure
from edge8.reports.metrics.speed import memory_of


@dataclass(frozen=True)
class Job:
    """What all targets share. `trial` holds the samples that a budget's search may see."""

    pipeline: Pipeline
    trial: Samples | None
    float_file: Path
    scratch: Path
    budget: Budget
    hardware: Hardware

    def run(self, target: Target, path: Path, limit_memory: bool) -> Written:
        """Write the file at `path`, and whatever goes with it beside it."""

        @cache
        def built(plan: Plan) -> Written:
            own = Path(mkdtemp(dir=self.scratch), path.name)
            return Written(own, target, plan, deploy(plan, own))

        limited = limit_memory and (self.budget.max_ram or self.budget.max_flash)
        plan = self.pipeline.plan(
            target,
            partial(self._is_accurate, name=path.name) if self.trial else None,
            (lambda plan: self._fits(built(plan))) if limited else None,
        )
        file = self.hardware.timed(built(plan), self.float_file, self.pipeline.example)
        shutil.copytree(file.path.parent, path.parent, dirs_exist_ok=True)
        return replace(file, path=path)

    def _fits(self, file: Written) -> bool:
        used = memory_of(file.vela or open_file(file.path))
        limits = (self.budget.max_ram, self.budget.max_flash)
        return all(
            size <= limit for size, limit in zip(used, limits, strict=True) if size and limit
        )

    def _is_accurate(self, plan: Plan, name: str) -> bool:
        assert self.trial is not None
        with TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True) as folder:
            write_file(plan, path := Path(folder, name))
            runner = open_file(path, like=(reference := open_file(self.float_file)))
            samples = self.trial.spread(runner.sample_limit or len(self.trial))
            fidelity = measure(reference, runner, samples, size_and_parts(self.float_file)[1])
            return not shortfalls(self.budget, fidelity, metric=score(self.budget, runner, samples))
