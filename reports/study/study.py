"""The study of activations in int8, and its forms: terminal, HTML and JSON."""

import json
from collections.abc import Iterator, Sequence
from contextvars import Context as Isolated
from dataclasses import asdict, dataclass
from importlib.resources import files
from itertools import product
from pathlib import Path

from edge8.exporters.progress import track
from edge8.exporters.targets.target import Target
from edge8.models.digits import load_digits
from edge8.reports.context import Context
from edge8.reports.render.page import framed, template
from edge8.reports.render.terminal import aligned
from edge8.reports.study import findings
from edge8.reports.study.clock import times
from edge8.reports.study.networks import Networks
from edge8.reports.study.record import ActivationResult, OnTarget
from edge8.reports.study.staircases import curve_of, forms_on

FORMAT, VERSION = "edge8 activations", 1


@dataclass(frozen=True, repr=False)
class Study:
    context: Context
    targets: tuple[str, ...]
    seeds: int
    activations: tuple[ActivationResult, ...]

    @property
    def ok(self) -> bool:
        return not any(on.failure for subject in self.activations for on in subject.targets)

    def __str__(self) -> str:
        return "\n".join(self._lines())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return framed(self.to_html())

    def to_html(self) -> str:
        source = (files("edge8.reports.study") / "assets" / "study.html").read_text("utf-8")
        return template().environment.from_string(source).render(study=self, findings=findings)

    def to_json(self) -> str:
        record = {"format": FORMAT, "version": VERSION, **asdict(self)}
        return json.dumps(record, allow_nan=False) + "\n"

    def _lines(self) -> Iterator[str]:
        for position, target in enumerate(self.targets):
            yield from (target, *aligned(findings.table(self.activations, position)))
            yield from findings.remarks(self.activations, position)
            yield ""
        yield findings.method(self.seeds)


def conduct(
    names: Sequence[str], targets: Sequence[Target], seeds: int, folder: Path, command: str
) -> Study:
    """`folder` takes the files that are measured."""
    forms = {target: forms_on(target, names, folder) for target in targets}
    digits = load_digits()
    trials = [Networks(name, digits) for name in names]
    for trial, seed in track(product(trials, range(seeds)), "Training", len(names) * seeds):
        # In a context of its own, calibration's many short steps draw no progress bars.
        Isolated().run(trial.add, seed, targets, folder)
    results: dict[str, list[OnTarget]] = {name: [] for name in names}
    for target in targets:
        runs = {t.name: t.runs[target.name] for t in trials if target.name in t.runs}
        timed = dict(zip(runs, times(target, [*runs.values()]), strict=True))
        for trial in trials:
            network = trial.result(target.name, timed.get(trial.name))
            found, failure = tuple(forms[target][trial.name]), trial.failures.get(target.name)
            results[trial.name].append(OnTarget(target.name, found, network, failure))
    subjects = tuple(
        ActivationResult(t.name, curve_of(t.name), t.float_accuracy, tuple(results[t.name]))
        for t in trials
    )
    return Study(Context(command, "digits"), tuple(t.name for t in targets), seeds, subjects)
