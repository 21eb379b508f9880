"""Adds up a task's figures for one file."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from edge8.calibration.data.samples import Samples
from edge8.exporters.boundary import Array, Feed
from edge8.reports.metrics.intervals import decibels
from edge8.reports.tasks.metric import Score
from edge8.reports.tasks.pictures import as_address, image_in, picture_of
from edge8.reports.tasks.task import Task, tensors

EXHIBITS = 4


@dataclass(frozen=True)
class Shown:
    """`address` holds a picture or a sound as a data URL."""

    address: str | None
    caption: str


@dataclass(frozen=True)
class Exhibit:
    name: str
    reference: Shown
    file: Shown


@dataclass(frozen=True)
class TaskResult:
    """`kept` is the task's own figure against the float model, if the samples give one.

    `others` are further ones, and `labelled` those against labels. `felt_sqnr` weighs each error by
    what it does to the task. A `decisive` task takes the place of signal and noise for its outputs.
    """

    name: str
    recognised: bool
    decisive: bool
    kept: Score | None
    others: tuple[Score, ...] = ()
    labelled: tuple[Score, ...] = ()
    felt_sqnr: float | None = None
    worst: tuple[Exhibit, ...] = ()


class TaskTally:
    """Add each sample in turn."""

    def __init__(self, task: Task, samples: Samples) -> None:
        self.task, self.samples, self.count = task, samples, 0
        self.records: list[list[Any]] = [[] for _ in task.metrics]
        self.marks: list[tuple[list[Any], list[Any]]] = [([], []) for _ in task.labelled]
        self.worst: list[tuple[float, int, Any, Any]] = []
        self.mass = self.noise = 0.0

    def add(self, feed: Feed, expected: Sequence[Array], results: Sequence[Array]) -> None:
        task, truth = self.task, self.samples.truth_of(self.count)
        wanted, got = task.read(expected, feed), task.read(results, feed)
        for metric, records in zip(task.metrics, self.records, strict=True):
            records.append(metric.compare(wanted, got))
        for metric, sides in (
            zip(task.labelled, self.marks, strict=True) if truth is not None else ()
        ):
            for records, reading in zip(sides, (wanted, got), strict=True):
                records.append(metric.compare(truth, reading))
        noise = 0.0
        if task.focus and all(expected[i].shape == results[i].shape for i in task.outputs):
            exact = tensors(expected)
            (before, mass), (after, _) = task.felt(exact, exact), task.felt(tensors(results), exact)
            noise = float(torch.sum((after - before).nan_to_num() ** 2))
            self.mass, self.noise = self.mass + mass, self.noise + noise
        # The felt error tells apart the samples that the figure finds alike.
        loss = task.metrics[0].loss(self.records[0][-1]) + noise / (1 + noise)
        push = heapq.heappush if len(self.worst) < EXHIBITS else heapq.heappushpop
        push(self.worst, (loss, -self.count, wanted, got))
        self.count += 1

    def result(self, scenes: Array) -> TaskResult:
        task = self.task
        kept, *others = (
            m.score(r, scenes) for m, r in zip(task.metrics, self.records, strict=True)
        )
        marks = zip(task.labelled, self.marks, strict=True)
        labelled = [
            metric.score(after, scenes, before) for metric, (before, after) in marks if after
        ]
        exhibits = (self._exhibit(-i, *pair) for _, i, *pair in sorted(self.worst, reverse=True))
        return TaskResult(
            task.name,
            task.recognised,
            task.decisive,
            kept,
            tuple(filter(None, others)),
            tuple(filter(None, labelled)),
            decibels(self.mass, self.noise) if self.mass else None,
            tuple(e for e in exhibits if e.file.address or e.file.caption),
        )

    def _exhibit(self, index: int, *readings: Any) -> Exhibit:
        image = image_in({name: x[None] for name, x in self.samples[index].items()})
        if image is not None and self.samples.preprocessing.get("channels", "").startswith("bgr"):
            image = image[..., 2::-1]
        shown = (self.task.show(r, None if image is None else picture_of(image)) for r in readings)
        sides = (
            Shown(as_address(picture) if isinstance(picture, Image.Image) else picture, words)
            for picture, words in shown
        )
        return Exhibit(self.samples.name_of(self.samples.rows[index]), *sides)
