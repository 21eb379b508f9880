from dataclasses import replace

import numpy as np
import pytest
from small_networks import (
    canonical,
    cnn,
    normal,
    pipeline_of,
    plan_at,
    seeded,
    uneven,
)
from torch import nn

from edge8.exporters.graph.evaluate import Evaluator
from edge8.exporters.graph.program import Program
from edge8.exporters.plan.plan import Plan
from edge8.exporters.plan.rewrites.finish import finish
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.targets.catalogue import find_target
from edge8.exporters.write import write_file


def with_and_without(network, data, folder, only_int8):
    pipeline, target = pipeline_of(network, data, only_int8=only_int8), find_target("onnxruntime")
    for name, variant in (("with", target), ("without", replace(target, rewrites=()))):
        plan = plan_at(pipeline, variant, len(pipeline.frontier(target)) // 3)
        write_file(plan, folder / f"{name}.onnx")
        runner = open_file(folder / f"{name}.onnx")
        yield plan, runner, runner.run({runner.inputs[0].name: data[:1]})[0]


@pytest.mark.parametrize("only_int8", [False, True])
def test_padded_channels_change_no_result(tmp_path, only_int8):
    network = cnn(nn.Hardswish, width=136)
    uneven(network[0], network[2].expand[0], 10)
    (plan, _, after), (_, _, before) = with_and_without(
        network, normal(32, 3, 16, 16), tmp_path, only_int8
    )
    groups = max(node.attributes.get_int("group") or 0 for node in plan.model.graph)
    assert groups == 144 or not only_int8
    np.testing.assert_allclose(after, before, atol=1e-5)


def test_a_residual_norm_stays_out_of_the_slow_fused_kernel(tmp_path):
    network = seeded(lambda: nn.TransformerEncoderLayer(64, 2, 128, batch_first=True))
    (_, ours, after), (_, plain, before) = with_and_without(
        network, normal(16, 8, 64), tmp_path, False
    )
    fused = ["SkipLayerNormalization" in {op.op for op in r.placement()} for r in (ours, plain)]
    assert fused == [False, True]
    np.testing.assert_allclose(after, before, atol=0.05)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(8, 8, 7, padding=3, groups=8), (8, 8, 8)),
        (lambda: nn.Conv2d(4, 4, (6, 9), (2, 3), (1, 5), (2, 1), groups=4), (4, 19, 17)),
        (lambda: nn.Conv1d(4, 4, 31, padding=15, groups=4), (4, 40)),
    ],
)
def test_a_split_kernel_gives_the_same_result(tmp_path, layer, shape):
    model, samples = canonical(seeded(layer), normal(1, *shape))
    feed = next(samples.batches(1))
    plan = finish(Plan(Program.of(model), find_target("litert")), feed)
    write_file(plan, tmp_path / "split.tflite")
    taps = [node.inputs[1].shape[2:] for node in plan.model.graph if node.op_type == "Conv"]
    assert max(map(np.prod, taps)) <= 25
    found = open_file(tmp_path / "split.tflite").run(feed)[0]
    np.testing.assert_allclose(found, Evaluator(model)(feed)[0], atol=1e-5)
