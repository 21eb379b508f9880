"""Segmentation: the overlap of masks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from edge8.exporters.boundary import Array, Feed
from edge8.reports.metrics.classes import class_axis, is_discrete
from edge8.reports.tasks.metric import Metric, Share
from edge8.reports.tasks.pictures import colour
from edge8.reports.tasks.task import Evidence, Task, chances, in_unit_range, sum_to_one

IGNORED = 255


class Segmentation(Task):
    """A reading has each pixel's class. Class 0 is the background."""

    name, decisive = "segmentation", True

    def __init__(self, evidence: Evidence) -> None:
        maps = [i for i in evidence.shaped(4, 3) if np.sort(evidence.runs[0][i].shape)[-2] > 1]
        if not maps:
            raise LookupError("an output with a class, or scores, for each pixel")
        self.outputs, first = (maps[0],), evidence.runs[0][maps[0]]
        self.ranked = is_discrete(first)  # and so has no gradient
        single = first.ndim == 3 or 1 in first.shape[1:]
        self.axis = (
            None
            if single
            else class_axis(first.shape)
            if first.shape[1] == first.shape[2]
            else min((1, -1), key=first.shape.__getitem__)
        )
        rows = evidence.rows(maps[0], self.axis or -1)
        self.count = (
            2 if self.axis is None and not self.ranked else None if self.ranked else rows.shape[1]
        )
        self.logits = not (in_unit_range(rows) if single else sum_to_one(rows))
        self.is_mask = bool(
            single and not self.logits and rows.any() and (abs(rows - 0.5) > 0.45).mean() > 0.8
        )
        self.metrics = (Share("IoU", _overlap),)
        self.labelled = (Metric("mIoU", self._by_class, _mean_overlap),)

    def read(self, outputs: Sequence[Array], feed: Feed) -> Array:
        y = outputs[self.outputs[0]]
        if self.axis:
            return np.asarray(y.argmax(self.axis)[0])
        return np.asarray(y if self.ranked else y > (0 if self.logits else 0.5), int).squeeze()

    def _by_class(self, truth: Array, got: Array) -> Array:
        """The intersection and the union. A negative class in the truth is not counted."""
        rows, columns = (
            ((np.arange(m) + 0.5) * n / m).astype(int)
            for m, n in zip(got.shape, truth.shape, strict=True)
        )
        truth = truth[rows][:, columns]
        if self.count == 2:  # a mask is often saved in black and white
            truth = np.where(truth < 0, truth, truth > (truth.max() > 1) * 127)
        known = (truth >= 0) & (truth != IGNORED)
        truth, got = truth[known].astype(int), got[known]
        both, one, other = (
            np.bincount(x, minlength=IGNORED)[:IGNORED] for x in (got[got == truth], truth, got)
        )
        return np.array([both, one + other - both])

    def fit_labels(self, readings: Sequence[Any], truths: Sequence[Any]) -> None:
        if not all(isinstance(truth, np.ndarray) and truth.ndim == 2 for truth in truths):
            raise LookupError("a segmenter's are masks, in which each pixel is its class's number")
        top = max(truth[truth != IGNORED].max(initial=0) for truth in truths)
        if self.count and 2 < self.count <= top:
            raise LookupError(
                f"they go up to {top}, and the model's classes up to {self.count - 1}"
            )

    def felt(self, outputs: Sequence[Tensor], exact: Sequence[Tensor]) -> tuple[Tensor, float]:
        def objects(y: Tensor) -> Tensor:
            if self.axis is None:
                return chances(y, self.logits, exclusive=False)
            return chances(y.movedim(self.axis, -1), self.logits, exclusive=True)[..., 1:]

        index = self.outputs[0]
        return objects(outputs[index]), float(objects(exact[index]).sum())

    def show(self, reading: Array, picture: Image.Image | None) -> tuple[Image.Image | None, str]:
        palette = np.array(
            [(*colour(kind - 1), 150 * (kind > 0)) for kind in range(reading.max() + 1)], "u1"
        )
        mask = Image.fromarray(palette[reading.clip(0)])
        picture = (picture or Image.new("RGB", mask.size)).convert("RGBA")
        picture.alpha_composite(mask.resize(picture.size, Image.Resampling.NEAREST))
        return picture, f"covers {(reading > 0).mean():.1%}"


def _overlap(wanted: Array, got: Array) -> tuple[int, int]:
    both = np.count_nonzero((wanted == got) & (wanted > 0))
    return int(both), int(np.count_nonzero(wanted) + np.count_nonzero(got) - both)


def _mean_overlap(records: Sequence[Array]) -> float:
    both, either = np.sum(records, 0)
    return 100 * float(np.mean(both[either > 0] / either[either > 0])) if either.any() else math.nan
