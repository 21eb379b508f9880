import copy
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from small_networks import cnn, mlp, normal, seeded, sqnr, uneven
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import edge8
from edge8.exporters.runtimes.open import open_file

IMAGES, FEATURES = normal(64, 3, 32, 32), normal(400, 64)
LAYER_OPS = ("conv", "gemm", "fully_connected")


def run(path, x):
    runner = open_file(path)
    return np.concatenate([runner.run({runner.inputs[0].name: row[None]})[0] for row in x])


def kernels(result, target):
    nodes = json.loads(result.plans[target])["nodes"]
    return {node["module"]: node["kernel"] for node in nodes if node["op"] in ("Conv", "Linear")}


@pytest.fixture(scope="module")
def convolutional():
    return edge8.quantize(cnn(), IMAGES, validate=normal(16, 3, 32, 32, seed=1))


# On images this small, ONNX Runtime's float kernels are about as fast, so `auto` keeps them.
@pytest.mark.parametrize(
    ("target", "precision", "least"),
    [("litert", "auto", 5), ("litert", "int8", 7), ("onnxruntime", "int8", 7)],
)
def test_layers_run_in_integer_kernels(target, precision, least):
    result = edge8.quantize(cnn(), IMAGES, target, precision=precision, effort="fast")
    placed = open_file(result.files[target]).placement()
    layers = [op.kernel for op in placed if any(name in op.op.lower() for name in LAYER_OPS)]
    assert len(layers) == 7
    assert layers.count("integer") + layers.count("dynamic") >= least
    assert target == "onnxruntime" or all(op.delegated for op in placed)


def test_the_report_gives_what_the_files_do(convolutional):
    x = normal(16, 3, 32, 32, seed=1)
    expected = cnn()(torch.tensor(x)).detach().numpy()
    for file in convolutional.report.files:
        measured = sqnr(expected, run(convolutional.files[file.target], x))
        assert file.fidelity.sqnr.value == pytest.approx(measured, abs=0.01)
        assert measured > 35


def test_saving_writes_files_report_and_readable_plans(convolutional, tmp_path):
    convolutional.save(tmp_path, plans=True)
    assert {path.name.removeprefix("sequential.") for path in tmp_path.iterdir()} == {
        *("report.html", "report.json", "report.md"),
        *(
            "litert.plan.json",
            "litert.plan.safetensors",
            "onnxruntime.plan.safetensors",
            "litert.tflite",
            "onnxruntime.onnx",
            "onnxruntime.plan.json",
        ),
    }
    plan = json.loads((tmp_path / "sequential.litert.plan.json").read_text())
    assert (plan["format"], plan["target"]) == (2, "litert")
    assert {"2.project", "3"} <= {node["module"] for node in plan["nodes"] if "weights" in node}


def test_the_same_seed_gives_the_same_bytes(convolutional):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        first, second = (edge8.quantize(cnn(), IMAGES, validate=IMAGES[:2]) for _ in range(2))
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
    for target, path in first.files.items():
        assert path.read_bytes() == second.files[target].read_bytes()


def test_validation_data_changes_no_file(convolutional):
    other = edge8.quantize(cnn(), IMAGES, "litert", validate=100 * IMAGES[:4])
    assert other.files["litert"].read_bytes() == convolutional.files["litert"].read_bytes()


def test_a_module_in_training_is_left_alone_and_a_loader_is_data():
    network = cnn().train()
    before = copy.deepcopy(network.state_dict())
    loader = DataLoader(TensorDataset(torch.tensor(IMAGES), torch.zeros(64).long()), batch_size=24)
    with torch.no_grad():
        report = edge8.quantize(network, loader, "litert", effort="fast").report
    assert (report.ok, report.context.held_back, report.samples) == (True, True, 13)
    assert all(module.training for module in network.modules())
    assert all(torch.equal(before[name], value) for name, value in network.state_dict().items())


def test_uneven_channels_survive_an_activation_that_is_not_homogeneous():
    network = mlp(nn.SiLU)
    uneven(network[0], network[2], 300)
    default, narrow = (edge8.quantize(network, FEATURES, precision=p) for p in ("auto", "int8"))
    for ours, forced in zip(default.report.files, narrow.report.files, strict=True):
        assert ours.fidelity.sqnr.value > max(20, forced.fidelity.sqnr.value + 6)
        assert set(kernels(narrow, ours.target).values()) == {"int8"}


def test_dead_constant_and_zero_channels_give_right_results():
    network = seeded(lambda: nn.Sequential(mlp(nn.ReLU), nn.ReLU(), nn.Linear(64, 8)))
    first, second = network[0][0], network[0][2]
    with torch.no_grad():
        first.weight[:32], first.bias[:16], first.bias[16:32] = 0, 0, 1
        first.weight[32:48] *= 1e-10
        first.bias[48:64] = -100
        second.bias[:8] = -100
    data = FEATURES * (np.arange(64) > 3)
    for file in edge8.quantize(network, data, precision="int8").report.files:
        assert file.fidelity.sqnr.value > 30


def test_a_tensor_that_is_always_zero_gives_right_results():
    network = mlp(nn.ReLU)
    nn.init.constant_(network[0].bias, -100)
    result = edge8.quantize(network, FEATURES, precision="int8")
    for path in result.files.values():
        assert sqnr(np.tile(network[2].bias.detach(), (4, 1)), run(path, FEATURES[:4])) > 30


def test_keep_float_spares_what_it_names():
    result = edge8.quantize(cnn(), IMAGES, keep_float="2.*e", effort="fast")
    for target in result.files:
        spared = {name for name, kernel in kernels(result, target).items() if kernel == "float"}
        assert "2.gate.1" in spared
        assert "3" not in spared
    with pytest.raises(edge8.Edge8Error, match=r"'2\.projcet' matches no.*2\.project"):
        edge8.quantize(cnn(), IMAGES, keep_float="2.projcet")


@pytest.mark.parametrize(("floor", "status"), [(20, 0), (46, 0), (400, 3)])
def test_a_budget_widens_only_as_far_as_it_must(floor, status):
    result = edge8.quantize(mlp(), FEATURES, "litert", budget=edge8.Budget(min_sqnr=floor))
    assert result.report.exit_status == status
    assert (set(kernels(result, "litert").values()) == {"int8"}) == (floor == 20)
    assert ("short of --min-sqnr" in str(result.report)) == bool(status)


def test_the_users_metric_steers_the_search():
    network = mlp()

    def metric(run, samples):
        feed = next(samples.batches(len(samples)))
        return sqnr(network(torch.tensor(feed["input"])).detach(), run(feed)[0])

    budget = edge8.Budget(metric=metric, min_metric=46)
    [file] = edge8.quantize(network, FEATURES, "onnxruntime", budget=budget).report.files
    assert file.fidelity.sqnr.value > 46


@pytest.mark.skipif(not shutil.which("valgrind"), reason="valgrind hides VNNI")
def test_the_default_file_is_as_accurate_without_vnni(tmp_path):
    network = seeded(
        lambda: nn.Sequential(
            nn.Conv2d(3, 32, 3),
            nn.Conv2d(32, 30, 3),
            nn.Conv2d(30, 64, 1),
            nn.Flatten(),
            nn.Linear(1024, 32),
        )
    )
    x = np.sign(normal(64, 3, 8, 8))  # inputs at the ends of their range saturate most
    np.save(tmp_path / "x.npy", x[:8])
    for name, assume in (("default", False), ("vnni", True)):
        result = edge8.quantize(network, x, "onnxruntime", precision="int8", assume_vnni=assume)
        shutil.copy(result.files["onnxruntime"], tmp_path / f"{name}.onnx")
    code = """
import numpy, onnxruntime
for name in ("default", "vnni"):
    session = onnxruntime.InferenceSession(f"{name}.onnx")
    numpy.save(name, [session.run(None, {"input": x[None]})[0][0] for x in numpy.load("x.npy")])
"""
    subprocess.run(
        ["valgrind", "-q", "--tool=none", sys.executable, "-c", code], cwd=tmp_path, check=True
    )
    expected = network(torch.tensor(x[:8])).detach().numpy()
    default, vnni = (sqnr(expected, np.load(tmp_path / f"{n}.npy")) for n in ("default", "vnni"))
    assert default == pytest.approx(sqnr(expected, run(tmp_path / "default.onnx", x[:8])), abs=0.1)
    assert vnni < default - 3
