from types import SimpleNamespace

import numpy as np
import pytest
from runtime_files import float_onnx, images, int8_tflite, qdq_onnx

from edge8.exporters.runtimes import session
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.runtimes.session import KernelTime, Settings
from edge8.reports.profiling import rounds
from edge8.reports.profiling.bundle import run_here
from edge8.reports.profiling.rounds import interleave
from edge8.reports.profiling.timing import Latency, item_with_inputs, latencies, time_files


def time_ops(path, feed, like=None):
    item = item_with_inputs(open_file(path, like=like), feed, path.with_name("inputs.npz"))
    ops, _ = run_here("time_per_op", [item], Settings(1, seconds=2))
    return [KernelTime(**op) for op in ops]


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when a call spends it."""
    clock = SimpleNamespace(now=0.0, order="")
    for module in (rounds, session):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def call(name, warm, cold):
        def run():
            clock.now += warm if clock.order.endswith(name) else cold
            clock.order += name

        return run

    clock.call = call
    return clock


def test_files_take_turns_and_are_timed_with_warm_caches(clock):
    slow, fast = latencies(
        interleave([clock.call("a", 0.004, 0.009), clock.call("b", 0.001, 0.006)], 1)
    )
    assert clock.order.endswith("aabb" * slow.runs)
    assert (slow.p50, fast.p99, fast.ratio) == pytest.approx((4, 1, 0.25))
    assert 1 <= clock.now <= 1.02


def test_a_slow_file_still_gets_enough_rounds_for_an_interval(clock):
    assert latencies(interleave([clock.call("a", 10, 10)], 1))[0].runs == 6


@pytest.mark.parametrize("rounds", [6, 15, 200])
def test_the_interval_holds_the_true_ratio_95_times_in_100(rounds):
    random, hits = np.random.default_rng(0), []
    for _ in range(600):
        first, second = random.lognormal(0, 0.5, rounds) * random.lognormal(0, 0.1, (2, rounds))
        latency = Latency.of(0.4 * second, first)
        hits.append(latency.ratio_low <= 0.4 <= latency.ratio_high)
    assert 0.93 <= np.mean(hits) <= 0.99


def test_real_files_are_timed(tmp_path):
    reference = open_file(float_onnx(tmp_path / "float.onnx"))
    other = open_file(int8_tflite(tmp_path / "a.tflite"), like=reference)
    first, second = time_files([reference, other], images(1), seconds=0.05)
    assert first.ratio == 1
    assert 0 < second.p50 <= second.p90 <= second.p99
    assert second.ratio_low <= second.ratio <= second.ratio_high


def test_onnx_ops_are_those_that_run(tmp_path):
    path = qdq_onnx(tmp_path / "a.onnx")
    timed = time_ops(path, images(1))
    assert sorted(op.name for op in timed if op.op in ("QLinearConv", "Tanh")) == sorted(
        op.name for op in open_file(path).placement() if op.kernel != "other"
    )


def test_litert_ops_are_named_inside_and_outside_xnnpack(tmp_path):
    reference = open_file(float_onnx(tmp_path / "float.onnx", size=(64, 64)))
    path = int8_tflite(tmp_path / "a.tflite", "HARD_SWISH", size=(64, 64))
    timed = time_ops(path, images(1, (64, 64)), like=reference)
    assert [(op.name, op.op, op.delegated) for op in timed] == [
        ("features@0231", "CONV_2D", True),
        ("Identity", "HARD_SWISH", False),
    ]
    assert timed[1].ms > 0
