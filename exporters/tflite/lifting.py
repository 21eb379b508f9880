"""Lifts a float TFLite graph to ONNX, the inverse of the writer.

An image is channel-last in the file, and "planar" (channel-first) for ONNX's convolutions. A tensor
is transposed only when an op needs the other form.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from edge8.exporters.boundary import Array

TO_PLANAR, FROM_PLANAR = (0, 3, 1, 2), (0, 2, 3, 1)


class LiftedGraph:
    """`constants` and `shapes` are by the file's tensor."""

    def __init__(
        self, constants: Mapping[int, Array], shapes: Mapping[int, tuple[int, ...]]
    ) -> None:
        self.constants, self.shapes = constants, shapes
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": 21}, name="main")
        self.forms: dict[int, dict[bool, ir.Value]] = {}  # the form that was written comes first
        self.scope = ""

    def constant(self, array: Any) -> ir.Value:
        array = np.asarray(array)
        array = np.asarray(array, np.float32 if array.dtype.kind == "f" else None, order="C")
        tensor = ir.tensor(array, name=f"{self.scope}#{len(self.graph.initializers)}")
        value = ir.val(tensor.name, tensor.dtype, array.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def several(self, op: str, count: int, *inputs: Any, **settings: Any) -> Sequence[ir.Value]:
        values = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        name = f"{self.scope}#{op}{len(self.graph)}"
        outputs = [ir.Value(name=name + f"#{i}" * bool(i)) for i in range(count)]
        self.graph.append(ir.node(op, values, settings, outputs=outputs, name=name))
        return outputs

    def add(self, op: str, *inputs: Any, **settings: Any) -> ir.Value:
        return self.several(op, 1, *inputs, **settings)[0]

    def read(self, index: int, planar: bool = False) -> ir.Value:
        if (array := self.constants.get(index)) is not None:
            if planar and array.ndim:
                array = array.reshape((1,) * (4 - array.ndim) + array.shape).transpose(TO_PLANAR)
            return self.constant(array)
        forms = self.forms[index]
        if planar not in forms:
            perm = TO_PLANAR if planar else FROM_PLANAR
            forms[planar] = self.add("Transpose", forms[not planar], perm=perm)
        return forms[planar]


@dataclass
class Operator:
    """One of the file's. `planar` says in which form it reads and writes images."""

    out: LiftedGraph
    inputs: Sequence[int]
    outputs: Sequence[int]
    options: Any
    kind: int  # the type of its result
    planar: bool = False

    def x(self, position: int = 0) -> ir.Value:
        return self.out.read(self.inputs[position], self.planar)

    def all(self) -> list[ir.Value]:
        return [self.x(position) for position in range(len(self.inputs))]

    def given(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] >= 0

    def fixed(self, position: int) -> Array:
        if (array := self.out.constants.get(self.inputs[position])) is None:
            raise NotImplementedError(f"its operand {position} is computed, not constant")
        return array.astype(np.int64) if array.dtype.kind == "i" else array

    def shape(self, position: int = 0) -> tuple[int, ...]:
        return self.out.shapes[self.inputs[position]]

    @property
    def result(self) -> tuple[int, ...]:
        return self.out.shapes[self.outputs[0]]

    def on_planes(self) -> ir.Value:
        self.planar = True
        return self.x()

    def follow(self) -> None:
        """Work in the form that the operands are in, if all are images."""
        live = [index for index in self.inputs if index in self.out.forms]
        images = all(len(self.out.shapes[index]) == 4 for index in (*live, *self.outputs))
        self.planar = images and any(next(iter(self.out.forms[index])) for index in live)

    def axes(self, axes: Any, position: int = 0) -> Array:
        axes = np.asarray(axes) % len(self.shape(position))
        return np.asarray(np.array(FROM_PLANAR)[axes] if self.planar else axes)

    def by_axis(self, values: Any) -> Array:
        return np.asarray(values)[[*TO_PLANAR]] if self.planar else np.asarray(values)


Lift = Callable[[Operator], ir.Value | Sequence[ir.Value]]
