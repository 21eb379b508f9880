"""Tries a remedy in simulation, so that the report gives none that does not help."""

import shlex
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from edge8.calibration.precision.patterns import matching_nodes
from edge8.exporters.boundary import Array, Feed
from edge8.exporters.graph.nodes import name_of
from edge8.exporters.plan.choice import Choice
from edge8.exporters.plan.plan import Plan
from edge8.exporters.plan.simulation import Simulator, unrounded
from edge8.reports.diagnosis.damage import worst_noise
from edge8.reports.metrics.intervals import decibels
from edge8.reports.metrics.parts import find_parts

# A remedy must gain this many dB, which a layer with less than this share of the noise cannot.
LEAST_GAIN, LEAST_SHARE = 1.0, 0.2
# Of processor time, for each run over the samples.
SECONDS = 1.0


class Remedies:
    def __init__(self, plan: Plan, feeds: Iterable[Feed]) -> None:
        self._plan, self._feeds = plan, feeds

    def __call__(self, patterns: Sequence[str], share: float) -> tuple[str, float | None]:
        """The flags that widen these layers, and the dB that they gain; nothing if too few."""
        if not patterns or share < LEAST_SHARE:
            return "", None
        flags = " ".join(f"--keep-float {shlex.quote(pattern)}" for pattern in patterns)
        if not (target := self._plan.target):  # the share is from a run without the layer's error
            return flags, None
        choices = dict(self._plan.choices)
        for node in matching_nodes(self._plan.model.graph, patterns):
            old = self._plan.choice(node)
            in_16_bits = replace(old, reads=(), writes=None, form=None)
            choices[name_of(node)] = in_16_bits if target.wide_bits else Choice()
        gain = decibels(self._before, self._noise(replace(self._plan, choices=choices)))
        return (flags, gain) if gain >= LEAST_GAIN else ("", None)

    @cached_property
    def _expected(self) -> list[tuple[Feed, Sequence[Array]]]:
        run, deadline, found = unrounded(self._plan), time.thread_time() + SECONDS / 2, []
        for feed in self._feeds:
            found.append((feed, run(feed)))
            if time.thread_time() > deadline:
                break
        return found

    @cached_property
    def _before(self) -> float:
        return self._noise(self._plan)

    @torch.no_grad()
    def _noise(self, plan: Plan) -> float:
        """Over the signal, in the worst output or part."""
        simulate, parts = Simulator(plan), find_parts(plan.model, infer=False)
        runs = ((wanted, [*map(np.asarray, simulate(feed))]) for feed, wanted in self._expected)
        return worst_noise(runs, parts)
