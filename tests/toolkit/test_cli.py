import json
import sys
from importlib.metadata import version

import numpy as np
import onnx
import pytest
from small_networks import mlp, normal

import edge8
from edge8 import cli
from edge8.exporters import progress


@pytest.fixture
def edge8_command(monkeypatch, capsys, tmp_path):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["edge8", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    np.save("x.npy", normal(100, 64))
    yield run
    progress.listener.set(None)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "net.onnx"
    edge8.export(mlp(), path, normal(2, 64))
    return path


def test_the_demo(edge8_command, tmp_path):
    status, out, err = edge8_command("demo")
    report = edge8.Report.load(tmp_path / "out")
    assert (status, "Calibrating" in err, "top-1" in out) == (0, True, True)
    assert [file.fidelity.top1.value > 97 for file in report.files] == [True, True]


def test_a_missed_budget_still_writes_the_best_file(edge8_command, model, tmp_path):
    status, out, _ = edge8_command("quantize", model, "--data", "x.npy", "--min-sqnr", 400)
    assert (status, "short of --min-sqnr 400" in out) == (3, True)
    assert (tmp_path / "out/net.litert.tflite").exists()
    assert not json.loads((tmp_path / "out/report.json").read_text())["ok"]


def test_the_version(edge8_command):
    assert edge8_command("--version")[:2] == (0, f"edge8 {version('edge8')}\n")


def test_a_lack_of_memory_is_named(edge8_command, model, monkeypatch):
    monkeypatch.setattr("edge8.quantization.pipelines_for", lambda *_: np.ones(2**50))
    status, _, err = edge8_command("quantize", model, "--data", "x.npy")
    assert (status, "error: there is not enough memory" in err) == (1, True)


def unsupported(path):
    onnx.save(
        onnx.parser.parse_model("""
            <ir_version: 10, opset_import: ["": 21]>
            net (float[1, 64] x) => (float[1, 64] y) { t = Hardmax(x)  u = Asinh(t)  y = Add(u, x) }
        """),
        path,
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("missing.onnx --data x.npy", ["missing.onnx does not exist"]),
        ("MODEL --data missing.npy", ["missing.npy does not exist"]),
        ("MODEL --data wrong.npy", ["wrong.npy", "63", "64"]),
        ("MODEL --data x.npy --validate wrong.npy", ["wrong.npy", "63"]),
        ("MODEL --data x.npy --target tpu", ["'tpu' is not a target", "litert"]),
        ("MODEL --data x.npy --max-drop 1", ["labels"]),
        ("MODEL --data x.npy --device abacus", ["abacus", "cpu"]),
        ("odd.onnx --data x.npy --target litert", ["Hardmax", "Asinh", "--target onnxruntime"]),
    ],
)
def test_a_fault_gives_one_message_and_no_file(edge8_command, model, tmp_path, arguments, words):
    np.save("wrong.npy", normal(10, 63))
    unsupported("odd.onnx")
    status, _, err = edge8_command(
        "quantize", *(model if a == "MODEL" else a for a in arguments.split())
    )
    assert (status, err.count("error:"), "Calibrating" in err) == (1, 1, False)
    assert [word for word in words if word not in err] == []
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("cause", ["Hardmax", "KeyError"])
def test_one_targets_failure_keeps_the_other_file(
    edge8_command, model, monkeypatch, tmp_path, cause
):
    if cause == "Hardmax":
        unsupported(model := tmp_path / "net.onnx")
    else:
        monkeypatch.setattr("edge8.exporters.write.write_tflite", lambda *_: {}["bug"])
    status, out, _ = edge8_command("quantize", model, "--data", "x.npy")
    assert (status, cause in out) == (1, True)
    assert [path.name for path in (tmp_path / "out").glob("net.*")] == ["net.onnxruntime.onnx"]
