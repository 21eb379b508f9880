"""What a report holds about each file.

A later release may add fields, with defaults, but never renames or removes one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from edge8.exporters.plan.choice import Swap
from edge8.exporters.runtimes.vela import CpuOp, LayerCycles
from edge8.reports.context import Context
from edge8.reports.diagnosis.record import Diagnosis
from edge8.reports.generation import Generation
from edge8.reports.metrics.budget import Shortfall
from edge8.reports.metrics.fidelity import Fidelity
from edge8.reports.metrics.intervals import Estimate
from edge8.reports.metrics.verdict import Verdict
from edge8.reports.profiling.outputs import DeviceOutputs


@dataclass(frozen=True)
class OpTime:
    """All the ops of one type and kernel, in milliseconds a run."""

    op: str
    kernel: str
    count: int
    ms: float


@dataclass(frozen=True)
class Speed:
    """Milliseconds a run, and the float model's in the same rounds. `where` is the machine."""

    p50: float
    p90: float
    float_p50: float | None = None
    float_p90: float | None = None
    speedup: Estimate | None = None
    where: str = ""
    float_tflite_p50: float | None = None
    float_tflite_speedup: Estimate | None = None


@dataclass(frozen=True)
class WideLayer:
    name: str
    op: str
    kernel: str


@dataclass(frozen=True)
class Placement:
    """How many arithmetic ops the runtime gives to each kind of kernel."""

    integer: int
    dynamic: int
    floating: int
    undelegated: int | None = None


@dataclass(frozen=True)
class NpuReport:
    """Vela's result. Cycles are a compiler's estimate, in which a fallback counts as free."""

    configuration: str
    estimated_cycles: int
    sram: int
    layers: tuple[LayerCycles, ...]
    fallbacks: tuple[CpuOp, ...]


@dataclass(frozen=True)
class FrontierPoint:
    """A plan's estimated time over this file's, its SQNR, and the flag that asks for it."""

    time: float
    sqnr: float
    flag: str | None


@dataclass(frozen=True)
class FloatFile:
    name: str
    size: int
    metric: float | None = None
    ops: tuple[OpTime, ...] = ()


@dataclass(frozen=True)
class FileReport:
    """Sizes are in bytes. `slower` says why the file is slower than float, if it is.

    `caveats` say how far the figures hold, and `notes` how the file was made.
    """

    name: str
    target: str | None = None
    failure: str | None = None
    verdict: Verdict = "failed"
    shortfalls: tuple[Shortfall, ...] = ()
    runtime: str | None = None
    size: int | None = None
    sha256: str | None = None
    fidelity: Fidelity | None = None
    metric: float | None = None
    speed: Speed | None = None
    device: Speed | None = None
    slower: str | None = None
    ops: tuple[OpTime, ...] = ()
    placement: Placement | None = None
    not_int8: tuple[WideLayer, ...] = ()
    npu: NpuReport | None = None
    ram: int | None = None
    flash: int | None = None
    diagnosis: Diagnosis | None = None
    caveats: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    frontier: tuple[FrontierPoint, ...] = ()
    advice: str | None = None
    device_outputs: DeviceOutputs | None = None
    estimated_instructions: int | None = None
    metric_range: Estimate | None = None
    generation: Generation | None = None
    swaps: tuple[Swap, ...] = ()
    swap_saving: float | None = None  # the estimated share of the time

    @property
    def ok(self) -> bool:
        return self.verdict in ("ok", "budget met")


@dataclass(frozen=True, repr=False)
class Results:
    """`budget` holds the limits that were set, by their names in `Budget`."""

    context: Context
    reference: FloatFile
    files: tuple[FileReport, ...]
    samples: int
    budget: Mapping[str, float] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Every file is ok, or meets the budget."""
        return all(file.ok for file in self.files)

    @property
    def exit_status(self) -> int:
        return 1 if any(file.failure for file in self.files) else 0 if self.ok else 3
