from dataclasses import replace

import torch
from small_networks import canonical, mlp, normal, sqnr

from edge8.calibration.pipeline import EFFORTS, calibrate
from edge8.calibration.precision.frontier import Frontier
from edge8.calibration.precision.planner import Ports, make_plan
from edge8.calibration.training.refine import refine
from edge8.exporters.plan.rewrites.finish import finish
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.targets.litert import LITERT
from edge8.exporters.write import write_file


def test_refinement_widens_a_range_that_is_too_narrow(tmp_path):
    network, fresh = mlp(), normal(256, 64, seed=1)
    model, samples = canonical(network, normal(400, 64))
    statistics = calibrate(model, samples, EFFORTS["default"])
    plan = make_plan(
        statistics, LITERT, Frontier(statistics, LITERT, only_int8=True)[0], Ports(), {}
    )
    name, first = next(iter(plan.choices.items()))
    narrow = replace(first, reads=(first.reads[0].times(0.5),))
    damaged = replace(plan, choices={**plan.choices, name: narrow})

    def accuracy(plan):
        write_file(finish(plan, {"input": fresh}), tmp_path / "a.tflite")
        found = open_file(tmp_path / "a.tflite").run({"input": fresh})[0]
        return sqnr(network(torch.tensor(fresh)).detach(), found)

    assert accuracy(refine(damaged, samples)) > accuracy(damaged) + 3
