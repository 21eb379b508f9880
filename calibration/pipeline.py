"""From a canonical graph and samples to a finished plan for each target."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import onnx_ir as ir

from edge8.calibration.data.batches import batch_size, whole_batches
from edge8.calibration.data.samples import Samples
from edge8.calibration.equalization.fit import fit_equalizations
from edge8.calibration.equalization.groups import find_groups
from edge8.calibration.precision.frontier import Assignment, default_of, find_frontier
from edge8.calibration.precision.patterns import matching_nodes
from edge8.calibration.precision.planner import WeightCache, make_plan
from edge8.calibration.search import search
from edge8.calibration.statistics.gather import Collector, Statistics
from edge8.calibration.statistics.probe import Probe
from edge8.calibration.training.refine import refine
from edge8.exporters.boundary import Feed, Pixels
from edge8.exporters.graph.evaluate import Evaluator
from edge8.exporters.graph.nodes import fixed_batch, is_live, name_of
from edge8.exporters.graph.shapes import readers_of_sizes
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.plan.plan import Plan
from edge8.exporters.plan.rewrites.finish import finish
from edge8.exporters.plan.rewrites.pixel_input import exact_encoding
from edge8.exporters.progress import track
from edge8.exporters.targets.target import Board, Target

# The samples from which each part of each output learns its size, and the least for a range.
SIZING_SAMPLES, FEWEST_SAMPLES, FEWEST_BATCHES = 4, 8, 2
# About a second's probing, as `Probe.work` counts. A small model gets more samples for it.
QUICK_WORK, MOST_QUICK_SURVEYED = 80_000_000, 32


@dataclass(frozen=True)
class Effort:
    survey: int = 0  # the fewest samples to fit equalizations on
    quick: bool = False  # few samples, and no compensated rounding
    refines: bool = False


EFFORTS = {
    "fast": Effort(quick=True),
    "default": Effort(12),
    "thorough": Effort(64, refines=True),
}


@dataclass(frozen=True)
class Request:
    """What the user asks of every plan."""

    effort: Effort = EFFORTS["default"]
    keep_float: Sequence[str] = ()
    only_int8: bool = False
    integer_io: bool = False
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    board: Board = field(default_factory=Board)
    seed: int = 0
    device: str = "cpu"


class Pipeline:
    """Calibrates as it is made. `example` gives the shapes to the targets that fix them."""

    def __init__(self, model: ir.Model, samples: Samples, example: Feed, request: Request) -> None:
        self.samples, self.example, self.request = samples, example, request
        self.keep_wide = matching_nodes(model.graph, request.keep_float) | readers_of_sizes(
            model.graph
        )
        self.statistics = calibrate(model, samples, request.effort, request.seed, request.device)
        self._rounded: WeightCache = {}

    def frontier(self, target: Target) -> list[Assignment]:
        only_int8, integer = self.request.only_int8, bool(self._boundary(target))
        return find_frontier(self.statistics, target, self.keep_wide, only_int8, integer)

    def draft(self, target: Target, assignment: Assignment) -> Plan:
        """The plan before its rewrites, as training takes it."""
        plan = make_plan(self.statistics, target, assignment, self._boundary(target), self._rounded)
        return replace(plan, preprocessing=self.request.preprocessing, board=self.request.board)

    def plan(
        self,
        target: Target,
        is_accurate: Callable[[Plan], bool] | None = None,
        fits: Callable[[Plan], bool] | None = None,
    ) -> Plan:
        """The default plan, or the one that the two measurements lead to."""
        frontier, draft = self.frontier(target), cache(partial(self.draft, target))
        finished = cache(lambda assignment: finish(draft(assignment), self.example))
        measures = (m and (lambda a, m=m: m(finished(a))) for m in (is_accurate, fits))
        chosen = search(frontier, default_of(frontier, target), *measures)
        if self.request.effort.refines:
            tuned = refine(draft(chosen), self.samples, self.request.seed, self.request.device)
            if tuned is not draft(chosen):
                tuned = finish(tuned, self.example)
                if is_accurate is None or is_accurate(tuned):
                    return tuned
        return finished(chosen)

    def _boundary(self, target: Target) -> dict[str, Encoding | None]:
        """The integer inputs and outputs. None leaves an encoding to be chosen."""
        if not (target.integer_boundary or self.request.integer_io):
            return {}
        graph, pixels = self.statistics.model.graph, Pixels.taken(self.request.preprocessing)
        ports = map(name_of, filter(is_live, (*graph.inputs, *graph.outputs)))
        return dict.fromkeys(ports) | ({pixels.input: exact_encoding(pixels)} if pixels else {})


def calibrate(
    model: ir.Model, samples: Samples, effort: Effort, seed: int = 0, device: str = "cpu"
) -> Statistics:
    size = batch_size(model, samples)

    def some(count: int) -> Samples:
        """Samples that we put into one batch are so small that they count as one."""
        return samples.spread(max(count // (fixed_batch(model) or 1), FEWEST_BATCHES) * size)

    def batches(chosen: Samples, step: str) -> tuple[Iterator[Feed], int]:
        count = sum(1 for _ in whole_batches(model, chosen, size)) if size > 1 else len(chosen)
        return track(whole_batches(model, chosen, size), step, count), count

    first = whole_batches(model, some(0 if effort.quick else SIZING_SAMPLES), size)
    probe, equalizations = Probe(Evaluator(model, device), first, seed), []
    affordable = QUICK_WORK // probe.work
    if effort.survey:
        count = max(effort.survey, min(affordable, MOST_QUICK_SURVEYED))
        surveyed, _ = batches(some(count), "Equalizing channels")
        equalizations = fit_equalizations(find_groups(model.graph), probe, surveyed)
    chosen = some(max(affordable, FEWEST_SAMPLES)) if effort.quick else samples
    probed, count = batches(chosen, "Calibrating")
    collector = Collector(model, equalizations, count, correlated=not effort.quick)
    probe.sweep(probed, collector.visit)
    return collector.finish()
