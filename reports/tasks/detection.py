"""Detection: the boxes that a file keeps, loses and invents, and its mAP."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from edge8.calibration.data.truth import Boxes
from edge8.exporters.boundary import Array, Feed
from edge8.exporters.sources.source import silenced
from edge8.reports.render.terminal import counted
from edge8.reports.tasks.layouts import FEWEST_ANCHORS, Layout
from edge8.reports.tasks.metric import Metric, Share
from edge8.reports.tasks.pictures import colour, image_in
from edge8.reports.tasks.task import Evidence, Task, tensors

# A box over the first score is kept if the other model has it over the second, at this overlap.
SURE, SHOWN, SAME_BOX = 0.3, 0.25, 0.75
# Where scores are those of single anchors, their users' thresholds are higher.
SURE_ANCHOR, SHOWN_ANCHOR = 0.5, 0.45
SUPPRESSED = 0.45
# For mAP, which counts unlikely boxes too.
LEAST_SCORE, SUPPRESSED_FOR_MAP, MOST_CANDIDATES, MOST_BOXES = 0.001, 0.7, 3000, 100
# An error in a score costs so many times the same share of a box's size.
SCORE_WEIGHT = 1.5


def overlaps(one: Array, others: Array) -> Array:
    """Intersection over union, of each with each."""
    a, b = one[:, None], others[None]
    both = (
        (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
    )
    areas = [(x[..., 2:] - x[..., :2]).prod(-1) for x in (a, b)]
    return np.asarray(both / np.maximum(areas[0] + areas[1] - both, 1e-12))


def suppressed(boxes: Boxes, most_overlap: float) -> Boxes:
    """The boxes come best first."""
    left, kept = np.arange(len(boxes)), list[int]()
    while len(left) and len(kept) < MOST_BOXES:
        kept.append(best := int(left[0]))
        covered = overlaps(boxes.corners[[best]], boxes.corners[left])[0] >= most_overlap
        left = left[1:][~(covered & (boxes.classes[left] == boxes.classes[best]))[1:]]
    return boxes[kept]


class Detection(Task):
    """A reading has the candidates, best first, in shares of the input's width and height."""

    name, decisive = "detection", True

    def __init__(self, evidence: Evidence) -> None:
        self.layout = layout = Layout.of(evidence)
        self.outputs, self.ranked = layout.outputs, layout.ranked
        self.placed = layout.coding != "offsets"
        self.sure, self.shown = (SURE, SHOWN) if self.placed else (SURE_ANCHOR, SHOWN_ANCHOR)
        runs = [tensors(run) for run in evidence.runs]
        best = torch.cat([layout.chances(run).amax(1) for run in runs])
        self.dense = len(best) >= FEWEST_ANCHORS * len(runs) and not self.ranked
        self.is_sparse = bool(len(best) and best.median() < 0.05)
        # The size of the numbers that have no box to be measured by.
        self.spreads = [
            float(columns.seen(evidence)[best.argsort()[-len(best) // 100 :]].std()) + 1e-9
            if columns and len(best)
            else 1.0
            for columns in (layout.boxes, layout.extras)
        ]
        self.by_id = False
        self.metrics = (Share("boxes kept", self._compare, detail=_changes),)
        self.labelled = (Metric("mAP", self._pair, mean_average_precision),)

    def read(self, outputs: Sequence[Array], feed: Feed) -> Boxes:
        layout, held = self.layout, tensors(outputs)
        scores, classes = (x.numpy() for x in layout.chances(held).max(1))
        classes = layout.classes.of(held).numpy()[:, 0].round() if layout.classes else classes
        corners, image = layout.corners(held).numpy(), image_in(feed)
        if self.placed and layout.in_pixels and image is not None:
            corners = corners / np.tile(image.shape[1::-1], 2)
        rows = np.flatnonzero(scores > LEAST_SCORE)
        rows = rows[np.argsort(-scores[rows], kind="stable")[:MOST_CANDIDATES]]
        return Boxes(corners[rows], classes[rows].astype(int), scores[rows], rows)

    def over(self, boxes: Boxes, least: float, most_overlap: float = SUPPRESSED) -> Boxes:
        boxes = boxes[boxes.scores > least]
        return suppressed(boxes, most_overlap) if self.dense and self.placed else boxes

    def _compare(self, wanted: Boxes, got: Boxes) -> tuple[int, ...]:
        """Of the boxes that either is sure of, those that the other has too."""
        found = []
        for one, other in ((wanted, got), (got, wanted)):
            one, other = self.over(one, self.sure), self.over(other, self.shown)
            if self.placed:
                same = overlaps(one.corners, other.corners) >= SAME_BOX
            else:
                distances = np.linalg.norm(one.corners[:, None] - other.corners, axis=-1)
                same = distances <= (1 - SAME_BOX) * np.linalg.norm(one.corners, axis=-1)[:, None]
                same &= self.ranked or one.ids[:, None] == other.ids
            found.append((same & (one.classes[:, None] == other.classes)).any(1))
        lost, invented = (int((~side).sum()) for side in found)
        count = sum(map(len, found))
        return count - lost - invented, count, len(found[0]) - lost, lost, invented

    def _pair(self, truth: Boxes, got: Boxes) -> tuple[Boxes, Boxes]:
        truth = replace(truth, classes=truth.ids) if self.by_id else truth
        return truth, self.over(got, LEAST_SCORE, SUPPRESSED_FOR_MAP)[:MOST_BOXES]

    def fit_labels(self, readings: Sequence[Any], truths: Sequence[Any]) -> None:
        """A model counts COCO's categories from 0 or takes their ids, and its mAP shows which."""
        if not isinstance(truths[0], Boxes):
            raise LookupError("a detector's are a COCO .json file, or a folder of YOLO .txt files")
        if not self.placed:
            raise LookupError("its boxes are offsets from anchors, which the model does not hold")
        levels = []
        for self.by_id in (False, True):
            levels.append(
                np.nan_to_num(
                    mean_average_precision([*map(self._pair, truths, readings, strict=True)])
                )
            )
        if max(levels) < 1 and sum(len(self.over(boxes, SURE)) for boxes in readings) >= 10:
            raise LookupError(f"the float model's mAP on them is {max(levels):.1f}%")
        self.by_id = bool(levels[1] > levels[0])

    def felt(self, outputs: Sequence[Tensor], exact: Sequence[Tensor]) -> tuple[Tensor, float]:
        """A box counts by its score, and its error as a share of its own size."""
        layout, ours, theirs = self.layout, [*outputs], [*exact]
        weights = (layout.chances(theirs).amax(1, keepdim=True) / self.sure).clamp(max=1)
        boxes = layout.corners(theirs)
        sizes = (
            (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
            if self.placed
            else boxes.norm(dim=1, keepdim=True)
        )
        terms = [
            SCORE_WEIGHT * layout.chances(ours),
            weights * layout.corners(ours) / sizes.clamp(min=self.spreads[0] / 20),
        ]
        if layout.extras:
            extras = layout.extras.of(ours)
            terms.append(weights * extras / (self.spreads[1] * math.sqrt(extras.shape[1])))
        return torch.cat(terms, 1), float(weights.square().sum())

    def show(self, reading: Boxes, picture: Image.Image | None) -> tuple[Image.Image | None, str]:
        boxes = self.over(reading, self.shown)
        words = [
            f"{self.name_of(c)} {s:.2f}" for c, s in zip(boxes.classes, boxes.scores, strict=True)
        ]
        if picture and self.placed:
            pen = ImageDraw.Draw(picture)
            for corners, kind in zip(
                boxes.corners * np.tile(picture.size, 2), boxes.classes, strict=True
            ):
                pen.rectangle(
                    np.sort(corners.reshape(2, 2), 0).ravel().tolist(),
                    outline=colour(kind),
                    width=2,
                )
        listed = ": " + ", ".join(words[:6]) + ", …" * (len(words) > 6) if words else ""
        return picture, counted(len(words), "detection") + listed


def _changes(records: Sequence[Sequence[int]]) -> str:
    kept, lost, invented = np.sum(records, 0)[2:]
    return f"{kept} kept, {lost} lost, {invented} invented"


def mean_average_precision(pairs: Sequence[tuple[Boxes, Boxes]]) -> float:
    """COCO's, over overlaps from 0.5 to 0.95. In a truth, a score of zero marks a crowd."""
    from faster_coco_eval import COCO, COCOeval_faster

    def data_set(side: int) -> Any:
        rows: list[dict[str, Any]] = []
        for image, boxes in enumerate(pair[side] for pair in pairs):
            starts, ends = np.split(1000 * boxes.corners.astype(float), 2, axis=1)
            columns = np.hstack([starts, ends - starts]), boxes.classes, boxes.scores
            for box, kind, score in zip(*(column.tolist() for column in columns), strict=True):
                place = {"image_id": image, "category_id": kind, "bbox": box, "area": 1.0}
                rows.append(place | {"score": score, "iscrowd": int(not score)})
        return COCO({
            "images": [{"id": image} for image in range(len(pairs))],
            "categories": [{"id": kind} for kind in kinds],
            "annotations": [row | {"id": number} for number, row in enumerate(rows, 1)],
        })  # fmt: skip

    kinds = sorted({int(kind) for truth, _ in pairs for kind in truth.classes[truth.scores > 0]})
    if not kinds:
        return math.nan
    with silenced():
        evaluation = COCOeval_faster(data_set(0), data_set(1), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
    precisions = evaluation.eval["precision"][..., 0, -1]
    return 100 * float(precisions[precisions >= 0].mean())
