"""Run a tool, and keep what it cost beside the file that it made."""

import json
import logging
import os
import shutil
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.cases import Case
from benchmarks.environments import variables
from benchmarks.tools import Command, Tool

log = logging.getLogger(__name__)

MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024
EDGE8_COLLAPSED = 3  # the exit status for a poor result: its file, if written, is still scored


@dataclass(frozen=True)
class Cost:
    cpu_s: float = 0.0
    wall_s: float = 0.0
    peak_mb: float = 0.0
    failure: str | None = None

    def then(self, later: Cost) -> Cost:
        return Cost(
            self.cpu_s + later.cpu_s,
            self.wall_s + later.wall_s,
            max(self.peak_mb, later.peak_mb),
            later.failure,
        )


def cost_file(tool: Tool, case: Case) -> Path:
    return tool.file(case).with_name("cost.json")


def stored_cost(tool: Tool, case: Case) -> Cost | None:
    path = cost_file(tool, case)
    return Cost(**json.loads(path.read_bytes())) if path.exists() else None


def forget(tool: Tool, case: Case) -> None:
    if (folder := tool.file(case).parent).exists():
        shutil.rmtree(folder)


def make(tool: Tool, case: Case) -> Cost:
    """Run the tool unless it has already finished on this case, well or badly."""
    if cost := stored_cost(tool, case):
        return cost
    cost = make(tool.after, case) if tool.after else Cost()
    forget(tool, case)  # what an interrupted run left
    file = tool.file(case)
    file.parent.mkdir(parents=True)
    if not cost.failure:
        try:
            cost = cost.then(measure(tool.command(case, file), file))
        except (OSError, subprocess.CalledProcessError) as error:
            cost = Cost(failure=f"not installed: {error}")
    cost_file(tool, case).write_text(json.dumps(asdict(cost)), encoding="utf-8")
    log.info("%s, %s: %s", case.name, tool.name, cost.failure or f"{cost.cpu_s:.0f} CPU s")
    return cost


def measure(command: Command, file: Path) -> Cost:
    """Run a command that writes `file`. Its imports and its own child processes count.

    A child's peak memory starts from its parent's, so this process must stay small.
    """
    transcript = file.with_name("log.txt")
    start = time.perf_counter()
    with transcript.open("wb") as stream:
        process = subprocess.Popen(
            command, stdout=stream, stderr=stream, env=variables(), cwd=file.parent
        )
        _, status, usage = os.wait4(process.pid, 0)
    wall_s = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    failure = None
    if process.returncode not in (0, EDGE8_COLLAPSED) or not file.exists():
        output = transcript.read_text(encoding="utf-8", errors="replace").strip()
        last_line = output.rpartition("\n")[2]
        failure = f"exit status {process.returncode}: {last_line}"
    cpu_s = usage.ru_utime + usage.ru_stime
    return Cost(cpu_s, wall_s, usage.ru_maxrss * MAXRSS_BYTES / 1e6, failure)
