import json

import numpy as np
import pytest
import torch
from small_networks import mlp, normal, seeded, sqnr
from torch import nn

import edge8
from edge8.calibration.training import rounds
from edge8.exporters.runtimes.open import open_file
from edge8.models import ACTIVATIONS, make_activation, register_activation

FEATURES, IMAGES, FRESH = normal(200, 64), normal(60, 3, 16, 16), normal(16, 3, 16, 16, seed=1)


def thin(activation, n=32):
    """The activations take most of its time."""
    return seeded(
        lambda: nn.Sequential(
            nn.Conv2d(3, n, 1), activation(), nn.Conv2d(n, n, 3, groups=n), activation(),
            nn.Conv2d(n, 4, 1),
        )
    )  # fmt: skip


def test_training_mends_channels_that_one_scale_cannot_hold(tmp_path):
    model = thin(nn.SiLU, 28)  # too few channels to be parted
    with torch.no_grad():
        model[0].weight[:16] /= 60
        model[0].bias[:16] = 0
        model[2].weight[:16] *= 60
    plain, trained = (
        edge8.quantize(model, IMAGES, "litert", precision="int8", out=tmp_path, **more)
        for more in ({}, {"train_steps": 60})
    )
    before, after = (result.report.files[0] for result in (plain, trained))
    assert after.fidelity.sqnr.value > before.fidelity.sqnr.value + 3
    assert any(note.startswith("Trained for 60 steps") for note in after.notes)
    assert not [path for path in tmp_path.iterdir() if path.name.startswith(".")]


def test_training_that_does_harm_is_dropped(monkeypatch):
    def spoil(network, *_):
        for parameter in network.parameters():
            parameter.data += 0.05

    monkeypatch.setattr(rounds, "distil", spoil)
    plain, trained = (
        edge8.quantize(
            mlp(), FEATURES, "litert", precision="int8", effort="thorough", train_steps=n
        )
        for n in (1, 2)
    )
    assert plain.files["litert"].read_bytes() == trained.files["litert"].read_bytes()
    assert trained.report.files[0].fidelity.sqnr.value > 30
    assert "untrained" in trained.report.files[0].notes[-1]


@pytest.mark.parametrize(
    ("name", "target"), [("silu", "ethos-u55"), ("softplus", "tflite-micro"), ("own", "ethos-u55")]
)
def test_swaps_save_time_and_are_measured_against_the_original(name, target, tmp_path, request):
    if name == "own":
        register_activation(name, lambda x: x * (1 + torch.tanh(0.7 * x)) / 2 + 0.01 * x.tanh())
        request.addfinalizer(lambda: ACTIVATIONS.pop(name))
    model, budget = thin(lambda: make_activation(name)), edge8.Budget(min_sqnr=15)
    plain = edge8.quantize(model, IMAGES, target, budget=budget)
    result = edge8.quantize(
        model, IMAGES, target, validate=FRESH, budget=budget, swap_activations=True, train_steps=20
    )
    before, after = plain.report.files[0], result.report.files[0]
    assert before.swap_saving > 0.1
    assert "--swap-activations would save" in str(plain.report)
    assert after.ok
    assert after.swaps
    assert {(swap.layer, swap.original) for swap in after.swaps} <= {("1", name), ("3", name)}
    times = [f.npu.estimated_cycles if f.npu else f.estimated_instructions for f in (before, after)]
    assert times[1] < 0.9 * times[0]
    found = open_file(result.files[target]).run({"input": FRESH})[0]
    level = sqnr(model(torch.tensor(FRESH)).detach(), found)
    assert level == pytest.approx(after.fidelity.sqnr.value, abs=0.1)
    [saved] = result.save(tmp_path, plans=True).values()
    assert "activation" in (tmp_path / "report.html").read_text().split("Swapped: ")[1][:400]
    assert edge8.Report.load(tmp_path / "report.json").files[0].swaps == after.swaps
    again = edge8.write(saved.with_suffix(".plan.json"), tmp_path / "again")
    assert again.read_bytes() == saved.read_bytes()


@pytest.mark.parametrize("target", ["onnxruntime", "tflite-micro"])
def test_a_prepared_model_trains_and_is_written_as_it_is(target):
    model, x = thin(nn.GELU), torch.tensor(FRESH)
    prepared = edge8.prepare(model, IMAGES, target, precision="int8")
    exact, optimizer = model(x).detach(), torch.optim.RMSprop(prepared.parameters(), 3e-3)
    assert sqnr(exact, prepared(input=x).detach().numpy()) > 25
    wanted = 0.8 * exact
    for _ in range(30):
        optimizer.zero_grad()
        nn.functional.mse_loss(prepared(x), wanted).backward()
        optimizer.step()
    own = prepared.eval()(x).detach().numpy()
    assert sqnr(wanted, own) > sqnr(wanted, exact.numpy()) + 3
    assert torch.equal(model(x), exact)
    result = edge8.quantize(prepared, IMAGES, validate=FRESH)
    assert sqnr(own, open_file(result.files[target]).run({"input": FRESH})[0]) > 38
    assert result.report.files[0].fidelity.sqnr.value == pytest.approx(sqnr(exact, own), abs=0.5)


def test_faults_around_training_name_their_cause():
    prepared = edge8.prepare(mlp(), FEATURES, "litert")
    for call, message in [
        (lambda: edge8.quantize(prepared, FEATURES, "onnxruntime"), "prepared for litert"),
        (lambda: edge8.quantize(prepared, FEATURES, precision="int8"), "to edge8.prepare"),
        (lambda: edge8.prepare(mlp(), FEATURES, ["litert"]), "one target"),
        (lambda: edge8.quantize(mlp(), FEATURES, train_steps=0), "above zero"),
        (lambda: prepared(x=torch.ones(1, 64)), "these inputs: input"),
    ]:
        with pytest.raises(edge8.Edge8Error, match=message):
            call()
    next(p for p in prepared.parameters() if p.numel()).data.fill_(np.nan)
    with pytest.raises(edge8.Edge8Error, match="NaN parameters"):
        edge8.quantize(prepared, FEATURES)


def scales_in(result, target):
    nodes = json.loads(result.plans[target])["nodes"]
    return {np.float32(e["scale"]) for n in nodes for e in (*n["reads"], n["writes"]) if e}


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.add = torch.ao.quantization.QuantStub(), nn.quantized.FloatFunctional()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
        self.inner, self.head = nn.Conv2d(16, 16, 3, padding=1), nn.Linear(16, 10)

    def forward(self, x):
        x = self.stem(self.enter(x))
        return self.head(self.add.add(x, self.inner(x))[:, :, 5, 5])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("backend", "target"), [("qnnpack", "ethos-u55"), ("x86", "litert")])
def test_fake_quantisation_keeps_its_scales(backend, target):
    torch.manual_seed(0)
    tools, model = torch.ao.quantization, Residual().train()
    model.qconfig = tools.get_default_qat_qconfig(backend)
    model = tools.prepare_qat(tools.fuse_modules_qat(model, [["stem.0", "stem.1", "stem.2"]]))
    model(0.5 * torch.tensor(IMAGES))  # so the learnt ranges clip what comes later
    state = {name: x.clone() for name, x in model.state_dict().items()}
    result = edge8.quantize(model, IMAGES, target)
    assert all(torch.equal(x, state[name]) for name, x in model.state_dict().items())
    learnt = [x.numpy()[0] for name, x in state.items() if name.endswith("post_process.scale")]
    assert len(learnt) == 5
    assert {*learnt} <= scales_in(result, target)
    assert "own weight scales: 3 of 3." in " ".join(result.report.files[0].notes)
    expected = model.eval().apply(tools.disable_observer)(torch.tensor(FRESH)).detach()
    errors = np.abs(open_file(result.files[target]).run({"x": FRESH})[0] - expected.numpy())
    step = float(model.head.activation_post_process.scale)
    assert errors.max() < 1.1 * step
    assert errors.mean() < 0.35 * step


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("target", "kept"), [("tflite-micro", 3), ("onnxruntime", 1)])
def test_a_qdq_file_keeps_its_scales_where_the_target_can(target, kept, tmp_path):
    import onnx
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    class Reader(CalibrationDataReader):
        rows = iter(IMAGES)

        def get_next(self):
            return None if (row := next(self.rows, None)) is None else {"input": row[None]}

    model = thin(nn.ReLU)
    edge8.export(model, tmp_path / "float.onnx", IMAGES)
    quantize_static(
        tmp_path / "float.onnx", qdq := tmp_path / "qdq.onnx", Reader(), per_channel=True
    )
    graph = onnx.load(qdq).graph
    assert "Relu" not in {node.op_type for node in graph.node}
    names = {node.input[1] for node in graph.node if node.op_type == "QuantizeLinear"}
    learnt = {onnx.numpy_helper.to_array(t)[()] for t in graph.initializer if t.name in names}
    result = edge8.quantize(qdq, IMAGES, target, validate=FRESH)
    [file] = result.report.files
    assert scales_in(result, target) == learnt
    assert f"own weight scales: {kept} of 3." in " ".join(file.notes)
    assert file.fidelity.sqnr.value > (45 if kept == 3 else 30)
    found = open_file(result.files[target]).run({"input": FRESH})[0]
    assert sqnr(model(torch.tensor(FRESH)).detach(), found) > 25


def test_a_table_tied_to_a_head_of_four_bits_is_planned_and_trained_as_one():
    def build():
        table, head = nn.Embedding(100, 64), nn.Linear(64, 100, bias=False)
        head.weight = table.weight
        return nn.Sequential(table, nn.Linear(64, 64), nn.Tanh(), head)

    tokens = np.random.default_rng(0).integers(100, size=(60, 8))
    prepared = edge8.prepare(seeded(build), tokens, "litert", weight_bits=4).eval()
    for seed, parameter in enumerate(prepared.parameters()):
        parameter.data += 0.1 * torch.tensor(normal(*parameter.shape, seed=seed))
    result = edge8.quantize(prepared, tokens)
    found = open_file(result.files["litert"]).run({"input": tokens[:4]})[0]
    assert sqnr(prepared(torch.tensor(tokens[:4])).detach(), found) > 38
    assert result.report.files[0].fidelity.sqnr.value < 25


def test_training_starts_near_its_teacher_where_ports_have_offsets(monkeypatch):
    model, noises = mlp(), []
    with torch.no_grad():
        model[0].bias -= 50 * model[0].weight.sum(1)
        model[2].bias += 100

    def measure(network, lessons, *_):
        feed, teacher = lessons.teacher.feeds[0], lessons.teacher
        with torch.no_grad():
            noises.append(float(teacher.noise(network()(feed), teacher(feed)[0], feed)))

    monkeypatch.setattr(rounds, "distil", measure)
    result = edge8.quantize(model, FEATURES + 50, "litert", io="int8", train_steps=1)
    assert json.loads(result.plans["litert"])["offsets"]
    assert 0 < noises[0] < 0.01
