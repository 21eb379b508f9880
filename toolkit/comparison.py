"""`edge8.compare`: the report, for ONNX and TFLite files from any tool."""

import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from edge8.calibration.data.options import TaskName
from edge8.calibration.data.read import DataOptions, read_samples
from edge8.exporters.errors import Edge8Error
from edge8.exporters.runtimes.open import check_model_file, open_file
from edge8.exporters.sources.hints import hints_of_file
from edge8.exporters.sources.source import digest_files
from edge8.output import PathLike, check_writable, staged
from edge8.reports.build import build_report
from edge8.reports.candidate import Written
from edge8.reports.context import Context
from edge8.reports.metrics.budget import Budget
from edge8.reports.metrics.labels import with_true_labels
from edge8.reports.report import FILE_NAMES, Report
from edge8.reports.tasks.recognition import find_task, with_task
from edge8.subject import Subject


def compare(
    float_file: PathLike,
    files: PathLike | Sequence[PathLike],
    data: Any,
    *,
    labels: Any = None,
    task: TaskName | None = None,
    classes: PathLike | None = None,
    budget: Budget | None = None,
    options: DataOptions | None = None,
    out: PathLike | None = None,
    command: str | None = None,
) -> Report:
    """Measure each file against the float model on the data, and write the report to `out`.

    A file that collapses, misses the budget or does not run is recorded, not raised: see
    `Report.ok`. `command` is what the report gives as the way to repeat it.
    """
    original = Path(float_file)
    paths = [Path(files)] if isinstance(files, str | os.PathLike) else [*map(Path, files)]
    if not paths:
        raise Edge8Error("there is nothing to compare. Give at least one file after the float one.")
    for path in (original, *paths):
        check_model_file(path)
    options, scratch = options or DataOptions(), TemporaryDirectory(prefix="edge8-")
    if options.state or options.settings:
        subject = Subject.open(original, data, None, options, task)
        samples, hints = subject.read(labels), subject.source.hints
        captured = subject.source.capture(samples.examples())
        reference = open_file(captured.float_file(Path(scratch.name)))
        samples = subject.streamed(samples, captured, reference)
    else:
        reference, hints = open_file(original), hints_of_file(original)
        samples = read_samples(
            data, reference.inputs, options, labels, hints=with_task(hints, task)
        )
    judge = find_task(task, classes, hints, reference, samples)
    samples = with_true_labels(samples, reference, budget or Budget(), "--labels", judge)
    inputs = [original, *paths, *samples.files]
    for name in FILE_NAMES if out is not None else ():
        check_writable(Path(out or "", name), inputs)
    context = Context(
        command or f"edge8.compare({original.name!r}, {[path.name for path in paths]}, data)",
        original.name,
        {"model": digest_files([original]), "validation data": samples.digest()},
        samples.preprocessing,
    )
    report = build_report(reference, [*map(Written, paths)], samples, budget, context, task=judge)
    if out is not None:
        with staged(out, inputs) as stage:
            report.save(stage)
    return report
