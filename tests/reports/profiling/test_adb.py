"""Against a stand-in adb, and a stand-in benchmark_model that prints in the real one's format."""

import os
import sys

import numpy as np
import pytest
from runtime_files import Tflite, float_onnx, images, int8_tflite

from edge8.exporters.errors import Edge8Error
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.runtimes.session import Settings
from edge8.reports.profiling.benchmark_log import BenchmarkLog
from edge8.reports.profiling.devices import find_device, profile_files

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-ins are sh scripts")

ADB = r"""#!/bin/sh
if [ "$1" = -s ]; then
  [ "$2" = phone:5555 ] || { echo "adb: device '$2' not found" >&2; exit 1; }
  shift 2
fi
on_phone() { printf %s "$1" | sed "s|/data/local/tmp|$PHONE|g"; }
case $1 in
  push) cp "$2" "$(on_phone "$3")" ;;
  shell) sh -c "$(on_phone "$2")" ;;
esac
"""
GETPROP = """#!/bin/sh
case $1 in *ct.model) echo Phone ;; *soc*) echo Chip ;; *release) echo 15 ;; *) echo arm64 ;; esac
"""
BENCHMARK = r"""#!/bin/sh
printf '%s\n' "$@" >> "$PHONE/../arguments"
case $4 in *files=*) cp "${4##*:}" "$PHONE/../input" ;; esac
grep -q TFL3 "${1#--graph=}" || { echo "ERROR: Failed to load model" >&2; exit 1; }
case $1 in *0.tflite) us=1.2e+06 ;; *) us=300000 ;; esac
echo "INFO: Inference timings in us: Init: 2500, First inference: 1500000, \
Warmup (avg): 1.3e+06, Inference (avg): $us"
echo "INFO: Memory footprint delta from the start of the tool (MB): init=3.5 overall=10"
row() { printf '\t%24s\t 0.100\t %s\t 50.000%%\t 50.000%%\t 0.000\t 1\t%s\n' "$@"; }
echo "INFO: Profiling Info for Benchmark Initialization:"
echo "=== Run Order ==="
row AllocateTensors 9.000 AllocateTensors/0
echo "INFO: Operator-wise Profiling Info for Regular Benchmark Runs:"
echo "=== Run Order ==="
printf '\t[node type]\t[first]\t[avg ms]\t[%%]\t[cdf%%]\t[mem KB]\t[times called]\t[Name]\n'
case $* in
  *absent.so*) row CONV_2D 0.750 "[features]:0" ;;
  *external_delegate_path*) row "Vx Delegate" 0.750 "[features]:2" ;;
  *) row "Convolution (NHWC, QC8) IGEMM" 0.750 "Delegate/Convolution (NHWC, QC8) IGEMM:0" ;;
esac
row HARD_SWISH 0.250 "[Identity]:1"
echo "=== Top by Computation Time ==="
row HARD_SWISH 0.250 "[Identity]:1"
"""


@pytest.fixture
def phone(tmp_path, monkeypatch):
    """The folder that stands for the phone's /data/local/tmp."""
    for name, text in (("adb", ADB), ("getprop", GETPROP), ("benchmark_model", BENCHMARK)):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "phone").mkdir()
    monkeypatch.setenv("PHONE", str(tmp_path / "phone"))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    return tmp_path / "phone"


def profile(phone, paths=None, on="adb://phone:5555", **settings):
    paths = paths or [int8_tflite(phone.parent / "a.tflite", "HARD_SWISH")]
    device = find_device(on, benchmark_model=phone.parent / "benchmark_model")
    return profile_files(paths, device, Settings(seconds=0.01, **settings))


def test_two_files_are_interleaved_and_nothing_is_left(phone, tmp_path):
    paths = [int8_tflite(tmp_path / name, "HARD_SWISH") for name in ("it's a.tflite", "$b.tflite")]
    result = profile(phone, paths, threads=3)
    first, second = result.files
    assert (result.machine.processor, result.machine.system) == ("Phone (Chip)", "Android 15 arm64")
    assert (first.load_ms, first.first_run_ms, first.latency.p50) == (2.5, 1500, 1200)
    assert (second.latency.ratio, second.ran_on) == (0.25, "CPU")
    assert first.peak_memory_mb == pytest.approx(10.49, abs=0.01)
    assert [op.delegated for op in first.placement] == [True, False]
    assert [(op.name, op.ms) for op in first.ops] == [("", 0.75), ("Identity", 0.25)]
    arguments = (tmp_path / "arguments").read_text().splitlines()
    assert [line[-8] for line in arguments if line.startswith("--graph")][:4] == list("0101")
    assert "--num_threads=3" in arguments
    assert not list(phone.iterdir())


def test_a_delegate_that_takes_part(phone, tmp_path):
    result = profile(phone, delegate="/vendor/lib vx;.so", options={"a": "1", "b": "it's"})
    assert result.files[0].ran_on == "lib vx;.so and CPU (1 op on the CPU)"
    arguments = (tmp_path / "arguments").read_text().splitlines()
    assert "--external_delegate_path=/vendor/lib vx;.so" in arguments
    assert "--external_delegate_options=a:1;b:it's" in arguments


def test_it_runs_on_the_users_sample_or_on_valid_indices(phone, tmp_path):
    path, feed = int8_tflite(tmp_path / "a.tflite", "HARD_SWISH", name="a,b:0"), images(1)
    feed = {"a,b:0": feed["image"].transpose(0, 2, 3, 1)}
    device = find_device("adb", benchmark_model=tmp_path / "benchmark_model")
    profile_files([path], device, Settings(seconds=0.01), feed)
    (stored,) = open_file(path).stored_inputs(feed)
    assert (tmp_path / "input").read_bytes() == stored.tobytes()
    shape = f"--input_layer_shape={','.join(map(str, stored.shape))}"
    assert {"--input_layer=input0", shape} <= {*(tmp_path / "arguments").read_text().split()}

    file = Tflite()
    ids, table = file.tensor("ids", [1, 8], "int32"), file.tensor("t", [2, 4], data=np.ones((2, 4)))
    rows = file.op("GATHER", [table, ids], file.tensor("y", [1, 8, 4]))
    profile(phone, [file.save(tmp_path / "b.tflite", [ids], [rows])])
    assert np.fromfile(tmp_path / "input", "i4").tolist() == [1] * 8


def test_an_option_that_the_tool_would_drop_is_refused(phone):
    with pytest.raises(Edge8Error, match="would drop the option with 'npu:0'"):
        profile(phone, delegate="vx.so", options={"device": "npu:0"})


def test_a_silent_fallback_is_an_error(phone):
    with pytest.raises(Edge8Error, match="took no op"):
        profile(phone, delegate="absent.so")


def test_a_failure_is_told_and_leaves_nothing(phone, tmp_path):
    (tmp_path / "bad.tflite").write_bytes(b"not a model")
    with pytest.raises(Edge8Error, match=r"bad\.tflite: .*not a TFLite file"):
        profile(phone, [tmp_path / "bad.tflite"], on="adb")
    assert not list(phone.iterdir())


def test_the_devices_own_tool_is_found(phone, tmp_path):
    with pytest.raises(Edge8Error, match="--benchmark-model"):
        find_device("adb").check()
    (tmp_path / "benchmark_model").rename(phone / "benchmark_model")
    path = int8_tflite(tmp_path / "a.tflite", "HARD_SWISH")
    assert profile_files([path], find_device("adb"), Settings(seconds=0.01)).files[0].load_ms == 2.5
    assert [file.name for file in phone.iterdir()] == ["benchmark_model"]


def test_what_adb_cannot_do_is_refused(phone, tmp_path):
    with pytest.raises(Edge8Error, match="device 'other' not found"):
        profile(phone, on="adb://other")
    with pytest.raises(Edge8Error, match="not an adb address"):
        profile(phone, on="adb://-d")
    with pytest.raises(Edge8Error, match=r"runs only \.tflite"):
        profile(phone, [float_onnx(tmp_path / "a.onnx")])


def test_a_table_with_a_start_column():
    log = BenchmarkLog.parse(
        "Inference timings in us: Init: 1, First inference: 2, "
        "Warmup (avg): 3, Inference (avg): 4\r\n"
        "Operator-wise Profiling Info for Regular Benchmark Runs:\r\n=== Run Order ===\r\n"
        "\t CONV_2D\t 0.066\t 87.754\t 60.957\t 2.066%\t 2.066%\t 0.000\t 1\t[a b:0]:12\r\n"
    )
    assert [(row.op, row.ms, row.node) for row in log.rows] == [("CONV_2D", 60.957, 12)]
