"""What `ok` promises: each step is checked, and the verdict follows what the data can show."""

import numpy as np
import pytest
import torch
from graph_checks import parsed
from layer_zoo import Program
from small_networks import normal, seeded, sqnr
from torch import nn

import edge8
from edge8.calibration.equalization import apply
from edge8.calibration.precision import cost_model
from edge8.exporters.graph import canonical, tidying
from edge8.exporters.graph.nodes import parameter, set_constant
from edge8.exporters.ops.layers import is_layer
from edge8.exporters.runtimes.open import open_file


def network(inputs=8, outputs=4):
    def build():
        layers = [nn.Linear(inputs, 32), nn.SiLU(), nn.Linear(32, outputs)]
        for layer in layers[::2]:
            nn.init.kaiming_normal_(layer.weight)
        return nn.Sequential(*layers)

    return seeded(build)


def both(model, path, feed):
    with torch.no_grad():
        expected = model(*map(torch.tensor, feed.values())).numpy()
    runner = open_file(path)
    return expected, runner.run(
        dict(zip((s.name for s in runner.inputs), feed.values(), strict=True))
    )[0]


def test_a_module_that_the_exporter_gets_wrong_is_refused():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.AvgPool2d(2, divisor_override=3)).eval()
    with pytest.raises(edge8.Edge8Error, match="differs from the source"):
        edge8.quantize(model, normal(40, 3, 4, 4))


@pytest.mark.parametrize(
    "body",
    [
        "b = Constant<value = bool {1}>() p = Constant<value = float {0.5}>() y = Dropout(x, p, b)",
        "y, m, s = BatchNormalization<training_mode = 1>(x, v, v, v, v)",
    ],
)
def test_an_onnx_file_in_training_mode_is_refused(body, tmp_path):
    text = f"(float[b,4] x) => (float[b,4] y) {{ {body} }}"
    with pytest.raises(edge8.Edge8Error, match="training mode"):
        edge8.quantize(parsed(text, tmp_path / "m.onnx", v=np.ones(4, "f4")), normal(40, 4))


def test_a_pass_that_changes_the_result_is_undone(monkeypatch, caplog):
    def spoil(graph):
        for node in filter(is_layer, graph):
            set_constant(node, 1, -parameter(node, 1))

    monkeypatch.setattr(canonical, "PASSES", (*canonical.PASSES, spoil, tidying.drop_idle_views))
    result = edge8.quantize(network(), normal(60, 8), "onnxruntime")
    assert result.report.ok and "spoil changed the model's result" in caplog.text


def test_an_equalization_that_changes_the_result_is_dropped(monkeypatch):
    model = seeded(lambda: nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4)))
    model[0].weight.data *= torch.logspace(0, 2, 32)[:, None]
    model[2].weight.data /= torch.logspace(0, 2, 32)
    settings = {"targets": "onnxruntime", "precision": "int8"}
    assert "equalized" in str(
        edge8.quantize(model, normal(60, 8), **settings).report.files[0].notes
    )
    monkeypatch.setattr(apply, "scale_inputs", lambda *_: None)
    [file] = edge8.quantize(model, normal(60, 8), **settings).report.files
    assert "equalized" not in str(file.notes) and file.fidelity.sqnr.value > 10


def test_a_prediction_that_is_too_kind_is_corrected_by_measurement(monkeypatch):
    model = network(64, 64)
    model[0].weight.data[:, 0] *= 300  # an input that is always tiny, with large weights
    x = normal(200, 64) * np.float32([1 / 300, *[1] * 63])
    monkeypatch.setattr(cost_model.CostModel, "_weight_noise", lambda *_: 1e-6)
    result = edge8.quantize(model, x[:100], "litert", effort="fast")
    assert sqnr(*both(model, result.files["litert"], {"x": x[100:]})) > 24


def test_nothing_is_rounded_on_its_way_to_a_float_op():
    def spectrum(x, layer):
        bins = torch.stft(x, 32, 16, window=torch.hann_window(32), return_complex=True)
        return layer((bins.abs() ** 2 + 1e-6).log().flatten(1))

    result = edge8.quantize(Program(spectrum, nn.Linear(17 * 9, 4)).eval(), normal(60, 128))
    for plan in result._plans.values():
        nodes = list(plan.model.graph)
        before = nodes[: [node.op_type for node in nodes].index("STFT")]
        assert before and not any(plan.choice(node).writes for node in before)


@pytest.mark.parametrize(("length", "size"), [(14, 2), (26, 28), (30, 9), (14, 38)])
@pytest.mark.parametrize("tie", ["floor", "ceil", "round_prefer_ceil"])
def test_both_formats_break_a_resize_tie_alike(length, size, tie, tmp_path):
    text = f"""(float[1,1,2,{length}] x) => (float[1,1,2,{size}] y) {{
        y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "{tie}">(x,"","",n)
    }}"""
    source = parsed(text, tmp_path / "m.onnx", n=np.array([1, 1, 2, size]))
    assert edge8.export(source, tmp_path / "m.tflite") == np.inf


def test_whole_numbers_that_tflite_would_cut_are_refused(tmp_path):
    text = "(int64[1,4] t) => (float[1,4] y) { s = Div(t, k) y = Cast<to = 1>(s) }"
    source, small = parsed(text, tmp_path / "m.onnx", k=np.array(1000)), np.arange(4)[None] * 999
    assert edge8.export(source, tmp_path / "m.tflite", small) == np.inf
    with pytest.raises(edge8.Edge8Error, match="need 64 bits"):
        edge8.export(source, tmp_path / "m.tflite", small + 1_700_000_000_000)


def test_random_ops_draw_alike_while_measured_and_freely_afterwards(tmp_path):
    text = """(float[b,8] x) => (float[b,8] y) {
        h = MatMul(x, w) r = RandomNormalLike(h) u = RandomUniformLike(h) z = Sum(h, r, u)
        y = MatMul(z, w) }"""
    source = parsed(text, tmp_path / "m.onnx", w=normal(8, 8) / 3)
    result = edge8.quantize(source, normal(60, 8), "onnxruntime")
    assert result.report.ok and result.report.files[0].fidelity.sqnr.value > 25
    assert b"seed" not in result.files["onnxruntime"].read_bytes()


@pytest.mark.parametrize(
    ("data", "verdict"),
    [
        (normal(6, 8), "unproven"),
        (normal(3, 8).repeat(60, 0) + 0.01 * normal(180, 8, seed=1), "unproven"),
        (normal(50, 8), "ok"),
    ],
    ids=["few", "three scenes", "fifty"],
)
def test_the_verdict_counts_distinct_samples(data, verdict):
    result = edge8.quantize(network(), data, "litert")
    assert result.report.files[0].verdict == verdict and result.files["litert"].exists()
    assert result.report.exit_status == (0 if verdict == "ok" else 3)


def test_a_poor_file_names_the_flag_without_which_it_is_sound():
    model = network(8, 20)  # too many unlike columns to give each an output of its own
    model[2].weight.data *= torch.tensor([[300], [0.01]] * 10)
    [file] = edge8.quantize(model, normal(100, 8), "litert", io="int8").report.files
    assert file.verdict == "poor" and file.advice.startswith("Without --io")


def test_each_column_of_a_regression_keeps_its_own_accuracy():
    model = network(8, 2)
    model[2].weight.data *= torch.tensor([[300], [2]])
    model[2].bias.data += torch.tensor([101325, 290])
    result = edge8.quantize(model, normal(100, 8))
    for path in result.files.values():
        expected, found = both(model, path, {"x": normal(300, 8, seed=1)})
        assert (np.square(expected - found).mean(0) < 0.01 * expected.var(0)).all()


@pytest.mark.parametrize(("target", "io"), [("tflite-micro", "float"), ("onnxruntime", "int8")])
def test_an_integer_boundary_takes_an_offset_in_its_zero_point(target, io):
    model = network(8, 1)
    model[0].bias.data -= 500 * model[0].weight.data.sum(1)
    model[2].bias.data += 20_000
    result = edge8.quantize(model, 500 + normal(100, 8), target, io=io)
    runner = open_file(result.files[target])
    assert {slot.stored.dtype.name for slot in runner.input_slots} == {"int8"}
    assert runner.metadata.inputs[0].zero_point < -1000 > runner.metadata.outputs[0].zero_point
    expected, found = both(model, result.files[target], {"x": 500 + normal(300, 8, seed=1)})
    assert result.report.ok and sqnr(expected - 20_000, found - 20_000) > 25


def test_unlike_inputs_keep_their_own_scales_through_a_join():
    body = network()
    body[0].weight.data[:, :2] /= 5000
    model = Program(lambda a, b, body: body(torch.cat([a, b], 1)), body).eval()

    def data(count, seed):
        return 5000 * normal(count, 2, seed=seed), normal(count, 6, seed=seed + 1)

    result = edge8.quantize(model, dict(zip("ab", data(100, 0), strict=True)), "tflite-micro")
    feed = dict(zip("ab", data(200, 2), strict=True))
    assert sqnr(*both(model, result.files["tflite-micro"], feed)) > 25


def test_a_boundary_has_16_bits_where_it_needs_them_unless_io_says_otherwise():
    model, sizes = network(), np.float32([60, *[1] * 7])
    model[0].weight.data /= torch.tensor(sizes)

    def input_type(**settings):
        result = edge8.quantize(model, normal(100, 8) * sizes, "tflite-micro", **settings)
        return open_file(result.files["tflite-micro"]).input_slots[0].stored.dtype, result.report.ok

    assert input_type() == ("int16", True)
    assert input_type(io="int8")[0] == "int8"


@pytest.mark.parametrize("wrong", [lambda y: y + 1, np.random.default_rng(0).permutation])
def test_labels_that_do_not_suit_are_an_error_if_named_and_dropped_if_found(wrong, caplog):
    model, x = network(), normal(100, 8)
    labels = wrong(model(torch.tensor(x)).argmax(1).numpy())
    with pytest.raises(edge8.Edge8Error, match="labels do not suit"):
        edge8.quantize(model, x, "litert", labels=labels)
    [file] = edge8.quantize(model, (x, labels), "litert").report.files
    assert (
        file.ok and file.fidelity.top1 is None and "are not used" in file.caveats[0] + caplog.text
    )


def test_the_flag_of_a_point_on_the_frontier_leads_to_about_that_point():
    model, x = network(64, 64), normal(100, 64)
    [file] = edge8.quantize(model, x, "litert").report.files
    point = [point for point in file.frontier if point.flag][-1]
    budget = edge8.Budget(min_sqnr=float(point.flag.split()[1]))
    [asked] = edge8.quantize(model, x, "litert", budget=budget).report.files
    assert asked.verdict == "budget met" and asked.sha256 != file.sha256
    assert asked.fidelity.sqnr.value == pytest.approx(point.sqnr, abs=3)


def test_a_modules_batch_axis_is_dynamic_unless_it_loops_over_it():
    def batch_axis(model):
        result = edge8.quantize(model, normal(40, 8), "onnxruntime", effort="fast")
        return open_file(result.files["onnxruntime"]).inputs[0].shape[0]

    looping = Program(lambda x, layer: torch.stack([layer(row) for row in x]), nn.Linear(8, 4))
    assert (batch_axis(network()), batch_axis(looping.eval())) == ("batch", 1)


def test_the_earlier_file_of_a_target_that_fails_is_moved_aside(tmp_path, caplog):
    def source(op):
        text = f"(float[1,4] x) => (float[1,4] y) {{ h = MatMul(x, w) y = {op}(h) }}"
        return parsed(text, tmp_path / "m.onnx", w=normal(4, 4))

    out = tmp_path / "out"
    edge8.quantize(source("Relu"), normal(40, 4), out=out, save_plans=True)
    before = (out / "m.litert.tflite").read_bytes()
    assert edge8.quantize(source("Hardmax"), normal(40, 4), out=out).report.files[1].failure
    assert not [*out.glob("m.litert*")] and "earlier-1" in caplog.text
    assert (out / "earlier-1" / "m.litert.tflite").read_bytes() == before
