"""Writes a plan as a QDQ file, in standard ONNX ops."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from edge8.exporters.boundary import METADATA_KEY, Port
from edge8.exporters.graph.nodes import DOMAIN, captured, constant, is_float, name_of, op_of, rank
from edge8.exporters.onnx.builder import OnnxBuilder, OnnxTensor, held
from edge8.exporters.onnx.site import OnnxSite
from edge8.exporters.ops.entry import Scale, Trait
from edge8.exporters.ops.layers import spread_scales
from edge8.exporters.ops.table import entry, has
from edge8.exporters.plan.choice import Choice
from edge8.exporters.plan.plan import Plan

# Protocol buffers hold under 2 GiB; larger weights go to a file beside the model.
LARGEST_INLINE_WEIGHTS = 2**31 - 2**26


def write_onnx(plan: Plan, path: Path) -> None:
    """An ONNX file holds one graph, so the program must have one signature."""
    (source,) = plan.program.signatures.values()
    opsets = [entry for entry in source.opset_imports.items() if entry[0] != DOMAIN]
    model = onnx.ModelProto(ir_version=source.ir_version, producer_name="edge8")
    model.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in opsets)
    model.graph.name = "main"
    writer = _Writer(plan, model.graph)
    inputs = [writer.declare_input(value) for value in source.graph.inputs]
    for node in source.graph:
        writer.write(node)
    outputs = [writer.declare_output(value) for value in source.graph.outputs]
    if {node.domain for node in model.graph.node} - {"", *dict(opsets)}:
        model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    model.metadata_props.add(key=METADATA_KEY, value=plan.metadata(inputs, outputs))
    apart = writer.out.bytes > LARGEST_INLINE_WEIGHTS
    path.with_name(f"{path.name}.data").unlink(missing_ok=True)  # onnx would append to it
    onnx.save(model, path, "protobuf", save_as_external_data=apart, location=f"{path.name}.data")


class _Writer:
    def __init__(self, plan: Plan, graph: onnx.GraphProto) -> None:
        self.plan, target = plan, plan.target
        signed = bool(target and target.signed_activations)
        self.out = OnnxBuilder(graph, bool(target and target.wide_bits), signed)
        self.out.own_ops = plan.own_ops
        self.tensors: dict[ir.Value, OnnxTensor] = {}

    def declare_input(self, value: ir.Value) -> Port:
        name = name_of(value)
        stored, encoding = name, self.plan.boundary.get(name)
        if encoding and (name in self.plan.unsigned) == self.out.signed:
            inputs = [
                name,
                encoding.scale,
                held(encoding.zero_point, encoding, not self.out.signed),
            ]
            real = self.out.emit("DequantizeLinear", inputs, f"{name}#signed")
            stored = self.out.quantize(name, real, encoding).stored
        self.tensors[value] = OnnxTensor(name, stored, encoding)
        return self._declare(value, self.out.graph.input)

    def declare_output(self, value: ir.Value) -> Port:
        name, tensor = name_of(value), self.read(value, None)
        if value.is_graph_input():
            pass  # it is in the file already, as it came
        elif encoding := self.plan.boundary.get(name):
            real = (
                self.out.real(tensor) if tensor.encoding == encoding else self.out.shielded(tensor)
            )
            zero = held(encoding.zero_point, encoding, name not in self.plan.unsigned)
            self.out.emit("QuantizeLinear", [real, encoding.scale, zero], name)
        elif tensor.stored != name:
            self.out.emit("Identity", [self.out.real(tensor)], name)
        return self._declare(value, self.out.graph.output)

    def _declare(self, value: ir.Value, side: Any) -> Port:
        name, order = name_of(value), tuple(range(rank(value) or 0))
        declared = side.add(name=name, type=ir.serde.serialize_value(value).type)
        if (encoding := self.plan.boundary.get(name)) is None:
            return Port(name, order)
        zero = held(encoding.zero_point, encoding, name not in self.plan.unsigned)
        declared.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(zero.dtype)
        return Port(name, order, encoding.scale, int(zero))

    def read(self, value: ir.Value | None, encoding: Any) -> OnnxTensor:
        if value is None:
            return OnnxTensor("", "")
        if (array := constant(value)) is not None:
            return self.out.literal(array, encoding)
        return self.out.convert(self.tensors[value], encoding)

    def write(self, node: ir.Node) -> None:
        choice, lower = self.plan.choice(node), entry(node).onnx
        names = [self._name(value, choice) for value in node.outputs]

        def read(position: int) -> OnnxTensor:
            return self.read(node.inputs[position], choice.read(position))

        at = OnnxSite(self.out, node, choice, self.plan.rounded(node), read, names[0])
        if op_of(node) == "Identity" and not node.outputs[0].is_graph_output():
            results = [read(0)]
        else:
            results = [y] if lower and (y := lower(at)) else self._copy(at, names)
        self.tensors.update(zip(node.outputs, results, strict=True))

    def _name(self, value: ir.Value, choice: Choice) -> str:
        """An output's own name is kept for its last conversion."""
        converted = choice.writes or value.name in self.plan.boundary
        return f"{value.name}#exact" if value.is_graph_output() and converted else value.name or ""

    def _copy(self, at: OnnxSite, names: list[str]) -> list[OnnxTensor]:
        node, proto = at.node, ir.serde.serialize_node(at.node)
        proto.ClearField("metadata_props")
        proto.input[:] = [self._operand(at, position) for position in range(len(node.inputs))]
        names = [name and self.out.fresh(name) for name in names]
        proto.output[:], proto.name = names, names[0] or proto.name
        renamed = {
            name_of(value): self.out.real(self.read(value, None)) for value in captured(node)
        }
        _rename_captured(proto, renamed)
        self.out.graph.node.append(proto)
        results = zip(names, map(is_float, node.outputs), strict=True)
        return [
            self.out.quantize(name, name, at.writes if real else None) for name, real in results
        ]

    def _operand(self, at: OnnxSite, position: int) -> str:
        node = at.node
        if weights := at.weights.get(position):  # standard ONNX has no integer LSTM
            return self.out.expanded(weights.codes, spread_scales(node, weights), name_of(node))
        x = at.read(position)
        if has(node, Trait.SIZES):  # those are as well read from codes, which spares a conversion
            return x.stored
        # ONNX Runtime would carry the rounding through a float view, or on to float weights.
        carries = entry(node).scale == Scale.KEPT or has(node, Trait.LAYER) or op_of(node) == "Gemm"
        return self.out.shielded(x) if carries and not at.choice.reads else self.out.real(x)


def _rename_captured(node: onnx.NodeProto, names: Mapping[str, str]) -> None:
    for attribute in node.attribute:
        for child in attribute.g.node:
            child.input[:] = [names.get(name, name) for name in child.input]
            _rename_captured(child, names)
