"""The digits network, trained with each activation and run with every tensor in int8."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from edge8.calibration.data.batches import example_batch
from edge8.calibration.data.read import read_samples
from edge8.calibration.pipeline import Pipeline, Request
from edge8.exporters.boundary import Array
from edge8.exporters.errors import Edge8Error
from edge8.exporters.graph.canonical import canonicalize
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.sources.load import open_source
from edge8.exporters.targets.target import Target
from edge8.exporters.write import write_file
from edge8.models.digits import Digits, train_digits
from edge8.reports.metrics.intervals import decibels
from edge8.reports.study.clock import Run
from edge8.reports.study.record import NetworkResult, Spread, Time


@dataclass
class Networks:
    """One activation's networks, a seed at a time. Logits and faults are by target."""

    name: str
    digits: Digits
    floats: list[Array] = field(default_factory=list)
    logits: dict[str, list[Array]] = field(default_factory=dict)
    runs: dict[str, Run] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def add(self, seed: int, targets: Sequence[Target], folder: Path) -> None:
        """Train, and calibrate on training images; the test images only measure."""
        source = open_source(train_digits(self.name, seed))
        samples = read_samples(self.digits.train_images, source.expects)
        captured = source.capture(samples.examples())
        graph = canonicalize(captured.model)
        example = example_batch(graph, samples, {})
        pipeline = Pipeline(graph, samples, example, Request(only_int8=True, seed=seed))
        images, [port] = self.digits.test_images, example
        self.floats.append(captured.run({port: images})[0])
        for target in targets:
            path = folder / f"{self.name}_{seed}_{target.name}{target.suffix}"
            try:
                write_file(pipeline.select(target).plan, path)
                runner = open_file(path)
                [logits] = runner.run({port: images[: runner.sample_limit]})
            except Edge8Error as fault:
                self.failures[target.name] = str(fault)
            else:
                self.logits.setdefault(target.name, []).append(logits)
                self.runs.setdefault(target.name, Run(runner, example))

    @property
    def float_accuracy(self) -> Spread:
        return Spread.of([_percent(y, self.digits.test_labels) for y in self.floats])

    def result(self, target: str, latency: Time | None) -> NetworkResult | None:
        if target in self.failures:
            return None
        count = min(map(len, self.logits[target]))
        labels, figures = self.digits.test_labels[:count], []
        for whole, rounded in zip(self.floats, self.logits[target], strict=True):
            exact, y = whole[:count], rounded[:count]
            accuracy = _percent(y, labels)
            sqnr = decibels(float(np.square(exact).sum()), float(np.square(y - exact).sum()))
            drop, agreement = _percent(exact, labels) - accuracy, _percent(y, exact.argmax(1))
            figures.append((accuracy, drop, agreement, sqnr))
        accuracies, drops, agreements, sqnrs = map(Spread.of, zip(*figures, strict=True))
        return NetworkResult(count, accuracies, drops, agreements, sqnrs, latency)


def _percent(logits: Array, labels: Array) -> float:
    return 100 * float(np.mean(logits.argmax(1) == labels))
