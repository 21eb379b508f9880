"""Reads a file's inner tensors as it runs: dequantised, in the order of execution, and under the
names and in the layouts that they had before they were rounded.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx

from edge8.exporters.boundary import Array
from edge8.exporters.onnx.reader import OnnxFile
from edge8.exporters.runtimes.lite_session import LiteSession
from edge8.exporters.runtimes.ort_session import OrtSession, beside
from edge8.exporters.runtimes.session import Settings
from edge8.exporters.runtimes.slots import dequantize
from edge8.exporters.tflite.reader import name_in_source

Tracer = Callable[[Sequence[Array]], dict[str, Array]]


def onnx_tracer(path: Path) -> Tracer:
    """It reads a rounded value as its integer codes, which leaves the integer kernels fused."""
    file = OnnxFile(path)
    sources, rounding, outputs = file.values(), file.rounding, file.graph.output
    present = [value.name for value in outputs]
    fetched = list(dict.fromkeys([*present, *sources.values()]))
    outputs.extend(onnx.ValueInfoProto(name=name) for name in fetched[len(present) :])
    # An arena would keep the memory of every value that was read.
    session = OrtSession(
        file.model.SerializeToString(), Settings(), beside(path), enable_cpu_mem_arena=False
    )

    def trace(inputs: Sequence[Array]) -> dict[str, Array]:
        arrays = dict(zip(fetched, session.bind(inputs)(), strict=True))
        return {
            name: dequantize(array, *rounding[source]) if source in rounding else array
            for name, source in sources.items()
            if isinstance(array := arrays[source], np.ndarray)
            and (source in rounding or array.dtype.kind == "f")
        }

    return trace


def lite_tracer(path: Path) -> Tracer:
    """It runs on the builtin kernels, since a delegate keeps its inner tensors to itself."""
    session = LiteSession(path.read_bytes(), Settings(), xnnpack=False, keep_tensors=True)
    details = {detail["index"]: detail for detail in session.interpreter.get_tensor_details()}
    live = dict.fromkeys(session.input_indices)
    for op in session.nodes():
        if any(index in live for index in op["inputs"]):
            live.update(dict.fromkeys(op["outputs"]))

    def trace(inputs: Sequence[Array]) -> dict[str, Array]:
        session.bind(inputs)()
        tensors: dict[str, Array] = {}
        for detail in filter(None, map(details.get, live)):
            (scale, zero_point) = detail["quantization"]
            real = np.dtype(detail["dtype"]).kind == "f"
            if scale or real:
                array = session.interpreter.get_tensor(detail["index"])
                array = array if real else dequantize(array, scale, zero_point)
                name, order = name_in_source(detail["name"], array.ndim)
                tensors.setdefault(name, array.transpose(np.argsort(order).tolist()))
        return tensors

    return trace
