"""Each canonical pass: what it rewrites, what it must leave, and that the values stay."""

import numpy as np
import pytest
import torch
from graph_checks import check_float, normal, ops_of, parsed, traced
from layer_zoo import Program
from torch import nn
from torch.nn import functional as F

from edge8.exporters.graph.canonical import canonicalize
from edge8.exporters.ops.layers import is_tied
from edge8.exporters.sources.load import open_source

IMAGE, TOKENS = (2, 8, 8, 8), (2, 8, 8)
GAIN = torch.linspace(0.5, 2, 8)


def conv(**settings):
    return nn.Conv2d(8, 8, 3, **settings)


def linear(width=8):
    return nn.Linear(8, width)


def trained(norm):
    for tensor in norm.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    return norm


def rms_norm(x):
    return GAIN * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def squared(x):
    return x @ x


CASES = {
    "two transposes": (lambda x: x.permute(0, 2, 3, 1).transpose(1, 2), [], IMAGE, "Transpose"),
    "needless expansion": (lambda x: x / x[..., :1].expand_as(x), [], TOKENS, "Slice Div"),
    "two expansions": (
        lambda x: x[:1].expand(2, 8, 8) * x[1:].expand(2, 8, 8), [], TOKENS,
        "Slice Slice Expand Mul",
    ),
    "idle views": (lambda x: -F.pad(x, (0, 0)).reshape(TOKENS), [], TOKENS, "Neg"),
    "as_strided": (
        lambda x: -x.as_strided(TOKENS, x.stride()), [], TOKENS, "Neg"
    ),
    "layer norm": (lambda x, a: a(x), [trained(nn.LayerNorm(8))], TOKENS, "LayerNormalization"),
    "rms norm": (rms_norm, [], TOKENS, "RMSNorm"),
    "group norm": (lambda x, a: a(x), [trained(nn.GroupNorm(2, 8))], IMAGE, "GroupNormalization"),
    "instance norm": (
        lambda x, a: a(x), [trained(nn.InstanceNorm2d(8, affine=True))], IMAGE,
        "InstanceNormalization",
    ),
    "batch norm": (
        lambda x, a, b: b(a(x)),
        [nn.ConvTranspose2d(8, 8, 2, groups=2), trained(nn.BatchNorm2d(8))],
        IMAGE, "ConvTranspose",
    ),
    "lone batch norm": (lambda x, a: a(x), [trained(nn.BatchNorm1d(8))], TOKENS, "Mul Add"),
    "zero padding": (lambda x, a: a(F.pad(x, (0, 1, 2, 0))), [conv(padding=1)], IMAGE, "Conv"),
    "other padding": (lambda x, a: a(F.pad(x, (1, 1), value=1)), [conv()], IMAGE, "Pad Conv"),
    "same padding": (lambda x, a: a(x), [conv(padding="same", bias=False)], IMAGE, "Conv"),
    "spatial mean": (lambda x: x.mean((2, 3)), [], IMAGE, "GlobalAveragePool Flatten"),
    "other mean": (lambda x: x.mean((1, 2)), [], IMAGE, "ReduceMean"),
    "layer scale": (lambda x, a: (a(x) * GAIN - GAIN) / 3, [linear()], TOKENS, "Linear"),
    "scale of rows": (lambda x, a: a(x) * GAIN[:, None], [linear()], TOKENS, "Linear Mul"),
    "scale of columns": (lambda x, a: a(x) * GAIN, [conv(padding=1)], IMAGE, "Conv Mul"),
    "scale after a transpose": (
        lambda x, a: a(x).permute(0, 2, 3, 1) * GAIN, [conv(padding=1)], IMAGE, "Conv Transpose",
    ),
    "scale of a product": (lambda x, a: a(x) @ x / 3, [linear()], TOKENS, "Linear MatMul"),
    "scale of a square": (lambda x, a: squared(a(x)) * 3, [linear()], TOKENS, "Linear MatMul Mul"),
    "shift of a product": (lambda x, a: a(x) @ x + 3, [linear()], TOKENS, "Linear MatMul Add"),
    "scale of one reader": (
        lambda x, a: (y := a(x)) * GAIN + y, [linear()], TOKENS, "Linear Mul Add",
    ),
    "split channels": (
        lambda x, a: torch.mul(*a(x).split(4, 1)), [conv()], IMAGE, "Conv Conv Mul",
    ),
    "split groups": (
        lambda x, a: torch.mul(*a(x).split(4, 1)), [conv(groups=2)], IMAGE, "Conv Split Mul",
    ),
    "norm with a residual": (
        lambda x, a, b: (y := a(x)) + b(y), [nn.LayerNorm(8), linear()], TOKENS,
        "LayerNormalization Identity Linear Add",
    ),
    "einsum with a weight": (
        lambda x, a: torch.einsum("oi,bti->bto", a.weight, x), [linear(5)], TOKENS,
        "Reshape Linear Reshape",
    ),
}  # fmt: skip


@pytest.mark.parametrize("opset", [12, 18])
@pytest.mark.parametrize("name", CASES)
def test_pass(name, opset, tmp_path):
    function, layers, shape, expected = CASES[name]
    x = normal(*shape)
    source = traced(Program(function, *layers), tmp_path / "m.onnx", x, opset)
    model = check_float(source, {"input": x}, tmp_path)
    assert [node.op_type for node in model.graph] == expected.split()


def test_group_norm_is_found_with_a_dynamic_batch_and_size(tmp_path):
    x, axes = normal(*IMAGE), {"input": [0, 2, 3]}
    source = traced(trained(nn.GroupNorm(4, 8)), tmp_path / "m.onnx", x, dynamic_axes=axes)
    model = check_float(source, {"input": normal(3, 8, 5, 6)}, tmp_path)
    assert ops_of(model) == {"GroupNormalization": 1}


def test_a_static_size_is_a_constant_beside_a_dynamic_one(tmp_path):
    model, x = Program(lambda x, a: a(x) / x.shape[-1] ** 0.5, linear()), normal(*TOKENS)
    source = traced(model, tmp_path / "m.onnx", x, dynamic_axes={"input": [0, 1]})
    assert ops_of(check_float(source, {"input": x}, tmp_path)) == {"Linear": 1}


@pytest.mark.parametrize(("fill", "guards"), [(-3e38, 0), (-np.inf, 1)])
def test_the_guard_behind_a_softmax_goes_only_if_the_mask_is_finite(fill, guards, tmp_path):
    text = """(float[2,2] x, bool[2,2] keep) => (float[2,2] y) {
        scores = MatMul(x, x) mask = Where(keep, zero, fill) sum = Add(scores, mask)
        p = Softmax(sum) lost = IsNaN(p) safe = Where(lost, zero, p) y = MatMul(safe, x) }"""
    source = parsed(text, tmp_path / "m.onnx", zero=np.float32(0), fill=np.float32(fill))
    feed = {"x": normal(2, 2), "keep": np.array([[True, False], [False, False]])}
    assert ops_of(check_float(source, feed, tmp_path))["IsNaN"] == guards


def test_a_layer_that_runs_twice_keeps_one_weight(tmp_path):
    model, x = Program(lambda x, a: a(a(x).tanh() * GAIN) * GAIN, linear()), normal(*TOKENS)
    graph = check_float(traced(model, tmp_path / "m.onnx", x), {"input": x}, tmp_path).graph
    assert [is_tied(node) for node in graph if node.op_type == "Linear"] == [True, True]


@pytest.mark.parametrize(
    "equation",
    [
        "bhid,bhjd->bhij", "bchw,bnc->bnhw", "ab,cd->dacb", "...ij,...jk->...ki", "ab,ab->",
        "abc,cd,de->ea", "ba,cb", "abc->ca", "abcd,cde->abe", "...a,ba->...b",
    ],
)  # fmt: skip
def test_einsum_becomes_products_at_any_size(equation, tmp_path):
    terms = equation.split("->")[0].replace("...", "yz").split(",")
    feed = {
        f"x{i}": normal(*(2 + ord(letter) % 3 for letter in term), seed=i)
        for i, term in enumerate(terms)
    }
    inputs = ", ".join(f"float[{','.join(term)}] x{i}" for i, term in enumerate(terms))
    axes = ",".join("?" * np.einsum(equation, *feed.values()).ndim)
    text = f"""({inputs}) => ({f"float[{axes}]" if axes else "float"} y) {{
        y = Einsum<equation = "{equation}">({", ".join(feed)}) }}"""
    assert "Einsum" not in ops_of(check_float(parsed(text, tmp_path / "m.onnx"), feed, tmp_path))


def test_the_source_is_left_as_it_was(tmp_path):
    model = Program(lambda x, a, b: b(a(x)) * 2, linear(), trained(nn.BatchNorm1d(8)))
    captured = open_source(traced(model, tmp_path / "m.onnx", normal(*TOKENS))).capture([]).model
    before = str(captured), [v.const_value.tobytes() for v in captured.graph.initializers.values()]
    canonicalize(captured)
    weights = [v.const_value.tobytes() for v in captured.graph.initializers.values()]
    assert (str(captured), weights) == before
