import shlex

import numpy as np
import pytest
from onnx import helper
from report_cases import WIDTH, anonymised, chain, min_max, rows, samples_of, save_model

from edge8.exporters.graph.program import Program
from edge8.exporters.plan.plan import Plan
from edge8.exporters.runtimes.open import open_file
from edge8.reports.diagnosis.blocks import Blocks
from edge8.reports.diagnosis.diagnose import diagnose, float_plan
from edge8.reports.diagnosis.matching import Match, match_foreign
from edge8.reports.diagnosis.remedies import Remedies
from edge8.reports.metrics.tally import measure


def examine(float_file, file, data=None, like=None):
    reference, samples = open_file(float_file), samples_of(rows() if data is None else data)
    runner = open_file(file, like=reference)
    sqnr = measure(reference, runner, samples).worst_sqnr
    return diagnose(float_plan(like or float_file), runner, samples, sqnr), sqnr


@pytest.mark.parametrize("planted", [0, 2, 3])
def test_the_planted_layer_ranks_first_though_its_own_sqnr_is_good(tmp_path, planted):
    model = chain(tmp_path / "float.onnx", outlier=planted)
    found, sqnr = examine(model, min_max(model, tmp_path / "int8.onnx"))
    worst = found.findings[0]
    assert (worst.layer, worst.histogram.tensor) == (f"fc{planted}", f"relu{planted}")
    assert worst.share > 0.8
    assert worst.alone_sqnr == pytest.approx(sqnr, abs=1.5)
    assert found.layers[worst.position].added_sqnr > 20
    assert found.layers[worst.position + 1].piled_sqnr < 12
    assert "A few large values" in worst.cause
    assert worst.remedy == f"--keep-float fc{planted} --keep-float fc{planted + 1}"
    assert sum(worst.histogram.counts) == found.samples * WIDTH


@pytest.mark.parametrize("outlier", [None, 1], ids=["sound", "through a collapse"])
def test_layers_are_matched_by_content_when_no_name_is_kept(tmp_path, outlier):
    model = chain(tmp_path / "float.onnx", outlier=outlier)
    file = min_max(model, tmp_path / "int8.onnx")
    named, _ = examine(model, file)
    nameless, _ = examine(model, anonymised(file, tmp_path / "other.onnx"))
    assert len(named.layers) == 6
    assert nameless.layers == named.layers


def test_channel_last_tensors_match_even_when_the_axes_are_equal():
    a, b, unrelated = rows(3, width=512).reshape(3, 1, 8, 8, 8)
    trace = {"1": np.moveaxis(a, 1, -1) + 0.01, "2": b + 0.01, "3": unrelated}
    assert match_foreign({"a": a, "b": b}, trace, 30) == {"a": Match("1", True), "b": Match("2")}


def test_a_name_that_means_another_tensor_is_not_trusted():
    a, b = rows(2, width=512)[:, None]
    assert match_foreign({"a": a, "b": b}, {"a": b, "b": a}, 0) == {
        "a": Match("b"),
        "b": Match("a"),
    }


def test_tensors_that_a_tool_rescaled_are_not_blamed(tmp_path):
    model = chain(tmp_path / "float.onnx")
    equalised = chain(tmp_path / "equalised.onnx", gains=np.linspace(0.7, 1.4, WIDTH))
    file = min_max(equalised, tmp_path / "int8.onnx")
    found, sqnr = examine(model, file)
    assert [layer.name for layer in found.layers] == ["x", "fc4"]
    assert all(finding.alone_sqnr > sqnr - 2 for finding in found.findings)
    assert found.findings[0].histogram.chosen is not None
    assert "includes fc3" in found.findings[0].cause
    informed, _ = examine(model, file, like=equalised)
    assert len(informed.layers) == 6
    assert min(layer.added_sqnr for layer in informed.layers) > 20


def test_clipping_is_measured_against_the_files_range(tmp_path):
    model = chain(tmp_path / "float.onnx")
    overrides = {"relu1": [{"rmin": np.float32(0), "rmax": np.float32(1)}]}
    options = {"TensorQuantOverrides": overrides, "QDQKeepRemovableActivations": True}
    file = min_max(model, tmp_path / "int8.onnx", extra_options=options)
    found, _ = examine(model, file, rows(32))
    histogram = found.findings[0].histogram
    values = open_file(model).tracer()({"x": rows(32)})["relu1"]
    assert histogram.clipped == pytest.approx((values > 1).mean(), abs=0.003)
    assert histogram.chosen == pytest.approx((0, 1))


@pytest.mark.parametrize(
    ("data", "sign"), [(rows(), None), (50 * rows(), "fall outside"), (rows() / 255, "only spans")]
)
def test_other_preprocessing_shows_as_drift(tmp_path, data, sign):
    model = chain(tmp_path / "float.onnx")
    warning = examine(model, min_max(model, tmp_path / "int8.onnx"), data)[0].drift.warning
    assert sign in warning if sign else warning is None


def test_a_mask_is_left_out_and_a_fixed_batch_is_filled(tmp_path):
    nodes = [
        helper.make_node("Gemm", ["x", "w"], ["scores"], "scores"),
        helper.make_node("Add", ["scores", "mask"], ["masked"], "masked"),
        helper.make_node("Softmax", ["masked"], ["y"], "softmax"),
    ]
    weights = {
        "w": rows(WIDTH) / 4,
        "mask": np.where(np.arange(WIDTH) < 4, -np.inf, 0).astype("f4"),
    }
    model = save_model(tmp_path / "float.onnx", nodes, weights, [4, WIDTH])
    found, _ = examine(model, model, rows(3))
    assert [layer.name for layer in found.layers] == ["x", "scores", "softmax"]
    assert found.findings == ()


def test_a_container_is_never_named_in_a_remedy(tmp_path):
    plan = float_plan(chain(tmp_path / "float.onnx", name="body.fc{}", residual=True))
    plan.model.graph.node("node_sum1").metadata_props["module"] = "body"
    blocks = Blocks(plan)
    [block] = [block for block in blocks.all if block.name == "body.fc1"]
    assert blocks.patterns(block) == ["body.fc1", "node_sum1"]


def test_a_remedy_survives_the_shell():
    name = "it's $(a) <b> *"
    assert shlex.split(Remedies(Plan(Program({})), [])([name], 0.5)[0]) == ["--keep-float", name]


def test_the_worst_layer_is_found_even_if_no_ranking_suspects_it(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "edge8.reports.diagnosis.damage.suspects", lambda _, exits, __: [*exits][:1]
    )
    model = chain(tmp_path / "float.onnx", depth=12, outlier=7)
    found, _ = examine(model, min_max(model, tmp_path / "int8.onnx"))
    assert found.findings[0].layer == "fc7"
    assert sum(layer.share is not None for layer in found.layers) == 2
