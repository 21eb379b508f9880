"""What an ONNX lowering is told about its node."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from edge8.exporters.onnx.builder import OnnxBuilder, OnnxTensor
from edge8.exporters.plan.choice import Choice, Step, Steps, Weights
from edge8.exporters.plan.encoding import Encoding


@dataclass(frozen=True)
class OnnxSite:
    """`read` gives an operand as the plan has the node read it. `name` is for the result."""

    out: OnnxBuilder
    node: ir.Node
    choice: Choice
    weights: Mapping[int, Weights]
    read: Callable[[int], OnnxTensor]
    name: str

    @property
    def writes(self) -> Encoding | None:
        return self.choice.writes

    @property
    def steps(self) -> Steps:
        return self.choice.steps

    def finish(self, op: str, inputs: Sequence[Any], **settings: Any) -> OnnxTensor:
        """Add the op that gives the node's result."""
        y = self.out.emit(op, inputs, self.name, **settings)
        return self.out.quantize(self.name, y, self.writes)

    def run(self, steps: Steps, name: str, /, **results: OnnxTensor) -> OnnxTensor:
        out, y = self.out, next(iter(results.values()))
        for step in steps:
            label = name if step is steps[-1] else f"{name}#{step.name}"
            given = [
                results[o] if isinstance(o, str) else self._number(o, step) for o in step.operands
            ]
            if step.op == "Convert":
                y = out.quantize(label, out.real(given[0]), step.encoding)
            elif step.op == "Relabel":
                y = OnnxTensor(label, given[0].stored, step.encoding)
            else:
                real = out.emit(step.op, [*map(out.real, given)], label, **step.attributes)
                y = out.quantize(label, real, step.encoding)
            results[step.name] = y
        return y

    def _number(self, number: float, step: Step) -> OnnxTensor:
        """Clip's bounds stay real, for runtimes look for them there."""
        if step.encoding is None or step.op == "Clip":
            return self.out.literal(number, None)
        return self.out.literal(number, Encoding.of_constant(number, step.encoding.bits))
