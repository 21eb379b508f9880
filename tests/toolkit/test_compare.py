import shutil

import numpy as np
import pytest
import typer
from report_cases import chain, min_max, rows
from typer.testing import CliRunner

from edge8.commands.budget import read_size
from edge8.commands.compare import compare as command
from edge8.comparison import compare
from edge8.exporters.errors import Edge8Error
from edge8.reports.metrics.budget import Budget
from edge8.reports.report import Report


@pytest.fixture
def case(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    min_max(chain("float.onnx"), "int8.onnx")
    np.save("data.npy", rows())


@pytest.mark.usefixtures("case")
@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        ("--min-sqnr 20", 0, "meets the budget"),
        ("--min-sqnr 60", 3, "short of --min-sqnr 60"),
        ("--min-agreement 0.95", 2, "percentage"),
        ("--max-flash lots", 2, "not a size"),
    ],
)
def test_the_command_is_a_gate(flags, status, said):
    app = typer.Typer(rich_markup_mode=None)
    app.command()(command)
    done = CliRunner().invoke(app, f"float.onnx int8.onnx --data data.npy --out out {flags}")
    assert (done.exit_code, said in done.output) == (status, True)
    if status != 2:
        assert Report.load("out").exit_status == status


@pytest.mark.usefixtures("case")
@pytest.mark.parametrize(
    ("files", "budget", "message"),
    [
        ("absent.onnx", None, "no such file"),
        ([], None, "nothing to compare"),
        ("int8.onnx", Budget(max_drop=1), "needs labels"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, files, budget, message):
    with pytest.raises(Edge8Error, match=message):
        compare("float.onnx", files, "data.npy", budget=budget, out="out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "size"), [("900", 900), ("256K", 262144), ("256 KiB", 262144), ("1.5MB", 1500000)]
)
def test_sizes(text, size):
    assert read_size("--max-ram", text) == size


@pytest.mark.usefixtures("case")
def test_files_of_one_name_are_told_apart_by_their_folders(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        shutil.copy("int8.onnx", folder)
    report = compare("float.onnx", ["a/int8.onnx", "b/int8.onnx"], "data.npy")
    assert [file.name for file in report.files] == ["a/int8.onnx", "b/int8.onnx"]
