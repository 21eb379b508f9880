"""Tunes a plan's scales, rounding and biases by gradient descent against the float model."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from edge8.calibration.data.batches import batch_size, whole_batches
from edge8.calibration.data.samples import Samples
from edge8.calibration.rounding.weights import bound_codes, bounds_pairs
from edge8.exporters.boundary import Array, Feed
from edge8.exporters.graph.evaluate import Evaluator
from edge8.exporters.graph.nodes import is_live, name_of, parameter
from edge8.exporters.ops.layers import spread_scales
from edge8.exporters.ops.table import entry
from edge8.exporters.plan.choice import Weights
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.plan.plan import Plan
from edge8.exporters.plan.rewrites.pixel_input import as_taken
from edge8.exporters.plan.simulation import Simulator, straight_through
from edge8.exporters.progress import track

# About a minute for a small network. The held-out samples are checked so many times on the way.
STEPS, CHECKS = 400, 4
HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 128
# A weight starts this far towards its float value, in steps: near the next code, but not over.
LEAN = 0.4
# Adam's, for the logarithm of a scale, and for weights and biases in steps.
RATES = {"scale": 2e-3, "code": 2e-3, "bias": 1e-3}


def refine(plan: Plan, samples: Samples, seed: int = 0, device: str = "cpu") -> Plan:
    """The tuned plan if it clearly wins on samples that it was not tuned on, or else the plan."""
    order = np.random.default_rng(seed).permutation(len(samples))
    count = min(math.ceil(HELD_OUT_SHARE * len(samples)), MOST_HELD_OUT)
    held_out, fitted = samples.select(order[:count]), samples.select(order[count:])
    network, size = _Network(plan, device), batch_size(plan.model, samples)
    if not fitted or not network.groups:
        return plan

    def check() -> Array:
        with torch.no_grad():
            feeds = whole_batches(plan.model, held_out, size)
            return np.array([float(network.loss(feed)) for feed in feeds])

    def endless() -> Iterator[Feed]:
        while True:
            yield from whole_batches(plan.model, fitted, size)

    optimizer = torch.optim.Adam(network.groups)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    best, before, most = plan, check(), 0.0
    for step, feed in zip(track(range(1, STEPS + 1), "Refining", STEPS), endless(), strict=False):
        optimizer.zero_grad()
        # The root keeps a few bad samples from steering every step.
        (network.loss(feed) + 1e-20).sqrt().backward()
        optimizer.step()
        network.keep_forms_valid()
        schedule.step()
        if step % (STEPS // CHECKS) == 0:
            gains = before - check()
            chance = 2 * gains.std() / math.sqrt(len(gains))  # two standard errors
            if gains.mean() > max(most, chance):
                best, most = network.plan_now(), gains.mean()
    return best


class _Trainable:
    """A layer's weights in units of their scale, free to cross to the next code."""

    def __init__(self, node: ir.Node, weights: Weights, device: str) -> None:
        scales = spread_scales(node, weights)
        start = weights.codes + (parameter(node, 1) / scales - weights.codes).clip(-LEAN, LEAN)
        self.scales = torch.tensor(scales, dtype=torch.float32, device=device)
        self.codes = torch.tensor(start, dtype=torch.float32, device=device, requires_grad=True)

    def values(self) -> Tensor:
        return straight_through(self.codes.round(), self.codes).clamp(-127, 127) * self.scales


class _Network(Simulator):
    def __init__(self, plan: Plan, device: str) -> None:
        super().__init__(plan, device)
        self.reference = Evaluator(plan.model, device)
        layers = [node for node in plan.model.graph if plan.choice(node).bias is not None]
        self.weights = {
            name_of(node.inputs[1]): _Trainable(node, plan.rounded(node)[1], device)
            for node in layers
        }
        self.shifts = {
            node: torch.zeros(len(parameter(node, 2)), device=device, requires_grad=True)
            for node in layers
        }
        self.growth = {e: torch.zeros((), device=device, requires_grad=True) for e in self._free()}
        tuned = {
            "scale": [*self.growth.values()],
            "code": [weights.codes for weights in self.weights.values()],
            "bias": [*self.shifts.values()],
        }
        self.groups = [{"params": p, "lr": RATES[name]} for name, p in tuned.items() if p]

    def _free(self) -> list[Encoding]:
        """The int8 encodings that nothing else was built around."""
        found, fixed = dict[Encoding | None, None](), set[Any](self.plan.boundary.values())
        for node in self.model.graph:
            choice = self.plan.choice(node)
            found |= dict.fromkeys([*choice.reads, choice.writes])
            if entry(node).fixed or any(step.encoding for step in choice.steps):
                fixed.update([*choice.reads, choice.writes])
        return [e for e in found if e and e.bits == 8 and e not in fixed]

    def keep_forms_valid(self) -> None:
        """A form may count on its ranges, as a clip does on saturation, so those only shrink."""
        for choice in self.plan.choices.values():
            for encoding in (choice.read(0), choice.writes) if choice.form else ():
                if encoding and encoding in self.growth:
                    self.growth[encoding].data.clamp_(-0.5, 0)

    def scale(self, encoding: Encoding) -> float | Tensor:
        return encoding.scale * (self.growth[encoding].exp() if encoding in self.growth else 1)

    def parameters(self, node: ir.Node) -> dict[int, Tensor]:
        if (shift := self.shifts.get(node)) is None:
            return super().parameters(node)
        choice = self.plan.choice(node)
        bias = shift.new_tensor(choice.bias) + shift * (choice.writes.scale if choice.writes else 0)
        return {1: self.weights[name_of(node.inputs[1])].values(), 2: bias}

    def loss(self, feed: Feed) -> Tensor:
        """The sum of each output's noise-to-signal ratio."""
        offsets = self.plan.offsets
        expected = self.reference(as_taken(replace(self.plan, preprocessing={}), feed))
        results = zip(self.model.graph.outputs, self(feed), expected, strict=True)
        ratios = [
            (y - offsets.get(name_of(value), 0) - exact).square().sum()
            / (exact.square().sum() + 1e-30)
            for value, y, exact in results
            if is_live(value)
        ]
        return torch.stack(ratios).sum()

    def plan_now(self) -> Plan:
        new = {e: e.times(float(growth.detach().exp())) for e, growth in self.growth.items()}
        choices, weights = {}, dict(self.plan.weights)
        for node in self.model.graph:
            choice = self.plan.choice(node)
            reads = tuple(e and new.get(e, e) for e in choice.reads)
            choice = replace(
                choice, reads=reads, writes=choice.writes and new.get(choice.writes, choice.writes)
            )
            if node in self.shifts:
                name = name_of(node.inputs[1])
                pairs = bounds_pairs(self.plan.target, node, choice.kernel)
                codes = bound_codes(node, self.weights[name].codes.detach().cpu().numpy(), pairs)
                weights[name] = replace(weights[name], codes=codes)
                choice = replace(choice, bias=self.parameters(node)[2].detach().cpu().numpy())
            choices[name_of(node)] = choice
        return replace(self.plan, choices=choices, weights=weights)
