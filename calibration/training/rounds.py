"""Trains in rounds, and between them spends what was gained on a faster plan.

Each round's file is measured on samples that training never saw. The untrained plan competes too.
"""

import logging
import math
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import onnx_ir as ir

from edge8.calibration.data.batches import training_batch_size, whole_batches
from edge8.calibration.data.samples import Samples
from edge8.calibration.pipeline import Goal, Pipeline, Selection
from edge8.calibration.precision.frontier import Assignment, Frontier
from edge8.calibration.search import search
from edge8.calibration.swapping.choose import with_swaps
from edge8.calibration.training.distil import Lessons, distil
from edge8.calibration.training.loss import Teacher
from edge8.calibration.training.network import Network
from edge8.calibration.training.prepared import Draft
from edge8.exporters.boundary import Feed
from edge8.exporters.targets.target import Target

log = logging.getLogger(__name__)

# The default length: ten minutes or more on one core, as `Probe.work` counts, within these limits.
WORK, FEWEST_STEPS, MOST_STEPS = 6e10, 100, 2000
# With speed to gain, each round's share of the steps and of the rates, and the dB that the rounds
# after it are counted on to add.
ROUNDS = ((0.35, 1.0, 0.6), (0.3, 0.8, 0.3), (0.2, 0.6, 0.0), (0.15, 0.4, 0.0))
# In dB: the gain that the first round counts on, the move where only the gap's sign is known, and
# the longest move.
HOPE, BLIND_MOVE, LONGEST_MOVE = 1.5, 2.0, 4.0
# Beside training a trial takes no time, so the last search goes on to within so many dB.
SLACK = 0.2
# So many batches show the spreads of the channels and of the outputs.
SIZING_BATCHES = 16


@dataclass(frozen=True)
class Training:
    """`folder` keeps the checkpoints."""

    steps: int | None = None
    swaps: bool = False
    folder: Path | None = None


def train(start: Selection, goal: Goal, training: Training) -> Selection:
    """The fastest that meets the goal, or else the most accurate."""

    def rank(found: Selection) -> tuple[bool, bool, float, float]:
        short, level = goal.gap(found.plan) > 0, goal.level(found.plan)
        too_large = bool(goal.fits and not goal.fits(found.plan))
        return too_large, short, -level if short else found.plan.time, -level

    return min([start, *_rounds(start, goal, training)], key=rank)


def _rounds(start: Selection, goal: Goal, training: Training) -> list[Selection]:
    pipeline, target, request = start.pipeline, start.target, start.pipeline.request
    model, samples = pipeline.statistics.model, pipeline.as_taken(pipeline.samples)
    size = training_batch_size(model, samples)
    teacher = Teacher(model, sizing_feeds(model, samples), pipeline.focus, request.device)
    lessons = Lessons(teacher, samples, size, request.seed, request.device, training.folder)
    affordable = WORK // (pipeline.statistics.work * size * lessons.batches)
    total = training.steps or int(np.clip(affordable, FEWEST_STEPS, MOST_STEPS))

    frontier, assignment = start.frontier, start.chosen
    spends = (goal.budgeted or training.swaps) and goal.gap(start.plan) <= 0
    allowed = (
        assignment.noise * _room(goal.gap(start.plan), blind=0) if spends else assignment.noise
    )
    hoped = allowed * 10 ** (HOPE / 10)
    if training.swaps and (student := with_swaps(pipeline, target, lessons, allowed, hoped)):
        pipeline, left = student
        frontier, hoped = pipeline.frontier(target), hoped - left
        spends = True
    if spends:
        assignment = frontier.within(hoped)
    rounds = ROUNDS if spends and len(frontier) > 1 else ((1.0, 1.0, 0.0),)
    edges = [round(total * share) for share in accumulate((r[0] for r in rounds), initial=0)]

    course, enough = _Course(pipeline, target, frontier, lessons), list[float]()
    for (first, last), (_, pace, to_come) in zip(pairwise(edges), rounds, strict=True):
        if first == last:
            continue
        gap = goal.gap(course.trained(assignment, range(first, last), total, pace).plan)
        log.debug("After step %d: time %.4g, gap %.2f dB", last, assignment.time, gap)
        # One trial is uncertain by a dB, so all the rounds have a say.
        enough.append(assignment.noise * _room(gap) + 1e-30)
        assignment = frontier.within(geometric_mean(enough) * 10 ** (to_come / 10))
    if len(rounds) > 1:  # what was learnt serves the plans nearby as it is
        search(frontier, course.found[-1].chosen, 0, lambda a: goal.gap(course.at(a).plan), SLACK)
    return course.found


@dataclass
class _Course:
    """What has been learnt so far, and each plan that was made of it."""

    pipeline: Pipeline
    target: Target
    frontier: Frontier
    lessons: Lessons
    network: Network | None = None
    steps: int = 0
    found: list[Selection] = field(default_factory=list)

    def trained(self, assignment: Assignment, steps: range, total: int, pace: float) -> Selection:
        self.network, self.steps = self._network(assignment), steps.stop
        distil(self.network, self.lessons, steps, total, pace)
        return self._selection(assignment, self.network)

    def at(self, assignment: Assignment) -> Selection:
        """With no more training."""
        if assignment is self.found[-1].chosen:
            return self.found[-1]
        return self._selection(assignment, self._network(assignment))

    def _network(self, assignment: Assignment) -> Network:
        # The samples and the teacher lack the ports' offsets, so the network must too.
        draft = replace(self.pipeline.draft(self.target, assignment), offsets={})
        network = Network(draft, self.lessons.teacher.feeds)
        if self.network:
            network.take_over(self.network)
        return network

    def _selection(self, assignment: Assignment, network: Network) -> Selection:
        draft, count = network.plan(), len(self.lessons.samples)
        note = f"Trained for {self.steps:,} steps against the float model, on {count:,} samples."
        draft = replace(draft, offsets=self.pipeline.request.offsets, notes=(*draft.notes, note))
        self.found.append(Selection(self.pipeline, self.target, self.frontier, assignment, draft))
        return self.found[-1]


def sizing_feeds(model: ir.Model, samples: Samples) -> list[Feed]:
    size = training_batch_size(model, samples)
    return [*whole_batches(model, samples.spread(SIZING_BATCHES * size), size)]


def draft_of(found: Selection) -> Draft:
    """It holds none of the statistics, which are large."""
    pipeline = found.pipeline
    feeds = partial(sizing_feeds, found.draft.model, pipeline.as_taken(pipeline.samples))
    return Draft(found.draft, feeds, pipeline.example, pipeline.statistics.work)


def _room(gap: float, blind: float = BLIND_MOVE) -> float:
    """The factor by which the noise may grow, or must shrink."""
    move = -gap if math.isfinite(gap) else math.copysign(blind, -gap)
    return float(10 ** (np.clip(move, -LONGEST_MOVE, LONGEST_MOVE) / 10))
