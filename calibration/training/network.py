"""A plan as a torch module: it computes what the file will, and any optimiser can train it."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from edge8.calibration.training.layers import Bias, LayerWeights, spreads
from edge8.calibration.training.ranges import Ranges, Rounding, with_encodings
from edge8.exporters.boundary import Feed
from edge8.exporters.graph.evaluate import Evaluator
from edge8.exporters.graph.nodes import (
    name_of,
    op_of,
    operand,
    parameter,
    set_constant,
    sole_reader,
)
from edge8.exporters.graph.program import Program
from edge8.exporters.ops.layers import layer_axis, reads_any_scale, weight_from_matrix
from edge8.exporters.plan.choice import Choice
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.plan.plan import Plan
from edge8.exporters.plan.simulation import Simulator


class Network(nn.Module):
    """Every parameter starts at zero, which is the plan as it was given.

    `feeds` show how large each channel is. Calling it gives a simulator of the plan as it now is,
    which may run several batches before one backward pass.
    """

    def __init__(self, plan: Plan, feeds: Iterable[Feed]) -> None:
        super().__init__()
        self.start, self.ranges = plan, Ranges(plan)
        found = spreads(Evaluator(plan.model), feeds)
        first = {operand(node, 1): node for node in reversed(found)}
        self.kernel_of = {v: LayerWeights(plan, node, *found[node]) for v, node in first.items()}
        self.bias_of = {node: Bias(plan, node, *found[node]) for node in found}
        self.kernels = nn.ModuleList(self.kernel_of.values())
        self.biases = nn.ModuleList(self.bias_of.values())
        self.pairs = _pairs(found)
        self.balance = nn.ParameterList(torch.zeros(len(found[w][1].mean)) for w in self.pairs)
        balanced = {*self.pairs.values()}
        self.spreads = {node: own[0] for node, own in found.items() if node not in balanced}
        self._simulators: dict[str, _Learning] = {}

    @torch.no_grad()
    def take_over(self, earlier: Network) -> None:
        """Go on from what was learnt under another plan of the same graph. The units carry over."""
        own = dict(self.learnt())
        for place, learnt in earlier.learnt():
            if place in own:
                own[place].copy_(learnt)

    def learnt(self) -> Iterator[tuple[object, Tensor]]:
        """Each parameter, under a key that does not depend on the plan's other choices."""
        yield from zip(self.ranges.encodings, self.ranges.growth, strict=True)
        yield from zip(((n.name, "balance") for n in self.pairs), self.balance, strict=True)
        for node, bias in self.bias_of.items():
            matrix = self.kernel_of[operand(node, 1)]
            for name, x in (*matrix.named_parameters(), *bias.named_parameters()):
                yield (node.name, name), x

    def forward(self) -> Simulator:
        device = str(self.ranges.growth.device)
        if device not in self._simulators:
            self._simulators = {device: _Learning(self.start, device)}
        simulator = self._simulators[device]
        simulator.ranges = self.ranges()
        simulator.weights, simulator.biases = self._layers(self._matrices())
        simulator.choices = {} if self.training else self._choices()
        return simulator

    def _matrices(self) -> dict[ir.Value, tuple[Tensor, Tensor]]:
        """Each one's codes, and the gain of each row."""
        pairs = [*zip(self.pairs.items(), self.balance, strict=True)]
        louder = {operand(writer, 1): balance for (writer, _), balance in pairs}
        softer = {operand(reader, 1): balance for (_, reader), balance in pairs}
        return {v: matrix(louder.get(v), softer.get(v)) for v, matrix in self.kernel_of.items()}

    def _layers(
        self, matrices: Mapping[ir.Value, tuple[Tensor, Tensor]]
    ) -> tuple[dict[ir.Value, Tensor], dict[ir.Node, Tensor]]:
        weights, moved = {}, {}
        for value, (codes, gain) in matrices.items():
            kernel = self.kernel_of[value]
            matrix = codes * kernel.steps
            weights[value] = weight_from_matrix(kernel.node, matrix * gain[:, None])
            moved[value] = matrix - kernel.first, gain
        return weights, {n: bias(*moved[operand(n, 1)]) for n, bias in self.bias_of.items()}

    def _choices(self) -> dict[ir.Node, Choice]:
        new = {old: now for old, (now, _) in self.ranges().items()}
        return {node: with_encodings(self.start, node, new) for node in self.start.model.graph}

    @torch.no_grad()
    def plan(self) -> Plan:
        """The plan as it now is. Its float graph has the trained weights too."""
        (weights, biases), choices = self._layers(matrices := self._matrices()), self._choices()
        model, rounded = self.start.model.clone(), dict(self.start.weights)
        for value, (codes, gain) in matrices.items():
            name = name_of(value)
            model.graph.initializers[name].const_value = ir.tensor(
                _array(weights[value]), name=name
            )
            if name in rounded:
                rounded[name] = self.kernel_of[value].rounded(codes, gain)
        for old, node in zip(self.start.model.graph, model.graph, strict=True):
            for position, read in enumerate(old.inputs if old not in biases else ()):
                if read in weights and position not in self.start.rounded(old):
                    set_constant(node, position, parameter(old, position))  # it is not trained
            if old in biases:
                set_constant(node, 2, bias := _array(biases[old]))
                if choices[old].bias is not None:
                    choices[old] = replace(choices[old], bias=bias)
        return replace(
            self.start,
            program=Program.of(model, self.start.program.state),
            choices={name_of(node): choice for node, choice in choices.items()},
            weights=rounded,
        )


def _pairs(layers: Collection[ir.Node]) -> dict[ir.Node, ir.Node]:
    """Layers with only an activation between them, and perhaps a pool.

    A channel's `balance` scales it up in the first and down in the second: it is equalization,
    learnt through an activation that lets it pass only in part.
    """
    pairs = {}
    for writer in layers:
        reader = sole_reader(writer.outputs[0])
        if reader and op_of(reader) == "Activation":
            reader = sole_reader(reader.outputs[0])
            if reader and op_of(reader) == "GlobalAveragePool":
                reader = sole_reader(reader.outputs[0])
            if reader and reader in layers and layer_axis(reader) == layer_axis(writer):
                pairs[writer] = reader
    return {w: r for w, r in pairs.items() if reads_any_scale(w) and reads_any_scale(r)}


def _array(x: Tensor) -> Any:
    return x.contiguous().cpu().numpy()


class _Learning(Simulator):
    """Without `choices` it is quicker: it leaves out the rounding within forms and to 16 bits."""

    ranges: Mapping[Encoding, tuple[Encoding, Tensor]]
    weights: Mapping[ir.Value, Tensor]
    biases: Mapping[ir.Node, Tensor]
    choices: Mapping[ir.Node, Choice]

    def __init__(self, plan: Plan, device: str) -> None:
        super().__init__(plan, device)
        self._fixed = {node: Simulator.parameters(self, node) for node in plan.model.graph}

    def parameters(self, node: ir.Node) -> dict[int, Tensor]:
        if node in self.biases:
            return {1: self.weights[operand(node, 1)], 2: self.biases[node]}
        tied = (i for i in self._fixed[node] if node.inputs[i] in self.weights)
        return self._fixed[node] | {i: self.weights[operand(node, i)] for i in tied}

    def steps(self, node: ir.Node) -> Any:
        return self.choices[node].steps if self.choices else ()

    def round(self, x: Tensor, encoding: Encoding | None) -> Tensor:
        if encoding is None or not x.is_floating_point() or x.__dict__.get("held") == encoding:
            return x
        if encoding.bits == 16 and not self.choices:
            y = nn.functional.hardtanh(x, encoding.low, encoding.high)
        else:
            now, ends = self.ranges.get(encoding, (encoding, None))
            y = Rounding.apply(x, ends, now)
        y.__dict__["held"] = encoding  # so that its readers need not round it again
        return y

    def run(self, node: ir.Node, operands: list[Any]) -> Sequence[Any]:
        choice = self.plan.choice(node)
        if choice.form and not choice.steps and choice.read(0) == choice.writes:
            return [self.round(operands[0], choice.writes)]
        return super().run(node, operands)
