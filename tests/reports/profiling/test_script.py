import ast
import io
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from onnx import helper
from runtime_files import int8_tflite, qdq_onnx, save_onnx

from edge8.exporters.errors import Edge8Error
from edge8.exporters.runtimes.lite_session import LiteSession
from edge8.exporters.runtimes.one_op import only_op
from edge8.exporters.runtimes.ort_session import qnn_is_emulated
from edge8.exporters.runtimes.placement import PlacedOp
from edge8.exporters.runtimes.session import Settings
from edge8.exporters.targets.catalogue import find_target
from edge8.reports.profiling import script
from edge8.reports.profiling.bundle import run_here, script_archive
from edge8.reports.profiling.devices import find_device, profile_files
from edge8.reports.profiling.item import Item
from edge8.reports.profiling.script import answer_of

ALLOWED = {"numpy", "onnxruntime", "onnxruntime_qnn", *sys.stdlib_module_names}
emulator = pytest.mark.skipif(
    not (find_target("qnn").extra.installed and qnn_is_emulated()), reason="needs QNN's emulator"
)


def test_the_script_is_self_contained_and_parses_as_python_39():
    archive = zipfile.ZipFile(io.BytesIO(script_archive()))
    outside = set()
    for name in archive.namelist():
        for node in ast.walk(ast.parse(archive.read(name), feature_version=(3, 9))):
            if isinstance(node, ast.Import):
                outside |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                outside.add(node.module)
    outside -= {name.removesuffix(".py").replace("/", ".") for name in archive.namelist()}
    # Only the host prints a profile.
    assert {name for name in outside if name.split(".")[0] not in ALLOWED} == set()


def test_an_op_alone_gives_what_it_gave_in_the_file(tmp_path):
    content = int8_tflite(tmp_path / "a.tflite").read_bytes()
    whole = LiteSession(content, Settings(), xnnpack=False, keep_tensors=True)
    codes = np.random.default_rng(0).integers(-100, 100, (1, 6, 5, 3), "i1")
    (expected,) = whole.bind([codes])()
    alone = LiteSession(only_op(content, 1, [3], [4]), Settings(), xnnpack=False)
    assert [op.op for op in alone.placement()] == ["TANH"]
    np.testing.assert_array_equal(alone.bind([whole.interpreter.get_tensor(3)])()[0], expected)


def test_ops_are_timed_alone_where_the_profiler_cannot_run(tmp_path):
    path = str(int8_tflite(tmp_path / "a.tflite", size=(-1, -1)))
    ops, notes = run_here("time_per_op", [Item("a", path)], Settings(seconds=0.1, dynamic_size=9))
    assert [op["op"] for op in ops] == ["CONV_2D", "TANH"]
    assert "one at a time" in notes[0]


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_the_profiler_uses_the_threads_that_it_is_given(tmp_path):
    code = """if True:
        import os, sys, numpy, ai_edge_litert
        from edge8.exporters.runtimes.litert_profiler import profile_kernels, library_path
        library, before = library_path(ai_edge_litert), len(os.listdir("/proc/self/task"))
        profile_kernels(library, sys.argv[1], [numpy.zeros(90, "i1")], threads=4, seconds=0)
        print(len(os.listdir("/proc/self/task")) - before)
    """
    command = [sys.executable, "-c", code, int8_tflite(tmp_path / "a.tflite")]
    assert subprocess.check_output(command, text=True).split() == ["3"]


def test_peak_memory_is_each_files_own(tmp_path):
    nodes = [helper.make_node("Exp", ["x"], ["y"])]
    shapes = {"large": [1, 10**7], "small": [1, 8]}
    paths = [
        save_onnx(tmp_path / f"{n}.onnx", nodes, {"x": s}, {"y": s}) for n, s in shapes.items()
    ]
    large, small = (
        run_here("cold_start", [Item("a", str(path))], Settings())["peak_memory_mb"]
        for path in paths
    )
    if large is None:
        pytest.skip("this system does not tell")
    assert 75 < large - small < 130  # an input and one or two outputs, of 40 MB each


def test_a_crash_becomes_a_message():
    crashed = subprocess.CompletedProcess([], -11, b"", b"driver: bad page\n")
    with pytest.raises(Edge8Error, match=r"a\.onnx stopped with status -11 \(driver: bad page\)"):
        answer_of(crashed, "a.onnx")


@emulator
def test_the_emulator_is_never_timed(tmp_path):
    with pytest.raises(Edge8Error, match="no Hexagon NPU"):
        profile_files([qdq_onnx(tmp_path / "a.onnx")], find_device(None), Settings(provider="qnn"))


@emulator
@pytest.mark.parametrize(("activation", "left"), [("Tanh", set()), ("Erf", {"Erf"})])
def test_what_a_provider_leaves_is_named(tmp_path, monkeypatch, activation, left):
    monkeypatch.setattr(script, "qnn_is_emulated", lambda: False)
    settings = Settings(provider="QNN", options={"offload_graph_io_quantization": "0"})
    found = script.cold_start(Item("a", str(qdq_onnx(tmp_path / "a.onnx", activation))), settings)
    ops, ran_on = [PlacedOp(**op) for op in found["placement"]], found["ran_on"]
    assert {op.op for op in ops if not op.delegated and op.kernel != "other"} == left
    assert ran_on.startswith("QNNExecutionProvider")
    assert ("and CPU" in ran_on) == bool(left)
