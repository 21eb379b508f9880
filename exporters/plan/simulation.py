"""Runs any plan in torch, as its file will run. Gradients pass straight through each rounding."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from edge8.exporters.boundary import Array, Feed
from edge8.exporters.graph.checking import Run, float_run
from edge8.exporters.graph.evaluate import Evaluator, Observer, as_tensor
from edge8.exporters.graph.nodes import attributes, name_of, op_of
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.layers import spread_scales
from edge8.exporters.ops.table import entry, has
from edge8.exporters.plan.choice import Steps, integer_bias
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.plan.formats import Format
from edge8.exporters.plan.forms.accuracy import run_form
from edge8.exporters.plan.plan import Plan
from edge8.exporters.plan.rewrites.pixel_input import as_taken

# In place of a row's step, where all its values are zero.
SMALLEST_STEP = 1e-30


def straight_through(x: Tensor, exact: Tensor) -> Tensor:
    """The values of `x`, with the gradient of `exact`."""
    return exact + (x - exact).detach() if exact.requires_grad else x


def _rounded(x: Tensor, encoding: Encoding | None) -> Tensor:
    if encoding is None or not x.is_floating_point():
        return x
    steps = (x / encoding.scale).clamp(*encoding.reach)
    return encoding.scale * straight_through(steps.round(), steps)


def round_rows(x: Tensor, axis: int, format: Format) -> Tensor:
    """Round each row of channels in a range of its own."""
    below = 2 ** (format.bits - 1)
    low, high = x.amin(axis, True).clamp(max=0), x.amax(axis, True).clamp(min=0)
    step = (high - low) / (2 * below - 1)
    if format.symmetric:
        step = torch.maximum(high / (below - 1), -low / below)
    step = step.clamp(min=SMALLEST_STEP)
    least = -below if format.symmetric else (low / step).round()
    codes = ((x / step).round() - least).clamp(0, 2 * below - 1)
    return straight_through(step * (codes + least), x)


def unrounded(plan: Plan) -> Run:
    """Runs the plan's graph in float, between the source's inputs and outputs."""
    run = float_run(plan.model)
    offsets = [plan.offsets.get(name_of(value)) for value in plan.model.graph.outputs]

    def with_offsets(feed: Feed) -> list[Array]:
        pairs = zip(run(as_taken(plan, feed)), offsets, strict=True)
        return [y + offset if offset else y for y, offset in pairs]

    return with_offsets


class Simulator(Evaluator):
    """Training overrides `parameters`, `steps` and `round`, with what it has learnt."""

    def __init__(self, plan: Plan, device: str = "cpu", signature: str | None = None) -> None:
        super().__init__(plan.program.signatures[signature] if signature else plan.model, device)
        self.plan = plan

    def __call__(self, feed: Mapping[str, Array], observe: Observer | None = None) -> list[Tensor]:
        boundary = self.plan.boundary

        def arrive(value: ir.Value, x: Tensor) -> Tensor:
            x = self.round(x, boundary.get(name_of(value))) if value.is_graph_input() else x
            seen = observe(value, x) if observe else None
            return x if seen is None else seen

        results = zip(
            self.model.graph.outputs,
            super().__call__(as_taken(self.plan, feed), arrive),
            strict=True,
        )
        rounded = {name_of(v): self.round(y, boundary.get(name_of(v))) for v, y in results}
        offsets = self.plan.offsets
        return [y + offsets[name] if name in offsets else y for name, y in rounded.items()]

    def steps(self, node: ir.Node) -> Steps:
        return self.plan.choice(node).steps

    def parameters(self, node: ir.Node) -> dict[int, Tensor]:
        """The real values of the node's integer weights and of its bias, by position."""
        choice, rounded = self.plan.choice(node), self.plan.rounded(node)
        arrays = {i: w.codes * spread_scales(node, w) for i, w in rounded.items()}
        if choice.bias is not None:
            reads, scales = choice.read(0), rounded[1].scales
            arrays[2] = (
                np.multiply(*integer_bias(choice.bias, reads, scales)) if reads else choice.bias
            )
        return {
            i: as_tensor(a.astype(np.float32, copy=False), self.device) for i, a in arrays.items()
        }

    def round(self, x: Tensor, encoding: Encoding | None) -> Tensor:
        return _rounded(x, encoding)

    def run(self, node: ir.Node, operands: list[Any]) -> Sequence[Any]:
        choice = self.plan.choice(node)
        operands = [self.round(x, choice.read(position)) for position, x in enumerate(operands)]
        if choice.kernel.dynamic and choice.kernel.inputs:
            operands[0] = round_rows(operands[0], entry(node).channels or -1, choice.kernel.inputs)
        for position, values in self.parameters(node).items():
            operands[position] = values
        results = super().run(node, operands)
        # Other ops' steps only keep 16 bits from overflowing, and lose nothing that 8 would hold.
        if (steps := self.steps(node)) and (
            op_of(node) == "Activation" or has(node, Trait.SOFTMAX)
        ):
            x, axis = operands[0].detach(), attributes(node).get("axis", -1)
            y = run_form(steps, x.movedim(axis, -1), lambda y, step: _rounded(y, step.encoding))
            y = _rounded(y, steps[-1].encoding).movedim(-1, axis)
            results = [straight_through(y, results[0])]
        return [self.round(y, choice.writes) for y in results]
