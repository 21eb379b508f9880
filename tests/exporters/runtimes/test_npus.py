import numpy as np
import pytest
from runtime_files import Tflite, float_onnx, images, int8_tflite, qdq_onnx

from edge8.exporters.errors import Edge8Error
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.runtimes.ort_session import qnn_is_emulated
from edge8.exporters.runtimes.runner import affordable_samples
from edge8.exporters.runtimes.vela import compile_for_ethos
from edge8.exporters.targets.catalogue import TARGETS
from edge8.exporters.targets.target import Board, Extra
from edge8.exporters.tflite.reader import TfliteFile
from edge8.reports.profiling.timing import time_files

micro, qnn, vela = (
    pytest.mark.skipif(not TARGETS[name].extra.installed, reason=f"needs {name}'s extra")
    for name in ("tflite-micro", "qnn", "ethos-u55")
)


def assert_follows_float(path, target):
    reference, feed = open_file(float_onnx(path.with_name("float.onnx"))), images(3)
    runner = open_file(path, like=reference, target=target)
    np.testing.assert_allclose(runner.run(feed)[0], reference.run(feed)[0], atol=0.04)
    assert "features" in runner.tracer()(feed)
    assert [op.kernel for op in runner.placement()] == ["integer", "integer"]
    return runner


@micro
def test_micro_runs_in_the_arena_that_it_reports(tmp_path, capfd):
    small = assert_follows_float(int8_tflite(tmp_path / "a.tflite"), "tflite-micro")
    large = open_file(int8_tflite(tmp_path / "b.tflite", size=(64, 64)), target="tflite-micro")
    # The activation's input and output are alive together.
    assert 2 * 64 * 64 * 8 < large.session.arena_bytes < 2 * 64 * 64 * 8 + 4096
    assert not small.timeable
    assert capfd.readouterr() == ("", "")


@micro
@pytest.mark.parametrize("op", ["GELU", "SQRT"], ids=["at load", "only when run"])
def test_micro_names_the_op_that_it_lacks(tmp_path, op):
    with pytest.raises(Edge8Error, match=f"TFLite Micro cannot run it .*{op}"):
        open_file(int8_tflite(tmp_path / "a.tflite", op), target="tflite-micro")


@micro
def test_micro_refuses_weights_that_it_would_read_as_zeros(tmp_path):
    file = Tflite()
    x, bias = file.tensor("x", [1, 4]), file.tensor("bias", [1, 4], data=np.ones(4))
    file.model.buffers[1].data, file.model.buffers[1].offset = None, 1024
    file.model.buffers[1].size = 16
    path = file.save(
        tmp_path / "a.tflite", [x], [file.op("ADD", [x, bias], file.tensor("y", [1, 4]))]
    )
    path.write_bytes(path.read_bytes().ljust(1024, b"\0") + np.ones(4, "f4").tobytes())
    assert (open_file(path).run({"x": np.ones((1, 4), "f4")})[0] == 2).all()
    with pytest.raises(Edge8Error, match="outside the flatbuffer"):
        open_file(path, target="tflite-micro")


@qnn
def test_qnn_runs_the_whole_file(tmp_path, capfd):
    runner = assert_follows_float(qdq_onnx(tmp_path / "a.onnx"), "qnn")
    assert all(op.delegated for op in runner.placement())
    assert capfd.readouterr() == ("", "")
    if qnn_is_emulated():
        assert runner.sample_limit >= 16
        with pytest.raises(Edge8Error, match="not the device's latency"):
            time_files([runner], images(1))


@qnn
@pytest.mark.parametrize("op", ["Erf", "Mish"])
def test_qnn_names_the_ops_that_it_refuses(tmp_path, op):
    with pytest.raises(Edge8Error, match=rf"on the CPU: {op} \(activation\)\."):
        open_file(qdq_onnx(tmp_path / "a.onnx", op), target="qnn")


@qnn
def test_qnn_refuses_dynamic_shapes(tmp_path):
    with pytest.raises(Edge8Error, match="image has a dynamic axis"):
        open_file(float_onnx(tmp_path / "a.onnx"), target="qnn")


@pytest.mark.parametrize(("seconds", "samples"), [(0.4, 128), (0.3, 128), (0.1, 512), (30, 16)])
def test_affordable_samples(seconds, samples):
    assert affordable_samples(seconds) == samples


@vela
@pytest.mark.parametrize(
    ("target", "macs", "mode", "expected"),
    [
        ("ethos-u55", None, None, ("ethos-u55-128", "Shared_Sram")),
        ("ethos-u65", 512, "sram-only", ("ethos-u65-512", "Sram_Only")),
        ("ethos-u85", None, None, ("ethos-u85-256", "Dedicated_Sram_384KB")),
    ],
)
def test_vela_compiles_onto_the_npu(tmp_path, target, macs, mode, expected):
    path = int8_tflite(tmp_path / "-a b.tflite", size=(32, 32))
    result = compile_for_ethos(path, TARGETS[target], Board(macs, mode), tmp_path / "vela")
    assert (result.accelerator, result.memory_mode) == expected
    assert list((tmp_path / "vela").iterdir()) == [result.compiled]
    assert [op.op for op in TfliteFile(result.compiled.read_bytes()).ops()] == ["ethos-u"]
    assert result.cpu_ops == ()
    assert result.cycles == sum(layer.cycles for layer in result.layers) > 0
    assert 32 * 32 * 8 <= result.ram_bytes <= 2 * 32 * 32 * 11
    assert result.flash_bytes == result.compiled.stat().st_size
    with pytest.raises(Edge8Error, match="compiled it already"):
        compile_for_ethos(result.compiled, TARGETS[target], Board(macs, mode), tmp_path)


@vela
def test_vela_fallbacks_come_with_their_reasons(tmp_path):
    file, shape = Tflite(), [1, 8, 8, 16]
    x = file.tensor("x", shape, "int8", 0.1)
    bent = file.op("TANH", [x], file.tensor('a,"b', shape, "int8", 1 / 128))
    real = file.op("DEQUANTIZE", [bent], file.tensor("it's", shape))
    y = file.op("EXP", [real], file.tensor("y", shape))
    path = file.save(tmp_path / "a.tflite", [x], [y])
    result = compile_for_ethos(path, TARGETS["ethos-u55"], Board(), tmp_path)
    assert [layer.name for layer in result.layers] == ['a,"b']
    assert [(op.name, op.op) for op in result.cpu_ops] == [("it's", "DEQUANTIZE"), ("y", "EXP")]
    assert "Unsupported" in result.cpu_ops[0].reason
    assert "Float32" in result.cpu_ops[1].reason


@vela
@pytest.mark.parametrize(
    ("macs", "mode", "message"), [(512, None, "32, 64, 128, 256"), (None, "x", "Shared_Sram")]
)
def test_vela_lists_the_choices(tmp_path, macs, mode, message):
    with pytest.raises(Edge8Error, match=message):
        compile_for_ethos(tmp_path / "a.tflite", TARGETS["ethos-u55"], Board(macs, mode), tmp_path)


def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr(Extra, "installed", False)
    tflite = int8_tflite(tmp_path / "a.tflite")
    with pytest.raises(Edge8Error, match=r'pip install "edge8\[micro\]"'):
        open_file(tflite, target="tflite-micro")
    with pytest.raises(Edge8Error, match=r'pip install "edge8\[qnn\]"'):
        open_file(qdq_onnx(tmp_path / "a.onnx"), target="qnn")
    with pytest.raises(Edge8Error, match=r'pip install "edge8\[ethos-u\]"'):
        compile_for_ethos(tflite, TARGETS["ethos-u85"], Board(), tmp_path)


@qnn
def test_a_crash_of_qnns_compiler_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os.abort()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(Edge8Error, match="compiler crashed"):
        open_file(qdq_onnx(tmp_path / "a.onnx"), target="qnn")


@vela
def test_vela_has_a_time_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("edge8.exporters.runtimes.vela.MOST_SECONDS", 0.001)
    with pytest.raises(Edge8Error, match="Vela did not finish"):
        compile_for_ethos(
            int8_tflite(tmp_path / "a.tflite"), TARGETS["ethos-u55"], Board(), tmp_path
        )
