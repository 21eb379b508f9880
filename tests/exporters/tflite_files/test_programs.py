"""What torch's exporter emits for ordinary networks reaches both files."""

import numpy as np
import pytest
import torch
from graph_checks import check_float, check_int8, lite_ops, normal, parsed, traced
from layer_zoo import FAMILIES, Family, Program, resized
from torch import nn
from torch.nn import functional as F

from edge8.exporters.errors import Edge8Error
from edge8.exporters.runtimes.open import open_file


@pytest.mark.parametrize("family", FAMILIES)
def test_float_files_match(family, tmp_path):
    model = Family(family)
    check_float(model, {"x": normal(*model.shape)}, tmp_path)


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (resized("nearest", scale_factor=2), "RESIZE_NEAREST_NEIGHBOR"),
        (resized("bilinear", size=(11, 16)), "RESIZE_BILINEAR"),
        (resized("bilinear", size=(5, 13), align_corners=True), "RESIZE_BILINEAR"),
        (resized("bilinear", scale_factor=1.4), "FULLY_CONNECTED"),
        (resized("bicubic", scale_factor=2), "FULLY_CONNECTED"),
        (lambda x: F.max_pool2d(x, 2, 1, 1, dilation=2), "MAXIMUM"),
        (lambda x: F.avg_pool2d(x, 2), "DEPTHWISE_CONV_2D"),
        (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), "AVERAGE_POOL_2D"),
        (lambda x: F.local_response_norm(x, 3, 1.0), "FULLY_CONNECTED"),
    ],
)
def test_resizing_and_pooling_in_int8(function, op, tmp_path):
    torch.manual_seed(0)
    model = Program(lambda x, a, b: b(function(a(x))), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1))
    x = normal(8, 8, 8, 8)
    result = check_int8(traced(model, tmp_path / "m.onnx", x[:1]), model, x, 25, precision="int8")
    assert op in lite_ops(result.files["litert"])


@pytest.mark.parametrize("grid", ["asymmetric", "half_pixel", "align_corners"])
@pytest.mark.parametrize("tie", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_nearest_breaks_ties_as_onnx_runtime_does(grid, tie, tmp_path):
    for length, size in np.random.default_rng(0).integers(2, 30, (5, 2)):
        text = f"""(float[1,2,{length}] x) => (float[1,2,{size}] y) {{
            y = Resize<coordinate_transformation_mode = "{grid}", nearest_mode = "{tie}">
                (x, "", "", sizes) }}"""
        source = parsed(text, tmp_path / "m.onnx", sizes=np.array([1, 2, size]))
        check_float(source, {"x": normal(1, 2, length)}, tmp_path, [".tflite"])


@pytest.mark.parametrize(
    ("op", "indices"),
    [("Gather", [[3, 0]]), ("GatherElements", [[3, 0]]), ("GatherND", [[3, 1]])],
)
def test_negative_indices_count_from_the_end_though_the_example_had_none(op, indices, tmp_path):
    result = {"Gather": "1,2,4", "GatherElements": "1,2", "GatherND": "1"}[op]
    text = f"(int64[1,2] at) => (float[{result}] y) {{ y = {op}(table, at) }}"
    source = parsed(text, tmp_path / "m.onnx", table=normal(4, 4))
    check_float(source, {"at": np.array(indices)}, tmp_path)
    feed = {"at": np.array(indices) - 4}
    found = open_file(tmp_path / "float.tflite").run(feed)
    np.testing.assert_array_equal(found, open_file(source).run(feed))


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("size", [7, 8])
def test_automatic_padding_of_a_dynamic_size(mode, size, tmp_path):
    same = f'auto_pad = "{mode}", strides = [2, 2]'
    text = f"""(float[1,2,H,W] x) => (float[1,2,?,?] y) {{
        a = Conv<{same}>(x, w) b = MaxPool<{same}, kernel_shape = [3, 2]>(a)
        y = ConvTranspose<{same}>(b, w) }}"""
    source = parsed(text, tmp_path / "m.onnx", w=normal(2, 2, 3, 3))
    check_float(source, {"x": normal(1, 2, size, 10)}, tmp_path)


def test_a_branch_that_shapes_decide_is_written_as_that_branch(tmp_path):
    text = """(float[1,T] x) => (float[1,T] y) {
        length = Shape<start = 1>(x) four = Constant<value_ints = [4]>()
        long = Greater(length, four)
        y = If<
            then_branch = yes () => (float[1,T] t) {
                k = Constant<value_float = 2.0>() t = Mul(x, k)
            },
            else_branch = no () => (float[1,T] e) { e = Neg(x) }
        >(long) }"""
    for length, op in ((6, "MUL"), (3, "NEG")):
        check_float(parsed(text, tmp_path / "m.onnx"), {"x": normal(1, length)}, tmp_path)
        assert lite_ops(tmp_path / "float.tflite") == {op: 1}


def test_every_node_that_cannot_be_written_is_named_at_once(tmp_path):
    text = """(float[1,2,4,4,4] x, int64[2] shape) => (float[?,?] y, float[?,?,?] z) {
        [volume] c = Conv(x, w) [free] y = Reshape(c, shape) [found] z = Det(x) }"""
    source = parsed(text, tmp_path / "m.onnx", w=normal(2, 2, 1, 1, 1))
    with pytest.raises(Edge8Error) as refusal:
        check_float(source, {"x": normal(1, 2, 4, 4, 4), "shape": np.array([2, 64])}, tmp_path)
    for line in (
        "Reshape 'free': its shape depends on the input",
        "Det 'found': edge8 has no TFLite form",
    ):
        assert line in str(refusal.value)
