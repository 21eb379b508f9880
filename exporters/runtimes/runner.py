"""A written file behind the source model's interface, whichever runtime executes it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from edge8.exporters.boundary import (
    Array,
    Feed,
    Metadata,
    Pixels,
    Range,
    TensorSpec,
    batch_of,
    fitting_batches,
    in_batches,
)
from edge8.exporters.errors import Edge8Error, blamed_on
from edge8.exporters.onnx.reader import OnnxFile
from edge8.exporters.runtimes.session import Session, made_up_inputs
from edge8.exporters.runtimes.slots import Slot, as_recorded, matched, whole
from edge8.exporters.runtimes.tracing import lite_tracer, onnx_tracer
from edge8.exporters.targets.target import Target
from edge8.exporters.tflite.reader import TfliteFile

EMULATOR_SECONDS, FEWEST_SAMPLES = 60, 16


def affordable_samples(seconds_each: float) -> int:
    """What an emulator runs in about a minute; a power of two, so that it seldom changes."""
    count = int(EMULATOR_SECONDS / max(seconds_each, 1e-6))
    return max(FEWEST_SAMPLES, 1 << count.bit_length() >> 1)


class Runner:
    """Takes and gives float arrays in the source's layout, in batches of any size."""

    def __init__(
        self,
        path: Path,
        target: Target,
        session: Session,
        inputs: Sequence[Slot],
        outputs: Sequence[Slot],
        metadata: Metadata | None,
    ) -> None:
        self.path, self.target, self.session, self.metadata = path, target, session, metadata
        self.runtime, self.placement = session.runtime, session.placement
        self.input_slots = as_recorded(inputs, metadata.inputs) if metadata else list(inputs)
        self.output_slots = whole(as_recorded(outputs, metadata.outputs) if metadata else outputs)
        if pixels := metadata and Pixels.taken(metadata.preprocessing):
            self.input_slots = [
                replace(slot, pixels=pixels) if slot.port.name == pixels.input else slot
                for slot in self.input_slots
            ]

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        specs, lengths = (
            [slot.spec for slot in self.input_slots],
            self.metadata and self.metadata.lengths,
        )
        for index, spec in enumerate(specs if lengths and lengths.sizes[1:] else ()):
            if lengths and (axis := lengths.axes.get(spec.name)):
                specs[index] = replace(
                    spec, shape=(*spec.shape[:axis], "length", *spec.shape[axis + 1 :])
                )
        return tuple(specs)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(slot.spec for slot in self.output_slots)

    @property
    def batch(self) -> int | None:
        """The batch size, if the file fixes it."""
        size = batch_of({spec.name: spec.shape for spec in self.inputs})
        return size if size and size > 0 else None

    @property
    def timeable(self) -> bool:
        """False where the host's time says nothing about the device's."""
        return not (self.session.emulated or self.target.npu)

    @cached_property
    def sample_limit(self) -> int | None:
        """How many samples a slow emulator can afford."""
        if not self.session.emulated:
            return None
        call = self.session.bind(made_up_inputs(self.session.inputs))
        start = time.process_time()
        call()
        return affordable_samples(time.process_time() - start)

    def align(self, reference: Runner) -> None:
        """Take on the names, order and layout of the reference's inputs and outputs."""
        vars(self).pop("inputs", None)
        if self.metadata:  # the layout is known: only the names and the order are in question
            self.input_slots = _renamed(self.input_slots, reference.inputs, "input")
            self.output_slots = _renamed(self.output_slots, reference.outputs, "output")
            return
        permuted = self.path.suffix.lower() == ".tflite" and (
            reference.metadata is not None or reference.path.suffix.lower() != ".tflite"
        )
        self.input_slots = matched(self.input_slots, reference.inputs, "input", permuted)
        self.output_slots = matched(self.output_slots, reference.outputs, "output", permuted)

    def run(self, feed: Feed) -> list[Array]:
        def run_batch(batch: Feed) -> dict[int, Array]:
            return dict(enumerate(self.decoded(self.session.bind(self._stored(batch))())))

        with blamed_on(self.path, f"{self.runtime} cannot run it"):
            return [*in_batches(run_batch, self._checked(feed), self.inputs).values()]

    def takes(self, feed: Feed) -> bool:
        try:
            return bool(self._checked(feed))
        except Edge8Error:
            return False

    def decoded(self, results: Sequence[Array]) -> list[Array]:
        return [slot.read(results) for slot in self.output_slots]

    def bind(self, feed: Feed) -> Callable[[], object]:
        """A call that runs the file on one batch, with every conversion done beforehand."""
        return self.session.bind(self.stored_inputs(feed))

    def stored_inputs(self, feed: Feed) -> list[Array]:
        """The feed's first batch, in the order, layout and types that the file itself takes."""
        with blamed_on(self.path, "cannot take this input"):
            return self._stored(next(fitting_batches(self._checked(feed), self.inputs))[0])

    def tracer(self) -> Callable[[Feed], dict[str, Array]]:
        """A call that gives every real-valued tensor. It holds them all while it is kept."""
        trace = (onnx_tracer if self.path.suffix.lower() == ".onnx" else lite_tracer)(self.path)

        def trace_batch(batch: Feed) -> dict[str, Array]:
            tensors = trace(self._stored(batch))
            # Our boundary tensors bear no mark of their layout in their names.
            parts = (part for slot in self.output_slots for part in (slot, *slot.further))
            for slot in (*self.input_slots, *parts) if self.metadata else ():
                if (name := slot.stored.name) in tensors:
                    tensors[name] = slot.in_source_layout(tensors[name])
            return tensors

        return lambda feed: in_batches(trace_batch, self._checked(feed), self.inputs)

    def ranges(self) -> dict[str, Range]:
        """What the codes of each rounded tensor can hold, under the names that a trace gives."""
        onnx = self.path.suffix.lower() == ".onnx"
        return (OnnxFile(self.path) if onnx else TfliteFile(self.path.read_bytes())).ranges()

    def _checked(self, feed: Feed) -> Feed:
        return {spec.name: _checked(spec, feed) for spec in self.inputs}

    def _stored(self, batch: Feed) -> list[Array]:
        slots = sorted(self.input_slots, key=lambda slot: slot.position)
        return [slot.encode(batch[slot.port.name]) for slot in slots]


def _renamed(slots: Sequence[Slot], specs: Sequence[TensorSpec], side: str) -> list[Slot]:
    views = [Slot.plain(i, slot.spec) for i, slot in enumerate(slots)]
    return [slots[v.position].named(v.port.name) for v in matched(views, specs, side, False)]


def _checked(spec: TensorSpec, feed: Feed) -> Array:
    if spec.name not in feed:
        raise Edge8Error(f"the data has {list(feed)} but not its input {spec.name!r}. Add that.")
    array = np.asarray(feed[spec.name])
    lacking = array.ndim - len(spec.shape)  # an input without a batch axis has one in a feed
    sizes = zip(spec.shape[1 - lacking :], array.shape[1:], strict=False)
    differs = any(isinstance(size, int) and size != given for size, given in sizes)
    if lacking not in (0, 1) or differs or array.shape[:1] == (0,):
        raise Edge8Error(
            f"its input {spec.name!r} has shape {list(spec.shape)}, but the data has "
            f"{list(array.shape)}. Give data of that shape."
        )
    return array
