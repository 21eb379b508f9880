"""Shows each tensor with its gradient under a random projection of the outputs.

For an error e in a tensor with gradient g, (Σ g·e)² is an unbiased first-order estimate of the
outputs' noise-to-signal ratio. Every "noise" in this package is in that unit.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from edge8.calibration.resources import ahead, one_thread
from edge8.exporters.boundary import Feed
from edge8.exporters.errors import Edge8Error
from edge8.exporters.graph.evaluate import Evaluator
from edge8.exporters.graph.nodes import captured, is_live, live_values, op_of, operand
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.function import function_of
from edge8.exporters.ops.table import has, is_assembly

Tensors = Mapping[ir.Value, Tensor]

# However small a tensor is, Python spends about the time of this many elements on it.
ELEMENTS_OF_A_CALL = 30_000
# A direction is signs, which vary least, with a jitter that keeps two equal values' gradients
# from cancelling. The two weights give it a variance of 1.
SIGN_WEIGHT, JITTER = 0.92, 0.1
# A staircase's slope is averaged over this share of its input's size, on each side.
SMOOTHING = 0.25


@dataclass(frozen=True)
class Reading:
    """A float tensor that depends on the input, with its gradient, in batch number `index`."""

    value: ir.Value
    x: Tensor
    gradient: Tensor
    index: int
    source: Tensor | None  # the first operand of the op that made it


class Probe:
    def __init__(self, evaluate: Evaluator, batches: Iterable[Feed], seed: int) -> None:
        """`batches` are a few, from which each part of each output learns its size."""
        self._evaluate, self._graph, self._seed = evaluate, evaluate.model.graph, seed
        self._live = set(live_values(self._graph))
        self._steep = {v for v in self._live if any(map(_can_be_steep, v.consumers()))}
        self._staircases = {
            node.outputs[0]: node
            for node in self._graph
            if op_of(node) == "Activation" and function_of(node).jumps
        }
        energies: dict[ir.Value, list[float]] = defaultdict(list)
        with one_thread():
            for tensors, ends in map(self._forward, batches):
                for part in filter(is_live, (part for end in ends for part in _parts(end))):
                    energies[part].append(float(tensors[part].detach().double().square().sum()))
        mean = {part: sum(found) / len(found) for part, found in energies.items()}
        usable = {part: energy for part, energy in mean.items() if 0 < energy < 1e60}
        self._weights = {part: (energy * len(usable)) ** -0.5 for part, energy in usable.items()}
        weights, elements = _elements(evaluate.constants), _elements(tensors)
        self.work = weights + elements + ELEMENTS_OF_A_CALL * len(tensors)
        # Where weights outweigh tensors, running the model is the slow part, and a batch is small.
        self._ahead = 2 if weights > elements else 1

    def sweep(self, batches: Iterable[Feed], visit: Callable[[Reading], None]) -> None:
        """Visit each value of each batch, in order, while the model runs on the next batch."""
        with ahead(self._read, enumerate(batches), self._ahead) as probed:
            for readings in probed:
                while readings:  # each is let go once it is seen
                    visit(readings.pop())

    def reaching_outputs(self, feed: Feed) -> set[ir.Value]:
        """The values to which the outputs' own gradient flows back."""
        live = {v: x for v, x in self._forward(feed)[0].items() if v in self._live}
        terms = [live[value].sum() for value in self._graph.outputs if value in live]
        gradients = torch.autograd.grad(terms, [*live.values()], allow_unused=True) if terms else ()
        return {value for value, g in zip(live, gradients, strict=False) if g is not None}

    def _read(self, batch: tuple[int, Feed]) -> list[Reading]:
        index, feed = batch
        tensors, ends = self._forward(feed)
        plain = {value: x.detach() for value, x in tensors.items()}
        live = {value: x for value, x in tensors.items() if value in self._live}
        random = np.random.default_rng([self._seed, index])
        terms = [(live[end] * self._direction(end, plain, random)).sum() for end in ends]
        gradients = (
            torch.autograd.grad(terms, [*live.values()], materialize_grads=True)
            if terms
            else [*map(torch.zeros_like, live.values())]
        )
        return [
            Reading(value, plain[value], gradient.detach(), index, _source(value, plain))
            for value, gradient in zip(live, gradients, strict=True)
        ]

    def _direction(self, end: ir.Value, tensors: Tensors, random: np.random.Generator) -> Tensor:
        draws = tensors[end].new_tensor(random.standard_normal(tensors[end].shape, np.float32))
        return self._weight(end, tensors) * (SIGN_WEIGHT * draws.sign() + JITTER * draws)

    def _forward(self, feed: Feed) -> tuple[dict[ir.Value, Tensor], list[ir.Value]]:
        """Every tensor, and the ends: the outputs, and the inputs of ops that stop gradients."""
        tensors: dict[ir.Value, Tensor] = {}
        ends = [*self._graph.outputs]

        def observe(value: ir.Value, x: Tensor) -> Tensor:
            if step := self._staircases.get(value):
                x = _with_smooth_slope(function_of(step), tensors[operand(step)], x)
            node = None if x.requires_grad else value.producer()
            if node and not has(node, Trait.INDIFFERENT):
                ends.extend(filter(None, (*node.inputs, *captured(node))))
            if value in self._live:  # each value needs a tensor of its own, to have a gradient
                # `view_as` would lose the channel-last order of a batch of one.
                x = x[...] if x.requires_grad else x.detach().requires_grad_()
            if value in self._steep:
                x.register_hook(lambda g: g if g is None else g.nan_to_num(0, 0, 0))
            tensors[value] = x
            return x

        with torch.enable_grad():
            outputs = self._evaluate(feed, observe)
        for value, y in zip(self._graph.outputs, outputs, strict=True):
            if is_live(value) and y.isnan().any():
                raise Edge8Error(
                    f"the float model gives NaN in {value.name!r} on the calibration data. "
                    "Check the data's preprocessing and the model's weights."
                )
        return tensors, [end for end in dict.fromkeys(ends) if end in self._live]

    def _weight(self, value: ir.Value, tensors: Tensors) -> Tensor:
        """Each element's weight: the one of its part, so that a large part hides no small one."""
        node, parts = value.producer(), _parts(value)
        if node is None or parts == [value]:
            like = tensors.get(value, self._evaluate.constants.get(value))
            assert like is not None
            return torch.full_like(like, self._weights.get(value, 0.0))
        known = {**self._evaluate.constants, **tensors}
        operands = [
            self._weight(v, tensors) if known[v].is_floating_point() else known[v]
            for v in filter(None, node.inputs)
        ]
        weight: Tensor = self._evaluate.run(node, operands)[0]
        return weight


def _source(value: ir.Value, tensors: Tensors) -> Tensor | None:
    node = value.producer()
    return tensors.get(node.inputs[0]) if node and node.inputs and node.inputs[0] else None


def _elements(tensors: Tensors) -> int:
    return sum(math.prod(x.shape) for x in tensors.values())


def _parts(value: ir.Value) -> list[ir.Value]:
    """The tensors that were concatenated to make this one, or else itself."""
    node = value.producer()
    if node is None or not is_assembly(node):
        return [value]
    sources = node.inputs if op_of(node) == "Concat" else node.inputs[:1]
    parts = [part for source in filter(None, sources) for part in _parts(source)]
    return parts if len(parts) > 1 else [value]


def _can_be_steep(node: ir.Node) -> bool:
    """Whether its slope can be infinite or NaN, as a square root's is at zero."""
    if op_of(node) == "Activation":
        return function_of(node).name == "custom"
    return has(node, Trait.STEEP)


def _with_smooth_slope(function: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    """Give a staircase the slope that it has on average, for its own is zero."""
    fixed = x.detach()
    reach = SMOOTHING * fixed.square().mean().sqrt() + 1e-30
    slope = (function(fixed + reach) - function(fixed - reach)) / (2 * reach)
    return y.detach() + slope.nan_to_num(0, 0, 0) * (x - fixed)


def rows(x: Tensor, axis: int) -> Tensor:
    """The tensor as a matrix with a column for each channel."""
    return x.movedim(axis, -1).reshape(-1, x.shape[axis])
