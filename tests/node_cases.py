"""ONNX's own node tests, run through the float TFLite writer."""

import importlib
import pkgutil
import warnings
from collections import defaultdict
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx.backend.test.case import node as node_tests

from edge8.exporters.errors import Edge8Error
from edge8.exporters.graph.canonical import canonicalize
from edge8.exporters.ops.table import OPS
from edge8.exporters.ops.versions import OWN_OPS
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.sources.load import open_source
from edge8.exporters.write import write_float

# These reach the writer as other ops.
REWRITTEN = ("BatchNormalization", "Dropout", "Einsum", "RMSNormalization", "RotaryEmbedding")
CLAIMED = sorted({*(name for name, op in OPS.items() if op.tflite), *REWRITTEN} - {*OWN_OPS})

# The positions of the operands that are data. The others are parameters, and become constants.
EVERY = range(99)
DATA = defaultdict(
    lambda: [0],
    {
        **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "Sum"), EVERY),
        **dict.fromkeys(("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"), EVERY),
        **dict.fromkeys(("And", "Or", "Xor", "Where", "Mean", "Concat", "Clip"), EVERY),
        **dict.fromkeys(("Gather", "GatherElements", "GatherND", "GridSample"), EVERY),
        **dict.fromkeys(("MatMul", "Gemm", "Einsum", "RotaryEmbedding"), EVERY),
        **dict.fromkeys(("ScatterElements", "ScatterND"), (0, 2)),
    },
)

# Here ONNX Runtime departs from the expected values, and the file is held to ONNX Runtime's.
AS_ONNX_RUNTIME = ("test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",)


@cache
def cases_by_op():
    names = {op.lower() for op in CLAIMED} | {"and", "or", "not"}
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.iter_modules(node_tests.__path__):
            if module.name.replace("_", "") in names:
                importlib.import_module(f"{node_tests.__name__}.{module.name}")
    found = defaultdict(list)
    for case in node_tests._NodeTestCases:
        if len(case.model.graph.node) == 1 and "expanded" not in case.name:
            found[case.model.graph.node[0].op_type].append(case)
    return found


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def run_case(case, folder):
    """None if the file matches, or the reason for which the case was refused."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    given, expected = ([as_array(x) for x in side] for side in case.data_sets[0])
    node, feed = model.graph.node[0], {}
    model.opset_import[0].version = max(model.opset_import[0].version, 11)  # And, Not, Or, Xor
    if node.op_type == "LayerNormalization":  # its mean and deviation serve only training
        del node.output[1:], model.graph.output[1:], expected[1:]
    for declared, array in zip(list(model.graph.input), given, strict=True):
        if list(node.input).index(declared.name) in DATA[node.op_type]:
            feed[declared.name] = array
        else:
            model.graph.input.remove(declared)
            constant = onnx.numpy_helper.from_array(np.asarray(array), declared.name)
            model.graph.initializer.append(constant)
    onnx.save(model, folder / "case.onnx")
    try:
        captured = open_source(folder / "case.onnx").capture([])
        feed = {spec.name: np.array(feed[spec.name], spec.dtype) for spec in captured.inputs}
        write_float(canonicalize(captured.model), folder / "case.tflite", feed)
    except Edge8Error as refusal:
        return str(refusal)
    if case.name in AS_ONNX_RUNTIME:
        standard, expected = expected, captured.run(feed)
        assert not np.allclose(standard[0], expected[0], atol=1e-3)
    for found, wanted in zip(open_file(folder / "case.tflite").run(feed), expected, strict=True):
        wanted = np.asarray(wanted)
        assert found.shape == wanted.shape, case.name
        if found.dtype.kind != "f":
            np.testing.assert_array_equal(found, wanted, case.name, strict=True)
            continue
        # Other float types become float32, which rounds less than a 16-bit case did.
        narrow = min(np.asarray(x).dtype.itemsize for x in (wanted, np.float32(0))) < 4
        size = np.abs(np.nan_to_num(wanted.astype(float), posinf=0, neginf=0)).max(initial=0)
        rtol, atol = (2e-2, 2e-3 * size) if narrow else (1e-3, 1e-5 * size + 1e-7)
        np.testing.assert_allclose(found, wanted.astype(float), rtol, atol, err_msg=case.name)
    return None


@cache
def outcomes(op):
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return [run_case(case, Path(folder)) for case in cases_by_op()[op]]
