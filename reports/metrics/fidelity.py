"""How closely a file follows the float model. Only a few numbers a sample are ever kept."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from edge8.calibration.data.samples import Samples
from edge8.exporters.boundary import Array, TensorSpec
from edge8.exporters.errors import Edge8Error
from edge8.exporters.progress import track
from edge8.exporters.runtimes.runner import Runner
from edge8.reports.metrics import intervals
from edge8.reports.metrics.classes import LISTED, ChangedClass, Decisions, is_discrete
from edge8.reports.metrics.intervals import Estimate

WATCHED_ELEMENTS = 1024


Undoing = Callable[[Array], Array]


@dataclass(frozen=True)
class Part:
    """A part of an output, and the steps that cut it out."""

    output: int
    name: str
    steps: tuple[Undoing, ...]

    def take(self, array: Array) -> Array:
        for step in self.steps:
            array = step(array)
        return array


@dataclass(frozen=True)
class PartError:
    name: str
    sqnr: Estimate
    largest_error: float


@dataclass(frozen=True)
class OutputError:
    """`equal` is the percentage of an integer or boolean output's values that match.

    `response` is how much the output varies between samples, as a share of the float model's.
    """

    name: str
    sqnr: Estimate
    cosine: Estimate
    largest_error: float
    non_finite: int = 0
    equal: Estimate | None = None
    response: float | None = None
    parts: tuple[PartError, ...] = ()


@dataclass(frozen=True)
class ChangedSample:
    index: int
    name: str
    sqnr: float
    float_class: int | None = None
    file_class: int | None = None
    label: int | None = None


@dataclass(frozen=True)
class Fidelity:
    """`sqnr` is the worst real-valued output's, and `cosine` the first output's.

    `agreement` is there whenever an output has a largest entry, but it says something about
    decisions only if `class_scores` is set.
    """

    samples: int
    sqnr: Estimate
    cosine: Estimate
    largest_error: float
    outputs: tuple[OutputError, ...]
    class_scores: bool = False
    agreement: Estimate | None = None
    float_top1: Estimate | None = None
    top1: Estimate | None = None
    drop: Estimate | None = None
    changed_samples: tuple[ChangedSample, ...] = ()
    changed_classes: tuple[ChangedClass, ...] = ()

    @property
    def worst_sqnr(self) -> float:
        """The SQNR of the worst output or part of one: what budgets are held to."""
        parts = (part for output in self.outputs if not output.equal for part in output.parts)
        return min([self.sqnr.value, *(part.sqnr.value for part in parts)])


def dots(left: Array, right: Array) -> Array:
    return np.asarray(np.einsum("...i,...i->...", left, right, dtype="f8"))


def energies(reference: Array, result: Array) -> tuple[float, float, float]:
    """Signal, noise, and the largest error."""
    signal, error = reference.ravel(), (reference - result).ravel()
    largest = max(error.max(initial=0), -error.min(initial=0))
    return float(dots(signal, signal)), float(dots(error, error)), float(largest)


class OutputTally:
    def __init__(self, spec: TensorSpec, parts: Sequence[Part]) -> None:
        self.spec = spec
        self.rows: list[tuple[float, ...]] = []  # signal, noise, largest, cosines, their number
        self.parts: dict[Part, list[tuple[float, float, float]]] = {part: [] for part in parts}
        self.decisions = Decisions()
        self.discrete = False
        self.non_finite = 0
        self.first: Array | None = None
        self.moments = np.zeros((2, 2, WATCHED_ELEMENTS))

    def add(self, reference: Array, result: Array, label: Array | None) -> None:
        reference, result = self.aligned(np.atleast_1d(reference), np.atleast_1d(result))
        self.discrete = is_discrete(reference)
        self.decisions.add(reference, result, label)
        precision = "f8" if self.discrete else np.promote_types(reference.dtype, "f4")
        reference, result = np.asarray(reference, precision), np.asarray(result, precision)
        if not (np.isfinite(reference).all() and np.isfinite(result).all()):
            masked, broken = ~np.isfinite(reference), ~np.isfinite(result)
            self.non_finite += int((broken & ~masked).sum())
            reference, result = np.where(masked, 0, reference), np.where(masked | broken, 0, result)
        norms = np.sqrt(dots(reference, reference) * dots(result, result))
        cosines = dots(reference, result) / norms.clip(1e-30)
        self.rows.append((*energies(reference, result), cosines.sum(), max(cosines.size, 1)))
        for part, rows in self.parts.items():
            rows.append(energies(part.take(reference), part.take(result)))
        self.watch(reference, result)

    def aligned(self, reference: Array, result: Array) -> tuple[Array, Array]:
        """Where the data decides a length, as after NMS, what one side lacks counts as zeros."""
        if result.size == reference.size:
            return reference, result.reshape(reference.shape)
        if result.ndim != reference.ndim or all(isinstance(n, int) for n in self.spec.shape):
            raise Edge8Error(
                f"output {self.spec.name!r} has shape {result.shape}, but {reference.shape} in "
                "the float model. Compare files that were made from the same model"
            )
        shape = np.maximum(reference.shape, result.shape)
        left, right = (np.pad(a, [(0, n) for n in shape - a.shape]) for a in (reference, result))
        return left, right

    def watch(self, reference: Array, result: Array) -> None:
        """Follow a few elements across samples: a large offset can hide a stuck output."""
        if not reference.size:
            return
        picks = np.linspace(0, reference.size - 1, WATCHED_ELEMENTS).astype(int)
        pair = np.array([reference.flat[picks], result.flat[picks]], "f8")
        self.first = pair if self.first is None else self.first
        self.moments += [pair - self.first, np.square(pair - self.first)]

    def response(self) -> float | None:
        sums, squares = self.moments
        before, after = (squares - np.square(sums) / len(self.rows)).sum(-1).clip(0)
        rounding = 0 if self.first is None else 1e-8 * len(self.rows) * (self.first[0] ** 2).sum()
        return float(np.sqrt(after / before)) if before > rounding and not self.discrete else None

    def result(self) -> OutputError:
        signal, noise, largest, cosines, counts = np.array(self.rows).T
        parts = ((part.name, np.array(rows).T) for part, rows in self.parts.items())
        return OutputError(
            self.spec.name,
            intervals.sqnr(signal, noise),
            intervals.mean_cosine(cosines, counts),
            float(largest.max()),
            self.non_finite,
            self.decisions.agreement() if self.discrete else None,
            self.response(),
            tuple(
                PartError(name, intervals.sqnr(rows[0], rows[1]), float(rows[2].max()))
                for name, rows in parts
                if rows[0].any()
            ),
        )


class Tally:
    """One file's running figures. Add the outputs for consecutive batches of the samples."""

    def __init__(
        self, outputs: Sequence[TensorSpec], samples: Samples, parts: Sequence[Part] = ()
    ) -> None:
        self.samples, self.count = samples, 0
        self.outputs = [
            OutputTally(spec, [part for part in parts if part.output == index])
            for index, spec in enumerate(outputs)
        ]

    def add(self, references: Sequence[Array], results: Sequence[Array], size: int = 1) -> None:
        if len(results) != len(references):
            raise Edge8Error(
                f"the file has {len(results)} outputs, but the float model has {len(references)}. "
                "Compare files that were made from the same model"
            )
        labels = self.samples.labels
        for row in range(size):
            label = None if labels is None else np.asarray(labels[self.count])
            for output, *pair in zip(self.outputs, references, results, strict=True):
                reference, result = (
                    array[row : row + 1] if array.shape[:1] == (size,) else array for array in pair
                )
                output.add(reference, result, label)
            self.count += 1

    def result(self) -> Fidelity:
        errors = tuple(output.result() for output in self.outputs)
        real = [index for index, output in enumerate(self.outputs) if not output.discrete]
        judged = real or range(len(errors))
        worst = min(judged, key=lambda index: errors[index].sqnr.value)
        decisions = max(
            (output.decisions for output in self.outputs),
            key=lambda found: (found.are_classes, bool(found.marked), bool(found.rows)),
        )
        float_top1, top1, drop = decisions.top1()
        return Fidelity(
            self.count,
            errors[worst].sqnr,
            errors[0].cosine,
            max(errors[index].largest_error for index in judged),
            errors,
            decisions.are_classes,
            decisions.agreement(),
            float_top1,
            top1,
            drop,
            tuple(self.changed_samples(self.outputs[worst], decisions)),
            decisions.changed_classes() if decisions.are_classes else (),
        )

    def changed_samples(self, worst: OutputTally, decisions: Decisions) -> Iterator[ChangedSample]:
        """Changed decisions first, then the noisiest."""
        levels = [intervals.decibels(signal, noise) for signal, noise, *_ in worst.rows]
        whole = decisions.are_classes and len(decisions.single) == self.count
        pairs = [
            (decisions.single[i] if whole else None) or (None, None) for i in range(self.count)
        ]
        noisy = (i for i in range(self.count) if levels[i] < intervals.EXACT_DB)
        labels = self.samples.labels if decisions.marked else None
        for i in sorted(noisy, key=lambda i: (pairs[i][0] == pairs[i][1], levels[i]))[:LISTED]:
            label = None if labels is None or np.size(labels[i]) != 1 else int(labels[i].item())
            name = self.samples.name_of(self.samples.rows[i])
            yield ChangedSample(i, name, levels[i], pairs[i][0], pairs[i][1], label)


def measure_each(
    reference: Runner, runners: Sequence[Runner], samples: Samples, parts: Sequence[Part] = ()
) -> list[Fidelity]:
    """Run the float model once over the samples, and each file beside it."""
    tallies = [Tally(reference.outputs, samples, parts) for _ in runners]
    batch = reference.batch or 1  # one sample at a time, as on a device
    feeds = track(samples.batches(batch), "Measuring accuracy", -(-len(samples) // batch))
    with ThreadPoolExecutor(1) as beside:
        for feed in feeds:
            expected = beside.submit(reference.run, feed)
            results = [runner.run(feed) for runner in runners]
            for tally, result in zip(tallies, results, strict=True):
                tally.add(expected.result(), result, len(next(iter(feed.values()))))
    return [tally.result() for tally in tallies]


def measure(
    reference: Runner, runner: Runner, samples: Samples, parts: Sequence[Part] = ()
) -> Fidelity:
    return measure_each(reference, [runner], samples, parts)[0]
