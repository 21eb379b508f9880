"""Several signatures over one set of weights."""

from dataclasses import replace

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from small_networks import mlp, normal, pipeline_of

from edge8.exporters.graph.program import Program
from edge8.exporters.graph.shapes import fix_shapes
from edge8.exporters.plan.saving import SavedPlan, load_plan
from edge8.exporters.plan.simulation import Simulator
from edge8.exporters.targets.litert import LITERT
from edge8.exporters.write import write_file


def test_signatures_share_their_weights_in_the_plan_and_in_the_file(tmp_path):
    pipeline = pipeline_of(mlp(), [normal(1, length, 64) for length in range(2, 30)])
    draft = pipeline.draft(LITERT, pipeline.frontier(LITERT)[0])
    feeds = {f"length_{length}": {"input": normal(1, length, 64, seed=1)} for length in (9, 3)}
    program = Program({name: fix_shapes(draft.model, feed) for name, feed in feeds.items()})
    SavedPlan(replace(draft, program=program)).save(tmp_path / "a.plan.json")
    write_file(plan := load_plan(tmp_path / "a.plan.json"), path := tmp_path / "a.tflite")
    assert path.stat().st_size < 1.5 * 2 * 64 * 256
    for name, feed in feeds.items():
        [found] = Interpreter(str(path)).get_signature_runner(name)(**feed).values()
        [expected] = Simulator(plan, signature=name)(feed)
        np.testing.assert_allclose(found, expected, atol=0.01)
