"""Compile an .onnx file for Qualcomm's Hexagon NPU, and run it there or in QNN's emulator."""

import subprocess
import sys
from collections import Counter
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import onnx

from edge8.exporters.errors import Edge8Error
from edge8.exporters.onnx.reader import OnnxFile
from edge8.exporters.ops.versions import DEQUANTIZE, QUANTIZE
from edge8.exporters.runtimes.ort_session import HEXAGON, OrtSession, qnn_is_emulated
from edge8.exporters.runtimes.placement import PlacedOp, kernel_of
from edge8.exporters.runtimes.session import Settings
from edge8.exporters.targets.qnn import FOLDED

# By default the conversions at the boundary are handed to the CPU, which counts as a fallback.
SETTINGS = Settings(provider=HEXAGON, options={"offload_graph_io_quantization": "0"})
WHOLE = {"session.disable_cpu_ep_fallback": "1"}
NAMED_AT_MOST = 3


class QnnSession(OrtSession):
    """Opens only a file that QNN takes whole."""

    def __init__(self, path: Path) -> None:
        self._file = OnnxFile(path)
        declared = ((v.name, v.type.tensor_type.shape.dim) for v in self._file.graph.input)
        if dynamic := [name for name, axes in declared if not all(a.dim_value for a in axes)]:
            raise Edge8Error(
                f"QNN needs fixed shapes, and {', '.join(dynamic)} has a dynamic axis. "
                "Write the file with fixed shapes."
            )
        _compile_apart(path)
        try:
            super().__init__(path, SETTINGS, WHOLE)
        except Edge8Error:
            raise
        except Exception as fault:
            if "fallback" not in str(fault):
                ops = ", ".join(sorted({op.op for op in self.placement()}))
                raise Edge8Error(
                    f"QNN accepts its ops ({ops}) but fails to compile them, as it does at one "
                    f"that it has only in float, such as Selu. Rewrite that op. QNN says: {fault}"
                ) from fault
            raise Edge8Error(
                f"QNN would leave these ops on the CPU: {_refused(path)}. Rewrite them with ops "
                "that the Hexagon NPU has, or choose another target."
            ) from fault
        self.emulated = qnn_is_emulated()
        self.runtime = f"QNN {version('onnxruntime-qnn')}" + " emulator" * self.emulated

    def placement(self) -> list[PlacedOp]:
        """QNN runs an op in integers when every real input comes from a DequantizeLinear."""
        graph = onnx.shape_inference.infer_shapes(self._file.model).graph
        codes = {
            v.name: v.type.tensor_type.elem_type
            for v in (*graph.input, *graph.value_info, *graph.output)
        }
        codes |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        types = {name: onnx.TensorProto.DataType.Name(code).lower() for name, code in codes.items()}
        types |= {node.output[0]: "uint8" for node in graph.node if node.op_type == DEQUANTIZE}
        rounded = {node.input[0] for node in graph.node if node.op_type == QUANTIZE}
        placed = []
        for node in graph.node:
            if node.op_type not in (QUANTIZE, DEQUANTIZE):
                inputs = [types.get(name, "") for name in node.input if name]
                folded = node.op_type in FOLDED and node.output[0] in rounded
                real = [] if folded else [name for name in inputs if "float" in name]
                kernel = kernel_of(node.op_type, real or inputs, ["uint8"] * folded)
                placed.append(PlacedOp(node.name or node.output[0], node.op_type, kernel, True))
        return placed


def _compile_apart(path: Path) -> None:
    """QNN's compiler aborts its process at some graphs, so it meets each in another first."""
    command = [sys.executable, "-P", "-m", __name__, str(path.absolute())]
    if status := subprocess.run(command, capture_output=True).returncode:
        raise Edge8Error(
            f"QNN's compiler crashed on it (status {status}). Export parts of the model to find "
            "the op, or choose another target."
        )


def _refused(path: Path) -> str:
    """Compile again with the fallback on, and see what falls."""
    session = OrtSession(path, SETTINGS, {"session.record_ep_graph_assignment_info": "1"}).ort
    parts = [
        (part.ep_name, part.get_nodes()) for part in session.get_provider_graph_assignment_info()
    ]
    nodes = [node for provider, members in parts if provider != HEXAGON for node in members]
    nodes = [node for node in nodes if node.op_type not in (QUANTIZE, DEQUANTIZE)] or nodes
    if not nodes:
        # With the fallback on, ONNX Runtime spells out an op that no provider has, such as Mish.
        taken = {node.op_type for _, members in parts for node in members} | {"Constant"}
        graph = onnx.load(path, load_external_data=False).graph
        nodes = [node for node in graph.node if node.op_type not in taken]
    listing = []
    for op, count in Counter(node.op_type for node in nodes).items():
        names = [node.name for node in nodes if node.op_type == op and node.name][:NAMED_AT_MOST]
        more = [f"{count - len(names)} more"] if count > len(names) else []
        listing.append(f"{op} ({', '.join(names + more)})" if names else f"{op} ({count})")
    return ", ".join(listing)


if __name__ == "__main__":
    with suppress(Exception):  # the caller meets any ordinary fault itself, and explains it
        OrtSession(sys.argv[1], SETTINGS, WHOLE)
