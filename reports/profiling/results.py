"""What a profile holds, and its text."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import msgspec

from edge8.exporters.runtimes.placement import PlacedOp
from edge8.exporters.runtimes.session import KernelTime
from edge8.reports.profiling.machine import Machine
from edge8.reports.profiling.timing import Latency, latencies
from edge8.reports.render.terminal import aligned, counted, printable

FORMAT_VERSION = 1
SLOWEST = 8
RUNS_FOR_P99 = 100
KERNELS = {"integer": "integer", "dynamic": "dynamic int8", "float": "float", "other": "other"}


@dataclass(frozen=True)
class FileProfile:
    """`ran_on` says in words which processor the times belong to; `notes` qualify the figures."""

    file: str
    runtime: str
    ran_on: str
    input_shapes: list[list[int]]
    load_ms: float
    first_run_ms: float
    latency: Latency
    peak_memory_mb: float | None
    placement: list[PlacedOp]
    ops: list[KernelTime]
    notes: list[str]

    @property
    def refused(self) -> bool:
        """Whether an accelerator was asked for, and left everything to the CPU."""
        return self.ran_on.startswith("CPU (")


@dataclass(frozen=True)
class Profile:
    """`device` is "local", or the ssh:// or adb:// address. Ratios are to the first file."""

    device: str
    machine: Machine
    threads: int
    files: list[FileProfile]
    format_version: int = FORMAT_VERSION

    def __str__(self) -> str:
        threads = counted(self.threads, "thread")
        lines = [printable(f"{self.device}: {describe_machine(self.machine)}; {threads}"), ""]
        return "\n".join([*lines, *describe_files(self.files)])

    @classmethod
    def of(cls, device: str, answer: dict[str, Any]) -> Self:
        """From what the script measured."""
        for file, latency in zip(answer["files"], latencies(answer["rounds"]), strict=True):
            file["latency"] = asdict(latency)
        return msgspec.convert({"device": device, **answer}, cls)


def describe_files(files: Sequence[FileProfile]) -> list[str]:
    lines = [*aligned(list(_table(files)))]
    runs = files[0].latency.runs
    thin = ": too few for a steady p99, so raise --seconds" * (runs < RUNS_FOR_P99)
    lines += ["", f"Times are in ms, from {runs} runs of each file{thin}."]
    for file in files:
        lines += ["", printable(file.file), *(f"  {line}" for line in _details(file))]
    return lines


def describe_machine(machine: Machine) -> str:
    facts = [
        machine.processor,
        machine.cores and f"{machine.cores} cores",
        machine.system,
        machine.governor and f"{machine.governor} governor",
        machine.temperature_c and f"{machine.temperature_c:.0f} °C",
    ]
    return ", ".join(str(fact) for fact in facts if fact)


def _table(files: Sequence[FileProfile]) -> Iterator[list[str]]:
    compared = len(files) > 1
    header = ["file", "load", "first", "p50", "p90", "p99", "peak MB"]
    yield [*header, *["× first (95% CI)"] * compared, "ran on"]
    for file in files:
        latency = file.latency
        figures = (file.load_ms, file.first_run_ms, latency.p50, latency.p90, latency.p99)
        memory = "-" if file.peak_memory_mb is None else f"{file.peak_memory_mb:.1f}"
        ratio = f"{latency.ratio:.3g} ({latency.ratio_low:.3g} to {latency.ratio_high:.3g})"
        ratios = ["1" if file is files[0] else ratio] * compared
        yield [file.file, *map(_ms, figures), memory, *ratios, file.ran_on]


def _details(file: FileProfile) -> Iterator[str]:
    yield printable(f"{file.runtime}, input {', '.join(map(str, file.input_shapes))}")
    kernels = Counter(str(op.kernel) for op in file.placement)
    counts = (f"{kernels[key]} {title}" for key, title in KERNELS.items() if kernels[key])
    yield f"Kernels: {', '.join(counts) or 'none'}"
    if kernels["float"] and kernels["integer"] + kernels["dynamic"]:
        yield _tally("In float", [op.op for op in file.placement if op.kernel == "float"])
    outside = [op.op for op in file.placement if not op.delegated]
    if 0 < len(outside) < len(file.placement):
        yield _tally("Outside the delegate", outside)
    elif outside and file.file.lower().endswith(".tflite"):
        yield "No delegate took any op: all ran in the builtin kernels."
    times = defaultdict(list)
    for op in file.ops:
        times[op.op].append(op.ms)
    total = sum(op.ms for op in file.ops) or 1
    ranked = sorted(times.items(), key=lambda item: -sum(item[1]))
    rows = [[op, str(len(ms)), _ms(sum(ms)), f"{sum(ms) / total:.0%}"] for op, ms in ranked]
    if rows:
        yield from aligned([["op", "count", "ms", "share"], *rows[:SLOWEST]])
    if len(rows) > SLOWEST:
        yield f"and {len(rows) - SLOWEST} more; --out writes every op"
    yield from map(printable, file.notes)


def _tally(title: str, ops: Sequence[str]) -> str:
    return printable(f"{title}: {', '.join(f'{n} {op}' for op, n in Counter(ops).most_common())}")


def _ms(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.2f}" if value >= 1 else f"{value:.3f}"
