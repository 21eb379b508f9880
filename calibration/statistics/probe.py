"""Shows each tensor with its gradient under a random projection of the outputs.

For an error e in a tensor with gradient g, (Σ g·e)² is an unbiased first-order estimate of the
outputs' noise-to-signal ratio. Every "noise" in this package is in that unit.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from edge8.calibration.resources import ahead, one_thread, return_freed_memory
from edge8.calibration.statistics.focus import Focus
from edge8.calibration.statistics.signal import Signal, column_axis, real_positions
from edge8.exporters.boundary import Feed
from edge8.exporters.errors import Edge8Error
from edge8.exporters.graph.evaluate import Evaluator
from edge8.exporters.graph.nodes import captured, is_live, live_values, op_of, operand
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.function import function_of
from edge8.exporters.ops.table import entry, has, is_assembly

Tensors = Mapping[ir.Value, Tensor]

# However small a tensor is, Python spends about the time of this many elements on it.
ELEMENTS_OF_A_CALL = 30_000
# A direction is signs, which vary least, with a jitter that keeps two equal values' gradients
# from cancelling. The two weights give it a variance of 1.
SIGN_WEIGHT, JITTER = 0.92, 0.1
# With more elements than this in a batch's tensors, memory holds only one batch at a time.
MOST_ELEMENTS = 100_000_000
# So many batches show the spread of a wide output.
FEWEST_BATCHES = 4
# An op that runs on ONNX Runtime alone is taken to magnify an error so many times.
UNKNOWN_GAIN = 10.0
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
    def __init__(
        self,
        evaluate: Evaluator,
        batches: Iterable[Feed],
        seed: int,
        centred: bool = True,
        focus: Focus | None = None,
        state: Sequence[tuple[str, str]] = (),
    ) -> None:
        """From `batches`, each part of each output learns its spread. It may not need them all.

        Unless `centred`, an offset counts as signal. With a `state`, frames come last first: each
        then takes the gradient of its state from the one after it.
        """
        self._evaluate, self._graph, self._seed = evaluate, evaluate.model.graph, seed
        self._live, self._focus = set(live_values(self._graph)), focus
        ports = {value.name: value for value in (*self._graph.inputs, *self._graph.outputs)}
        self._state = {ports[y]: ports[x] for x, y in state}
        self._later: dict[ir.Value, tuple[Tensor, Tensor]] = {}  # a state, and its gradient
        self._steep = {v for v in self._live if any(map(_can_be_steep, v.consumers()))}
        self._staircases = {
            node.outputs[0]: node
            for node in self._graph
            if op_of(node) == "Activation" and function_of(node).jumps
        }
        signals: dict[ir.Value, Signal] = defaultdict(Signal)
        count, mass = 0, 0.0
        with one_thread():
            for count, feed in enumerate(batches, 1):
                tensors: Tensors = {}  # the last batch's are let go first
                tensors, ends = self._forward(feed)
                for part in filter(is_live, (part for end in ends for part in _parts(end))):
                    signals[part].add_batch(tensors[part].detach().cpu().numpy(), feed)
                if focus:
                    mass += self._felt(tensors)[1]
                elif count >= FEWEST_BATCHES and all(s.is_settled for s in signals.values()):
                    break
        usable = {part: s for part, s in signals.items() if 0 < s.energy < 1e60}
        gain = math.sqrt(count / max(len(usable) + bool(focus), 1))
        self._felt_weight = gain / math.sqrt(mass or 1)
        self._weights = {
            part: gain * (signal.weights if centred else np.asarray(signal.energy**-0.5))
            for part, signal in usable.items()
        }
        for end in ends:  # what an op without a gradient makes of an error is unknown
            if any(_hides_gain(reader) for reader in end.consumers()):
                for part in self._weights.keys() & _parts(end):
                    self._weights[part] = self._weights[part] * UNKNOWN_GAIN
        weights, elements = _elements(evaluate.constants), _elements(tensors)
        self.work = weights + elements + ELEMENTS_OF_A_CALL * len(tensors)
        # Where weights outweigh tensors, running the model is the slow part, and a batch is small.
        self._ahead = 2 if weights > elements and not state else 1
        self._in_turn = elements > MOST_ELEMENTS and not state

    def sweep(self, batches: Iterable[Feed], visit: Callable[[Reading], None]) -> None:
        """Visit each value of each batch, in order, while the model runs on the next batch."""
        if self._in_turn:
            for batch in enumerate(batches):
                self._visit_in_turn(batch, visit)
                return_freed_memory()
            return
        with ahead(self._read, enumerate(batches), self._ahead) as probed:
            for readings in probed:
                while readings:  # each is let go once it is seen
                    visit(readings.pop())

    def _visit_in_turn(self, batch: tuple[int, Feed], visit: Callable[[Reading], None]) -> None:
        """Each gradient is seen as it is found, and so is never held beside the others."""
        live, plain, terms = self._projected(*batch)
        unseen = set(live)

        def see(value: ir.Value, gradient: Tensor) -> None:
            unseen.remove(value)
            visit(Reading(value, plain[value], gradient, batch[0], _source(value, plain)))

        hooks = [x.register_hook(partial(see, value)) for value, x in live.items()]
        if terms:
            torch.autograd.backward(terms)
        for value in [value for value in live if value in unseen]:
            see(value, torch.zeros_like(plain[value]))
        for hook in hooks:
            hook.remove()

    def reaching_outputs(self, feed: Feed) -> set[ir.Value]:
        """The values to which the outputs' own gradient flows back."""
        live = {v: x for v, x in self._forward(feed)[0].items() if v in self._live}
        terms = [live[value].sum() for value in self._graph.outputs if value in live]
        gradients = torch.autograd.grad(terms, [*live.values()], allow_unused=True) if terms else ()
        return {value for value, g in zip(live, gradients, strict=False) if g is not None}

    def _projected(self, index: int, feed: Feed) -> tuple[Tensors, Tensors, list[Tensor]]:
        """The tensors that have gradients, all the tensors without them, and what to derive."""
        tensors, ends = self._forward(feed)
        plain = {value: x.detach() for value, x in tensors.items()}
        live = {value: x for value, x in tensors.items() if value in self._live}
        random = np.random.default_rng([self._seed, index])
        terms = [(live[end] * self._direction(end, plain, feed, random)).sum() for end in ends]
        for y, (fed, gradient) in self._later.items():
            if (plain[y] - fed).norm() <= 1e-3 * fed.norm():
                terms.append((live[y] * gradient).sum())
        if self._focus:
            felt = self._felt(tensors)[0]
            draws = felt.new_tensor(random.standard_normal(felt.shape, np.float32))
            terms.append(self._felt_weight * (felt * _as_direction(draws)).sum())
        return live, plain, terms

    def _read(self, batch: tuple[int, Feed]) -> list[Reading]:
        index, (live, plain, terms) = batch[0], self._projected(*batch)
        gradients = (
            torch.autograd.grad(terms, [*live.values()], materialize_grads=True)
            if terms
            else [*map(torch.zeros_like, live.values())]
        )
        found = dict(zip(live, gradients, strict=True))
        self._later = {
            y: (plain[x], found[x]) for y, x in self._state.items() if x in live and y in live
        }
        return [
            Reading(value, plain[value], gradient.detach(), index, _source(value, plain))
            for value, gradient in zip(live, gradients, strict=True)
        ]

    def _direction(
        self, end: ir.Value, tensors: Tensors, feed: Feed, random: np.random.Generator
    ) -> Tensor:
        draws = random.standard_normal(tensors[end].shape, np.float32)
        if (real := real_positions(feed, np.shape(draws))) is not None:
            draws[~real] = 0
        return self._weight(end, tensors) * _as_direction(tensors[end].new_tensor(draws))

    def _felt(self, tensors: Tensors) -> tuple[Tensor, float]:
        assert self._focus
        known = {**self._evaluate.constants, **tensors}
        outputs = [known[value] for value in self._graph.outputs]
        with torch.enable_grad():
            return self._focus.felt(outputs, [y.detach() for y in outputs])

    def _forward(self, feed: Feed) -> tuple[dict[ir.Value, Tensor], list[ir.Value]]:
        """Every tensor, and the ends: the outputs, and the inputs of ops that stop gradients."""
        tensors: dict[ir.Value, Tensor] = {}
        felt = self._focus.outputs if self._focus else ()
        ends = [
            y
            for index, y in enumerate(self._graph.outputs)
            if index not in felt and y not in self._state
        ]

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
            weights = like.new_tensor(self._weights.get(value, 0.0))
            axis = column_axis(like.shape) if weights.ndim else None
            if axis is None or len(weights) != like.shape[axis]:
                return weights.min().expand_as(like)
            return weights.expand_as(like.movedim(axis, -1)).movedim(-1, axis)
        known = {**self._evaluate.constants, **tensors}
        operands = [
            self._weight(v, tensors) if known[v].is_floating_point() else known[v]
            for v in filter(None, node.inputs)
        ]
        weight: Tensor = self._evaluate.run(node, operands)[0]
        return weight


def _as_direction(draws: Tensor) -> Tensor:
    return SIGN_WEIGHT * draws.sign() + JITTER * draws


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


def _hides_gain(node: ir.Node) -> bool:
    unknown = entry(node).evaluate is None and not has(node, Trait.INDIFFERENT)
    return unknown and any(map(is_live, node.outputs))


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
