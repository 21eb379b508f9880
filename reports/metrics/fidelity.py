"""How closely a file follows the float model. Plain data."""

from collections.abc import Iterator
from dataclasses import dataclass

from edge8.reports.metrics.classes import ChangedClass
from edge8.reports.metrics.intervals import Estimate
from edge8.reports.metrics.noise import PartError
from edge8.reports.tasks.metric import Score
from edge8.reports.tasks.tally import TaskResult


@dataclass(frozen=True)
class OutputError:
    """`equal` is the percentage of an integer or boolean output's values that match.

    `response` is how much the output varies between samples, as a share of the float model's.
    There is no `cosine` along an axis of one. The last two fields are as in `PartError`.
    """

    name: str
    sqnr: Estimate
    cosine: Estimate | None
    largest_error: float
    non_finite: int = 0
    equal: Estimate | None = None
    response: float | None = None
    parts: tuple[PartError, ...] = ()
    varying_sqnr: float | None = None
    columns: tuple[float | None, ...] = ()
    by_task: bool = False  # whether the task's figure judges it, in place of these


@dataclass(frozen=True)
class ChangedSample:
    index: int
    name: str
    sqnr: float
    float_class: int | None = None
    file_class: int | None = None
    label: int | None = None


@dataclass(frozen=True)
class Stretch:
    """The SQNR of these frames of each stream, where the file runs on its own state."""

    first: int
    last: int
    sqnr: float


@dataclass(frozen=True)
class Fidelity:
    """`sqnr` is the worst real-valued output's, and `cosine` the first output's.

    `agreement` is there whenever an output has a largest entry or a sign, but it says something
    about decisions only if `class_scores` is set. `clear_agreement` leaves out near-ties.
    `varying_sqnr` is that of the worst output, part or column, and `aimed_sqnr` the figure that the
    default plan aims at. `distinct` counts near-copies as one sample, and `ruined` is the
    percentage of those under 6 dB.
    """

    samples: int
    sqnr: Estimate
    cosine: Estimate | None
    largest_error: float
    outputs: tuple[OutputError, ...]
    class_scores: bool = False
    agreement: Estimate | None = None
    float_top1: Estimate | None = None
    top1: Estimate | None = None
    drop: Estimate | None = None
    changed_samples: tuple[ChangedSample, ...] = ()
    changed_classes: tuple[ChangedClass, ...] = ()
    clear_agreement: Estimate | None = None
    varying_sqnr: float | None = None
    aimed_sqnr: float | None = None
    worst_sample_sqnr: float | None = None
    ruined: float | None = None
    distinct: int | None = None
    task: TaskResult | None = None
    over_time: tuple[Stretch, ...] = ()

    @property
    def kept(self) -> Score | None:
        """What `--min-agreement` is held to."""
        if self.task:
            return self.task.kept
        return Score("agreement", self.agreement) if self.agreement else None

    @property
    def accuracy(self) -> Score | None:
        """What `--max-drop` is held to."""
        if self.task:
            return next(iter(self.task.labelled), None)
        before = self.float_top1.value if self.float_top1 else None
        return Score("top-1", self.top1, "%", before, self.drop) if self.top1 else None

    @property
    def worst(self) -> Estimate:
        """The SQNR of the worst output or part of one: what budgets are held to."""
        parts = (part for output in self.outputs if not output.equal for part in output.parts)
        return min([self.sqnr, *(part.sqnr for part in parts)], key=lambda sqnr: sqnr.value)

    @property
    def worst_sqnr(self) -> float:
        return self.worst.value


def varying_levels(outputs: tuple[OutputError, ...]) -> Iterator[tuple[float, str]]:
    """The SQNR on what varies of each real-valued output, part and column, with words for it."""
    for output in (output for output in outputs if not (output.equal or output.by_task)):
        name = f"output {output.name!r}"
        items: list[tuple[OutputError | PartError, str]] = [(output, name)]
        for item, what in items + [(part, f"{part.name!r} in {name}") for part in output.parts]:
            levels = [(level, f"column {i} of {what}") for i, level in enumerate(item.columns)]
            levels = [(item.varying_sqnr, what), *(levels if len(levels) > 1 else ())]
            yield from ((level, words) for level, words in levels if level is not None)
