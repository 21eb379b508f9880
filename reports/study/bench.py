"""Files that hold nothing but activations, each between an int8 input and output of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import onnx_ir as ir

from edge8.exporters.boundary import Array, Feed
from edge8.exporters.graph.nodes import DOMAIN
from edge8.exporters.graph.program import Program
from edge8.exporters.ops.function import Function
from edge8.exporters.plan.choice import Choice, Form
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.plan.formats import INT8, INT16
from edge8.exporters.plan.forms.accuracy import bound, grid, wanted
from edge8.exporters.plan.forms.catalogue import offers
from edge8.exporters.plan.plan import Plan
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.runtimes.runner import Runner
from edge8.exporters.targets.target import Target
from edge8.exporters.write import write_file


@dataclass(frozen=True)
class Case:
    """A function between two encodings. Without a form, it runs in float."""

    function: Function
    reads: Encoding
    writes: Encoding
    form: Form | None = None

    @classmethod
    def over(cls, function: Function, low: float, high: float, bits: int = 8) -> Self:
        """With the output's range fitted to the function."""
        reads = Encoding.covering(low, high, bits)
        values = np.nan_to_num(function.at(grid(reads)), posinf=0, neginf=0)
        return cls(function, reads, Encoding.of_constant(values, bits))

    def choices(self, target: Target) -> list[Self]:
        """The case in each integer form that a plan may choose, fastest first."""
        found = offers(target, self.function, self.reads, self.writes)
        return [replace(self, form=offer.form) for offer in found]

    def fastest(self, target: Target) -> Self:
        return self.choices(target)[0]

    def accurate(self, target: Target) -> Self:
        """The fastest form that is sure to stay within 1 code, or 2 where there is no float."""
        choices = self.choices(target)
        if target.wide_bits:
            return next((case for case in choices if case.bound <= 2), choices[-1])
        return choices[0] if choices[0].bound <= 1 else replace(self, form=None)

    @property
    def bound(self) -> int:
        return bound(self.form.steps, self.function, self.reads, self.writes) if self.form else 1

    @property
    def form_name(self) -> str:
        return self.form.name if self.form else "float"

    @property
    def exact(self) -> Array:
        """The code of the exactly rounded function, for each input."""
        return self.writes.encode(wanted(self.function, self.reads, self.writes)).astype(int)


class Bench:
    """Writes the cases as one file. Each input holds its grid, or fills `shape` with it."""

    def __init__(
        self, cases: Sequence[Case], target: Target, path: Path, shape: Sequence[int] = ()
    ) -> None:
        self.cases, self.path = cases, path.with_suffix(target.suffix)
        self.feed: Feed = {f"x{i}": _inputs(case, shape) for i, case in enumerate(cases)}
        write_file(self._plan(target), self.path)

    def open(self) -> Runner:
        return open_file(self.path)

    def codes(self) -> list[Array]:
        """Each case's output on the target's runtime."""
        results = zip(self.cases, self.open().run(self.feed), strict=True)
        return [case.writes.encode(y).astype(int).ravel() for case, y in results]

    def _plan(self, target: Target) -> Plan:
        nodes, choices, boundary = [], {}, dict[str, Encoding]()
        for i, case in enumerate(self.cases):
            x, y = (ir.val(f"{n}{i}", ir.DataType.FLOAT, self.feed[f"x{i}"].shape) for n in "xy")
            settings = {"function": case.function.to_json()}
            name = f"activation{i}"
            nodes.append(
                ir.node("Activation", [x], settings, domain=DOMAIN, outputs=[y], name=name)
            )
            kernel = replace(INT8 if case.reads.bits == 8 else INT16, weights=None)
            choices[name] = (
                Choice(kernel, (case.reads,), case.writes, form=case.form)
                if case.form
                else Choice(reads=(None,))
            )
            boundary |= {f"x{i}": case.reads, f"y{i}": case.writes}
        graph = ir.Graph(
            [x for node in nodes for x in node.inputs if x],
            [node.outputs[0] for node in nodes],
            nodes=nodes,
            opset_imports={"": 21, DOMAIN: 1},
        )
        # Unsigned codes are what ONNX files hold inside, so no conversion is measured.
        unsigned = frozenset(
            boundary if target.suffix == ".onnx" and not target.signed_activations else ()
        )
        return Plan(
            Program.of(ir.Model(graph, ir_version=10)), target, choices, {}, boundary, unsigned
        )


def _inputs(case: Case, shape: Sequence[int]) -> Array:
    x = grid(case.reads).astype(np.float32)
    return np.random.default_rng(0).permuted(np.resize(x, shape)) if shape else x[None]
