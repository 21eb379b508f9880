"""The runtimes on files from edge8's own writers, at a size whose layout no shape could tell."""

import numpy as np
import pytest
from runtime_files import float_onnx, images

import edge8
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.runtimes.vela import compile_for_ethos
from edge8.exporters.targets.catalogue import TARGETS, find_target
from edge8.exporters.targets.target import Board
from edge8.exporters.tflite.c_array import write_c_array

SIZE = (3, 3)
pytestmark = pytest.mark.skipif(
    not find_target("ethos-u55").extra.installed, reason="needs the ethos-u extra"
)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    source = float_onnx(folder / "net.onnx", size=SIZE)
    targets = ["onnxruntime", "litert", "ethos-u55"]
    edge8.quantize(source, images(40, SIZE), targets, io="int8", effort="fast", out=folder)
    return folder


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("onnxruntime.onnx", None),
        ("litert.tflite", None),
        ("ethos-u55.tflite", None),
        ("ethos-u55.tflite", "tflite-micro"),
    ],
)
def test_results_and_traces_follow_the_float_model(written, name, target):
    if target and not find_target("tflite-micro").extra.installed:
        pytest.skip("needs the micro extra")
    reference, feed = open_file(written / "net.onnx"), images(3, SIZE)
    runner = open_file(written / f"net.{name}", like=reference, target=target)
    assert runner.stored_inputs(feed)[0].dtype == np.int8
    np.testing.assert_allclose(runner.run(feed)[0], reference.run(feed)[0], atol=0.05)
    expected, traced = reference.tracer()(feed), runner.tracer()(feed)
    for tensor in ("image", "result"):
        np.testing.assert_allclose(traced[tensor], expected[tensor], atol=0.05)


def test_a_compiled_file_becomes_c_with_its_boundary(written, tmp_path):
    path = written / "net.ethos-u55.tflite"
    result = compile_for_ethos(path, TARGETS["ethos-u55"], Board(), tmp_path)
    header = write_c_array(result.compiled, tmp_path, (result.arena_bytes,) * 2)[0].read_text()
    assert header.count("(resolver).") == header.count("(resolver).AddEthosU()") == 1
    assert f"INPUT_0_SCALE {open_file(path).metadata.inputs[0].scale:.9e}f" in header
    assert 'INPUT_0_NAME "image"' in header
