import json
import subprocess
import sys

import msgspec
import pytest
import typer
from runtime_files import float_onnx, int8_tflite, qdq_onnx
from typer.testing import CliRunner

from edge8.commands.profile import profile as command
from edge8.exporters.errors import Edge8Error
from edge8.profiling import profile
from edge8.reports.profiling.results import Profile


def run(*arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_the_command_prints_and_saves_a_profile(tmp_path):
    paths = qdq_onnx(tmp_path / "a\x1b[2J.onnx"), int8_tflite(tmp_path / "b.tflite", "HARD_SWISH")
    text = run(*paths, "--seconds", 0.05, "--threads", 2, "--out", tmp_path / "out").output
    for words in ("2 threads", "95% CI", "In float: 1 Tanh", "Outside the delegate: 1 HARD_SWISH"):
        assert words in text
    assert "\x1b" not in text
    saved = msgspec.convert(json.loads((tmp_path / "out" / "profile.json").read_text()), Profile)
    assert text.startswith(str(saved))
    assert (saved.format_version, saved.device) == (1, "local")
    for file in saved.files:
        assert min(file.load_ms, file.first_run_ms, file.latency.p50) > 0
        assert (file.ran_on, file.notes) == ("CPU", [])


def test_a_guessed_size_is_told_and_torch_stays_unloaded(tmp_path):
    path = float_onnx(tmp_path / "a.onnx", size=("height", "width"))
    code = (
        "import sys; from edge8.profiling import profile; "
        "print(profile(sys.argv[1], seconds=0.01)); sys.exit('torch' in sys.modules)"
    )
    text = subprocess.check_output(
        [sys.executable, "-X", "utf8", "-c", code, path], encoding="utf8"
    )
    assert "guessed, giving [1, 3, 224, 224]" in text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"provider": "abacus"}, "no provider 'abacus' here, only .*CPUExecutionProvider"),
        ({"delegate": "libnpu.so"}, "--delegate is for .tflite"),
        ({"options": {"a": "b"}}, "--option goes to"),
        ({"seconds": float("nan")}, "--seconds"),
        ({"threads": 0}, "--threads"),
        ({"on": "board"}, "not a device"),
        ({"python": "python3"}, "--on ssh"),
    ],
)
def test_bad_settings_are_refused_and_nothing_is_written(tmp_path, settings, message):
    with pytest.raises(Edge8Error, match=message):
        profile(float_onnx(tmp_path / "a.onnx"), out=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


def test_an_option_needs_a_key_and_a_value():
    assert run("a.onnx", "--option", "fast").exit_code == 2
