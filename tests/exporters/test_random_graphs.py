"""Seeded random networks agree in torch, in the canonical graph, and in every written file."""

import numpy as np
import pytest
import torch
from graph_checks import check_float, check_int8, normal, sqnr, traced
from random_graphs import SEEDS, RaggedNetwork, RandomNetwork
from small_networks import canonical

from edge8.calibration.equalization.apply import equalize
from edge8.calibration.equalization.fit import Equalization
from edge8.calibration.equalization.groups import find_groups
from edge8.exporters.graph.checking import float_run
from edge8.exporters.runtimes.open import open_file


def exported(seed, folder):
    model = RandomNetwork(seed)
    batch = {"input": [0]} if seed % 3 == 0 else None
    opset, x = [12, 13, 17, 20][seed % 4], normal(*model.shape)
    return model, traced(model, folder / "m.onnx", x, opset, dynamic_axes=batch)


@pytest.mark.parametrize("seed", SEEDS)
def test_float_files(seed, tmp_path):
    model, source = exported(seed, tmp_path)
    x = normal(*model.shape)
    check_float(source, {"input": x}, tmp_path)
    (found,) = open_file(tmp_path / "float.tflite").run({"input": x})
    assert sqnr(model(torch.from_numpy(x)).detach(), found) > 80


@pytest.mark.parametrize("seed", SEEDS)
def test_int8_files(seed, tmp_path):
    model, source = exported(seed, tmp_path)
    settings = {"precision": ["int8", "auto"][seed % 2], "io": ["int8", "float", "float"][seed % 3]}
    check_int8(source, model, normal(8, *model.shape[1:]), 22, **settings)


@pytest.mark.parametrize("seed", range(12))
def test_every_equalization_holds_at_any_length_and_broadcast(seed):
    model = RaggedNetwork(seed)
    data = [
        {"x": normal(1, 8, n, seed=n), "mask": (normal(1, 1, n, seed=n) > -1).astype("f4")}
        for n in range(9, 25)
    ]
    graph, samples = canonical(model, data)
    random = np.random.default_rng(seed)
    groups = find_groups(graph.graph)
    chosen = [
        Equalization(group, random.uniform(0.2, 5, 8), random.normal(size=8) * group.shiftable)
        for group in groups
    ]
    feed = {"x": normal(1, 8, 31), "mask": (normal(1, 1, 31) > -1).astype("f4")}
    expected = model(*map(torch.tensor, feed.values())).detach()
    assert groups and samples.ragged
    assert sqnr(expected, float_run(equalize(graph, chosen)[0])(feed)[0]) > 80
