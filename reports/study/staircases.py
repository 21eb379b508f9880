"""Each elementwise activation alone: its curve, and all 256 codes through each target."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from edge8.exporters.boundary import Array
from edge8.exporters.graph.canonical import canonicalize
from edge8.exporters.graph.nodes import op_of
from edge8.exporters.ops.function import Function, function_of, spelling
from edge8.exporters.progress import track
from edge8.exporters.sources.load import open_source
from edge8.exporters.targets.target import Target
from edge8.models.catalogue import ACTIVATIONS
from edge8.models.names import make_activation
from edge8.reports.study.bench import Bench, Case
from edge8.reports.study.clock import Run, times
from edge8.reports.study.record import CurveAndSlope, FormResult, Time

# The second is hard: a gate's rounding is multiplied by ten times the output's range.
USUAL, HARD = (-8.0, 8.0), (-10.0, 1.0)
SHOWN = 3.0
# Large enough that the call itself does not count, and small enough to stay in the cache.
TIMED_SHAPE = (1, 512, 256)


def function_named(name: str) -> Function | None:
    """None unless the activation becomes one elementwise node."""
    if name not in ACTIVATIONS:
        return None
    if steps := spelling(name, next(iter(ACTIVATIONS[name].defaults.values()), 0.0)):
        return Function(name, steps)
    captured = open_source(make_activation(name)).capture([{"x": np.zeros((2, 4), np.float32)}])
    nodes = list(canonicalize(captured.model).graph)
    return function_of(nodes[0]) if [*map(op_of, nodes)] == ["Activation"] else None


def curve_of(name: str) -> CurveAndSlope | None:
    if (activation := ACTIVATIONS.get(name)) is None:
        return None
    x = torch.linspace(-SHOWN, SHOWN, 121, dtype=torch.float64)
    return CurveAndSlope(
        *(_short(values.numpy()) for values in (x, activation(x), activation.slope(x)))
    )


def forms_on(target: Target, names: Sequence[str], folder: Path) -> dict[str, list[FormResult]]:
    """The fastest form over both ranges, and the accurate one wherever that is another."""
    cases = {
        (name, span, case.form_name): case
        for name in names
        if (function := function_named(name))
        for span in (USUAL, HARD)
        for whole in [Case.over(function, *span)]
        for case in (whole.fastest(target), whole.accurate(target))
    }
    # A target whose runner is an emulator is given each code just once.
    shape = () if target.suffix == ".onnx" and target.wide_bits else TIMED_SHAPE
    runs: list[Run] = []
    for case in track(cases.values(), f"Staircases on {target.name}", len(cases)):
        bench = Bench([case], target, folder / f"{target.name}_form{len(runs)}", shape)
        runs.append(Run(bench.open(), bench.feed, bench.feed["x0"].size))
    found: dict[str, list[FormResult]] = {name: [] for name in names}
    for (key, case), run, time in zip(cases.items(), runs, times(target, runs), strict=True):
        found[key[0]].append(_result(case, key[1], run, time))
    return found


def _result(case: Case, span: tuple[float, float], run: Run, time: Time | None) -> FormResult:
    _, firsts = np.unique(run.feed["x0"], return_index=True)
    x, y = case.reads.levels, run.runner.run(run.feed)[0].ravel()[firsts]
    errors = np.abs(y - case.function.at(x)) / case.writes.scale
    ops = tuple(placed.op for placed in run.runner.placement())
    if case.form and not case.form.steps:  # in a network, the layer before does it all
        ops, time = (), None
    worst, rms = float(errors.max()), float(np.sqrt(np.square(errors).mean()))
    return FormResult(case.form_name, span, ops, worst, rms, time, _short(x), _short(y))


def _short(values: Array) -> tuple[float, ...]:
    return tuple(float(f"{value:.5g}") for value in values)
