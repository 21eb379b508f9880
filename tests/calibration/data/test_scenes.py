import numpy as np
import pytest
from small_networks import normal

from edge8.calibration.data.read import read_samples
from edge8.calibration.data.scenes import with_scenes
from edge8.split import hold_back


def scenes(x, labels=None):
    return with_scenes(read_samples(np.float32(x), None, labels=labels))


@pytest.mark.parametrize(
    "x",
    [
        np.linspace(0, 1, 100)[:, None],
        1000 + normal(100, 8),
        normal(100, 500) * np.logspace(-4, 0, 100)[:, None],
        normal(100, 3, 64) + np.float32([0, 0, 981])[:, None],
        np.eye(100),
    ],
    ids=["one feature", "offset", "loud and quiet", "gravity", "one-hot"],
)
def test_samples_that_only_look_alike_are_distinct(x):
    assert scenes(x).distinct == 100


@pytest.mark.parametrize("count", [1, 2, 40])
def test_the_frames_of_a_scene_are_one_sample_and_stay_on_one_side(count):
    frames = normal(count, 3, 32, 32).repeat(6, 0) + 0.02 * normal(6 * count, 3, 32, 32, seed=1)
    samples = scenes(np.random.default_rng(0).permutation(frames))
    kept, held = hold_back(samples)
    assert samples.distinct == count and len(held)
    assert count == 1 or {*kept.scenes}.isdisjoint(held.scenes)


def test_holding_back_leaves_each_class_its_share():
    labels = np.repeat([0, 1, 2], [189, 10, 1])
    kept, held = hold_back(scenes(normal(200, 8), labels))
    assert np.bincount(kept.labels).tolist() == [151, 8, 1] and len(held) == 40
