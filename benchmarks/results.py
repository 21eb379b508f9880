"""A case's rows: what each tool cost, and how its file does beside the others'."""

import logging
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import scoring
from benchmarks.by_task import Figures, generation_figures, task_figures
from benchmarks.cases import Case
from benchmarks.costs import stored_cost
from benchmarks.tools import TOOLS

log = logging.getLogger(__name__)


@dataclass
class Row:
    tool: str
    figures: Figures = field(default_factory=dict)
    failure: str | None = None


def isolated[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Call in a new process: a file that aborts its runtime then costs only its own row."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def megabytes(path: Path) -> float:
    """With the weights that lie beside it, and without a folder's tokenizer."""
    files = path.glob("model.onnx*") if path.is_dir() else (path, *path.parent.glob("int8.bin"))
    return sum(file.stat().st_size for file in files) / 1e6


def network_figures(case: Case, paths: list[Path], threads: int) -> list[Figures | str]:
    found: dict[Path, Figures | str] = {}
    for path in paths:
        try:
            found[path] = isolated(scoring.accuracy, case, path)
        except Exception as error:  # the runtimes' errors share no narrower base
            found[path] = f"the file does not run: {error}"
    sound = {path: own for path, own in found.items() if not isinstance(own, str)}
    first, *times = isolated(scoring.latencies_ms, case, [case.float_file, *sound], threads)
    for own, ms in zip(sound.values(), times, strict=True):
        own |= {"ms": ms, "speedup": first / ms}
    return [*found.values()]


def collect(case: Case, threads: int) -> list[Row]:
    """A row for each tool that has run on the case, in this run or an earlier one."""
    rows, scored = [], dict[Path, Row]()
    for tool in TOOLS:
        if tool.suits(case) and (cost := stored_cost(tool, case)):
            rows.append(row := Row(tool.name, failure=cost.failure))
            if not cost.failure:
                size = megabytes(tool.file(case))
                row.figures = {"mb": size, "cpu_s": cost.cpu_s, "peak_gb": cost.peak_mb / 1000}
                scored |= {tool.file(case): row} if tool.quantizes else {}
    if case.network.suite == "networks":
        found = network_figures(case, [*scored], threads)
    else:
        measure = task_figures if case.network.suite == "tasks" else generation_figures
        found = isolated(measure, case, [*scored]) if scored else []
    for row, own in zip(scored.values(), found, strict=True):
        if isinstance(own, str):
            row.failure = own.replace(str(case.work), "WORK")
        else:
            row.figures |= own
        log.info("%s, %s: %s", case.name, row.tool, own)
    return rows
