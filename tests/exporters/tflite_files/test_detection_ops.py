"""Suppression, scatters, volumes and ranking, against the source on the real runtimes."""

import numpy as np
import pytest
import torch
from device_cases import Case
from graph_checks import check_float, check_int8, lite_ops, normal, parsed, traced
from layer_zoo import Program
from torch import nn
from torch.nn import functional as F

import edge8
from edge8.exporters.runtimes.open import open_file


class Suppress(torch.autograd.Function):
    """torchvision's NMS, as it is exported."""

    @staticmethod
    def forward(ctx, boxes, scores):
        return torch.tensor([[0, 0, 0], [0, 0, 1]])

    @staticmethod
    def symbolic(g, boxes, scores):
        settings = (torch.tensor([2**63 - 1]), torch.tensor([0.4]))
        return g.op(
            "NonMaxSuppression", boxes, scores, *(g.op("Constant", value_t=v) for v in settings)
        )


def best_boxes(x):
    """As Ultralytics ends a model: a threshold, the best few, suppression, and padding."""
    corners, (scores, classes) = x[0, :, :2], x[0, :, 4:].max(-1)
    boxes, sure = torch.cat([corners, corners + x[0, :, 2:4].abs() + 1], 1), scores > 1.5
    boxes, scores, classes = boxes[sure], scores[sure], classes[sure]
    kept = Suppress.apply((boxes + 9 * classes[:, None])[None], scores[None, None])[:, 2][:5]
    rows = torch.cat([boxes[kept], scores[kept].view(-1, 1), classes[kept].view(-1, 1).float()], 1)
    return F.pad(rows, (0, 0, 0, 5 - rows.shape[0]))[None], rows


def same_on_litert(source, feeds, folder):
    edge8.export(source, folder / "float.tflite", feeds[0])
    reference, runner = open_file(source), open_file(folder / "float.tflite")
    lengths = set()
    for feed in feeds:
        for wanted, found in zip(reference.run(feed), runner.run(feed), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-5, strict=True)
        lengths.add(len(wanted))
    return lengths


def test_a_detector_that_ends_in_suppression_gives_as_many_boxes_as_it_finds(tmp_path):
    source = traced(Program(best_boxes), tmp_path / "net.onnx", 2 * normal(1, 40, 7))
    feeds = [
        {"input": normal(1, 40, 7, seed=i) * size} for i, size in enumerate([2, 0.1, 0.7, 1, 0.8])
    ]
    assert {0, 5} < same_on_litert(source, feeds, tmp_path)


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_by_class(centred, tmp_path):
    text = f"""(float[1,30,4] boxes, float[1,3,30] scores) => (int64[n,3] kept)
        <int64[1] most = {{4}}, float[1] overlap = {{0.2}}, float[1] least = {{1.2}}>
        {{ sizes = Abs(boxes)
           kept = NonMaxSuppression<center_point_box={centred}>
               (sizes, scores, most, overlap, least) }}"""
    feeds = [
        {"boxes": normal(1, 30, 4, seed=i), "scores": normal(1, 3, 30, seed=i)} for i in range(6)
    ]
    assert len(same_on_litert(parsed(text, tmp_path / "net.onnx"), feeds, tmp_path)) > 1


@pytest.mark.parametrize("how", [None, "sum", "amax", "amin", "prod"])
def test_scatters_at_computed_places(how, tmp_path):
    def scatter(x, places):
        index, grid = places[..., None].expand(-1, -1, 4), x[:, :6] / 2
        return grid.scatter_reduce(1, index, x, how) if how else grid.scatter(1, index, x)

    places = np.array([[0, 3, 3, 1, 5, 0, 3, 1]])
    check_float(Program(scatter), {"x": normal(1, 8, 4), "places": places}, tmp_path)


def test_unpooling(tmp_path):
    def unpool(x, first, between):
        y, places = F.max_pool2d(first(x).relu(), 2, return_indices=True)
        return F.max_unpool2d(between(y), places, 2)

    model = Program(unpool, nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1))
    check_float(model, {"x": normal(1, 3, 8, 6)}, tmp_path)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv3d(4, 6, 3, (2, 1, 2), 1),
        lambda: nn.Conv3d(4, 4, (2, 3, 1), dilation=(2, 1, 1), groups=4),
        lambda: nn.ConvTranspose3d(4, 6, 3, 2, 1, 1, groups=2),
    ],
)
def test_convolutions_of_volumes(layer, tmp_path):
    model, x = layer().eval(), normal(32, 4, 5, 6, 7)
    check_float(model, {"input": x[:1]}, tmp_path)
    result = check_int8(model, model, x, 30, targets=["litert", "tflite-micro"], precision="int8")
    assert "DEQUANTIZE" not in lite_ops(result.files["tflite-micro"])


@pytest.mark.parametrize("target", ["tflite-micro", "ethos-u55", "qnn"])
def test_integer_targets_rank(target, tmp_path):
    case = Case(Program(lambda x, layer: layer(x).topk(4, 1), nn.Linear(6, 3)), x=normal(40, 20, 6))
    values, places = open_file(case.write(target, tmp_path)).run(case.data)
    with torch.no_grad():
        scores = case.module.layers[0](torch.from_numpy(case.data["x"]))
    np.testing.assert_allclose(values, scores.topk(4, 1).values, atol=0.06)
    np.testing.assert_allclose(values, np.take_along_axis(scores.numpy(), places, 1), atol=0.06)
    assert np.diff(np.sort(places, 1), axis=1).all()


@pytest.mark.parametrize("target", ["tflite-micro", "ethos-u55", "qnn"])
def test_integer_targets_take_norms_over_several_axes(target, tmp_path):
    model = Program(lambda x, layer: layer(x).norm(dim=(2, 3)), nn.Conv2d(3, 8, 1))
    case = Case(model, x=normal(40, 3, 7, 9))
    assert case.sqnr(case.write(target, tmp_path)) > 35


def test_a_refusal_names_the_attribute(tmp_path):
    text = """(float[1,3,4] x) => (float[3,1,1,2] y)
        { y = RNN<hidden_size=2, activation_alpha=[0.5]>(x, w, r) }"""
    source = parsed(
        text.replace("3,1,1,2", "1,1,3,2"),
        tmp_path / "net.onnx",
        w=normal(1, 2, 4),
        r=normal(1, 2, 2),
    )
    with pytest.raises(edge8.Edge8Error, match="form of it with the attribute activation_alpha"):
        edge8.export(source, tmp_path / "net.tflite")
