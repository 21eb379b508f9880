import json

import numpy as np
import pytest
from small_networks import cnn, normal
from torch import nn

import edge8
from edge8.calibration.precision.fitting import fit_rates
from edge8.exporters.targets.catalogue import TARGETS
from edge8.exporters.targets.costs import CostTable, CostTables

IMAGES = normal(40, 3, 32, 32)


def test_the_fit_finds_a_slow_kernel_on_a_slow_machine():
    target, random = TARGETS["litert"], np.random.default_rng(0)
    kinds = ["pointwise/int8/mac", "depthwise/int8/mac", "narrow/Mul: broadcast"]
    truth = dict(zip(kinds, (5, 5, 20) * np.array([*map(target.usual_rate, kinds)]), strict=True))
    works = [{kind: random.uniform(0, 1e6) / truth[kind] for kind in kinds} for _ in range(40)]
    times = [sum(truth[kind] * work[kind] for kind in kinds) for work in works]
    times[0] *= 2  # the machine was disturbed
    rates, _ = fit_rates(target, works, times)
    assert {kind: rates[kind] for kind in kinds} == pytest.approx(truth, rel=0.03)
    assert rates["wide/Gelu"] == pytest.approx(5 * target.usual_rate("wide/Gelu"), rel=0.7)


def test_a_table_is_measured_and_then_planned_with(tmp_path, monkeypatch):
    monkeypatch.setattr("edge8.costing.SPECIMENS", {lambda: cnn(nn.ReLU): (3, 32, 32)})
    monkeypatch.setattr("edge8.costing.SECONDS", 0.05)
    made = edge8.costs("litert", out=(path := tmp_path / "costs.json"))
    assert CostTables.load(path) == made

    def depthwise_kernel(int8_cost):
        record = json.loads(path.read_text())
        record["tables"]["litert"]["rates"]["depthwise/int8/mac"] = int8_cost
        path.write_text(json.dumps(record))
        hardware = edge8.Hardware(costs=path)
        plan = edge8.quantize(cnn(nn.ReLU), IMAGES, "litert", hardware=hardware, effort="fast")
        nodes = json.loads(plan.plans["litert"])["nodes"]
        return next(node["kernel"] for node in nodes if node["module"] == "2.mix.0")

    assert (depthwise_kernel(0), depthwise_kernel(1000)[:5]) == ("int8", "float")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CostTables({"onnxruntime": CostTable("", "", 0, {})}).to_json(), "no table for litert"),
        (CostTables({"litert": CostTable("", "", 0, {"call": -1})}).to_json(), "not a table"),
        ("{}", "not a table"),
    ],
)
def test_a_table_that_does_not_suit_is_refused(tmp_path, text, message):
    (path := tmp_path / "costs.json").write_text(text)
    with pytest.raises(edge8.Edge8Error, match=message):
        edge8.quantize(cnn(), IMAGES, "litert", hardware=edge8.Hardware(costs=path))


def test_only_processors_can_be_timed():
    with pytest.raises(edge8.Edge8Error, match="ethos-u55 cannot be timed"):
        edge8.costs("ethos-u55")
