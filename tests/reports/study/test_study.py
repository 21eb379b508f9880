import json

import pytest
import torch
import typer
from typer.testing import CliRunner

from edge8.commands.activations import activations
from edge8.commands.targets import targets
from edge8.exporters.errors import Edge8Error
from edge8.exporters.targets.catalogue import TARGETS
from edge8.exporters.targets.target import Extra
from edge8.models import digits
from edge8.models.catalogue import ACTIVATIONS, register_activation
from edge8.models.names import activation_names
from edge8.reports.study import findings
from edge8.reports.study.record import ActivationResult, NetworkResult, OnTarget, Spread
from edge8.reports.study.staircases import HARD, forms_on
from edge8.study import study_activations


def invoke(command, *arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


def test_the_command_measures_and_writes_both_files(tmp_path, monkeypatch):
    monkeypatch.setattr(digits, "EPOCHS", 2)
    flags = "--activation silu --activation maxout --seeds 1 --target litert --target ethos-u55"
    result = invoke(activations, *flags.split(), "--out", tmp_path)
    assert result.exit_code == 0
    assert "fused gate" in result.output
    record = json.loads((tmp_path / "activations.json").read_text("utf-8"))
    assert (record["format"], record["version"]) == ("edge8 activations", 1)
    silu, maxout = record["activations"]
    assert maxout["curve"] is None
    assert silu["curve"]["slope"][60] == 0.5
    cpu, npu = silu["targets"]
    assert npu["forms"][0]["ops"] == ["LOGISTIC", "MUL"]
    assert len(npu["forms"][0]["outputs"]) == 256
    assert cpu["network"]["latency"]["unit"] == "ns"
    assert npu["network"]["latency"]["unit"] == "estimated cycles"
    for on in (cpu, npu, *maxout["targets"]):
        assert on["network"]["accuracy"]["mean"] > 80
        assert 25 < on["network"]["sqnr"]["mean"] < 60
    page = (tmp_path / "activations.html").read_text("utf-8")
    assert page.count("line stairs") == 2
    assert "<script" not in page


def test_a_hard_range_shows_the_fast_form_and_the_accurate_one(tmp_path):
    found = forms_on(TARGETS["litert"], ["silu"], tmp_path)["silu"]
    fast, accurate = (form for form in found if form.input_range == HARD)
    assert fast.worst_error > 2
    assert accurate.worst_error < 0.51
    assert accurate.rms_error == pytest.approx(12**-0.5, abs=0.03)


def test_a_registered_activation_is_studied_too(tmp_path):
    register_activation("lisht", lambda x: x * torch.tanh(x))
    try:
        found = forms_on(TARGETS["onnxruntime"], ["lisht"], tmp_path)["lisht"]
    finally:
        del ACTIVATIONS["lisht"]
    assert found[0].form == "lookup"
    assert found[0].worst_error < 0.51


@pytest.mark.parametrize(
    ("gelu", "words"),
    [((30, 31, 32), "worse than"), ((39, 41, 42), "cannot be told"), ((50, 51, 52), "better than")],
)
def test_relu_wins_only_by_more_than_the_seeds_differ(gelu, words):
    def subject(name, sqnr):
        same = Spread.of([0.0] * 3)
        network = NetworkResult(599, same, same, same, Spread.of(sqnr), None)
        return ActivationResult(name, None, same, (OnTarget("litert", (), network),))

    [remark] = findings.remarks([subject("relu", (40, 41, 42)), subject("gelu", gelu)], 0)
    assert words in remark


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"targets": "tpu"}, "not a target"),
        ({"activations": ["gelu", "gleu"]}, "'gleu' is not an activation"),
        ({"seeds": 0}, "at least one seed"),
        ({"out": __file__}, "is a file"),
    ],
)
def test_bad_arguments_are_refused_before_any_training(arguments, message):
    with pytest.raises(Edge8Error, match=message):
        study_activations(**arguments)


def test_targets_lists_every_target_and_activation():
    words = invoke(targets).output.replace(",", " ").replace(")", " ").replace("(", " ").split()
    assert {*TARGETS, *activation_names()} <= set(words)


def test_targets_says_how_to_install_what_is_missing(monkeypatch):
    monkeypatch.setattr(Extra, "installed", False)
    output = invoke(targets, "qnn").output
    assert 'pip install "edge8[qnn]"' in output
    assert "litert" not in output
