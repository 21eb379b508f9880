"""Takes a small model through the canonical graph and the writers, and compares the results."""

import io
import warnings
from collections import Counter
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import torch

import edge8
from edge8.exporters.graph.canonical import canonicalize
from edge8.exporters.graph.evaluate import Evaluator
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.sources.load import open_source
from edge8.exporters.tflite.reader import TfliteFile
from edge8.exporters.write import write_float

TARGETS = ("onnxruntime", "litert")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def sqnr(expected, found):
    expected, found = np.asarray(expected, float), np.asarray(found, float)
    assert expected.shape == found.shape
    noise = np.square(expected - found).sum()
    return 10 * np.log10(np.square(expected).sum() / noise) if noise else np.inf


def traced(model, path, x, opset=17, **settings):
    """Export with torch's older, tracing exporter, whose spellings fill people's .onnx files."""
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model.eval(), (torch.from_numpy(x),), file, input_names=["input"],
            opset_version=opset, dynamo=False, **settings,
        )  # fmt: skip
    path.write_bytes(file.getvalue())
    return path


def parsed(text, path, opset=21, **weights):
    """An .onnx file from ONNX's text form, with arrays as further initialisers."""
    head = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{head} main {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    onnx.save(model, path)
    return path


def ops_of(model):
    return Counter(node.op_type for node in model.graph)


def lite_ops(path):
    return Counter(op.op for op in TfliteFile(path.read_bytes()).ops())


def check_float(source, feed, folder, suffixes=(".onnx", ".tflite"), least=80):
    """The canonical graph and each float file agree with the source. Returns that graph."""
    captured = open_source(source).capture([feed])
    graph, expected = canonicalize(captured.model), captured.run(feed)
    results = {"canonical": [y.detach().numpy() for y in Evaluator(graph)(feed)]}
    for suffix in suffixes:
        write_float(graph, path := folder / f"float{suffix}", feed)
        results[suffix] = open_file(path).run(feed)
    for label, found in results.items():
        for spec, wanted, y in zip(captured.outputs, expected, found, strict=True):
            assert sqnr(wanted, y) > least, f"{spec.name} in {label}"
    if ".onnx" in suffixes:
        onnx.checker.check_model(folder / "float.onnx", full_check=True)
    return graph


def quantized(source, data, targets=TARGETS, **settings):
    """`edge8.quantize` without its report, whose timing takes longer than all the rest."""
    with mock.patch("edge8.quantization.build_report") as report:
        result = edge8.quantize(source, data, targets, validate=data, **settings)
    failures = [entry.failure for entry in report.call_args.args[1] if entry.failure]
    assert not failures, failures[0]
    return result


def unoptimised(path, feeds):
    """What an ONNX file means, before ONNX Runtime rewrites it."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return np.concatenate([session.run(None, feed)[0] for feed in feeds])


def check_int8(source, reference, x, least, **settings):
    """Both int8 files are close to `reference(x)`, and ONNX Runtime's rewrites lose nothing."""
    result = quantized(source, x, **settings)
    with torch.no_grad():
        expected = np.concatenate([reference(torch.from_numpy(row[None])) for row in x])
    for target, path in result.files.items():
        runner = open_file(path)
        feeds = [{runner.inputs[0].name: row[None]} for row in x]
        found = sqnr(expected, np.concatenate([runner.run(feed)[0] for feed in feeds]))
        assert found > least, f"{target}: {found:.1f} dB"
        if path.suffix == ".onnx" and settings.get("io", "float") == "float":
            meant = sqnr(expected, unoptimised(path, feeds))
            assert found > min(meant, 80) - 2, f"rewritten: {found:.1f} dB, not {meant:.1f}"
    return result
