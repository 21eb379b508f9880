"""ai-edge-quantizer's two int8 recipes, on a float TFLite file."""

from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from ai_edge_quantizer import quantizer, recipe

from benchmarks.cases import Array, Case

RECIPES = {"static": recipe.static_wi8_ai8, "dynamic": recipe.dynamic_wi8_afp32}


def as_exported(array: Array) -> Array:
    """The export takes images channel-last, and tokens in 32 bits."""
    if array.ndim == 4:
        return np.ascontiguousarray(array.transpose(0, 2, 3, 1))
    return array.astype(np.int32)


def with_signature(path: Path) -> bytearray:
    """Calibration needs one, and MediaPipe's files have none."""
    model = flatbuffer_utils.read_model(str(path))
    if not model.signatureDefs:
        graph, signature = model.subgraphs[0], schema.SignatureDefT()
        signature.inputs, signature.outputs = (
            [schema.TensorMapT(graph.tensors[i].name, i) for i in side]
            for side in (graph.inputs, graph.outputs)
        )
        signature.signatureKey, model.signatureDefs = "serving_default", [signature]
    return bytearray(flatbuffer_utils.convert_object_to_bytearray(model))


def main() -> None:
    case, given = Case.parse("source", "out", modes=tuple(RECIPES))
    tool = quantizer.Quantizer(with_signature(given.source))
    tool.load_quantization_recipe(RECIPES[given.mode]())
    ranges = None
    if tool.need_calibration:
        batches = [
            {**feed}
            if given.source == case.float_file
            else {f"args_{index}": as_exported(array) for index, array in enumerate(feed.values())}
            for feed in case.batches("calibration")
        ]

        # The default mode: the faster, profiler-based one gives resnet18 infinite scales.
        # The default of 16 threads only adds CPU time on a small machine.
        ranges = tool.calibrate({"serving_default": batches}, num_threads=1)
    tool.quantize(ranges, enable_progress_report=False).export_model(str(given.out))


if __name__ == "__main__":
    main()
