import numpy as np
import pytest
import torch
from small_networks import canonical, normal, seeded, sqnr, statistics_of
from torch import nn

from edge8.calibration.rounding.moments import Moments
from edge8.calibration.rounding.weights import round_layer
from edge8.exporters.ops.layers import is_layer, weight_matrix
from edge8.exporters.plan.encoding import Encoding


def first_layer(model):
    return next(filter(is_layer, model.graph))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (2, 1), (2, 1), groups=2), (4, 9, 7)),
        (lambda: nn.Conv2d(5, 5, 3, padding=1, groups=5), (5, 5, 5)),
        (lambda: nn.Conv1d(3, 4, 5, stride=2, padding=2), (3, 20)),
    ],
)
def test_the_mean_patch_gives_the_mean_output(layer, shape):
    layer, x = seeded(layer), normal(1, *shape) + 1
    node = first_layer(canonical(layer, x)[0])
    y = layer(torch.tensor(x)).detach().flatten(2)[0].T
    moments = Moments(node, batches=1)
    moments.add(torch.tensor(x), np.ones(len(y)), 1.0, held_out=False)
    moments.finish()
    weight = weight_matrix(node).reshape(len(moments.mean), -1, moments.mean.shape[1])
    found = np.einsum("gok,gk->go", weight, moments.mean).ravel() + layer.bias.detach().numpy()
    np.testing.assert_allclose(found, y.mean(0), atol=1e-5)


@pytest.mark.parametrize("groups", [1, 2])
def test_covariances_are_in_the_order_of_the_weights(groups):
    layer, x = seeded(lambda: nn.Conv2d(4, 6, (3, 2), groups=groups)), normal(1, 4, 4, 4).cumsum(3)
    node = first_layer(canonical(layer, x)[0])
    patches = nn.functional.unfold(torch.tensor(x), (3, 2))[0].numpy()
    expected = [np.cov(part, bias=True) for part in np.split(patches, groups)]
    for correlated in (False, True):
        moments = Moments(node, batches=1, correlated=correlated)
        moments.add(torch.tensor(x), np.ones(patches.shape[1]), 0.0, held_out=False)
        moments.finish()
        np.testing.assert_allclose(moments.variance, [*map(np.diag, expected)], atol=1e-5)
    np.testing.assert_allclose(moments.covariances[0], expected, atol=1e-5)


def test_compensation_beats_nearest_rounding_on_new_correlated_inputs():
    layer, mixing = seeded(lambda: nn.Linear(96, 48)), normal(8, 96, seed=1)
    fitted, fresh = (normal(1024, 8, seed=s) @ mixing + 0.1 * normal(1024, 96) + 2 for s in (2, 3))
    statistics = statistics_of(layer, fitted)
    node = first_layer(statistics.model)

    def accuracy(moments):
        weights, bias = round_layer(node, moments, None, Encoding(0.01), bound_pairs=False)
        found = fresh @ (weights.codes * weights.scales[:, None]).T + bias
        return sqnr(layer(torch.tensor(fresh)).detach(), found)

    assert accuracy(statistics.moments[node]) > accuracy(None) + 6


@pytest.mark.parametrize("channels", [3, 16])
@pytest.mark.parametrize("compensated", [False, True])
def test_no_pair_of_weights_can_saturate_16_bits(channels, compensated):
    layer = seeded(lambda: nn.Conv2d(channels, 32, 3))
    statistics = statistics_of(layer, normal(64, channels, 8, 8).cumsum(2))
    node = first_layer(statistics.model)
    codes = round_layer(
        node, statistics.moments[node] if compensated else None, None, Encoding(1), True
    )[0].codes
    as_run = codes.transpose(0, 2, 3, 1).reshape(32, -1).astype(int)
    pairs = as_run[:, : as_run.shape[1] // 2 * 2].reshape(32, -1, 2)
    assert 100 * 255 < np.abs(255 * pairs.sum(2)).max() < 2**15


def test_a_large_bias_beside_tiny_weights_fits_32_bits():
    layer = seeded(lambda: nn.Linear(8, 4))
    with torch.no_grad():
        layer.weight[:2] *= torch.tensor([[1e-12], [0.0]])
        layer.bias[:2] = 50.0
    weights, bias = round_layer(
        first_layer(canonical(layer, normal(4, 8))[0]), None, None, Encoding(0.02), False
    )
    assert np.abs(bias / (0.02 * weights.scales)).max() < 2**31
    assert bias[:2].tolist() == [50, 50]
