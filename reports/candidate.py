"""A file to report on, and the samples that it can take."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from edge8.calibration.data.lengths import fitted
from edge8.calibration.data.samples import Samples
from edge8.calibration.statistics.signal import PADDING_MASK
from edge8.calibration.training.prepared import Draft
from edge8.exporters.errors import Edge8Error
from edge8.exporters.plan.plan import Plan
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.runtimes.placement import PlacedOp
from edge8.exporters.runtimes.runner import Runner
from edge8.exporters.runtimes.vela import VelaResult
from edge8.exporters.sources.source import digest_files
from edge8.exporters.targets.target import Target
from edge8.reports.metrics.parts import Part, find_parts
from edge8.reports.profiling.outputs import DeviceOutputs
from edge8.reports.profiling.results import Profile
from edge8.reports.record import FileReport, FrontierPoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Written:
    """A file, with what its maker knows. With a `failure`, it need not exist.

    `device` is a profile that includes this file, and the float model first if it has that too.
    """

    path: Path
    target: Target | None = None
    plan: Plan | None = None
    vela: VelaResult | None = None
    device: Profile | None = None
    notes: tuple[str, ...] = ()
    failure: str | None = None
    frontier: tuple[FrontierPoint, ...] = ()
    advice: str | None = None
    device_outputs: DeviceOutputs | None = None
    vast: bool = False  # whether a sample's tensors are too large to hold all at once
    draft: Draft | None = None
    swap_saving: float | None = None


@dataclass(eq=False)
class Candidate:
    """A file under measurement. `found` grows step by step."""

    file: Written
    runner: Runner
    samples: Samples
    found: FileReport
    placed: Sequence[PlacedOp] = ()

    def record(self, **figures: Any) -> None:
        self.found = replace(self.found, **figures)

    def caveat(self, text: str) -> None:
        self.record(caveats=(*self.found.caveats, text))

    @contextmanager
    def optional(self, what: str) -> Iterator[None]:
        """The verdict stands even if a runtime refuses one of the ways of looking inside."""
        try:
            yield
        except Exception as fault:
            log.debug("%s of %s", what, self.found.name, exc_info=True)
            self.caveat(f"{what} could not be measured: {nameless(fault, self.file.path)}")


def nameless(fault: object, path: Path) -> str:
    """Files move after measuring, so a message keeps no folder."""
    return str(fault).replace(str(path), path.name)


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def size_and_parts(path: Path) -> tuple[int, list[Part]]:
    """An ONNX file's size includes its external data."""
    if not is_onnx(path):
        return path.stat().st_size, []
    model = ir.load(path)
    tensors = (value.const_value for value in model.graph.initializers.values())
    external = sum(tensor.nbytes for tensor in tensors if isinstance(tensor, ir.ExternalTensor))
    return path.stat().st_size + external, find_parts(model)


def admit(file: Written, reference: Runner, samples: Samples) -> Candidate | FileReport:
    """Open the file, and choose the samples that it can take."""
    path, target = file.path, file.target.name if file.target else None
    if file.failure is not None:
        return FileReport(path.name, target, nameless(file.failure, path))
    try:
        runner = open_file(path, like=reference, target=target)
    except Edge8Error as fault:
        return FileReport(path.name, target, nameless(fault, path))
    target = target or (runner.metadata.target if runner.metadata else None)
    found = FileReport(path.name, target, runtime=runner.runtime)
    found = replace(found, size=size_and_parts(path)[0], sha256=digest_files([path]))
    candidate = Candidate(file, runner, fitting(reference, runner, samples), found)
    if (lengths := runner.metadata and runner.metadata.lengths) or candidate.samples is not samples:
        sizes = f"lengths {', '.join(map(str, lengths.sizes))}" if lengths else "fixed shape"
        how = "padded" if _pads(runner) else "cut, or repeated if too short,"
        candidate.caveat(f"Measured on samples that were {how} to the file's {sizes}.")
    if runner.sample_limit and runner.sample_limit < len(samples):
        candidate.samples = candidate.samples.spread(runner.sample_limit)
        candidate.caveat(f"Measured on {runner.sample_limit} samples, as it runs slowly here.")
    return candidate


def fitting(reference: Runner, runner: Runner, samples: Samples, longest: bool = False) -> Samples:
    """A TFLite file fixes lengths that the float model leaves open."""
    if lengths := runner.metadata and runner.metadata.lengths:
        return fitted(samples, lengths.choices[: 1 if longest else None], lengths.padded)
    first, sizes = samples[0], {}
    for own, original in zip(runner.inputs, reference.inputs, strict=True):
        lacking = first[own.name].ndim + 1 - len(own.shape)  # its batch axis
        axes = enumerate(zip(own.shape, original.shape, strict=True), lacking)
        sizes[own.name] = {
            axis: n
            for axis, (n, free) in axes
            if axis and isinstance(n, int) and isinstance(free, str)
        }
    feeds = samples if samples.ragged else [first]
    fits = all(
        feed[name].shape[axis - 1] == n
        for feed in feeds
        for name in sizes
        for axis, n in sizes[name].items()
    )
    return samples if fits else fitted(samples, [sizes], _pads(runner))


def _pads(runner: Runner) -> bool:
    lengths = runner.metadata and runner.metadata.lengths
    return lengths.padded if lengths else any(PADDING_MASK.fullmatch(s.name) for s in runner.inputs)
