"""Read what LiteRT's `benchmark_model` prints."""

import re
from dataclasses import dataclass
from typing import Self

from edge8.exporters.errors import Edge8Error

NUMBER = r"(\d[\d.]*(?:e[-+]?\d+)?)"
TIMINGS = re.compile(
    rf"Inference timings in us: Init: {NUMBER}, First inference: {NUMBER}, "
    rf".*Inference \(avg\): {NUMBER}"
)
MEMORY = re.compile(rf"Memory footprint delta .* overall={NUMBER}")
# Some releases have a [start] column before [first], so the columns are counted from the right.
ROW = re.compile(
    r"\s*(?P<op>\S.*?)(?:\s+[\d.]+){1,2}\s+(?P<ms>[\d.]+)\s+\S+%\s+\S+%\s+\S+\s+(?P<calls>\d+)"
    r"\s+(?P<name>\S.*?)(?::(?P<node>\d+))?\s*"
)


@dataclass(frozen=True)
class KernelRow:
    """A kernel in the op profile. `node` is an op's index, unless the kernel is a delegate's."""

    op: str
    ms: float
    node: int | None


@dataclass(frozen=True)
class BenchmarkLog:
    load_ms: float
    first_run_ms: float
    mean_ms: float
    memory_mb: float | None
    rows: list[KernelRow]

    @classmethod
    def parse(cls, text: str) -> Self:
        timings = TIMINGS.search(text)
        if not timings:
            lines = text.strip().splitlines()
            said = " ".join([line for line in lines if "ERROR" in line][:3] or lines[-3:])
            raise Edge8Error(
                f"benchmark_model gave no timings ({said or 'it printed nothing'}). Check that it "
                "is built for the device's processor, and is no older than the file."
            )
        load, first, mean = (float(value) / 1e3 for value in timings.groups())
        memory = MEMORY.search(text)
        regular = text.partition("Operator-wise Profiling Info for Regular Benchmark Runs")[2]
        table = regular.partition("Run Order")[2].partition("Top by Computation Time")[0]
        rows = [
            KernelRow(
                row["op"],
                float(row["ms"]) * max(int(row["calls"]), 1),
                int(row["node"]) if row["node"] else None,
            )
            for row in filter(None, map(ROW.fullmatch, table.splitlines()))
        ]
        return cls(load, first, mean, float(memory[1]) * 2**20 / 1e6 if memory else None, rows)
