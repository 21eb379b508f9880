"""Finds the task: the one that the user names, or one of which the model leaves no doubt."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from edge8.calibration.data.options import TASK_NAMES
from edge8.calibration.data.samples import Samples
from edge8.calibration.data.sheets import read_lines
from edge8.exporters.errors import Edge8Error, blamed_on
from edge8.exporters.runtimes.runner import Runner
from edge8.exporters.sources.hints import Hints
from edge8.reports.metrics.classes import looks_like_scores
from edge8.reports.tasks.detection import Detection
from edge8.reports.tasks.layouts import BOX_NAME
from edge8.reports.tasks.segmentation import Segmentation
from edge8.reports.tasks.sound import Sound
from edge8.reports.tasks.task import Evidence, Task, sum_to_one
from edge8.reports.tasks.text import Transcription
from edge8.reports.tasks.values import (
    Classification,
    Embedding,
    MultiLabel,
    Regression,
    Restoration,
)

KINDS = (
    Classification,
    MultiLabel,
    Detection,
    Segmentation,
    Transcription,
    Embedding,
    Regression,
    Restoration,
    Sound,
)
TASKS: dict[str, type[Task]] = {kind.name: kind for kind in KINDS}
SIGNAL = "signal"
# So many samples are looked at, as long as their outputs have fewer values than this.
LOOKED_AT, MOST_VALUES = 12, 1 << 22


def with_task(hints: Hints, name: str | None) -> Hints:
    """The task decides how labels are read."""
    if name is not None and name not in TASK_NAMES:
        raise Edge8Error(f"task is {name!r}. Choose from: {', '.join(TASK_NAMES)}.")
    return replace(hints, task=name or hints.task)


def find_task(
    name: str | None,
    classes: str | os.PathLike[str] | None,
    hints: Hints,
    reference: Runner,
    samples: Samples,
) -> Task | None:
    if name == SIGNAL:
        return None
    runs, names = (
        [],
        [s.name for s in reference.outputs if s.name not in dict(samples.state).values()],
    )
    for feed in samples.spread(LOOKED_AT).batches(1):
        results = zip(reference.outputs, reference.run(feed), strict=True)
        runs.append([np.atleast_1d(y) for spec, y in results if spec.name in names])
        if len(runs) * sum(y.size for y in runs[0]) > MOST_VALUES:
            break
    evidence = Evidence(
        runs,
        names,
        hints.sample_rate or samples.preprocessing.get("sample_rate"),
        reference.inputs[0].dtype.kind != "f",
    )
    task = None
    if name:
        try:
            task = TASKS[name](evidence)
        except LookupError as needs:
            listed = ", ".join(
                f"{n} {list(y.shape)}" for n, y in zip(evidence.output_names, runs[0], strict=True)
            )
            raise Edge8Error(
                f"--task {name} needs {needs}, and the model gives {listed}. Choose another task."
            ) from None
    else:
        with suppress(LookupError):
            task = TASKS[hints.task](evidence) if hints.task else _plain_task(evidence, samples)
    if task:
        task.recognised, task.names = not name, _names(Path(classes)) if classes else hints.names
    return task


def _names(path: Path) -> list[str]:
    """A line may be a space, which is one of a reader's characters."""
    with blamed_on(path, "it cannot be read", "Give a text file with one name a line."):
        names = [line.rstrip("\r\n") for line in read_lines(path)]
    while names and not names[-1]:
        names.pop()
    return [name.strip() or name[:1] for name in names]


def _plain_task(evidence: Evidence, samples: Samples) -> Task | None:
    first, *others = evidence.runs[0]
    if first.dtype.kind != "f":
        return None
    if max(first.shape) == first.size > 1 and (sound := Sound(evidence)).is_sound:
        return sound
    if not others and first.ndim == 2 and first.shape[1] > 1:
        named = "logit" in evidence.output_names[0].lower()
        rows = evidence.rows(0)
        sure = sum_to_one(rows) or (
            (named or samples.labels is not None) and looks_like_scores(rows, -1)
        )
        return Classification(evidence) if sure else None
    if not any(x.ndim == 3 for x in samples[0].values()):
        return None
    if not others and first.ndim == 4:
        return mask if (mask := Segmentation(evidence)).is_mask else None
    detection = Detection(evidence)
    layout, named = detection.layout, any(map(BOX_NAME.search, evidence.output_names))
    if layout.ranked:
        return (
            detection
            if layout.classes and detection.placed and (named or layout.in_pixels)
            else None
        )
    return (
        detection
        if (detection.is_sparse or layout.background is not None)
        and (named or (detection.dense and detection.placed))
        else None
    )
