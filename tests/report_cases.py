"""Small float models, and int8 files of them from ONNX Runtime's own quantiser."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from edge8.calibration.data.samples import Samples

WIDTH = 32


def rows(count=64, seed=0, width=WIDTH):
    return np.random.default_rng(seed).normal(size=(count, width)).astype("f4")


def samples_of(array, labels=None):
    return Samples(range(len(array)), lambda row: {"x": array[row]}, "row {}".format, labels)


def save_model(path, nodes, weights, shape, outputs=("y",)):
    graph = helper.make_graph(
        nodes,
        "model",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return Path(path)


def chain(path, depth=5, outlier=None, name="fc{}", gains=None, residual=False):
    """Linear layers with ReLUs. Layer `outlier` has one channel 1,000 times the others.

    `gains` rescales channels, and the next layer undoes it, so that the function is the same.
    """
    random = np.random.default_rng(1)
    nodes, weights, value, previous = [], {}, "x", np.ones(WIDTH)
    for index in range(depth):
        last = index == depth - 1
        gain = np.ones(WIDTH) if gains is None or last else gains
        if index == outlier:
            gain = np.r_[1000.0, np.ones(WIDTH - 1)]
        size = 0.05 if residual and not last else 4 if last else 1.4
        matrix = random.normal(size=(WIDTH, WIDTH)) * size / np.sqrt(WIDTH)
        weights[f"w{index}"] = (gain[:, None] * matrix / previous).astype("f4")
        module, result = name.format(index), "y" if last else f"linear{index}"
        steps = [("Gemm", [value, f"w{index}"], result, module)]
        steps += [("Relu", [result], f"relu{index}", f"{module}.act")] * (not last)
        steps += [("Add", [value, f"relu{index}"], f"sum{index}", "")] * (residual and not last)
        for op, inputs, value, module in steps:
            attributes = {"transB": 1} if op == "Gemm" else {}
            nodes.append(helper.make_node(op, inputs, [value], f"node_{value}", **attributes))
            helper.set_metadata_props(nodes[-1], {"module": module})
        previous = gain
    return save_model(path, nodes, weights, ["batch", WIDTH])


def min_max(float_file, path, data=None, **options):
    feeds = ({"x": row[None]} for row in (rows(seed=5) if data is None else data))

    class Reader(CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    # Signed weights would saturate on a processor without VNNI.
    unsigned = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
    options = {"per_channel": True, **({} if "activation_type" in options else unsigned), **options}
    quantize_static(float_file, path, Reader(), **options)
    return Path(path)


def anonymised(source, path):
    """The same file with no inner tensor's name kept."""
    model = onnx.load(source)
    kept = {value.name for value in model.graph.output}
    names = {}
    for node in model.graph.node:
        names |= {name: f"t{len(names)}" for name in node.output if name not in kept}
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    del model.graph.value_info[:]
    onnx.save(model, path)
    return Path(path)
