"""Runs files beside the float model, and adds up their error."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import numpy as np

from edge8.calibration.data.samples import Samples
from edge8.calibration.data.streams import closed_loop
from edge8.calibration.statistics.signal import real_positions
from edge8.exporters.boundary import Array, Feed, TensorSpec
from edge8.exporters.errors import Edge8Error
from edge8.exporters.progress import track
from edge8.exporters.runtimes.runner import Runner
from edge8.reports.metrics import intervals
from edge8.reports.metrics.classes import LISTED, Decisions, is_discrete
from edge8.reports.metrics.fidelity import (
    ChangedSample,
    Fidelity,
    OutputError,
    Stretch,
    varying_levels,
)
from edge8.reports.metrics.noise import NoiseTally, dots
from edge8.reports.metrics.parts import Part
from edge8.reports.tasks.tally import TaskTally
from edge8.reports.tasks.task import Task

WATCHED_ELEMENTS = 1024
# A sample is ruined if its error is half the size of its output.
RUINED_SQNR = 6.0
STRETCHES = 4


class OutputTally:
    def __init__(self, spec: TensorSpec, parts: Sequence[Part]) -> None:
        self.spec, self.noise = spec, NoiseTally(spec.name)
        self.parts = {part: NoiseTally(part.name) for part in parts}
        self.cosines: list[tuple[float, int]] = []  # their sum, and their number
        self.decisions = Decisions(spec.name)
        self.discrete = False
        self.non_finite = 0
        self.first: Array | None = None
        self.moments = np.zeros((2, 2, WATCHED_ELEMENTS))

    def add(self, reference: Array, result: Array, label: Array | None, feed: Feed) -> None:
        def unpadded(*pair: Array) -> list[Array]:
            real = real_positions(feed, pair[0].shape)
            return [array if real is None else array[:, real[0]] for array in pair]

        reference, result = self.aligned(np.atleast_1d(reference), np.atleast_1d(result))
        self.discrete = is_discrete(reference)
        before, after = unpadded(reference, result)
        self.decisions.add(before, after, label)
        precision = "f8" if self.discrete else np.promote_types(reference.dtype, "f4")
        reference, result = np.asarray(reference, precision), np.asarray(result, precision)
        if not (np.isfinite(reference).all() and np.isfinite(result).all()):
            masked, broken = ~np.isfinite(reference), ~np.isfinite(result)
            self.non_finite += int(unpadded(broken & ~masked)[0].sum())
            reference, result = np.where(masked, 0, reference), np.where(masked | broken, 0, result)
        for part, noise in self.parts.items():
            noise.add(*unpadded(part.take(reference), part.take(result)))
        reference, result = unpadded(reference, result)
        self.noise.add(reference, result)
        norms = np.sqrt(dots(reference, reference) * dots(result, result))
        cosines = dots(reference, result) / norms.clip(1e-30)
        self.cosines.append((cosines.sum(), cosines.size) if reference.shape[-1] > 1 else (0, 0))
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
        (sums, squares), count = self.moments, len(self.cosines)
        before, after = (squares - np.square(sums) / count).sum(-1).clip(0)
        rounding = 0 if self.first is None else 1e-8 * count * (self.first[0] ** 2).sum()
        return float(np.sqrt(after / before)) if before > rounding and not self.discrete else None

    @property
    def noises(self) -> list[NoiseTally]:
        """The whole, and each part that has a signal."""
        return [self.noise, *(noise for noise in self.parts.values() if noise.signal.energy)]

    def result(self, scenes: Array) -> OutputError:
        whole, *parts = (noise.error(scenes) for noise in self.noises)
        cosines, counts = (np.bincount(scenes, column) for column in np.array(self.cosines).T)
        return OutputError(
            self.spec.name,
            whole.sqnr,
            intervals.mean_cosine(cosines, counts) if counts.any() else None,
            whole.largest_error,
            self.non_finite,
            self.decisions.agreement(scenes) if self.discrete else None,
            self.response(),
            tuple(parts),
            whole.varying_sqnr,
            whole.columns,
        )


class Tally:
    """One file's running figures. Add the outputs for consecutive batches of the samples."""

    def __init__(
        self,
        outputs: Sequence[TensorSpec],
        samples: Samples,
        parts: Sequence[Part] = (),
        task: Task | None = None,
    ) -> None:
        self.samples, self.count = samples, 0
        self.task = TaskTally(task, samples) if task else None
        self.by_task = task.outputs if task and task.decisive else ()
        self.outputs = [
            OutputTally(spec, [part for part in parts if part.output == index])
            for index, spec in enumerate(outputs)
            if spec.name not in dict(samples.state).values()
        ]
        # A state is judged by what it does to the other outputs.
        self.judged = [
            i for i, spec in enumerate(outputs) if spec.name not in dict(samples.state).values()
        ]

    def add(self, feed: Feed, references: Sequence[Array], results: Sequence[Array]) -> None:
        if len(results) != len(references):
            raise Edge8Error(
                f"the file has {len(results)} outputs, but the float model has {len(references)}. "
                "Compare files that were made from the same model"
            )
        references, results = ([side[i] for i in self.judged] for side in (references, results))
        labels, size = self.samples.labels, len(next(iter(feed.values())))
        for output, reference in (
            zip(self.outputs, references, strict=True) if self.count == 0 else ()
        ):
            output.decisions.is_state |= is_fed_back(reference, feed, len(references))
        for row in range(size):
            label = None if labels is None else np.asarray(labels[self.count])
            own = {name: x[row : row + 1] for name, x in feed.items()}
            before, after = (
                [y[row : row + 1] if y.shape[:1] == (size,) else np.atleast_1d(y) for y in side]
                for side in (references, results)
            )
            for output, reference, result in zip(self.outputs, before, after, strict=True):
                output.add(reference, result, label, own)
            if self.task:
                after = [
                    z.reshape(y.shape) if z.size == y.size else z
                    for y, z in zip(before, after, strict=True)
                ]
                self.task.add(own, before, after)
            self.count += 1

    @property
    def decisions(self) -> Decisions:
        """Those of the output that is likeliest to hold the model's decisions."""
        return max((output.decisions for output in self.outputs), key=lambda found: found.rank)

    def result(self) -> Fidelity:
        scenes = self.samples.select(range(self.count)).scene_numbers
        errors = tuple(
            replace(output.result(scenes), by_task=index in self.by_task)
            for index, output in enumerate(self.outputs)
        )
        task = self.task.result(scenes) if self.task else None
        real = [index for index, output in enumerate(self.outputs) if not output.discrete]
        judged = real or range(len(errors))
        worst, decisions = min(judged, key=lambda index: errors[index].sqnr.value), self.decisions
        plain = [self.outputs[index] for index in real if index not in self.by_task]
        noises = [noise for output in plain for noise in output.noises if noise.signal.energy]
        aimed = [noise.aimed_sqnr(noise.error(scenes)) for noise in noises]
        aimed += [task.felt_sqnr] if task and task.felt_sqnr is not None else []
        decides = decisions.are_classes and not self.by_task
        levels = np.min([noise.sample_levels() for noise in noises], 0) if noises else None
        ruined = None if levels is None else np.bincount(scenes, levels < RUINED_SQNR)
        return Fidelity(
            self.count,
            errors[worst].sqnr,
            errors[0].cosine,
            max(errors[index].largest_error for index in judged),
            errors,
            decides,
            decisions.agreement(scenes),
            *decisions.top1(scenes),
            tuple(self.changed_samples(self.outputs[worst].noise.sample_levels(), decisions)),
            decisions.changed_classes() if decides else (),
            decisions.agreement(scenes, clear=True) if decides else None,
            min((level for level, _ in varying_levels(errors)), default=None),
            min(aimed, default=None),
            None if levels is None else float(levels.min()),
            None if ruined is None else 100 * float(np.mean(ruined / np.bincount(scenes))),
            int(scenes.max()) + 1,
            task,
            self.over_time(self.outputs[worst].noise),
        )

    def over_time(self, noise: NoiseTally) -> tuple[Stretch, ...]:
        ages, energies = self.samples.ages[: self.count], np.array(noise.rows)
        edges = (
            np.unique(
                np.quantile(ages, np.linspace(0, 1, STRETCHES + 1), method="lower")
                + (np.arange(STRETCHES + 1) > 0)
            )
            if ages.any()
            else ()
        )
        return tuple(
            Stretch(
                int(first),
                int(end) - 1,
                intervals.decibels(
                    energies[:, 0].mean(), energies[(ages >= first) & (ages < end), 1].mean()
                ),
            )
            for first, end in pairwise(edges)
        )

    def changed_samples(self, levels: Array, decisions: Decisions) -> Iterator[ChangedSample]:
        """Changed decisions first, then the noisiest."""
        whole = decisions.are_classes and len(decisions.single) == self.count
        pairs = [
            (decisions.single[i] if whole else None) or (None, None) for i in range(self.count)
        ]
        noisy = (i for i in range(self.count) if levels[i] < intervals.EXACT_DB)
        labels = self.samples.labels if decisions.is_labelled else None
        for i in sorted(noisy, key=lambda i: (pairs[i][0] == pairs[i][1], levels[i]))[:LISTED]:
            label = None if labels is None or np.size(labels[i]) != 1 else int(labels[i].item())
            name = self.samples.name_of(self.samples.rows[i])
            yield ChangedSample(i, name, float(levels[i]), pairs[i][0], pairs[i][1], label)


def is_fed_back(output: Array, feed: Feed, outputs: int) -> bool:
    """One of several outputs that is shaped like a further input is a state."""
    return outputs > 1 and any(x.shape == output.shape for x in [*feed.values()][1:])


def side_by_side(
    reference: Runner,
    runners: Sequence[Runner],
    samples: Samples,
    step: str = "Measuring accuracy",
    recall: Callable[[Feed], list[Array]] | None = None,
) -> Iterator[tuple[Feed, list[Array], list[list[Array]]]]:
    """Each batch, with the float model's outputs and each file's. `recall` may give the former."""
    for runner in (reference, *runners):
        runner.session.rewind()
    batch = reference.batch or 1  # one sample at a time, as on a device
    runs = [closed_loop(runner, samples) for runner in runners]
    with ThreadPoolExecutor(1) as beside:
        for feed in track(samples.batches(batch), step, -(-len(samples) // batch)):
            expected = beside.submit(recall or reference.run, feed)
            results = [run(feed) for run in runs]
            yield feed, expected.result(), results


def measure_each(
    reference: Runner,
    runners: Sequence[Runner],
    samples: Samples,
    parts: Sequence[Part] = (),
    task: Task | None = None,
) -> list[Fidelity]:
    tallies = [Tally(reference.outputs, samples, parts, task) for _ in runners]
    for feed, expected, results in side_by_side(reference, runners, samples):
        for tally, result in zip(tallies, results, strict=True):
            tally.add(feed, expected, result)
    return [tally.result() for tally in tallies]


def measure(
    reference: Runner, runner: Runner, samples: Samples, parts: Sequence[Part] = ()
) -> Fidelity:
    return measure_each(reference, [runner], samples, parts)[0]
