"""Text that is read from a picture or from sound, by CTC."""

import math
from collections.abc import Sequence
from typing import Any

import jiwer
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from edge8.exporters.boundary import Array, Feed
from edge8.reports.tasks.metric import Metric, Share
from edge8.reports.tasks.task import Evidence, Task, chances, sum_to_one

# The error in the probabilities that one character can bear, against that of a box or a pixel.
CHARACTER_WEIGHT = 0.2


class Transcription(Task):
    """A reading is the line. Without the model's characters, it has their numbers."""

    name, decisive = "text", True

    def __init__(self, evidence: Evidence) -> None:
        real = [i for i in evidence.shaped(3) if evidence.runs[0][i].dtype.kind == "f"]
        if not real:
            raise LookupError("an output with a score for each character at each step")
        self.outputs, rows = (real[0],), evidence.rows(real[0])
        self.count, self.logits = rows.shape[1], not sum_to_one(rows)
        self.blank = max((0, self.count - 1), key=lambda code: (rows.argmax(1) == code).sum())
        self.metrics = (
            Share("lines read alike", lambda a, b: (_bare(a) == _bare(b), bool(a or b))),
        )
        self.labelled = (Metric("character error rate", _edits, _error_rate, sign=-1),)

    @property
    def characters(self) -> Sequence[str]:
        """A list may leave out the blank, and a last space."""
        names, blank = [*self.names], self.blank
        if len(names) == self.count - 2:
            names.append(" ")
        if len(names) == self.count - 1:
            names.insert(blank, "")
        return names if len(names) == self.count else ()

    def read(self, outputs: Sequence[Array], feed: Feed) -> str:
        best, characters = outputs[self.outputs[0]].argmax(-1).ravel(), self.characters
        codes = best[(np.diff(best, prepend=-1) != 0) & (best != self.blank)]
        return "".join(characters[code] if characters else f"[{code}]" for code in codes)

    def fit_labels(self, readings: Sequence[Any], truths: Sequence[Any]) -> None:
        if not isinstance(truths[0], str):
            raise LookupError("a reader's are lines of text")
        if not self.characters:
            raise LookupError(f"the model's {self.count} characters are not known. Give --classes")

    def felt(self, outputs: Sequence[Tensor], exact: Sequence[Tensor]) -> tuple[Tensor, float]:
        ours, theirs = (chances(y[self.outputs[0]], self.logits, True) for y in (outputs, exact))
        seen = np.array([bool(text.strip()) for text in self.characters] or [True] * self.count)
        seen[self.blank] = False
        shown = ours.new_tensor(seen)
        return ours * shown, CHARACTER_WEIGHT * float(torch.sum(theirs * shown))

    def show(self, reading: str, picture: Image.Image | None) -> tuple[Image.Image | None, str]:
        return picture, reading or "(nothing)"


def _bare(line: str) -> str:
    """Float models themselves waver at spaces."""
    return "".join(line.split())


def _edits(truth: str, line: str) -> tuple[int, int]:
    found = jiwer.process_characters(truth, line)
    return found.substitutions + found.deletions + found.insertions, len(truth.strip())


def _error_rate(records: Sequence[tuple[int, int]]) -> float:
    edits, count = np.sum(records, 0)
    return 100 * edits / count if count else math.nan
