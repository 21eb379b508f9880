"""`edge8.export`: a float file, checked against its source."""

import numpy as np
import pytest
import torch
from graph_checks import normal, parsed, sqnr, traced
from torch import nn

import edge8
from edge8.exporters.runtimes.open import open_file


@pytest.fixture
def model():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.SiLU(), nn.Flatten(), nn.Linear(144, 5)).eval()


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_a_module_is_exported_at_the_shape_of_its_data(model, suffix, tmp_path):
    x = normal(2, 3, 8, 8)
    path = tmp_path / f"out{suffix}"
    assert edge8.export(model, path, x) > 90
    (found,) = open_file(path).run({"input": x})
    assert sqnr(model(torch.from_numpy(x)).detach(), found) > 90


def test_a_file_needs_no_data_and_takes_its_batch_from_the_options(model, tmp_path):
    source = traced(model, tmp_path / "m.onnx", normal(1, 3, 8, 8), dynamic_axes={"input": [0]})
    options = edge8.DataOptions(shapes={"input": (3, 3, 8, 8)})
    assert edge8.export(source, tmp_path / "m.tflite", options=options) > 90
    assert open_file(tmp_path / "m.tflite").inputs[0].shape == (3, 3, 8, 8)


def test_equal_infinities_are_no_error(tmp_path):
    text = "(float[1,2] x) => (float[1,2] y) { y = Add(x, mask) }"
    source = parsed(text, tmp_path / "m.onnx", mask=np.float32([0, -np.inf]))
    assert edge8.export(source, tmp_path / "m.tflite") > 90


def test_a_file_that_differs_from_its_source_is_not_written(model, tmp_path, monkeypatch):
    monkeypatch.setattr("edge8.exporters.ops.layers.fixed", lambda w, _: 2 * w.data)
    source = traced(model, tmp_path / "m.onnx", normal(1, 3, 8, 8))
    (tmp_path / "m.tflite").write_text("earlier")
    with pytest.raises(edge8.Edge8Error, match="differs from the source"):
        edge8.export(source, tmp_path / "m.tflite")
    assert (tmp_path / "m.tflite").read_text() == "earlier"
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(("name", "message"), [("m.pb", "names no format"), ("m.onnx", "input")])
def test_a_bad_destination_is_refused(model, name, message, tmp_path):
    source = traced(model, tmp_path / "m.onnx", normal(1, 3, 8, 8))
    content = source.read_bytes()
    with pytest.raises(edge8.Edge8Error, match=message):
        edge8.export(source, tmp_path / name)
    assert source.read_bytes() == content


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_a_nearest_resize_picks_the_rows_that_torch_picks(suffix, tmp_path):
    assert edge8.export(nn.Upsample((16, 26)), tmp_path / f"up{suffix}", normal(1, 2, 14, 22)) > 120
