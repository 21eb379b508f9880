"""The user's model and data, read together: which inputs the data gives, and which are state."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from edge8.calibration.data.options import DataOptions
from edge8.calibration.data.read import read_samples
from edge8.calibration.data.samples import Samples
from edge8.calibration.data.streams import in_streams
from edge8.exporters.boundary import State
from edge8.exporters.errors import Edge8Error
from edge8.exporters.runtimes.runner import Runner
from edge8.exporters.sources.inputs import obvious_state, with_settings, with_state
from edge8.exporters.sources.load import open_source
from edge8.exporters.sources.source import Captured, Source
from edge8.output import PathLike
from edge8.reports.tasks.recognition import with_task


@dataclass(frozen=True)
class Subject:
    """`source` expects only what the data gives."""

    source: Source
    data: Any
    options: DataOptions
    task: str | None = None

    @classmethod
    def open(
        cls,
        model: Any,
        data: Any,
        weights: PathLike | None,
        options: DataOptions,
        task: str | None = None,
    ) -> Self:
        source = with_settings(open_source(model, weights), options.settings)
        pairs = options.state or obvious_state(source.inputs or (), source.gives)
        if pairs and not options.state and data is not None:
            first = [*itertools.islice(data, 1)] if isinstance(data, Iterator) else None
            with suppress(Edge8Error):  # a state that the data gives is an input like any other
                read_samples(
                    data if first is None else first,
                    source.expects,
                    replace(options, samples=1),
                    hints=source.hints,
                )
                pairs = {}
            data = data if first is None else itertools.chain(first, data)
        shapes = {name: shape for name, shape in options.shapes.items() if name not in pairs}
        source = with_state(source, pairs, options.shapes)
        return cls(source, data, replace(options, shapes=shapes, state=pairs), task)

    def read(self, labels: Any = None) -> Samples:
        """A stream's frames are all read, for each one's state follows from those before it."""
        options = replace(self.options, samples=None) if self.options.state else self.options
        hints = with_task(self.source.hints, self.task)
        return read_samples(self.data, self.source.expects, options, labels, hints=hints)

    def streamed(self, samples: Samples, captured: Captured, reference: Runner) -> Samples:
        """The samples with their state, if the model has one."""
        if not captured.state.pairs:
            return samples
        if len(samples) == self.options.samples and not self.options.state:  # some were left out
            if isinstance(self.data, Iterator):
                raise Edge8Error(
                    "the module has a state, so no frame may be left out. Drop --samples."
                )
            samples = replace(self, options=replace(self.options, samples=None)).read()
        return in_streams(samples, captured.state, reference).spread(
            self.options.samples or len(samples)
        )

    def validation(
        self, data: Any, labels: Any, like: Samples, state: State, reference: Runner
    ) -> Samples:
        """It is read as the calibration data was, and in full."""
        inputs = [spec for spec in reference.inputs if spec.name not in state.initial]
        hints, whole = with_task(self.source.hints, self.task), replace(self.options, samples=None)
        return in_streams(read_samples(data, inputs, whole, labels, like, hints), state, reference)
