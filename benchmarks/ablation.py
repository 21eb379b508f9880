"""What each step of calibration adds: `python -m benchmarks.ablation CASE_FOLDER...`.

A case folder holds float.onnx, calibration.npz and validation.npz. Each row is measured on the
written LiteRT file; its time is the cost table's estimate, as a multiple of the first row's.
"""

import copy
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from edge8.calibration.data.read import Samples, read_samples
from edge8.calibration.pipeline import EFFORTS, calibrate
from edge8.calibration.precision.cost_model import CostModel
from edge8.calibration.precision.frontier import Assignment, Chooser, Frontier
from edge8.calibration.precision.planner import Ports, make_plan
from edge8.calibration.statistics.gather import Statistics, Variant
from edge8.calibration.statistics.histogram import Histogram
from edge8.exporters.graph.canonical import canonicalize
from edge8.exporters.plan.plan import Plan
from edge8.exporters.plan.rewrites.finish import finish
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.sources.load import open_source
from edge8.exporters.targets.litert import LITERT
from edge8.exporters.write import write_file
from edge8.reports.metrics.tally import measure


def choose(statistics: Statistics, only_int8: bool = False) -> Assignment:
    return Frontier(Chooser(CostModel(statistics, LITERT), only_int8=only_int8)).default


def with_min_max_ranges(statistics: Statistics) -> Statistics:
    def extremes_alone(histogram: Histogram) -> Variant:
        empty = Histogram()
        empty.low, empty.high = histogram.extremes
        return Variant(empty)

    plain = {
        value: extremes_alone(variant.histogram) for value, variant in statistics.plain.items()
    }
    return replace(statistics, plain=plain)


def without_compensation(statistics: Statistics) -> Statistics:
    """With no rows held out, compensation never wins."""
    moments = {node: copy.copy(found) for node, found in statistics.moments.items()}
    for found in moments.values():
        found.held = None
    return replace(statistics, moments=moments)


def steps(statistics: Statistics, samples: Samples) -> Iterator[tuple[str, Plan, float]]:
    def row(name: str, found: Statistics, assignment: Assignment) -> tuple[str, Plan, float]:
        return name, make_plan(found, LITERT, assignment, Ports(), {}), assignment.time

    unequalized, nearest = replace(statistics, equalizations=()), replace(statistics, moments={})
    narrow, default = choose(unequalized, only_int8=True), choose(statistics)
    # The same time as the default, so that the row after it shows what equalization alone adds.
    frontier = Frontier(Chooser(CostModel(unequalized, LITERT)))
    widened = min(frontier, key=lambda assignment: abs(assignment.time - default.time))
    yield row("all int8, min-max ranges", with_min_max_ranges(nearest), narrow)
    yield row("+ sensitivity-weighted ranges", nearest, narrow)
    yield row("+ widening", nearest, widened)
    yield row("+ bias correction", without_compensation(statistics), widened)
    yield row("+ compensated rounding", statistics, widened)
    yield row("+ equalized channels: the first plan", statistics, default)

    for count in (32, 16):
        few = calibrate(statistics.model, samples.spread(count), EFFORTS["default"])
        yield row(f"the first plan on {count} samples", few, choose(few))


def main(case: Path, scratch: Path) -> None:
    source, reference = open_source(case / "float.onnx"), open_file(case / "float.onnx")
    samples, validation = (
        read_samples(case / f"{name}.npz", source.expects) for name in ("calibration", "validation")
    )
    [example] = samples.examples()
    statistics = calibrate(
        canonicalize(source.capture([example]).model), samples, EFFORTS["default"]
    )
    times = []
    for name, plan, time in steps(statistics, samples):
        times.append(time)
        write_file(finish(plan, example), scratch / "step.tflite")
        sqnr = measure(reference, open_file(scratch / "step.tflite"), validation).sqnr.value
        print(f"| {case.name} | {name} | {sqnr:.1f} | {time / times[0]:.2f} |", flush=True)


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(folder), Path(scratch))
