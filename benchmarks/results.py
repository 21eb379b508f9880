"""A case's rows: what each tool cost, and how its file does beside the others'."""

import logging
import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import scoring
from benchmarks.cases import Case
from benchmarks.costs import Cost, stored_cost
from benchmarks.tools import TOOLS

log = logging.getLogger(__name__)

CLOSE_DB = 3
RUNTIMES = {".onnx": "ONNX Runtime", ".tflite": "LiteRT"}


@dataclass(frozen=True)
class Rival:
    tool: str
    sqnr_db: float
    speed_ratio: float  # above 1, edge8's file is the faster


@dataclass
class Row:
    tool: str
    runtime: str
    cost: Cost | None = None
    failure: str | None = None
    size_mb: float | None = None
    accuracy: dict[str, float] = field(default_factory=dict)
    latency_ms: float | None = None
    speedup: float | None = None  # over the float file on ONNX Runtime
    rivals: dict[str, Rival | None] = field(default_factory=dict)

    @property
    def sqnr_db(self) -> float:
        return self.accuracy.get("sqnr_db", float("inf"))


def isolated[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Call in a new process: a file that aborts its runtime then costs only its own row."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def fastest(ours: Row, peers: Iterable[Row]) -> Rival | None:
    rivals = [
        Rival(peer.tool, peer.sqnr_db, peer.latency_ms / ours.latency_ms)
        for peer in peers
        if peer.latency_ms and ours.latency_ms
    ]
    return min(rivals, key=lambda rival: rival.speed_ratio, default=None)


def find_rivals(ours: Row, peers: list[Row]) -> dict[str, Rival | None]:
    """The fastest peer files. One that is more accurate than ours always counts as close."""
    close = [peer for peer in peers if peer.sqnr_db >= ours.sqnr_db - CLOSE_DB]
    return {
        "close_same_runtime": fastest(ours, (p for p in close if p.runtime == ours.runtime)),
        "any_same_runtime": fastest(ours, (p for p in peers if p.runtime == ours.runtime)),
        "close": fastest(ours, close),
        "any": fastest(ours, peers),
    }


def collect(case: Case, threads: int) -> list[Row]:
    """One row for the float file, then one for each tool, whichever run made its file."""
    reference = Row("float", RUNTIMES[".onnx"], size_mb=case.float_file.stat().st_size / 1e6)
    reference.accuracy = isolated(scoring.accuracy, case, case.float_file)
    rows, ours, peers = [reference], list[Row](), list[Row]()
    timed: dict[Path, Row] = {case.float_file: reference}
    for tool in (tool for tool in TOOLS if tool.suits(case)):
        file, cost = tool.file(case), stored_cost(tool, case)
        row = Row(tool.name, RUNTIMES[file.suffix], cost, cost.failure if cost else "not run")
        rows.append(row)
        if row.failure:
            continue
        row.size_mb = file.stat().st_size / 1e6
        if not tool.quantizes:
            continue
        try:
            row.accuracy = isolated(scoring.accuracy, case, file)
        except Exception as error:  # the runtimes' errors share no narrower base
            row.failure = f"the file does not run: {error}"
        else:
            timed[file] = row
            (ours if tool.is_edge8 else peers).append(row)
        log.info("%s, %s: %s", case.name, tool.name, row.failure or f"{row.sqnr_db:.1f} dB")

    latencies = isolated(scoring.latencies_ms, case, list(timed), threads)
    for row, latency in zip(timed.values(), latencies, strict=True):
        row.latency_ms, row.speedup = latency, latencies[0] / latency
    for row in ours:
        row.rivals = find_rivals(row, peers)
    return rows
