import numpy as np
import pytest
import torch
from small_networks import canonical, cnn, mlp, normal, seeded, sqnr, statistics_of, uneven
from torch import nn

from edge8.calibration.equalization.apply import equalize
from edge8.calibration.equalization.fit import Equalization
from edge8.calibration.equalization.groups import find_groups
from edge8.exporters.graph.evaluate import Evaluator
from edge8.models import GatedFeedForward


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Linear(16, 16), layer, nn.RMSNorm(16), GatedFeedForward(16))


@pytest.mark.parametrize(
    ("network", "shape"),
    [
        (cnn, (3, 12, 12)),
        (lambda: cnn(nn.ReLU), (3, 12, 12)),
        (lambda: seeded(encoder), (5, 16)),
    ],
)
def test_any_equalization_of_every_group_leaves_the_outputs_alone(network, shape):
    model, samples = canonical(network(), normal(2, *shape))
    random, equalizations = np.random.default_rng(0), []
    for group in find_groups(model.graph):
        value, axis = next(iter(group.axes.items()))
        count = value.shape[axis]
        shift = random.normal(size=count) * group.shiftable
        equalizations.append(Equalization(group, random.uniform(0.2, 1, count), shift))
    feed = next(samples.batches(1))
    expected, found = (
        Evaluator(m)(feed)[0].numpy() for m in (model, equalize(model, equalizations)[0])
    )
    assert len(equalizations) > 4
    assert sqnr(expected, found) > 90


def test_uneven_channels_are_equalized_for_free_through_relu():
    network = mlp(nn.ReLU)
    uneven(network[0], network[2])
    statistics = statistics_of(network, normal(256, 64))
    [equalization] = [
        equalization for equalization in statistics.equalizations if not equalization.group.borders
    ]
    hidden = equalization.group.readers[0].inputs[0]
    plain, equalized = (
        statistics.variant(hidden, side).histogram.best[1] for side in (False, True)
    )
    assert equalized < plain / 100


def test_even_channels_are_left_alone():
    network = seeded(lambda: nn.Linear(64, 64))
    assert not statistics_of(
        network, torch.rand(1024, 64, generator=torch.manual_seed(0)) - 0.5
    ).equalizations
