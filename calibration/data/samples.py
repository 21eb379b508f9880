"""Samples that are read when asked for, so that memory does not grow with their number."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from edge8.calibration.data.pixels import Frame
from edge8.exporters.boundary import Array, Feed

# A part of some streams is taken in so many runs of frames.
RUNS = 12


@dataclass(frozen=True, eq=False)
class Samples:
    """A re-iterable sequence of feeds without a batch axis.

    `read` and `name_of` take one of `rows`, the samples' positions in the user's data.
    `labels` are class numbers, and `classes` the folders that gave them, if any did.
    `ragged` is False if all samples are known to have one shape. `batch_size` is the model's.
    """

    rows: Sequence[int]
    read: Callable[[int], Feed]
    name_of: Callable[[int], str]
    labels: Array | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)
    files: tuple[Path, ...] = ()
    classes: tuple[str, ...] = ()
    ragged: bool = True
    batch_size: int = 1
    labels_named: bool = False  # by the user, rather than found in the data
    dropped_labels: str | None = None  # why, if they were
    scenes: Array | None = None  # near-copies have the same number
    truth: Callable[[int], Any] | None = None  # by row: labels that are more than a class
    frame: Callable[[int], Frame] | None = None  # by row: where its picture lies in the input

    origin: Callable[[int], int] = lambda _: 0  # by row: the file or item that it came from
    # For a model with a state: each sample's stream, and the inputs with their outputs.
    streams: Array | None = None
    state: tuple[tuple[str, str], ...] = ()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Feed:
        return self.read(self.rows[index])

    def __iter__(self) -> Iterator[Feed]:
        return map(self.read, self.rows)

    @property
    def names(self) -> Sequence[str]:
        return [self.name_of(row) for row in self.rows]

    @property
    def distinct(self) -> int:
        return len(self if self.scenes is None else np.unique(self.scenes))

    @property
    def scene_numbers(self) -> Array:
        """Each sample's scene, counted from zero without gaps."""
        known = np.arange(len(self)) if self.scenes is None else self.scenes
        return np.unique(known, return_inverse=True)[1]

    @property
    def ages(self) -> Array:
        """How many frames of its stream lead up to each sample without a gap."""
        places = np.arange(len(self))
        if self.streams is None:
            return 0 * places
        begins = np.append(True, (np.diff(self.rows) != 1) | (np.diff(self.streams) != 0))
        return np.asarray(places - np.maximum.accumulate(places * begins))

    def truth_of(self, index: int) -> Any:
        if self.truth:
            return self.truth(self.rows[index])
        return None if self.labels is None else self.labels[index]

    def select(self, indices: Iterable[int]) -> Self:
        chosen = [int(index) for index in indices]
        columns = {"labels": self.labels, "scenes": self.scenes, "streams": self.streams}
        picked: dict[str, Any] = {name: x[chosen] for name, x in columns.items() if x is not None}
        return replace(self, rows=[self.rows[i] for i in chosen], **picked)

    def spread(self, count: int) -> Self:
        """At most `count` samples, evenly across scenes and classes, in their own order."""
        if count >= len(self):
            return self
        if self.streams is not None:  # in runs, since error builds up from frame to frame
            run = max(count // RUNS, 1)
            ranks = np.random.default_rng(0).permutation(len(self) // run + 1).repeat(run)
            return self.select(np.sort(np.argsort(ranks[: len(self)], kind="stable")[:count]))
        # A fixed shuffle rather than a stride, which could fall in step with a pattern in the data.
        order = np.random.default_rng(0).permutation(len(self))
        if self.labels is not None and self.labels.ndim == 1 and self.labels.dtype.kind in "iu":
            order = order[np.argsort(turns_within(self.labels[order]), kind="stable")]
        if self.scenes is not None:
            order = order[np.argsort(turns_within(self.scenes[order]), kind="stable")]
        return self.select(np.sort(order[:count]))

    def batches(self, size: int) -> Iterator[Feed]:
        """Stacks of up to `size` consecutive samples of equal shape."""
        for _, alike in itertools.groupby(self, key=shapes_of):
            while group := list(itertools.islice(alike, size)):
                yield stacked(group)

    def examples(self, any_batch: bool = False) -> list[Feed]:
        """Batches for `Source.capture`: between them, every axis that varies does so."""
        first = self[len(self) // 2 if self.state else 0]
        examples, varying = [first], set[tuple[str, int]]()
        for feed in self if self.ragged else ():
            differing = {
                (name, axis)
                for name, array in feed.items()
                for axis in np.flatnonzero(np.subtract(array.shape, first[name].shape)).tolist()
            }
            if not differing <= varying:
                examples.append(feed)
                varying |= differing
        batches = [stacked([feed] * self.batch_size) for feed in examples]
        largest = max(examples, key=lambda feed: sum(x.size for x in feed.values()))
        return batches + [stacked([largest] * 2)] * (any_batch and self.batch_size == 1)

    def digest(self) -> str:
        """SHA-256 of the samples as the model receives them."""
        digest = hashlib.sha256()
        for feed in self:
            for array in feed.values():
                digest.update(f"{array.dtype}{array.shape}".encode())
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def turns_within(groups: Array) -> Array:
    """For each item, how many of its group come before it."""
    grouped, turns = np.argsort(groups, kind="stable"), np.empty(len(groups), int)
    turns[grouped] = np.arange(len(groups)) - groups[grouped].searchsorted(groups[grouped])
    return turns


def shapes_of(feed: Feed) -> list[tuple[int, ...]]:
    return [array.shape for array in feed.values()]


def stacked(feeds: Sequence[Feed]) -> Feed:
    return {name: np.stack([feed[name] for feed in feeds]) for name in feeds[0]}
