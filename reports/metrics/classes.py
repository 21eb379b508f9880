"""Decisions: whether an output holds class scores, and how the chosen classes change."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from edge8.exporters.boundary import Array
from edge8.reports.metrics import intervals
from edge8.reports.metrics.intervals import Estimate

LISTED = 8
JUDGED_SAMPLES = 16


@dataclass(frozen=True)
class ChangedClass:
    """A class that the float model chose `chosen` times, and the file abandoned `lost` times."""

    index: int
    chosen: int
    lost: int
    mostly_to: int


def is_discrete(array: Array) -> bool:
    return array.dtype.kind in "biu"


def class_axis(shape: tuple[int, ...]) -> int | None:
    """The last axis, or the channel axis of a channel-first map."""
    channel_last = len(shape) < 4 or shape[1] == shape[2] != shape[-1]
    axis = -1 if channel_last else 1
    return axis if len(shape) > 1 and shape[axis] > 1 else None


def looks_like_scores(array: Array, axis: int) -> bool:
    """Probabilities, or logits that favour one class. Embeddings and regressions are neither."""
    rows = np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])[:16].astype("f8")
    if not rows.size or (rows >= 0).all():
        return bool(rows.size and np.allclose(rows.sum(-1), 1, atol=0.02))
    confidence = 1 / np.exp(rows - rows.max(-1, keepdims=True)).sum(-1)
    chance = 1 / rows.shape[-1]
    return bool(confidence.mean() > chance + 0.15 * (1 - chance))


class Decisions:
    """Counts, sample by sample, the decisions that one output stands for."""

    def __init__(self) -> None:
        self.rows: list[tuple[int, int]] = []  # same, positions
        self.marked: list[tuple[int, int, int]] = []  # float right, file right, labelled positions
        self.single: list[tuple[int, int] | None] = []
        self.votes: list[bool] = []
        self.moves: Counter[tuple[int, int]] = Counter()

    def add(self, reference: Array, result: Array, label: Array | None) -> None:
        axis = class_axis(reference.shape)
        if is_discrete(reference):
            before, after = reference.astype("i8").ravel(), np.rint(result).astype("i8").ravel()
            self.votes.append(True)
        elif axis is not None:
            before, after = reference.argmax(axis).ravel(), result.argmax(axis).ravel()
            if len(self.votes) < JUDGED_SAMPLES:
                self.votes.append(looks_like_scores(reference, axis))
        else:
            return
        self.rows.append((int((before == after).sum()), before.size))
        self.single.append((int(before[0]), int(after[0])) if before.size == 1 else None)
        pairs, counts = np.unique(before << 32 | after & 0xFFFFFFFF, return_counts=True)
        self.moves.update(
            {(p >> 32, p & 0xFFFFFFFF): n for p, n in zip(pairs.tolist(), counts, strict=True)}
        )
        if label is not None and label.size == before.size and is_discrete(label):
            truth = label.ravel()
            right = (int((choice == truth).sum()) for choice in (before, after))
            self.marked.append((next(right), next(right), int((truth >= 0).sum())))

    @property
    def are_classes(self) -> bool:
        """Labels prove it only if they are mostly predicted: an embedding's data has some too."""
        right, _, labelled = np.reshape(self.marked, (-1, 3)).sum(0)
        return bool(2 * right > labelled) or 2 * sum(self.votes) > len(self.votes)

    def agreement(self) -> Estimate | None:
        same, positions = np.array(self.rows, "f8").reshape(-1, 2).T
        return intervals.percent(same, positions) if positions.any() else None

    def top1(self) -> tuple[Estimate, Estimate, Estimate] | tuple[None, None, None]:
        """The float model's, the file's, and the drop between them, if any label fits."""
        before, after, counts = np.array(self.marked, "f8").reshape(-1, 3).T
        if not counts.any():
            return None, None, None
        return (
            intervals.percent(before, counts),
            intervals.percent(after, counts),
            intervals.paired_drop(before - after, counts),
        )

    def changed_classes(self) -> tuple[ChangedClass, ...]:
        chosen: Counter[int] = Counter()
        lost: Counter[int] = Counter()
        mostly: dict[int, int] = {}
        for (before, after), count in self.moves.most_common():
            chosen[before] += int(count)
            if before != after:
                lost[before] += int(count)
                mostly.setdefault(before, after)
        return tuple(ChangedClass(c, chosen[c], n, mostly[c]) for c, n in lost.most_common(LISTED))
