"""A float .tflite file as a source. It keeps its layout, and is its own reference."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from edge8.exporters.boundary import Array, Feed
from edge8.exporters.errors import Edge8Error, blamed_on
from edge8.exporters.runtimes.lite_session import LiteSession
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.runtimes.runner import Runner
from edge8.exporters.runtimes.session import Settings
from edge8.exporters.sources.hints import hints_of_file
from edge8.exporters.sources.limits import ALREADY_QUANTIZED, check_node_count
from edge8.exporters.sources.source import Captured, Source, digest_files
from edge8.exporters.sources.standard import IR_VERSION, captured, standardize
from edge8.exporters.tflite.file import TYPE_NAMES
from edge8.exporters.tflite.lifting import LiftedGraph, Operator
from edge8.exporters.tflite.lifts import CLAMPS, LIFTS
from edge8.exporters.tflite.reader import TfliteFile

DAMAGED, AGAIN = "it is truncated, damaged, or not a TFLite model", "Copy or convert it again."
FUSED = {code: name for name, code in vars(schema.ActivationFunctionType).items() if name.isupper()}


def open_tflite(path: Path) -> Source:
    with blamed_on(path, DAMAGED, AGAIN):
        file = TfliteFile(path.read_bytes())
        calls = file.ops()
        check_node_count(len(calls))
        if rounded := next(
            (c for c in calls for x in c.inputs if x.scales and "int" in x.type), None
        ):
            raise Edge8Error(ALREADY_QUANTIZED.format(f"its {rounded.op} reads integer codes"))
        unknown = {call.op for call in calls} - {*LIFTS, "DENSIFY", "SHAPE", "FILL", "RANGE"}
        if unknown:
            raise Edge8Error(
                f"edge8 does not read its {', '.join(sorted(unknown))}. Convert the model without "
                "them, or give it as an .onnx file."
            )
        runner, hints = open_file(path), hints_of_file(path)

    def capture(examples: Sequence[Feed]) -> Captured:
        with blamed_on(path, "edge8 cannot read its graph", "Give the model as an .onnx file."):
            model = _lift(file, runner, examples[0] if examples else None)
            standardize(model)
        return captured(model, path.stem, original=path)

    return Source(
        path.stem,
        (path,),
        runner.inputs,
        capture,
        lambda: digest_files([path]),
        hints,
        runner.outputs,
    )


def _lift(file: TfliteFile, runner: Runner, example: Feed | None) -> ir.Model:
    flat = flatbuffer_utils.convert_bytearray_to_object(file.content)
    graph, calls = flat.subgraphs[0], file.ops()
    shapes = {
        i: tuple(map(int, () if x.shape is None else x.shape)) for i, x in enumerate(graph.tensors)
    }
    if example and any(isinstance(size, str) for spec in runner.inputs for size in spec.shape):
        session = LiteSession(file.content, Settings(), xnnpack=False)
        session.bind(runner.stored_inputs(example))()
        details = session.interpreter.get_tensor_details()
        shapes |= {detail["index"]: tuple(map(int, detail["shape"])) for detail in details}
    out = LiftedGraph(_constants(flat, [call.op for call in calls], shapes), shapes)

    for slot in runner.input_slots:
        index, order = graph.inputs[slot.position], slot.port.permutation
        shape = [shapes[index][axis] for axis in np.argsort(order)]
        out.graph.inputs.append(
            x := ir.val(slot.port.name, ir.DataType.from_numpy(slot.stored.dtype), shape)
        )
        out.forms[index] = {
            False: out.add("Transpose", x, perm=order) if slot.port.layout != "source" else x
        }
    for call, operator in zip(calls, graph.operators, strict=True):
        if operator.outputs[0] in out.constants:
            continue
        out.scope = call.name.partition(";")[0]
        custom = operator.customOptions
        at = Operator(
            out,
            [*map(int, operator.inputs)],
            [*map(int, operator.outputs)],
            call.options if custom is None else bytes(custom),
            graph.tensors[operator.outputs[0]].type,
        )
        try:
            results = _fused(at, LIFTS.get(call.op, _computed)(at))
        except NotImplementedError as reason:
            raise Edge8Error(
                f"edge8 does not read its {call.op} {call.name!r}: {reason}."
            ) from None
        out.forms |= {index: {at.planar: y} for index, y in zip(at.outputs, results, strict=True)}
    for slot in runner.output_slots:
        index, order = graph.outputs[slot.position], (*np.argsort(slot.port.permutation).tolist(),)
        y = out.read(index)
        y = (
            out.add("Identity", y)
            if slot.port.layout == "source"
            else out.add("Transpose", y, perm=order)
        )
        y.name, y.dtype = slot.port.name, ir.DataType.from_numpy(slot.stored.dtype)
        y.shape = ir.Shape([shapes[index][axis] for axis in order])
        out.graph.outputs.append(y)
    return ir.Model(out.graph, ir_version=IR_VERSION)


def _computed(_: Operator) -> ir.Value:
    raise NotImplementedError("its shape depends on the input's values")


def _fused(at: Operator, results: ir.Value | Sequence[ir.Value]) -> Sequence[ir.Value]:
    if not isinstance(results, ir.Value):
        return results
    name = FUSED[getattr(at.options, "fusedActivationFunction", 0)]
    if name == "NONE":
        return [results]
    if name not in CLAMPS:
        raise NotImplementedError(f"it has {name} fused into it")
    return [
        at.out.add("Relu", results)
        if name == "RELU"
        else at.out.add("Clip", results, *CLAMPS[name])
    ]


def _constants(
    flat: Any, ops: Sequence[str], shapes: dict[int, tuple[int, ...]]
) -> dict[int, Array]:
    """Those that are stored, and those that the runtime makes of them and of sizes.

    That is how float16 and sparse weights become plain ones.
    """
    flat = copy.copy(flat)
    flat.subgraphs, flat.signatureDefs = [graph := copy.copy(flat.subgraphs[0])], []
    stored = {
        i
        for i, x in enumerate(graph.tensors)
        if flat.buffers[x.buffer].data is not None and len(flat.buffers[x.buffer].data)
    }
    found = {
        i: np.frombuffer(flat.buffers[x.buffer].data, TYPE_NAMES[x.type]).reshape(shapes[i])
        for i, x in enumerate(graph.tensors)
        if i in stored and x.sparsity is None
    }
    known, folded, sizes = {-1, *stored}, [], {}
    for op, operator in zip(ops, graph.operators, strict=True):
        if op == "SHAPE":
            index = int(operator.outputs[0])
            sizes[index] = np.array(
                shapes[operator.inputs[0]], TYPE_NAMES[graph.tensors[index].type]
            )
        elif not known.issuperset(operator.inputs):
            continue
        else:
            folded.append(operator)
        known.update(operator.outputs)
    if not folded:
        return found | sizes
    graph.operators, graph.inputs = folded, [*sizes]
    graph.outputs = [int(index) for operator in folded for index in operator.outputs]
    flat.operatorCodes = [
        code if any(operator.opcodeIndex == i for operator in folded) else schema.OperatorCodeT()
        for i, code in enumerate(flat.operatorCodes)
    ]
    content = bytes(flatbuffer_utils.convert_object_to_bytearray(flat))
    results = LiteSession(content, Settings(), xnnpack=False).bind([*sizes.values()])()
    return found | sizes | dict(zip(graph.outputs, results, strict=True))
