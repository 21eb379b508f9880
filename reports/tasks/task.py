"""What every task has."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from edge8.calibration.statistics.focus import Focus
from edge8.exporters.boundary import Array, Feed
from edge8.reports.tasks.metric import Metric

# A logit this far under zero decides nothing, so no range need hold it.
HOPELESS = -9.0


@dataclass(frozen=True)
class Evidence:
    """The float model's outputs for a few samples: `runs[sample][output]`."""

    runs: Sequence[Sequence[Array]]
    output_names: Sequence[str]
    sample_rate: int | None = None
    tokens: bool = False  # whether the model's input is whole numbers

    def rows(self, output: int, axis: int = -1) -> Array:
        """All samples together, with a column for each index along the axis."""
        arrays = [np.moveaxis(run[output], axis, -1) for run in self.runs]
        return np.concatenate([y.reshape(-1, y.shape[-1]) for y in arrays])

    def shaped(self, *ranks: int) -> list[int]:
        return [index for index, y in enumerate(self.runs[0]) if y.ndim in ranks]


class Task(ABC):
    """It reads one sample's `outputs` as their user would. `names` are those of the classes.

    Making one from evidence raises LookupError, with what it needs, if no output suits.
    """

    name: ClassVar[str]
    # Whether its figure takes the place of signal and noise for its outputs.
    decisive: ClassVar[bool] = False
    # Against the float model, the task's own figure first; and against labels.
    metrics: tuple[Metric, ...]
    labelled: tuple[Metric, ...] = ()
    outputs: tuple[int, ...]
    names: Sequence[str] = ()
    recognised = False
    # Whether a row of an output may move to another place, as after suppression.
    ranked = False

    @abstractmethod
    def __init__(self, evidence: Evidence) -> None: ...

    @abstractmethod
    def read(self, outputs: Sequence[Array], feed: Feed) -> Any: ...

    def felt(self, outputs: Sequence[Tensor], exact: Sequence[Tensor]) -> tuple[Tensor, float]:
        """See `Focus`."""
        raise NotImplementedError

    @property
    def focus(self) -> Focus | None:
        return Focus(self.outputs, self.felt) if self.decisive and not self.ranked else None

    def fit_labels(self, readings: Sequence[Any], truths: Sequence[Any]) -> None:  # noqa: B027
        """Raises LookupError if the labels are not for the float model's readings."""

    def show(
        self, reading: Any, picture: Image.Image | None
    ) -> tuple[Image.Image | str | None, str]:
        """The reading drawn on the sample's picture, and in words, as far as it can be."""
        return None, ""

    def name_of(self, index: int) -> str:
        return self.names[index] if 0 <= index < len(self.names) else str(index)


def in_unit_range(values: Array) -> bool:
    return bool(values.min(initial=0) >= 0 and values.max(initial=0) <= 1 + 1e-5)


def sum_to_one(rows: Array) -> bool:
    return rows.shape[1] > 1 and in_unit_range(rows) and np.allclose(rows.sum(1), 1, atol=0.02)


def chances(scores: Tensor, logits: bool, exclusive: bool) -> Tensor:
    """Probabilities, along the last axis."""
    if not logits:
        return scores
    return scores.softmax(-1) if exclusive else scores.clamp(min=HOPELESS).sigmoid()


def tensors(arrays: Sequence[Array]) -> list[Tensor]:
    return [torch.from_numpy(np.array(array, np.float32)) for array in arrays]
