"""The int8 ranges of a plan as parameters: each end grows or shrinks by a learnt factor."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from edge8.exporters.graph.nodes import constant, op_of
from edge8.exporters.ops.function import function_of
from edge8.exporters.ops.table import entry
from edge8.exporters.plan.choice import Choice
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.plan.forms.catalogue import FORMS, offers
from edge8.exporters.plan.plan import Plan

# An end stays within this factor of where it began.
REACH = 16.0
# With fewer codes than this on one side of zero, a move of the zero point would be a leap.
FEWEST_CODES = 16


class Rounding(torch.autograd.Function):
    """Rounds to an encoding. The gradient passes straight through where nothing was clipped.

    The range's `ends` get the gradient of what each clipped, and of the step between them (LSQ).
    """

    @staticmethod
    def forward(context: Any, x: Tensor, ends: Tensor | None, encoding: Encoding) -> Tensor:
        y = (x / encoding.scale).round_().clamp_(*encoding.reach).mul_(encoding.scale)
        context.save_for_backward(x, y)
        context.encoding = encoding
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, y), encoding = context.saved_tensors, context.encoding
        low, high, half = encoding.low, encoding.high, encoding.scale / 2
        passed = torch.ops.aten.hardtanh_backward(gradient, x, low - half, high + half)
        if not context.needs_input_grad[1]:
            return passed, None, None
        clipped = gradient - passed
        total = clipped.sum()
        above = (clipped.mul_(y).sum() - low * total) / (high - low)
        step = (y - x).mul_(passed).sum() / (high - low)
        return passed, torch.stack([total - above - step, above + step]), None


class Ranges(nn.Module):
    """Tensors that share an encoding go on sharing it."""

    start: Tensor
    ceilings: Tensor
    tied: Tensor

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        bounds = _free(plan)
        self.encodings = [*bounds]
        start = torch.tensor([(e.low, e.high) for e in bounds]).reshape(-1, 2)
        room = (torch.tensor([*bounds.values()]).reshape(-1, 2) / start).nan_to_num(
            REACH, REACH, REACH
        )
        room = room.where(start != 0, REACH).amin(1, keepdim=True)
        self.register_buffer("start", start, persistent=False)
        self.register_buffer("ceilings", room.clamp(1, REACH).log(), persistent=False)
        tied = [
            min(-e.reach[0], e.reach[1]) < FEWEST_CODES or math.isfinite(min(map(abs, own)))
            for e, own in bounds.items()
        ]
        self.register_buffer("tied", torch.tensor(tied, dtype=torch.bool), persistent=False)
        self.growth = nn.Parameter(torch.zeros_like(start))

    def forward(self) -> dict[Encoding, tuple[Encoding, Tensor]]:
        """By the plan's encoding: the one that it has become, and that one's ends."""
        growth = torch.where(self.tied[:, None], self.growth[:, :1], self.growth)
        ends = self.start * growth.clamp(min=-math.log(REACH)).clamp(max=self.ceilings).exp()
        moved = growth.detach().any(1).tolist()
        rows = zip(self.encodings, ends.tolist(), ends.unbind(), moved, strict=True)
        return {e: (_spanning(*now) if new else e, own) for e, now, own, new in rows}


def _spanning(low: float, high: float) -> Encoding:
    """Its scale follows the ends smoothly, as the gradient assumes."""
    return Encoding((high - low) / 255, round(-255 * low / (high - low)) - 128)


def _free(plan: Plan) -> dict[Encoding, tuple[float, float]]:
    """The encodings that nothing fixes, with the bounds of any clip that counts on them."""
    found: dict[Encoding | None, tuple[float, float]] = {}
    fixed: set[Encoding | None] = {*plan.boundary.values()}
    for node in plan.model.graph:
        choice = plan.choice(node)
        for encoding in (*choice.reads, choice.writes):
            found.setdefault(encoding, (-math.inf, math.inf))
        if entry(node).fixed and op_of(node) != "Activation":
            fixed.update([*choice.reads, choice.writes])
        operands = zip(choice.reads, node.inputs, strict=False)
        fixed.update(e for e, value in operands if constant(value) is not None)
        if choice.form and (clip := function_of(node).clips_to):
            found[choice.writes] = clip
    return {e: bounds for e, bounds in found.items() if e and e.bits == 8 and e not in fixed}


def with_encodings(plan: Plan, node: ir.Node, new: Mapping[Encoding, Encoding]) -> Choice:
    """The node's choice under the new encodings. An activation keeps its form if that applies."""
    old = plan.choice(node)
    reads = tuple(e and new.get(e, e) for e in old.reads)
    choice = replace(old, reads=reads, writes=old.writes and new.get(old.writes, old.writes))
    if not old.form or (reads, choice.writes) == (old.reads, old.writes):
        return choice
    assert plan.target and reads[0] and choice.writes
    ends = function_of(node), reads[0], choice.writes
    steps = FORMS[old.form.name](*ends)
    form = offers(plan.target, *ends)[0].form if steps is None else replace(old.form, steps=steps)
    return replace(choice, form=form)
