"""The plan: a program, and every choice of format, scale and integer weight. Writers make none."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from edge8.exporters.boundary import Lengths, Metadata, PartOf, Port
from edge8.exporters.graph.nodes import name_of
from edge8.exporters.graph.program import Program
from edge8.exporters.ops.table import entry
from edge8.exporters.plan.choice import Choice, Swap, Weights
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.targets.target import Board, Target


@dataclass(frozen=True)
class Forecast:
    """What calibration saw of a tensor, and the share of the noise that its rounding should add."""

    extremes: tuple[float, float]
    share: float


@dataclass(frozen=True, eq=False)
class Plan:
    """With no choices, it is a float export. Nothing changes a plan: a rewrite gives another.

    `choices` are by node, and the rest by tensor. `boundary` has the encoding of each input and
    output that is not to be float; those named in `unsigned` hold their codes as uint8. The
    graph has a port less its entry in `offsets`, which the metadata's zero point puts back.
    """

    program: Program
    target: Target | None = None
    choices: Mapping[str, Choice] = field(default_factory=dict)
    weights: Mapping[str, Weights] = field(default_factory=dict)
    boundary: Mapping[str, Encoding] = field(default_factory=dict)
    unsigned: frozenset[str] = frozenset()
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    board: Board = field(default_factory=Board)
    forecasts: Mapping[str, Forecast] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    offsets: Mapping[str, float] = field(default_factory=dict)
    parts: Mapping[str, PartOf] = field(default_factory=dict)
    initial_state: Mapping[str, Any] = field(default_factory=dict)
    lengths: Lengths | None = None
    own_ops: bool = False  # whether the file may use ops that only its runtime has
    time: float = 0.0  # as the target's costs predict it
    swaps: tuple[Swap, ...] = ()

    @property
    def model(self) -> ir.Model:
        return self.program.main

    def choice(self, node: ir.Node) -> Choice:
        return self.choices.get(name_of(node), Choice())

    def rounded(self, node: ir.Node) -> dict[int, Weights]:
        """The node's integer weights, by the position of the operand that they stand for."""
        positions = entry(node).weights if self.choice(node).kernel.weights else ()
        return {position: self.weights[name_of(node.inputs[position])] for position in positions}

    def metadata(self, inputs: Iterable[Port], outputs: Iterable[Port]) -> str:
        target = self.target.name if self.target else None
        ports = tuple(map(self._described, inputs)), tuple(map(self._described, outputs))
        state = self.program.state, self.initial_state
        return Metadata(target, *ports, self.preprocessing, *state, self.lengths).to_json()

    def _described(self, port: Port) -> Port:
        steps = round(self.offsets.get(port.name, 0) / (port.scale or 1))
        whole, axis = self.parts.get(port.name, (None, None))
        return replace(port, zero_point=port.zero_point - steps, part_of=whole, axis=axis)
