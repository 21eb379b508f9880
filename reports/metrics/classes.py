"""Decisions: whether an output holds class scores, and how the chosen classes change."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge8.calibration.statistics.signal import MOST_COLUMNS
from edge8.exporters.boundary import Array
from edge8.reports.metrics import intervals
from edge8.reports.metrics.intervals import Estimate

LISTED = 8
JUDGED_SAMPLES = 16
# Two classes are nearly tied if their logits are this close: 56% against 44%.
NEAR_TIE = 0.25
# With fewer labels than this, a weak model cannot be told from chance.
FEWEST_LABELS = 20
DECISION_NAME = re.compile("(?i)logit|prob|score|class|pred")
STATE_NAME = re.compile("(?i)state|hidden|cache|present|past|^[hc]_?n?$")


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


class Counts:
    """Sample by sample, how one reading of an output decides in the float model and in a file."""

    def __init__(self) -> None:
        self.rows: list[tuple[int, ...]] = []  # same, positions; and both without near-ties
        self.marked: list[tuple[int, ...]] = []  # float right, file right, labelled positions
        self.single: list[tuple[int, int] | None] = []
        self.moves: Counter[tuple[int, int]] = Counter()
        self.chosen: Counter[int] = Counter()
        self.labels: Counter[int] = Counter()

    def add(self, before: Array, after: Array, clear: Array, label: Array | None) -> None:
        before, after, clear = (np.ravel(x).astype("i8") for x in (before, after, clear))
        same = before == after
        self.rows.append((int(same.sum()), same.size, int(same @ clear), int(clear.sum())))
        self.single.append((int(before[0]), int(after[0])) if before.size == 1 else None)
        pairs, counts = np.unique(before << 32 | after & 0xFFFFFFFF, return_counts=True)
        self.moves.update(
            {(p >> 32, p & 0xFFFFFFFF): n for p, n in zip(pairs.tolist(), counts, strict=True)}
        )
        if label is None or label.size != before.size or not is_discrete(label):
            self.marked.append((0, 0, 0))
            return
        truth = label.ravel()
        self.marked.append(
            (*(int((x == truth).sum()) for x in (before, after)), int((truth >= 0).sum()))
        )
        self.chosen.update(before.tolist())
        self.labels.update(truth.tolist())


class Decisions:
    """The decisions that one output stands for. `classes` is their number, if the output shows it.

    A lone score decides at 0.5 if it is a probability, and else at zero. Which it is shows only
    at the end, so both are counted.
    """

    def __init__(self, name: str) -> None:
        self.name, self.is_state, self.classes = name, bool(STATE_NAME.search(name)), 0
        self._logits, self._probabilities = Counts(), Counts()
        self._is_lone = self._in_unit_range = True
        self._votes: list[bool] = []

    def add(self, reference: Array, result: Array, label: Array | None) -> None:
        axis = class_axis(reference.shape)
        self._is_lone &= axis is None and not is_discrete(reference)
        if is_discrete(reference):
            self._logits.add(reference, np.rint(result), np.ones(reference.size), label)
            self._votes.append(True)
            return
        self._in_unit_range &= bool(reference.min(initial=0) >= 0 and reference.max(initial=0) <= 1)
        if axis is None:
            self.classes = 2
            for counts, middle, tie in (
                (self._logits, 0, NEAR_TIE),
                (self._probabilities, 0.5, NEAR_TIE / 4),
            ):
                counts.add(
                    reference > middle, result > middle, abs(reference - middle) > tie, label
                )
            self._votes.append(bool(reference.size and abs(reference - 0.5).mean() > 0.35))
            return
        self.classes = reference.shape[axis]
        if len(self._votes) < JUDGED_SAMPLES:
            self._votes.append(looks_like_scores(reference, axis))
        before, after = (x.argmax(axis, keepdims=True) for x in (reference, result))
        best, rival = (np.take_along_axis(reference, x, axis) for x in (before, after))
        with np.errstate(invalid="ignore"):
            tied = (
                best < rival * math.exp(NEAR_TIE)
                if self._in_unit_range
                else best < rival + NEAR_TIE
            )
        self._logits.add(before, after, (before == after) | ~tied, label)

    @property
    def _counts(self) -> Counts:
        return self._probabilities if self._is_lone and self._in_unit_range else self._logits

    @property
    def single(self) -> list[tuple[int, int] | None]:
        return self._counts.single

    @property
    def is_labelled(self) -> bool:
        return bool(self._counts.labels)

    @property
    def _predicts_labels(self) -> bool:
        right, _, labelled = np.reshape(self._counts.marked, (-1, 3)).sum(0)
        return bool(2 * right > labelled)

    @property
    def are_classes(self) -> bool:
        """Labels prove it only if they are mostly predicted: an embedding's data has some too."""
        if self._is_lone and not self._in_unit_range:
            return self._predicts_labels or "logit" in self.name.lower()
        confident = 2 * sum(self._votes) > len(self._votes)
        return self._predicts_labels or (confident and not self.is_state)

    @property
    def rank(self) -> tuple[bool, ...]:
        """The higher, the likelier that these are the model's decisions."""
        likely = self.are_classes or self._is_lone
        named = likely and bool(DECISION_NAME.search(self.name))
        narrow = likely and 0 < self.classes <= MOST_COLUMNS
        return self._predicts_labels, not self.is_state, named, likely, narrow, self.is_labelled

    def agreement(self, scenes: Array, clear: bool = False) -> Estimate | None:
        same, positions = _by_scene(self._counts.rows, scenes)[2 * clear :][:2]
        known = positions.any() and (self._predicts_labels or not self.is_state)
        return intervals.percent(same[positions > 0], positions[positions > 0]) if known else None

    def top1(self, scenes: Array) -> tuple[Estimate | None, Estimate | None, Estimate | None]:
        """The float model's, the file's, and the drop between them, if any label fits."""
        if not self.is_labelled:
            return None, None, None
        before, after, counts = _by_scene(self._counts.marked, scenes)
        return (
            intervals.percent(before, counts),
            intervals.percent(after, counts),
            intervals.paired_drop(before - after, counts),
        )

    def at_chance(self) -> Estimate | None:
        """The float model's top-1, if it is no better than guesses at the same rates would be."""
        counts = self._counts
        total, level = counts.labels.total(), self.top1(np.arange(len(counts.marked)))[0]
        if level is None or total < FEWEST_LABELS:
            return None
        chance = 100 * sum(n * counts.chosen[c] for c, n in counts.labels.items()) / total**2
        far_from_right = (level.high or 0) < (chance + 100) / 2
        return level if (level.low or 0) <= chance and far_from_right else None

    def changed_classes(self) -> tuple[ChangedClass, ...]:
        chosen: Counter[int] = Counter()
        lost: Counter[int] = Counter()
        mostly: dict[int, int] = {}
        for (before, after), count in self._counts.moves.most_common():
            chosen[before] += int(count)
            if before != after:
                lost[before] += int(count)
                mostly.setdefault(before, after)
        return tuple(ChangedClass(c, chosen[c], n, mostly[c]) for c, n in lost.most_common(LISTED))


def _by_scene(rows: Sequence[tuple[int, ...]], scenes: Array) -> list[Array]:
    """The columns, each summed within the scenes."""
    return [np.bincount(scenes, column) for column in np.array(rows, "f8").T]
