"""`quantize` for devices: compiled files, memory budgets, raw pixels and other runtimes."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from device_cases import Case, normal, sqnr
from torch import nn

import edge8
from edge8 import deployment
from edge8.calibration.data.options import PRESETS, DataOptions
from edge8.deployment import Hardware
from edge8.exporters.errors import Edge8Error
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.runtimes.session import Settings
from edge8.exporters.runtimes.vela import compile_for_ethos
from edge8.exporters.targets.catalogue import TARGETS
from edge8.exporters.targets.target import Board
from edge8.reports.metrics.budget import Budget
from edge8.reports.profiling.device import ThisMachine

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 3, 16, 16), np.uint8)
IMAGES = normal(32, 3, 16, 16)


def cnn(activation=nn.ReLU):
    torch.manual_seed(0)
    first = [nn.Conv2d(3, 16, 3, padding=1), activation(), nn.Conv2d(16, 16, 3), activation()]
    return nn.Sequential(*first, nn.Conv2d(16, 4, 3, stride=4), nn.Flatten()).eval()


def quantize(targets, data=IMAGES, **settings):
    return edge8.quantize(cnn(), data, targets, **settings)


def test_each_device_gets_its_files(tmp_path):
    hardware = Hardware(macs=256, memory_mode="sram-only")
    report = quantize(["tflite-micro", "ethos-u55", "qnn"], hardware=hardware, out=tmp_path).report
    micro, ethos, qnn = report.files
    assert report.ok
    assert min(file.fidelity.worst_sqnr for file in report.files) > 30
    assert (
        f"_ARENA_SIZE {micro.ram}\n" in (tmp_path / "sequential_tflite_micro_model.h").read_text()
    )
    assert (tmp_path / "vela" / "sequential.ethos-u55_vela.tflite").stat().st_size == ethos.flash
    assert "ethos-u55-256" in ethos.npu.configuration and "Sram_Only" in ethos.npu.configuration
    assert ethos.npu.estimated_cycles and not ethos.npu.fallbacks
    assert qnn.speed is None and not qnn.placement.floating


def test_qnn_gets_fixed_shapes_from_a_dynamic_model(tmp_path):
    source, batch = tmp_path / "dynamic.onnx", {0: torch.export.Dim("batch")}
    torch.onnx.export(cnn(), (torch.tensor(IMAGES),), source, dynamic_shapes=[batch])
    assert isinstance(open_file(source).inputs[0].shape[0], str)
    result = edge8.quantize(source, IMAGES, "qnn", effort="fast")
    assert result.report.ok and open_file(result.files["qnn"]).inputs[0].shape == (1, 3, 16, 16)


def test_a_plan_is_chosen_that_fits_the_ram():
    """An outlier in one channel makes the default widen the largest tensors."""
    network = cnn()
    network[1] = nn.PReLU(16)
    network[0].weight.data[0] *= 300
    network[2].weight.data[:, 0] /= 300

    def run(**budget):
        result = edge8.quantize(network, IMAGES, "tflite-micro", budget=Budget(**budget))
        return result.report.files[0]

    default = run()
    assert default.not_int8
    fitted = run(max_ram=default.ram - 1)
    assert fitted.ram < default.ram
    assert "max_ram" not in [shortfall.limit for shortfall in fitted.shortfalls]
    assert "max_ram" in [shortfall.limit for shortfall in run(max_ram=100).shortfalls]


def test_vela_trades_speed_for_ram(tmp_path):
    path = Case(cnn(), input=normal(4, 3, 64, 64)).write("ethos-u55", tmp_path, 0)
    fast = compile_for_ethos(path, TARGETS["ethos-u55"], Board(), tmp_path)
    small = compile_for_ethos(
        path, TARGETS["ethos-u55"], Board(max_ram=fast.ram_bytes - 1), tmp_path
    )
    assert small.ram_bytes < fast.ram_bytes


def on_raw_pixels(path, pixels):
    """What an application does, with no help from edge8."""
    if path.suffix == ".onnx":
        options = onnxruntime.SessionOptions()
        if ".qnn" in path.suffixes:  # fused, its sums would saturate on a processor without VNNI
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        session = onnxruntime.InferenceSession(path, options)
        return session.run(None, {session.get_inputs()[0].name: pixels})[0]
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    interpreter.set_tensor(
        interpreter.get_input_details()[0]["index"], pixels.transpose(0, 2, 3, 1)
    )
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


@pytest.mark.parametrize("preset", ["imagenet", "unit"])
def test_uint8_files_take_raw_pixels(preset):
    targets = ["onnxruntime", "litert", "tflite-micro", "ethos-u55", "qnn"]
    result = quantize(targets, PIXELS, io="uint8", options=DataOptions(preprocess=preset))
    mean, std = (np.reshape(values, (-1, 1, 1)) for values in PRESETS[preset])
    with torch.no_grad():
        expected = cnn()(torch.tensor((PIXELS[:1] / 255 - mean) / std).float()).numpy()
    for file, path in zip(result.report.files, result.files.values(), strict=True):
        (port,), codes = open_file(path).metadata.outputs, on_raw_pixels(path, PIXELS[:1])
        assert codes.dtype == np.uint8
        assert sqnr(expected, port.scale * (codes.astype(int) - port.zero_point)) > 30
        assert file.fidelity.worst_sqnr > 30
        assert file.diagnosis.drift.warning is None
        assert not (file.npu and file.npu.fallbacks)


def test_raw_pixels_before_a_float_layer_are_not_taken_for_drift():
    options, targets = DataOptions(preprocess="imagenet"), ["onnxruntime", "litert"]
    report = quantize(targets, PIXELS, io="uint8", options=options, keep_float="0").report
    assert [file.diagnosis.drift.warning for file in report.files] == [None, None]


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        ("litert", {"io": "uint8"}, "--preprocess"),
        ("litert", {"hardware": Hardware(macs=128)}, "describe an Ethos-U"),
        ("ethos-u55", {"hardware": Hardware(macs=100)}, "32, 64, 128, 256"),
        ("ethos-u55", {"hardware": Hardware(memory_mode="Dedicated_Sram")}, "Shared_Sram"),
        ("ethos-u65", {"hardware": Hardware(on="ssh://board")}, "--delegate"),
        ("tflite-micro", {"hardware": Hardware(on="ssh://board")}, "firmware"),
        ("litert", {"hardware": Hardware(cpu="M4")}, "describes a Cortex-M"),
        ("tflite-micro", {"hardware": Hardware(cpu="M0")}, "Cortex-M4, Cortex-M7"),
        ("litert", {"hardware": Hardware(delegate="libvx.so")}, "Add --on"),
    ],
)
def test_settings_that_cannot_work_are_refused(target, settings, message):
    with pytest.raises(Edge8Error, match=message):
        quantize(target, **settings)


def test_a_device_adds_its_latency_and_a_file_that_it_cannot_time_is_kept(monkeypatch):
    monkeypatch.setattr(deployment, "find_device", lambda *_: ThisMachine())
    monkeypatch.setattr(deployment, "Settings", partial(Settings, seconds=0.05))
    result = quantize(["litert", "tflite-micro"], hardware=Hardware(on="ssh://board"))
    lite, micro = result.report.files
    assert lite.device.p50 > 0 and lite.device.speedup
    assert lite.device_outputs.identical and "device outputs" in str(result.report)
    assert micro.device is None and "was not timed" in micro.notes[-1]
    assert result.files["tflite-micro"].is_file()


def test_a_device_that_computes_otherwise_makes_the_file_poor(monkeypatch):
    class Faulty(ThisMachine):
        def outputs(self, *arguments):
            return [[y * 0.8 for y in results] for results in super().outputs(*arguments)]

    monkeypatch.setattr(deployment, "find_device", lambda *_: Faulty())
    monkeypatch.setattr(deployment, "Settings", partial(Settings, seconds=0.05))
    report = quantize("onnxruntime", hardware=Hardware(on="ssh://board")).report
    assert report.files[0].verdict == "poor"
    assert report.files[0].device_outputs.sqnr == pytest.approx(14, abs=0.3)


def test_ram_never_lifts_a_modes_own_limit(tmp_path):
    path = Case(cnn(), input=normal(4, 3, 160, 160)).write("ethos-u65", tmp_path, 0)
    compiled = partial(compile_for_ethos, path, TARGETS["ethos-u65"], folder=tmp_path)
    default = compiled(Board())
    assert default.sram_bytes <= 384 * 1024 < compiled(Board(None, "Dedicated_Sram")).sram_bytes
    assert compiled(Board(max_ram=default.ram_bytes - 1)).sram_bytes <= 384 * 1024
    smallest = compiled(Board(max_ram=1000))
    assert smallest.ram_bytes <= default.ram_bytes
    assert smallest.compiled.stat().st_size == smallest.flash_bytes
