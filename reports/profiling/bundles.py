"""Times a language model's bundle on its own runner."""

import json
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from edge8.exporters.errors import Edge8Error
from edge8.reports.render.terminal import aligned, printable


@dataclass(frozen=True)
class Throughput:
    """Tokens a second, for a prompt of so many `tokens` and as many more; and peak bytes."""

    runtime: str
    tokens: int
    prefill: float
    decode: float
    memory: int


@dataclass(frozen=True)
class Throughputs:
    """By bundle."""

    bundles: Mapping[str, Throughput]
    threads: int

    def __str__(self) -> str:
        head = ["", "tokens", "prefill, tokens/s", "decode, tokens/s", "peak MB"]
        rows = [
            [
                printable(Path(name).name),
                *(f"{speed.tokens}", f"{speed.prefill:,.0f}", f"{speed.decode:,.1f}"),
                f"{speed.memory / 1e6:,.0f}",
            ]
            for name, speed in self.bundles.items()
        ]
        return "\n".join(aligned([head, *rows]))


def throughput(path: Path, threads: int = 1) -> Throughput:
    """In a process of its own, whose peak memory is then the runner's."""
    command = [sys.executable, "-m", "edge8.reports.profiling.decoding", str(path), str(threads)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        cause = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
        raise Edge8Error(f"{path.name} cannot be timed: {cause.rpartition('Edge8Error: ')[2]}")
    return Throughput(*json.loads(done.stdout.splitlines()[-1]))
