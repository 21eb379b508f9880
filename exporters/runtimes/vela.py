"""Compile a .tflite file for an Ethos-U NPU with Arm's Vela, and read what it made."""

import csv
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from edge8.exporters.errors import Edge8Error, blamed_on
from edge8.exporters.targets.ethos import DEDICATED_MODES
from edge8.exporters.targets.target import Board, Target
from edge8.exporters.tflite.reader import TfliteFile

NPU_OP = "ethos-u"  # the custom op that Vela writes
# It compiles an ImageNet classifier in a few seconds, but may never finish an odd graph.
MOST_SECONDS = 600
RECORDS, RECORDS_AN_OP = 4096, 1024
WARNING = re.compile(r"^Warning [^\n]*? ofm: '(.*?)'\nReason: (.*?)(?:\n\n|\Z)", re.M | re.S)


@dataclass(frozen=True)
class LayerCycles:
    """One NPU op. An op of the file may become several, under the same name."""

    name: str
    op: str
    cycles: int


@dataclass(frozen=True)
class CpuOp:
    name: str
    op: str
    reason: str


@dataclass(frozen=True)
class VelaResult:
    """Cycles are the compiler's estimate, and count nothing for the ops in `cpu_ops`.

    `ram_bytes` is all the working memory: `sram_bytes`, and the arena where that lies in DRAM.
    `flash_bytes` is the size of the compiled file. `arena_bytes` is what to give TFLite Micro:
    Vela's arena, and an allowance for the interpreter's own records.
    """

    compiled: Path
    compiler: str
    accelerator: str
    system: str
    memory_mode: str
    clock_hz: float
    cycles: int
    layers: tuple[LayerCycles, ...]
    sram_bytes: int
    ram_bytes: int
    flash_bytes: int
    arena_bytes: int
    cpu_ops: tuple[CpuOp, ...]


def configuration(target: Target, board: Board) -> tuple[str, str, str]:
    """Vela's names for the accelerator, the system and the memory mode. It is cheap."""
    npu = target.npu
    assert npu
    target.require()
    macs, memory_mode = board.macs, board.memory_mode
    if macs is not None and macs not in npu.macs:
        counts = ", ".join(map(str, npu.macs))
        raise Edge8Error(f"no {target.name} has {macs} MACs. Choose from: {counts}.")
    modes = {mode.lower(): mode for mode in npu.memory_modes}
    wanted = (memory_mode or npu.default_mode).lower().replace("-", "_")
    if wanted not in modes:
        raise Edge8Error(
            f"{target.name} has no memory mode {memory_mode!r}. "
            f"Choose from: {', '.join(npu.memory_modes)}."
        )
    return f"{target.name}-{macs or npu.default_macs}", npu.system, modes[wanted]


def compile_for_ethos(path: Path, target: Target, board: Board, folder: Path) -> VelaResult:
    """Write `folder/STEM_vela.tflite`. To fit the board's RAM, Vela gives up the speed it must."""
    names, max_ram = configuration(target, board), board.max_ram
    attempts: list[tuple[VelaResult, bytes]] = []
    # The flag would lift a mode's own limit.
    own = [1024 * int(size) for size in re.findall(r"(\d+)KB", names[2])]
    fast, cache = ["--optimise", "Performance"], str(min([max_ram or 0, *own]))
    for goal in (fast, [*fast, "--arena-cache-size", cache], ["--optimise", "Size"]):
        result = _compile(path, *names, goal, folder, bool(target.npu and target.npu.has_bool))
        if max_ram is None or result.ram_bytes <= max_ram:
            return result
        attempts.append((result, result.compiled.read_bytes()))
    smallest, content = min(attempts, key=lambda attempt: attempt[0].ram_bytes)
    smallest.compiled.write_bytes(content)
    return smallest


def _compile(
    path: Path,
    accelerator: str,
    system: str,
    mode: str,
    goal: list[str],
    folder: Path,
    has_bool: bool,
) -> VelaResult:
    with blamed_on(path, "Vela cannot compile it"), tempfile.TemporaryDirectory() as scratch:
        file = TfliteFile(path.read_bytes())
        if any(op.op == NPU_OP for op in file.ops()):
            raise Edge8Error("Vela has compiled it already. Give the uncompiled file.")
        # Vela 5.3 fails at any bool that the NPU lacks, even between ops on the CPU.
        hidden = set() if has_bool else file.names_of("bool")
        Path(scratch, "model.tflite").write_bytes(file.retyped(hidden, "int8"))
        log = _vela(Path(scratch), accelerator, system, mode, goal)
        output = Path(scratch, "output")
        content = TfliteFile((output / "model_vela.tflite").read_bytes()).retyped(hidden, "bool")
        summary_rows = (output / f"model_summary_{system}.csv").read_text("utf-8").splitlines()
        summary = next(csv.DictReader(summary_rows))
        layers = _layers(output / "model_per-layer.csv")
    compiled = folder / f"{path.stem}_vela.tflite"
    folder.mkdir(parents=True, exist_ok=True)
    compiled.write_bytes(content)
    ops = TfliteFile(content).ops(every_subgraph=True)
    reasons = {name: "; ".join(reason.splitlines()) for name, reason in WARNING.findall(log)}
    sram = round(1024 * float(summary["sram_memory_used"]))
    # The NPU op's inputs begin with its commands, the constants, the arena and the cache.
    arena = max((op.inputs[2].size for op in ops if op.op == NPU_OP), default=0)
    return VelaResult(
        compiled=compiled,
        compiler=f"Vela {version('ethos-u-vela')}",
        accelerator=accelerator,
        system=system,
        memory_mode=mode,
        clock_hz=float(summary["core_clock"]),
        cycles=round(float(summary["cycles_total"])),
        layers=layers,
        sram_bytes=sram,
        ram_bytes=sram + (arena if mode in DEDICATED_MODES else 0),
        flash_bytes=len(content),
        arena_bytes=max(arena, sram) + RECORDS + RECORDS_AN_OP * len(ops),
        cpu_ops=tuple(
            CpuOp(op.name, op.op, reasons.get(op.name, "Vela gave no reason"))
            for op in ops
            if op.op != NPU_OP
        ),
    )


def _vela(scratch: Path, accelerator: str, system: str, mode: str, goal: list[str]) -> str:
    command = [sys.executable, "-X", "utf8", "-m", "ethosu.vela", "model.tflite"]
    command += ["--accelerator-config", accelerator, "--config", str(Path("Arm", "vela.ini"))]
    command += ["--system-config", system, "--memory-mode", mode, *goal]
    command += ["--output-dir", "output", "--verbose-performance"]
    text: dict[str, Any] = {"capture_output": True, "encoding": "utf-8", "errors": "replace"}
    try:
        done = subprocess.run(command, cwd=scratch, timeout=MOST_SECONDS, **text)
    except subprocess.TimeoutExpired:
        raise Edge8Error(
            f"Vela did not finish in {MOST_SECONDS} seconds. Give smaller inputs, or export the "
            "model in parts."
        ) from None
    if done.returncode:
        last = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2]
        raise RuntimeError(f"{last} (status {done.returncode})")
    return str(done.stdout)


def _layers(table: Path) -> tuple[LayerCycles, ...]:
    """Vela does not quote the last column, the name, so this is no job for `csv`."""
    header, *lines = table.read_text("utf-8", "replace").splitlines()
    columns = header.split(",")
    rows = (dict(zip(columns, line.split(",", len(columns) - 1), strict=False)) for line in lines)
    return tuple(
        LayerCycles(row["Name"], row["Original Operator"], int(row["Op Cycles"]))
        for row in rows
        if row.get("Target") == "NPU" and "Name" in row
    )
