"""What `quantize` returns."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from edge8.calibration.training.prepared import Draft
from edge8.exporters.plan.plan import Plan
from edge8.exporters.plan.saving import SUFFIX, SavedPlan
from edge8.output import PathLike, set_aside, staged
from edge8.reports.report import Report


@dataclass(frozen=True, repr=False)
class Result:
    """`files` are by target, and temporary until they are saved."""

    report: Report
    files: Mapping[str, Path]
    _plans: Mapping[str, Plan]
    _scratch: TemporaryDirectory[str] = field(compare=False)
    _inputs: tuple[Path, ...] = ()
    _failed: tuple[Path, ...] = ()  # what the targets that failed would have written
    drafts: Mapping[str, Draft] = field(default_factory=dict)  # for `prepare`

    @cached_property
    def plans(self) -> dict[str, str]:
        """Each target's plan, as JSON."""
        return {target: SavedPlan(plan).text for target, plan in self._plans.items()}

    def save(self, folder: PathLike, plans: bool = False) -> dict[str, Path]:
        """Write the files and the report, and with `plans` each plan beside its file."""
        with staged(folder, self._inputs) as stage:
            for written in {path.parent for path in self.files.values()}:
                shutil.copytree(written, stage, dirs_exist_ok=True)
            for target, plan in self._plans.items() if plans else ():
                SavedPlan(plan).save(stage / self.files[target].with_suffix(SUFFIX).name)
            self.report.save(stage)
        for path in self._failed:
            set_aside(Path(folder), path, self._inputs)
        return {target: Path(folder, path.name) for target, path in self.files.items()}

    def __repr__(self) -> str:
        return str(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()
