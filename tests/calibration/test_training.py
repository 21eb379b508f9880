from dataclasses import replace

import numpy as np
import pytest
import torch
from small_networks import cnn, mlp, normal, pipeline_of, seeded, sqnr
from torch import nn

from edge8.calibration.training.augment import augmented
from edge8.calibration.training.distil import Lessons, distil
from edge8.calibration.training.loss import Teacher
from edge8.calibration.training.network import Network
from edge8.calibration.training.ranges import Rounding
from edge8.calibration.training.rounds import sizing_feeds
from edge8.exporters import progress
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.plan.rewrites.finish import finish
from edge8.exporters.plan.simulation import Simulator, straight_through
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.targets.catalogue import find_target
from edge8.exporters.write import write_file

LITERT = find_target("litert")


@pytest.fixture(scope="module")
def damaged():
    """A plan whose input range is far too narrow, and lessons for it."""
    pipeline = pipeline_of(mlp(), normal(200, 64), only_int8=True)
    plan, model = pipeline.draft(LITERT, pipeline.frontier(LITERT)[0]), pipeline.statistics.model
    name, first = next(iter(plan.choices.items()))
    narrow = replace(first, reads=(first.reads[0].times(0.4),))
    teacher = Teacher(model, sizing_feeds(model, pipeline.samples), None)
    plan = replace(plan, choices={**plan.choices, name: narrow})
    return plan, Lessons(teacher, pipeline.samples, 1)


def trained(plan, lessons, steps):
    distil(network := Network(plan, lessons.teacher.feeds), lessons, range(steps), steps)
    return network


def test_training_widens_a_range_that_is_too_narrow(damaged, tmp_path):
    fresh = normal(128, 64, seed=1)

    def accuracy(plan):
        write_file(finish(plan, {"input": fresh[:1]}), tmp_path / "a.tflite")
        found = open_file(tmp_path / "a.tflite").run({"input": fresh})[0]
        return sqnr(mlp()(torch.tensor(fresh)).detach(), found)

    assert accuracy(trained(*damaged, 120).plan()) > accuracy(damaged[0]) + 3


def test_an_interrupted_round_resumes_and_ends_as_a_whole_one_does(damaged, tmp_path):
    plan, lessons = damaged[0], replace(damaged[1], folder=tmp_path)
    totals = []

    def interrupt(_, done, total):
        totals.append(total)
        if done == 13 and total == 20:
            raise KeyboardInterrupt

    token = progress.listener.set(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            trained(plan, lessons, 20)
        resumed = trained(plan, lessons, 20)
    finally:
        progress.listener.reset(token)
    assert totals[-1] == 8
    whole = trained(*damaged, 20)
    assert any(parameter.any() for parameter in whole.parameters())
    assert all(map(torch.equal, resumed.parameters(), whole.parameters(), strict=True))
    other = trained(plan, replace(lessons, seed=1), 20)
    assert not all(map(torch.equal, other.parameters(), whole.parameters(), strict=True))
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:100])
    assert all(
        map(torch.equal, trained(plan, lessons, 20).parameters(), whole.parameters(), strict=True)
    )


def test_rounding_has_the_gradients_of_its_definition():
    encoding, x = Encoding(0.01, -28), torch.tensor(normal(500), requires_grad=True)
    ends = torch.tensor([encoding.low, encoding.high], requires_grad=True)
    weights, step = torch.tensor(normal(500, seed=1)), (ends[1] - ends[0]) / 255
    inside = (x > ends[0] - step / 2) & (x < ends[1] + step / 2)
    rounded = step * straight_through((x / step).round(), x / step)
    plain = torch.where(inside, rounded, torch.where(x < 0, ends[0], ends[1]))
    results = plain, Rounding.apply(x, ends, encoding)
    torch.testing.assert_close(*results)
    gradients = (torch.autograd.grad(y @ weights, [x, ends]) for y in results)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.ConvTranspose2d(3, 8, 2, 2)
        self.twice, self.grouped = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 16, 1, groups=2)

    def forward(self, x):
        return self.grouped(self.twice(self.twice(self.up(x).tanh()).clamp(0, 1)).relu())


@pytest.mark.parametrize("target", ["onnxruntime", "litert", "tflite-micro"])
@pytest.mark.parametrize("build", [lambda: cnn(width=16), lambda: seeded(Shared)])
def test_whatever_is_learnt_the_network_computes_its_plan(build, target):
    pipeline = pipeline_of(build(), normal(16, 3, 16, 16), only_int8=True)
    target, feed = find_target(target), pipeline.example
    plan = pipeline.draft(target, pipeline.frontier(target)[0])
    network = Network(plan, sizing_feeds(plan.model, pipeline.samples)).eval()
    with torch.no_grad():
        [before] = Simulator(plan)(feed)
        assert sqnr(before, network()(feed)[0].numpy()) > 36
        for seed, parameter in enumerate(network.parameters()):
            parameter += 0.3 * torch.tensor(normal(*parameter.shape, seed=seed))
        [after] = network()(feed)
    assert sqnr(before, after.numpy()) < 30
    assert sqnr(after, Simulator(network.plan())(feed)[0].numpy()) > 36


@pytest.mark.parametrize("shape", [(3, 24, 40), (20, 20, 1), (1, 400), (7,), (5, 30)])
def test_a_variant_is_new_and_stays_within_its_sources(shape):
    x, other = normal(*shape), normal(*shape, seed=1)
    y = augmented(x, other, np.random.default_rng(0))
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    assert not np.array_equal(x, y)
    assert min(x.min(), other.min()) <= y.min() <= y.max() <= max(x.max(), other.max())


@pytest.mark.parametrize("x", [np.arange(200), np.eye(20, dtype="f4")[None], np.zeros((0, 3))])
def test_tokens_and_masks_are_left_alone(x):
    assert augmented(x, 1 - x, np.random.default_rng(0)) is x
