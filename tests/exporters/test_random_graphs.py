"""Seeded random networks agree in torch, in the canonical graph, and in every written file."""

import pytest
import torch
from graph_checks import check_float, check_int8, normal, sqnr, traced
from random_graphs import SEEDS, RandomNetwork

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
