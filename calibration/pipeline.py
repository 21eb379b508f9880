"""From a canonical graph and samples to a finished plan for each target."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, Self

import onnx_ir as ir

from edge8.calibration.data.batches import batch_size, whole_batches
from edge8.calibration.data.lengths import fitted
from edge8.calibration.data.samples import Samples
from edge8.calibration.equalization.apply import proved
from edge8.calibration.equalization.fit import fit_equalizations
from edge8.calibration.equalization.groups import find_groups
from edge8.calibration.equalization.offsets import without_offsets
from edge8.calibration.equalization.partition import find_blocks, partitioned
from edge8.calibration.equalization.rotation import rotated_if_spiky
from edge8.calibration.equalization.splitting import split_outputs
from edge8.calibration.graphs import graphs_for
from edge8.calibration.precision.cost_model import CostModel
from edge8.calibration.precision.frontier import Assignment, Chooser, Frontier
from edge8.calibration.precision.patterns import matching_nodes
from edge8.calibration.precision.planner import Ports, WeightCache, make_plan
from edge8.calibration.search import first_passing, search
from edge8.calibration.statistics.focus import Focus
from edge8.calibration.statistics.gather import Collector, Statistics
from edge8.calibration.statistics.probe import Probe
from edge8.exporters.boundary import Feed, Lengths, PartOf, Pixels, State
from edge8.exporters.graph.evaluate import Evaluator
from edge8.exporters.graph.nodes import fixed_batch, is_live, name_of
from edge8.exporters.graph.shapes import after_selections, deciding_lengths, readers_of_sizes
from edge8.exporters.ops.function import past_clip
from edge8.exporters.plan.choice import Swap
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.plan.plan import Plan
from edge8.exporters.plan.rewrites.finish import finish
from edge8.exporters.plan.rewrites.pixel_input import exact_encoding, less_offsets
from edge8.exporters.progress import track
from edge8.exporters.targets.target import Board, Target

# The most samples from which the outputs learn their spread, and the least for a range.
SIZING_SAMPLES, FEWEST_SAMPLES, FEWEST_BATCHES = 32, 8, 2
# An input or output may take 16 bits if 8 would use up more than this share of the noise allowed.
PORT_SHARE = 0.25
# About a second's probing, as `Probe.work` counts. A small model gets more samples for it.
QUICK_WORK, MOST_QUICK_SURVEYED = 80_000_000, 32
# In a stream, so many frames tell as much as one sample; and no more are probed than this allows.
FRAMES_FOR_A_SAMPLE, STREAM_WORK = 8, 3_000_000_000


@dataclass(frozen=True)
class Effort:
    survey: int = 0  # the fewest samples to fit equalizations on
    quick: bool = False  # few samples, and no compensated rounding
    trains: bool = False


EFFORTS = {
    "fast": Effort(quick=True),
    "default": Effort(12),
    "thorough": Effort(64, trains=True),
}


@dataclass(frozen=True)
class Request:
    """What the user asks of every plan."""

    effort: Effort = EFFORTS["default"]
    keep_float: Sequence[str] = ()
    only_int8: bool = False
    io_bits: int | None = None
    splits: bool = True  # whether an output may be split
    partitions: bool = False  # whether a block's channels may be
    wide_ports: bool = False  # whether each may take 16 bits, however little it seems to need them
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    board: Board = field(default_factory=Board)
    seed: int = 0
    device: str = "cpu"
    focus: Focus | None = None
    offsets: Mapping[str, float] = field(default_factory=dict)  # which the graph's ports lack
    parts: Mapping[str, PartOf] = field(default_factory=dict)
    state: State = field(default_factory=State)
    lengths: Lengths | None = None
    swaps: tuple[Swap, ...] = ()  # which the graph already has
    # For a model that came with quantisers: their encodings, by tensor.
    learnt: Mapping[str, Encoding] = field(default_factory=dict)


@dataclass(frozen=True)
class Goal:
    """`gap` measures by how many dB a plan falls short of the aim, or with `budgeted` of the
    user's limits. `fits` measures whether it is within the limits on memory, and `level`
    its SQNR."""

    gap: Callable[[Plan], float] = lambda _: 0.0
    sqnr: float | None = None
    budgeted: bool = False
    fits: Callable[[Plan], bool] | None = None
    level: Callable[[Plan], float] = lambda _: 0.0


class Alternative(NamedTuple):
    """A point of the frontier against the chosen one: the ratio of times, and the gain in dB."""

    time: float
    gain: float
    chosen: bool


class Pipeline:
    """Calibrates as it is made. `example` gives the shapes to the targets that fix them."""

    def __init__(self, model: ir.Model, samples: Samples, example: Feed, request: Request) -> None:
        self.samples, self.example, self.request = samples, example, request
        matching_nodes(model.graph, request.keep_float)  # a wrong name is refused at once
        names = [*map(name_of, model.graph.outputs)]
        self.focus = request.focus and request.focus.on(names, request.parts, request.offsets)

        self.statistics = calibrate(
            model,
            self.as_taken(samples),
            request.effort,
            request.seed,
            request.device,
            self.focus,
            # A swapped graph has had its rewrites, and must keep its teacher's layers.
            rotates=not request.swaps,
            partitions=request.partitions and not request.swaps,
        )
        graph = self.statistics.model.graph
        exact = (find(graph) for find in (readers_of_sizes, deciding_lengths))
        self.keep_wide = matching_nodes(graph, request.keep_float).union(*exact)
        self._rounded: WeightCache = {}

    def as_taken(self, samples: Samples) -> Samples:
        """As the graph takes them: less its ports' offsets."""
        offsets = self.request.offsets
        return replace(samples, read=lambda row: less_offsets(samples.read(row), offsets))

    def of(self, model: ir.Model, request: Request) -> Self:
        """Another graph, calibrated on the same samples."""
        return type(self)(model, self.samples, self.example, request)

    def asked(self, request: Request) -> Self:
        """The same statistics, for plans of another precision or boundary."""
        other = copy.copy(self)
        other.request = request
        return other

    def frontier(self, target: Target, swaps: float | None = None) -> Frontier:
        return Frontier(self.chooser(target, swaps))

    def chooser(self, target: Target, swaps: float | None = None) -> Chooser:
        narrow = self.narrow_ports(target)
        unsized = after_selections(self.statistics.model.graph) if target.fixed_shapes else set()
        learnt, graph = self.request.learnt, self.statistics.model.graph
        rounded = {
            n for n in graph if {n.outputs[0].name, past_clip(n.outputs[0]).name} & learnt.keys()
        }
        costs = CostModel(self.statistics, target, swaps)
        return Chooser(costs, self.keep_wide | unsized, self.request.only_int8, narrow, rounded)

    def narrow_ports(self, target: Target) -> set[str]:
        return {name for name, bits in self._boundary(target).items() if bits == 8}

    def draft(self, target: Target, assignment: Assignment) -> Plan:
        """The plan before its rewrites, as training takes it."""
        request, pixels = self.request, Pixels.taken(self.request.preprocessing)
        exact = pixels and exact_encoding(pixels)
        given = {**request.learnt, **({pixels.input: exact} if pixels and exact else {})}
        ports = Ports(
            self._boundary(target),
            given,
            request.offsets,
            request.state.pairs,
            request.io_bits == 16,
        )
        plan = make_plan(self.statistics, target, assignment, ports, self._rounded)
        return replace(
            plan,
            preprocessing=request.preprocessing,
            board=request.board,
            parts=request.parts,
            initial_state=request.state.record,
            lengths=request.lengths,
            swaps=request.swaps,
        )

    def select(self, target: Target, goal: Goal = Goal()) -> Selection:
        """The point of the frontier that the goal's measurements lead to."""
        frontier = self.frontier(target)
        at = cache(lambda a: Selection(self, target, frontier, a, self.draft(target, a)))
        start = frontier.default if goal.sqnr is None else frontier.reaching(goal.sqnr + 2)
        least = (frontier[0] if goal.budgeted else frontier.cheap).cost
        gaps = search(frontier, start, least, lambda assignment: goal.gap(at(assignment).plan))
        free = not (self.request.io_bits or self.request.only_int8 or self.request.wide_ports)
        if min(gaps.values()) > 0 and free and self.narrow_ports(target):
            # A prediction gave those ports 8 bits, and quiet input can prove it wrong.
            wider = self.asked(replace(self.request, wide_ports=True)).select(target, goal)
            if goal.gap(wider.plan) < max(min(gaps.values()) - 1, 0):
                return wider
        # If none passes, time is not spent for less than a dB.
        enough = (
            max(min(gaps.values()) + (0 if goal.budgeted else 1), 0)
            if min(gaps.values()) > 0
            else 0
        )
        pick = max if math.isinf(enough) else min
        chosen = pick((a for a in gaps if gaps[a] <= enough), key=lambda a: a.cost)
        fits = goal.fits
        if fits and not goal.budgeted and not fits(at(chosen).plan) and fits(at(frontier[0]).plan):
            faster = [a for a in reversed(frontier) if a.cost < chosen.cost]
            chosen = first_passing(faster, lambda assignment: fits(at(assignment).plan))
        return at(chosen)

    def _boundary(self, target: Target) -> dict[str, int]:
        """The most bits of each integer input and output. They are 8 if asked for, or enough."""
        request, found = self.request, self.statistics
        if not (target.integer_boundary or request.io_bits):
            return {}
        ports = filter(is_live, (*found.model.graph.inputs, *found.model.graph.outputs))
        fixed, most = (
            request.io_bits or 8 * request.only_int8,
            PORT_SHARE * 10 ** (-target.aim / 10),
        )
        bits = {
            name_of(v): 8
            if v.name in request.learnt
            or (found.plain[v].histogram.best[1] <= most and not request.wide_ports)
            else 16
            for v in ports
        }
        # A state's error builds up, and its type is of no concern to the code that copies it.
        pairs = [pair for pair in request.state.pairs if bits.keys() >= {*pair}]
        least = 8 if request.only_int8 else 16
        return {name: fixed or own for name, own in bits.items()} | {
            name: least for pair in pairs for name in pair
        }


@dataclass(frozen=True)
class Selection:
    """A point of a frontier, with its plan before the rewrites, as training takes it."""

    pipeline: Pipeline
    target: Target
    frontier: Frontier
    chosen: Assignment
    draft: Plan

    @cached_property
    def plan(self) -> Plan:
        return finish(self.draft, self.pipeline.example)

    @property
    def alternatives(self) -> list[Alternative]:
        chosen = self.chosen
        return [
            Alternative(a.time / chosen.time, a.sqnr - chosen.sqnr, a is chosen)
            for a in sorted({*self.frontier, chosen}, key=lambda a: (a.cost, a.noise))
            if chosen.time
        ]


def pipelines_for(
    model: ir.Model, samples: Samples, example: Feed, request: Request, targets: Sequence[Target]
) -> dict[Target, Pipeline]:
    """Targets share one, unless sizes or an integer boundary give them different graphs."""
    pixels = Pixels.taken(request.preprocessing)
    ragged, held = (
        len(samples.examples()) > 1,
        {name for pair in request.state.pairs for name in pair},
    )
    graph_for = graphs_for(model, example, ragged, bool(held))

    def samples_for(graph: ir.Model) -> Samples:
        """A file's padding is calibrated too."""
        padded = bool(request.lengths and request.lengths.padded)
        if ragged and all(value.shape and value.shape.is_static() for value in graph.graph.inputs):
            sizes = {name: dict([*enumerate(x.shape)][1:]) for name, x in example.items()}
            return fitted(samples, [sizes], padded)
        return (
            fitted(samples, request.lengths.choices, True)
            if request.lengths and padded
            else samples
        )

    @cache
    def plain(graph: ir.Model, partitions: bool) -> Pipeline:
        return Pipeline(graph, samples_for(graph), example, replace(request, partitions=partitions))

    @cache
    def in_integers(start: ir.Model, integer_boundary: bool, partitions: bool) -> Pipeline:
        bits = request.io_bits or (8 if request.only_int8 else 16)
        own = samples_for(start)
        graph, parts = (
            split_outputs(start, own, bits, held)
            if integer_boundary and request.splits
            else (start, {})
        )
        ports = {name_of(value) for value in (*graph.graph.inputs, *graph.graph.outputs)}
        ports = ports - held - {pixels.input if pixels else ""} if integer_boundary else set()
        graph, offsets = without_offsets(graph, own, ports)
        if graph is start:
            return plain(start, partitions)
        return Pipeline(
            graph,
            own,
            example,
            replace(request, offsets=offsets, parts=parts, partitions=partitions),
        )

    def pipeline(target: Target) -> Pipeline:
        # Where float is at hand, widening a layer costs no more than parting its channels.
        graph, partitions = graph_for(target), bool(target.wide_bits or request.only_int8)
        if (target.wide_bits or request.io_bits) and not request.learnt:
            return in_integers(graph, target.integer_boundary or bool(request.io_bits), partitions)
        return plain(graph, partitions)

    return {target: pipeline(target) for target in targets}


def calibrate(
    model: ir.Model,
    samples: Samples,
    effort: Effort,
    seed: int = 0,
    device: str = "cpu",
    focus: Focus | None = None,
    rotates: bool = True,
    partitions: bool = False,
) -> Statistics:
    size = batch_size(model, samples)

    def some(count: int) -> Samples:
        """Samples that we put into one batch are so small that they count as one."""
        if samples.state:  # runs of frames, last first
            chosen = samples.spread(max(count, 1) * FRAMES_FOR_A_SAMPLE)
            return chosen.select(range(len(chosen))[::-1])
        return samples.spread(max(count // (fixed_batch(model) or 1), FEWEST_BATCHES) * size)

    def batches(chosen: Samples, step: str) -> tuple[Iterator[Feed], int]:
        count = sum(1 for _ in whole_batches(model, chosen, size)) if size > 1 else len(chosen)
        return track(whole_batches(model, chosen, size), step, count), count

    def probe_of(model: ir.Model) -> Probe:
        first = whole_batches(model, some(FEWEST_SAMPLES if effort.quick else SIZING_SAMPLES), size)
        return Probe(Evaluator(model, device), first, seed, focus=focus, state=samples.state)

    if effort.survey and rotates:
        model = rotated_if_spiky(model, next(whole_batches(model, some(0), size)))
    probe, equalizations = probe_of(model), []
    affordable = QUICK_WORK // probe.work
    if effort.survey:
        count = max(effort.survey, min(affordable, MOST_QUICK_SURVEYED))
        if partitions and (blocks := find_blocks(model.graph)):
            parted = partitioned(model, blocks, probe, [*whole_batches(model, some(count), size)])
            model, probe = parted, probe if parted is model else probe_of(parted)
        surveyed, _ = batches(some(count), "Equalizing channels")
        equalizations = fit_equalizations(find_groups(model.graph), probe, surveyed)
        equalizations = proved(model, equalizations, next(whole_batches(model, some(0), size)))
    chosen = some(max(affordable, FEWEST_SAMPLES)) if effort.quick else samples
    if samples.state and not effort.quick:
        chosen = some(max(STREAM_WORK // probe.work // FRAMES_FOR_A_SAMPLE, SIZING_SAMPLES))
    probed, count = batches(chosen, "Calibrating")
    collector = Collector(model, equalizations, count, correlated=not effort.quick)
    probe.sweep(probed, collector.visit)
    return replace(collector.finish(chosen.distinct), work=probe.work // size)
