"""The report on edge8's own files."""

import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from report_cases import WIDTH, chain, rows, samples_of
from torch import nn

import edge8
from edge8.exporters.runtimes.vela import compile_for_ethos
from edge8.exporters.targets.catalogue import TARGETS
from edge8.exporters.targets.target import Board
from edge8.reports.build import NOT_TRACED, build_report
from edge8.reports.candidate import Written

DATA = {"data": rows(256, seed=5), "validate": rows()}


def with_outlier():
    """Five linear layers. The third, module "4", has one channel 1,000 times the others."""
    torch.manual_seed(0)
    linear = [nn.Linear(WIDTH, WIDTH) for _ in range(5)]
    with torch.no_grad():
        for layer in linear:
            nn.init.kaiming_normal_(layer.weight)
        linear[2].weight[0] *= 1000
        linear[3].weight[:, 0] /= 1000
    return nn.Sequential(*[module for layer in linear for module in (layer, nn.SiLU())][:-1])


def test_the_planted_layer_ranks_first_and_its_remedy_mends_it():
    broken = edge8.quantize(with_outlier(), **DATA, precision="int8").report
    worst, other = (file.diagnosis.findings[0] for file in broken.files)
    assert (worst.layer, other.layer, other.remedy) == ("4", "4", worst.remedy)
    assert worst.share > 0.6
    assert "outlier" in worst.cause or "few large values" in worst.cause
    keep = shlex.split(worst.remedy)[1::2]
    mended = edge8.quantize(with_outlier(), **DATA, precision="int8", keep_float=keep).report
    for before, after in zip(broken.files, mended.files, strict=True):
        assert after.fidelity.sqnr.value > max(before.fidelity.sqnr.value + 10, 24)
        assert {"4", "6"} <= {layer.name for layer in after.not_int8}
        assert min(layer.added_sqnr for layer in after.diagnosis.layers) > 25


def test_fast_effort_traces_error_only_where_the_result_is_poor(model):
    pytest.importorskip("tflite_micro")  # it is not timed, so it cannot count as slower
    settings = {"data": DATA["data"], "targets": "tflite-micro", "effort": "fast"}
    [good] = edge8.quantize(model, **settings).report.files
    [poor] = edge8.quantize(model, **settings, budget=edge8.Budget(min_sqnr=120)).report.files
    assert (good.ok, good.diagnosis, NOT_TRACED in good.caveats) == (True, None, True)
    assert (poor.ok, NOT_TRACED in poor.caveats) == (False, False)
    assert poor.diagnosis.findings
    [drifted] = edge8.quantize(model, **settings, validate=rows() / 10).report.files
    assert "only spans" in drifted.diagnosis.drift.warning


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chain(tmp_path_factory.mktemp("model") / "float.onnx")


def test_a_relu_that_rounding_performs_is_no_error_and_drift_shows(model):
    result = edge8.quantize(model, rows(256, seed=5), validate=rows() / 10, precision="int8")
    for file in result.report.files:
        assert file.caveats == ()
        assert len(file.diagnosis.layers) == 6
        assert min(layer.added_sqnr for layer in file.diagnosis.layers) > 12
        assert "only spans" in file.diagnosis.drift.warning


def test_small_devices_get_memory_limits_and_no_host_latency(model, tmp_path):
    pytest.importorskip("ethosu.vela")
    pytest.importorskip("tflite_micro")
    files = edge8.quantize(model, **DATA, targets=["litert", "tflite-micro", "ethos-u55"])
    host, micro, npu = (Written(path, TARGETS[target]) for target, path in files.files.items())
    vela = compile_for_ethos(npu.path, TARGETS["ethos-u55"], Board(), tmp_path)
    entries, budget = [host, micro, replace(npu, vela=vela)], edge8.Budget(max_ram=10)
    report = build_report(model, entries, samples_of(rows()), budget)
    host, micro, npu = report.files
    assert (host.ok, micro.speed, npu.speed) == (True, None, None)
    assert micro.shortfalls[0].gap == micro.ram - 10
    assert npu.shortfalls[0].gap == vela.ram_bytes - 10
    for text in (str(report), report.to_markdown(), report.to_html().replace("&#39;", "'")):
        assert "uncompiled file on LiteRT" in text
        lines = [line for line in text.splitlines() if "cycles" in line]
        assert lines
        assert all("compiler's estimate" in line for line in lines)


def test_a_profile_gives_the_device_figures(model):
    profile = edge8.profile([model, model], seconds=0.1)
    profile.files[1] = replace(profile.files[1], file="int8.onnx")
    file = shutil.copy(model, model.with_name("int8.onnx"))
    report = build_report(model, [Written(Path(file), device=profile)], samples_of(rows(4)))
    device = report.files[0].device
    assert (device.float_p50, device.p50) == tuple(file.latency.p50 for file in profile.files)
    assert profile.machine.processor in device.where
    assert "device latency" in str(report)


def test_each_length_is_measured():
    sequences = [{"input": rows(3 + index % 2, seed=index)[None]} for index in range(12)]
    report = edge8.quantize(nn.Linear(WIDTH, 4), sequences, validate=sequences).report
    assert [file.fidelity.samples for file in report.files] == [12, 12]
    assert "the file's lengths 4, 3" in str(report)


def test_a_tflite_file_is_timed_against_the_float_one_too(tmp_path):
    x = np.random.default_rng(0).standard_normal((64, 64), "f4")
    edge8.export(nn.Sequential(nn.Linear(64, 64), nn.SiLU()), model := tmp_path / "net.onnx", x)
    result = edge8.quantize(model, x)
    for report in (result.report, edge8.compare(model, [*result.files.values()], x)):
        standard, lite = (file.speed for file in report.files)
        assert standard.float_tflite_speedup is None
        assert lite.float_tflite_p50 > 0 and lite.float_tflite_speedup.value > 0
        assert "over float TFLite" in str(report)
