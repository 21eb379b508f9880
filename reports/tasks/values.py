"""Tasks whose outputs are also judged by signal and noise: classes, vectors, numbers and images."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from edge8.calibration.statistics.signal import real_positions
from edge8.exporters.boundary import Array, Feed
from edge8.reports.metrics.classes import DECISION_NAME, class_axis, is_discrete
from edge8.reports.metrics.intervals import Estimate, decibels, percent
from edge8.reports.tasks.metric import Metric, Share
from edge8.reports.tasks.pictures import image_in, picture_of
from edge8.reports.tasks.task import Evidence, Task, in_unit_range, sum_to_one

# Each sample's nearest few are sought among at most so many others, which keeps the time linear.
NEIGHBOURS, NEIGHBOURHOOD = 10, 1000


def _unpadded(y: Array, feed: Feed) -> Array:
    real = real_positions(feed, y.shape)
    return y if real is None else y[:, real[0]]


def _same_size(readings: Sequence[Array], truths: Sequence[Any]) -> None:
    if not isinstance(truths[0], np.ndarray | np.generic) or truths[0].size != readings[0].size:
        raise LookupError(
            f"the model gives {readings[0].size} numbers for a sample, and they do not"
        )


class Classification(Task):
    """A reading has each row's class. Scores that do not exclude each other are decided singly."""

    name = "classification"

    def __init__(self, evidence: Evidence) -> None:
        named = [i for i, name in enumerate(evidence.output_names) if DECISION_NAME.search(name)]
        self.outputs = ((*named, 0)[0],)
        first = np.atleast_1d(evidence.runs[0][self.outputs[0]])
        axis = None if is_discrete(first) else class_axis(first.shape)
        rows = evidence.rows(self.outputs[0], axis or -1) if first.ndim else first[None]
        self.middle = 0.5 if in_unit_range(rows) else 0.0
        singly = self.name == "multi-label" or (self.middle and not sum_to_one(rows))
        self.axis = None if singly else axis
        self.metrics = (Share("agreement", _matches),)
        top = Share("top-1" if self.axis or first.size == 1 else "accuracy", _matches)
        self.labelled = (top, Metric("F1", lambda truth, got: (np.ravel(truth), got), self._f1))

    def read(self, outputs: Sequence[Array], feed: Feed) -> Array:
        y = _unpadded(outputs[self.outputs[0]], feed)
        return np.ravel(
            y.argmax(self.axis) if self.axis else y if is_discrete(y) else y > self.middle
        ).astype(int)

    def fit_labels(self, readings: Sequence[Any], truths: Sequence[Any]) -> None:
        _same_size(readings, truths)

    def _f1(self, records: Sequence[tuple[Array, Array]]) -> float:
        """The mean over classes; for yes or no, that of the yes."""
        truth, got = (np.concatenate(side).astype(int) for side in zip(*records, strict=True))
        if self.axis or truth.max() > 1:
            count, known = max(truth.max(), got.max()) + 1, truth >= 0
            both, *sides = (
                np.bincount(x, minlength=count)
                for x in (got[truth == got], truth[known], got[known])
            )
        else:
            both, *sides = (x.reshape(len(records), -1).sum(0) for x in (truth & got, truth, got))
        sizes = sides[0] + sides[1]
        return 200 * float(np.mean(both[sizes > 0] / sizes[sizes > 0])) if sizes.any() else math.nan


class MultiLabel(Classification):
    name = "multi-label"


def _matches(wanted: Array, got: Array) -> tuple[int, int]:
    return int((np.ravel(wanted) == got).sum()), int((np.ravel(wanted) >= 0).sum())


class Neighbours(Metric):
    def estimate(self, records: Sequence[Any], scenes: Array) -> Estimate:
        hits, counts = (np.bincount(scenes, column) for column in _neighbours_kept(records))
        return percent(hits, counts)


def _neighbours_kept(records: Sequence[tuple[Array, Array]]) -> Array:
    found = []
    vectors: Array = np.array(records)
    for block in np.array_split(vectors, math.ceil(len(records) / NEIGHBOURHOOD)):
        count = min(NEIGHBOURS, max(len(block) // 5, 1))
        before, after = (
            np.argsort(np.diag([np.inf] * len(x)) - x @ x.T, 1)[:, :count]
            for x in block.swapaxes(0, 1)
        )
        found += [(hits, count) for hits in (before[:, :, None] == after[:, None]).sum((1, 2))]
    return np.transpose(found)


class Embedding(Task):
    """A reading is a vector of length one. The vectors of tokens or patches give their mean."""

    name = "embedding"

    def __init__(self, evidence: Evidence) -> None:
        self.outputs = ((*evidence.shaped(2), 0)[0],)

        def kept(records: Sequence[tuple[Array, Array]]) -> float:
            return (
                100 * float(np.divide(*_neighbours_kept(records).sum(1)))
                if records[1:]
                else math.nan
            )

        self.metrics = (
            Neighbours("neighbours kept", lambda *pair: pair, kept),
            Metric("cosine", np.dot, lambda cosines: float(np.mean(cosines)), unit=""),
        )

    def read(self, outputs: Sequence[Array], feed: Feed) -> Array:
        y = _unpadded(outputs[self.outputs[0]], feed)
        y = y.mean(1).ravel() if y.ndim == 3 else y.ravel()
        return np.asarray(y / max(float(np.linalg.norm(y)), 1e-30))


class Regression(Task):
    """A reading has a column for each quantity. The figure is the R² of the worst."""

    name = "regression"

    def __init__(self, evidence: Evidence) -> None:
        self.outputs = (0,)
        self.metrics = self.labelled = (Metric("R²", _sums, _worst_r2, detail=_each_r2),)

    def read(self, outputs: Sequence[Array], feed: Feed) -> Array:
        y = np.atleast_1d(_unpadded(outputs[0], feed))
        return y.reshape(-1, y.shape[-1]).astype(float)

    def fit_labels(self, readings: Sequence[Any], truths: Sequence[Any]) -> None:
        _same_size(readings, truths)


def _sums(wanted: Array, got: Array) -> Array:
    wanted = np.reshape(wanted, got.shape).astype(float)
    return np.array([np.ones_like(got), wanted, wanted**2, (wanted - got) ** 2]).sum(1)


def _r2(records: Sequence[Array]) -> Array:
    count, values, squares, errors = np.sum(records, 0)
    spread = squares - values**2 / count
    return np.asarray(100 - 100 * errors / np.where(spread > 1e-12 * squares, spread, np.nan))


def _worst_r2(records: Sequence[Array]) -> float:
    return float(np.fmin.reduce(_r2(records)))


def _each_r2(records: Sequence[Array]) -> str:
    levels = _r2(records)
    if len(levels) > 8:
        return f"the worst of {len(levels)} columns"
    return "by column " + ", ".join(f"{level:.2f}" for level in levels) if len(levels) > 1 else ""


class Restoration(Task):
    """A reading is an image with its channels last, from 0 to 1."""

    name = "image"

    def __init__(self, evidence: Evidence) -> None:
        images = [i for i, y in enumerate(evidence.runs[0]) if image_in({"": y}) is not None]
        if not images:
            raise LookupError("an output that is an image of 1, 3 or 4 channels")
        self.outputs = (images[0],)
        low, high = np.percentile(evidence.rows(images[0]), [1, 99])
        self.black, self.white = (0, 255) if high > 8 else (-1, 1) if low < -0.3 else (0, 1)
        self.metrics = self.labelled = (
            Metric("PSNR", _peak_ratio, lambda levels: float(np.mean(levels)), " dB"),
        )

    def read(self, outputs: Sequence[Array], feed: Feed) -> Array:
        image = np.asarray(image_in({"": outputs[self.outputs[0]]}), np.float32)
        return ((image - self.black) / (self.white - self.black)).clip(0, 1)

    def fit_labels(self, readings: Sequence[Any], truths: Sequence[Any]) -> None:
        _same_size(readings, truths)

    def show(self, reading: Array, picture: Image.Image | None) -> tuple[Image.Image | None, str]:
        return picture_of(reading, (0, 1)), ""


def _peak_ratio(wanted: Array, got: Array) -> float:
    """Whole numbers are pixels. An exact image counts as 100 dB."""
    wanted = wanted / 255 if is_discrete(wanted) else wanted
    wanted = (
        np.moveaxis(wanted, 0, -1) if wanted.ndim == 3 and wanted.shape != got.shape else wanted
    )
    return decibels(1, float(np.square(wanted.reshape(got.shape) - got).mean()) + 1e-10)
