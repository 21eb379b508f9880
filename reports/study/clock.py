"""How long written files take, as far as this machine can tell."""

from collections.abc import Sequence
from typing import NamedTuple

from edge8.exporters.boundary import Feed
from edge8.exporters.runtimes.runner import Runner
from edge8.exporters.runtimes.vela import compile_for_ethos
from edge8.exporters.targets.target import Board, Target
from edge8.reports.profiling.rounds import interleave
from edge8.reports.profiling.timing import latencies
from edge8.reports.study.record import Time

SECONDS_A_FILE = 0.05


class Run(NamedTuple):
    """A file and its input. Its time is divided by `elements`."""

    runner: Runner
    feed: Feed
    elements: int = 1


def times(target: Target, runs: Sequence[Run]) -> list[Time | None]:
    """Medians on one thread, with the files taken in turn. An emulator's time is no answer."""
    if target.npu:
        return [_estimate(target, run) for run in runs]
    if not (runs and runs[0].runner.timeable):
        return [None] * len(runs)
    found = latencies(
        interleave([run.runner.bind(run.feed) for run in runs], SECONDS_A_FILE * len(runs))
    )
    return [Time(1e6 * one.p50 / run.elements, "ns") for one, run in zip(found, runs, strict=True)]


def _estimate(target: Target, run: Run) -> Time | None:
    """Vela counts an op that is left on the CPU as free."""
    path = run.runner.path
    result = compile_for_ethos(path, target, Board(), path.parent)
    return None if result.cpu_ops else Time(result.cycles / run.elements, "estimated cycles")
