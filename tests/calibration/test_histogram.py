import numpy as np
import pytest
import torch
from small_networks import normal, seeded, statistics_of

from edge8.calibration.statistics.histogram import Histogram
from edge8.exporters.ops.function import Function, spelling


def histogram_of(values, sensitivity=None, function=None):
    histogram = Histogram(function and Function(function, spelling(function, 0.0)))
    for seed in range(64):
        gradient = normal(len(values), seed=seed + 1) * (1 if sensitivity is None else sensitivity)
        histogram.add(torch.tensor(values), torch.tensor(gradient, dtype=torch.float32))
    return histogram


def test_the_predicted_noise_is_the_real_one():
    values = normal(20_000)
    encoding, noise = histogram_of(values).best
    assert noise == pytest.approx(np.square(encoding.round(values) - values).sum(), rel=0.2)


@pytest.mark.parametrize(("felt", "low", "high"), [(0.0, 3, 6), (1.0, 450, 510)])
def test_an_outlier_is_clipped_only_if_the_output_does_not_feel_it(felt, low, high):
    values = np.append(normal(5_000), np.float32(500))
    encoding, _ = histogram_of(values, np.append(np.ones(5_000), felt)).best
    assert low < encoding.high < high


@pytest.mark.parametrize(("function", "edge"), [("hardswish", -3), ("gelu", -3), ("relu", 0)])
def test_a_flat_tail_is_clipped_for_free(function, edge):
    values = np.random.default_rng(0).uniform(-60, 4, 20_000).astype(np.float32)
    encoding, _ = histogram_of(values, function=function).best
    assert edge - 2 < encoding.low <= edge + 0.1
    assert encoding.high > 3.8


@pytest.mark.parametrize("mask", [-np.inf, -3.4e38])
def test_a_mask_never_enters_a_range(mask):
    histogram = histogram_of(np.append(normal(100), np.float32(mask)), np.append(np.ones(100), 0))
    assert histogram.masked
    assert histogram.best[0].low > -5


def test_a_tensor_of_zeros_gets_a_finite_scale():
    encoding, noise = histogram_of(np.zeros(10, np.float32)).best
    assert (0 < encoding.scale < 1, encoding.round(0.0), noise) == (True, 0, 0)


def test_a_lone_outlier_is_not_clipped_for_its_lucky_gradient():
    histogram = histogram_of(normal(100))
    histogram.add(torch.tensor([80.0]), torch.tensor([1e-4]))
    assert histogram.best[0].high > 70


@pytest.mark.parametrize("name", ["silu", "hardswish", "tanh"])
def test_a_result_that_follows_its_input_gets_the_range_of_its_own_histogram(name):
    values = 3 * normal(20_000)
    through = histogram_of(values, function=name)
    results = through.function.at(values).astype(np.float32)
    followed = Histogram()
    followed.extend(torch.tensor(results))
    followed.follow(through)
    (found, predicted), (own, _) = followed.best, histogram_of(results).best
    noise = np.square(found.round(results) - results).sum()
    assert noise < 1.1 * np.square(own.round(results) - results).sum()
    assert predicted == pytest.approx(noise, rel=0.4)


def test_a_fixed_batch_gives_each_sample_a_probe_in_the_same_unit():
    layer, x = seeded(lambda: torch.nn.Linear(16, 64)), normal(32, 16)
    statistics = statistics_of(torch.export.export(layer, (torch.tensor(x[:16]),)), x)
    histogram = statistics.plain[statistics.model.graph.outputs[0]].histogram
    weight = float(layer(torch.tensor(x)).detach().var(0).reciprocal().mean())
    assert histogram.sensitivity == pytest.approx(weight, rel=0.1)
    assert histogram._sums.any((1, 2)).all()
