"""An .onnx file as a source."""

from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from edge8.exporters.boundary import Feed
from edge8.exporters.errors import Edge8Error, blamed_on
from edge8.exporters.ops.versions import is_training
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.sources.hints import Hints, hints_of_onnx
from edge8.exporters.sources.limits import all_nodes, check_node_count, check_nodes
from edge8.exporters.sources.opset import OPSET
from edge8.exporters.sources.source import Captured, Source, digest_files
from edge8.exporters.sources.standard import IR_VERSION, captured, specs, standardize
from edge8.exporters.sources.tensors import attach_data

DAMAGED = "it is truncated, damaged, or not an ONNX model"
AGAIN = "Copy or export it again."


def open_onnx(path: Path) -> Source:
    with blamed_on(path, DAMAGED, AGAIN):
        model, hints = _parse(path)
        check_nodes(model)
        _check_graph(model)
        files = (path, *attach_data(model, path))
        recent = model.opset_imports.get("", OPSET) > OPSET or model.ir_version > IR_VERSION
        retyped = standardize(model)
        inputs = specs(model.graph.inputs)
        outputs = specs(model.graph.outputs)

    def capture(_: Sequence[Feed]) -> Captured:
        usable = not retyped and (not recent or _loads(path))
        return captured(model, path.stem, original=path if usable else None)

    return Source(path.stem, files, inputs, capture, lambda: digest_files(files), hints, outputs)


def _parse(path: Path) -> tuple[ir.Model, Hints]:
    if path.stat().st_size >= 2**31:
        raise Edge8Error("one ONNX file holds at most 2 GB. Save it with external data.")
    proto = onnx.load(path, format="protobuf", load_external_data=False)
    if not proto.graph.output or not proto.opset_import:
        raise Edge8Error(f"{DAMAGED}. {AGAIN}")
    check_node_count(len(proto.graph.node))
    for entry in proto.opset_import:
        entry.domain = "" if entry.domain == "ai.onnx" else entry.domain
    return ir.serde.deserialize_model(proto), hints_of_onnx(proto)


def _check_graph(model: ir.Model) -> None:
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    if not inputs:
        raise Edge8Error("it has no inputs. Export it with at least one.")
    for value in inputs:
        if value.shape is None and isinstance(value.type, ir.TensorType):
            raise Edge8Error(
                f"its input {value.name!r} has no shape. Export it with one; axes may be dynamic."
            )
    if training := next(filter(is_training, all_nodes(model)), None):
        raise Edge8Error(
            f"it was exported in training mode ({training.op_type} {training.name!r}). Call "
            "model.eval(), and export it again."
        )
    used = [value for node in model.graph.all_nodes() for value in node.inputs if value]
    for value in (*used, *model.graph.outputs):
        if not (value.producer() or value.is_graph_input() or value.is_initializer()):
            raise Edge8Error(f"nothing in it computes the tensor {value.name!r}. {AGAIN}")


def _loads(path: Path) -> bool:
    """ONNX Runtime lags behind the standard's newest versions."""
    try:
        open_file(path)
    except Edge8Error:
        return False
    return True
