"""Where a file's time goes, and why it is slower than float when it is."""

import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from edge8.exporters.boundary import Feed
from edge8.exporters.plan.plan import Plan
from edge8.exporters.runtimes.micro import MicroSession
from edge8.exporters.runtimes.placement import PlacedOp
from edge8.exporters.runtimes.runner import Runner
from edge8.exporters.runtimes.session import KernelTime, Settings
from edge8.exporters.runtimes.vela import VelaResult
from edge8.reports.metrics.intervals import Estimate
from edge8.reports.profiling import results
from edge8.reports.profiling.bundle import run_here
from edge8.reports.profiling.item import Item
from edge8.reports.profiling.timing import Latency, item_with_inputs
from edge8.reports.record import NpuReport, OpTime, Placement, Speed
from edge8.reports.render.summary import ms

NOTABLE_SHARE = 0.1
SLOWER = 0.99
OVERHEAD_MS = 0.1
MATRIX = "convolutions and matrix products"


class OnDevice(NamedTuple):
    speed: Speed
    slower: str | None
    notes: Sequence[str]


def speed_of(latency: Latency, baseline: Latency | None, where: str) -> Speed:
    if baseline is None:
        return Speed(latency.p50, latency.p90, where=where)
    speedup = Estimate(1 / latency.ratio, 1 / latency.ratio_high, 1 / latency.ratio_low)
    return Speed(latency.p50, latency.p90, baseline.p50, baseline.p90, speedup, where)


def on_device(profile: results.Profile, names: Sequence[str], float_name: str) -> OnDevice:
    """The figures of the file that has one of the names, which may be its compiled form's."""
    own = next(file for file in profile.files if Path(file.file).name in names)
    first = profile.files[0]
    has_float = first is not own and Path(first.file).name == float_name
    where = f"{profile.machine.processor}, {own.runtime}, on {own.ran_on}"
    speed = speed_of(own.latency, first.latency if has_float else None, where)
    ops, float_ops = (by_type(file.ops, file.placement, file.latency) for file in (own, first))
    slower = why_slower(speed, ops, float_ops)
    return OnDevice(speed, slower and f"On the device: {slower}", own.notes)


def npu_of(vela: VelaResult) -> NpuReport:
    configuration = f"{vela.compiler}, {vela.accelerator}, {vela.system}, {vela.memory_mode}"
    return NpuReport(configuration, vela.cycles, vela.sram_bytes, vela.layers, vela.cpu_ops)


def memory_of(file: VelaResult | Runner, plan: Plan | None) -> tuple[int | None, int]:
    """The bytes of RAM, where those are known, and of flash."""
    if isinstance(file, VelaResult):
        return file.ram_bytes, file.flash_bytes
    cpu = plan.board.cpu if plan else None
    arena = file.session.device_arena(cpu) if isinstance(file.session, MicroSession) else None
    return arena, file.path.stat().st_size


def placement_of(placed: Sequence[PlacedOp]) -> Placement:
    kernels = Counter(op.kernel for op in placed)
    has_delegate = any(op.delegated for op in placed)
    outside = sum(not op.delegated and op.kernel != "other" for op in placed)
    return Placement(
        kernels["integer"], kernels["dynamic"], kernels["float"], outside if has_delegate else None
    )


@contextmanager
def ops_timed_meanwhile(
    runners: Sequence[Runner], feed: Feed
) -> Iterator[dict[Runner, Future[list[KernelTime]]]]:
    """Profile the files one by one in another process, while the block runs in this one."""

    def profile(item: Item) -> list[KernelTime]:
        ops, _ = run_here("time_per_op", [item], Settings(seconds=0.3))
        return [KernelTime(**op) for op in ops]

    with tempfile.TemporaryDirectory(prefix="edge8-") as folder, ThreadPoolExecutor(1) as pool:
        yield {
            runner: pool.submit(profile, item_with_inputs(runner, feed, Path(folder, f"{i}.npz")))
            for i, runner in enumerate(runners)
        }


def by_type(
    times: Sequence[KernelTime], placed: Sequence[PlacedOp], latency: Latency
) -> tuple[OpTime, ...]:
    """The slowest first. Profiling slows a run, so the times are scaled to a plain run's."""
    scale = latency.p50 / (sum(op.ms for op in times) or 1)
    kernels = {op.name: op.kernel for op in placed}
    has_delegate = any(op.delegated for op in times)
    groups = defaultdict(list)
    for op in times:
        outside = has_delegate and not op.delegated
        groups[op.op, "undelegated" if outside else kernels.get(op.name, "other")].append(
            scale * op.ms
        )
    totals = (OpTime(op, kernel, len(each), sum(each)) for (op, kernel), each in groups.items())
    return tuple(sorted(totals, key=lambda op: -op.ms))


def family(op: OpTime) -> str:
    """Runtimes and delegates each spell their ops differently, but with the same words."""
    name = op.op.lower()
    if name.startswith(("quantize", "dequantize", "dynamicquantizelinear", "convert")):
        return "conversions between float and integers"
    if name.startswith("reorder") or ("transpose" in name and "conv" not in name):
        return "changes of layout"
    if re.search("conv|gemm|mat.?mul|matrix|fully", name):
        return MATRIX
    if op.kernel == "undelegated":
        return "ops outside the delegate"
    return "ops that still run in float" if op.kernel == "float" else "ops between the layers"


def is_slower(speed: Speed | None) -> bool:
    """Only if the whole interval lies on the slow side."""
    return bool(speed and speed.speedup and (speed.speedup.high or 1) < SLOWER)


def why_slower(
    speed: Speed | None, ops: Sequence[OpTime], float_ops: Sequence[OpTime]
) -> str | None:
    if not (speed and speed.speedup and is_slower(speed)):
        return None
    fact = f"Slower than float, at {speed.speedup.value:.2f} times its speed"
    if speed.p50 < OVERHEAD_MS:
        return f"{fact}: a run takes only {ms(speed.p50)}, too little for int8 to repay its set-up."
    if not ops or not float_ops:
        return f"{fact}. The runtime gave no time per op that could say why."
    families = defaultdict(list)
    for op in ops:
        families[family(op)].append(op)
    matrix = families.pop(MATRIX, [])
    before = total(op for op in float_ops if family(op) == MATRIX)
    unfused = sum(op.count for op in matrix if op.kernel == "float")
    clauses = [
        f"{MATRIX.capitalize()} take {ms(total(matrix))} against {ms(before)} in float"
        + f", and {unfused} of them still run in float" * bool(unfused)
    ]
    for name, members in sorted(families.items(), key=lambda item: -total(item[1])):
        if total(members) >= NOTABLE_SHARE * total(ops):
            kinds = ", ".join(op.op for op in members[:2])
            clauses.append(f"{name} take {ms(total(members))} ({kinds})")
    return f"{fact}. {'; '.join(clauses)}."


def total(ops: Iterable[OpTime]) -> float:
    return sum(op.ms for op in ops)
