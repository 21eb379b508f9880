"""How a detector's outputs hold its boxes. The float model's values show which way it is."""

import re
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from edge8.exporters.boundary import Array
from edge8.reports.tasks.task import Evidence, chances, in_unit_range, sum_to_one

Coding = Literal["corners", "swapped corners", "centre and size", "offsets"]
BOX_NAME = re.compile("(?i)box|regress|loc")
NEEDS = "an output of boxes, with a row or a column for each"
# No selection of boxes is this long, and no grid of anchors is shorter.
FEWEST_ANCHORS = 500


@dataclass(frozen=True)
class Columns:
    """A run of columns of an output that has a row for each box."""

    output: int
    start: int = 0
    stop: int | None = None
    axis: int | None = -1  # None where the output is a list, with one number for a box

    def of(self, outputs: list[Tensor]) -> Tensor:
        y = outputs[self.output]
        y = y[..., None] if self.axis is None else y.movedim(self.axis, -1)
        return y.flatten(0, -2)[:, self.start : self.stop]

    def seen(self, evidence: Evidence) -> Array:
        runs = ([torch.from_numpy(y.astype("f4")) for y in run] for run in evidence.runs)
        return np.concatenate([self.of(run).numpy() for run in runs])


@dataclass(frozen=True)
class Layout:
    """`extras` are keypoints or a mask's coefficients. `background` is the column of no object."""

    boxes: Columns
    coding: Coding
    in_pixels: bool
    scores: Columns | None = None
    classes: Columns | None = None
    objectness: Columns | None = None
    extras: Columns | None = None
    logits: bool = False
    background: int | None = None

    @classmethod
    def of(cls, evidence: Evidence) -> Self:
        shapes = [y.shape for y in evidence.runs[0]]
        tables = [i for i in evidence.shaped(2, 3) if max(shapes[i][-2:]) >= 4]
        named = [i for i in tables if BOX_NAME.search(evidence.output_names[i])]
        narrow = [i for i in tables if shapes[i][-1] == 4]
        for index in sorted(
            {*narrow, *named},
            key=lambda i: (i not in named, _boxes(evidence, Columns(i))["coding"] == "offsets"),
        ):
            if found := _apart(evidence, index):
                return cls(**found)
        for index in evidence.shaped(3, 2):
            if found := _together(evidence, index):
                return cls(**found)
        widest = sorted(tables, key=lambda i: -shapes[i][-1])
        for index in (*narrow, *widest):
            if found := _apart(evidence, index) or (
                _boxes(evidence, Columns(index)) if index in narrow else None
            ):
                return cls(**found)
        raise LookupError(NEEDS)

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple({c.output: 0 for c in (self.boxes, self.scores, self.classes) if c})

    @property
    def ranked(self) -> bool:
        return self.scores is None or self.classes is not None or self.scores.axis is None

    def corners(self, outputs: list[Tensor]) -> Tensor:
        """Left, top, right and bottom; or the offsets as they are."""
        boxes = self.boxes.of(outputs)
        if self.coding == "centre and size":
            return torch.cat([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], 1)
        return boxes[:, [1, 0, 3, 2]] if self.coding == "swapped corners" else boxes

    def chances(self, outputs: list[Tensor]) -> Tensor:
        """A column for each class. That of the background is zero."""
        if self.scores is None:
            return torch.ones_like(self.boxes.of(outputs)[:, :1])
        p = chances(self.scores.of(outputs), self.logits, self.background is not None)
        if self.background is not None:
            p = p * (torch.arange(p.shape[1], device=p.device) != self.background)
        return p * self.objectness.of(outputs) if self.objectness else p


def _is_whole(values: Array) -> bool:
    return bool((values == values.round()).all())


def _boxes(evidence: Evidence, columns: Columns) -> dict[str, Any]:
    boxes = columns.seen(evidence)[:, :4]
    ordered = (boxes[:, 2:] >= boxes[:, :2]).all(1)
    coding = "offsets"
    if not len(boxes) or ordered.mean() > 0.99:
        coding = "corners"
    elif (boxes > 0).all(1).mean() > 0.9:
        coding = "centre and size"
    four = Columns(columns.output, columns.start, columns.start + 4, columns.axis)
    return {
        "boxes": four,
        "coding": coding,
        "in_pixels": not len(boxes) or np.median(boxes.max(1)) > 2,
    }


def _together(evidence: Evidence, index: int) -> dict[str, Any] | None:
    """YOLO's ways: a box, and then its scores, in one output."""
    rows, width = evidence.runs[0][index].shape[-2:]
    axis = -2 if width > max(rows, 7) and evidence.runs[0][index].ndim == 3 else -1
    table = Columns(index, axis=axis).seen(evidence)
    if (width := table.shape[1]) < 5:
        return None

    def columns(start: int, stop: int | None = None) -> Columns:
        return Columns(index, start, stop, axis)

    if width == 7 and _is_whole(table[:, [0, 5]]) and in_unit_range(table[:, 6]):
        return _boxes(evidence, columns(1)) | {"scores": columns(6), "classes": columns(5, 6)}
    found = _boxes(evidence, columns(0))
    if found["coding"] == "offsets" or not in_unit_range(table[:, 4]):
        return None
    if width > 5 and _is_whole(table[:, 5]):
        return found | {"scores": columns(4, 5), "classes": columns(5, 6)}
    end = next((i for i in range(4, width) if not in_unit_range(table[:, i])), width)
    found |= {"extras": columns(end)} if end < width else {}
    # A class's score that is high even where nothing is must be conditional on there being a box.
    if end > 5 and np.median(table[:, 5:end].max(1)) > max(0.05, 5 * np.median(table[:, 4])):
        return found | {"objectness": columns(4, 5), "scores": columns(5, end)}
    return found | {"scores": columns(4, end)}


def _apart(evidence: Evidence, index: int) -> dict[str, Any] | None:
    """DETR's, SSD's and torchvision's ways: boxes in one output, and their scores in another."""
    shapes = [y.shape for y in evidence.runs[0]]
    leading = shapes[index][:-1]
    others = [
        Columns(other, axis=None if shape == leading else -1)
        for other, shape in enumerate(shapes)
        if other != index and leading in (shape, shape[:-1])
    ]
    real = [c for c in others if evidence.runs[0][c.output].dtype.kind == "f"]
    named = [c for c in real if re.search("(?i)score|logit|conf", evidence.output_names[c.output])]
    if shapes[index][-1] < 4 or not (
        scores := next(iter(named or [c for c in real if not _is_whole(c.seen(evidence))]), None)
    ):
        return None
    found, table = _boxes(evidence, Columns(index)), scores.seen(evidence)
    found |= {"scores": scores, "logits": not in_unit_range(table)}
    found |= {"extras": Columns(index, 4)} if shapes[index][-1] > 4 else {}
    if classes := [c for c in others if c != scores and c.axis is None]:
        # TensorFlow's operator, which also gives a count, has the rows before the columns.
        counted = len(shapes) == 4 and (1,) in shapes and found["coding"] == "corners"
        return (
            found
            | {"classes": classes[0]}
            | ({"coding": "swapped corners"} if counted and not found["in_pixels"] else {})
        )
    for column in (0, table.shape[1] - 1) if table.shape[1] > 1 else ():
        leads = (table.argmax(1) == column).mean() > 0.5
        if leads and (sum_to_one(table) or (found["logits"] and np.median(table[:, column]) > 0)):
            return found | {"background": column}
    return found
