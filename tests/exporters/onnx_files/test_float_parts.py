"""What edge8 cannot quantise stays in float in an ONNX file, and blocks nothing."""

import onnx
import pytest
from graph_checks import check_float, normal, parsed, quantized, sqnr

from edge8.exporters.errors import Edge8Error
from edge8.exporters.onnx import write
from edge8.exporters.runtimes.open import open_file

# Each computes b from a, between two layers.
MIDDLES = {
    "If": """
        total = ReduceSum<keepdims = 0>(x) zero = Constant<value_float = 0.0>()
        above = Greater(total, zero)
        b = If<
            then_branch = yes () => (float[1,32] t) { t = MatMul(a, first) },
            else_branch = no () => (float[1,32] e) { e = Identity(a) }
        >(above)""",
    "Loop": """
        count = Constant<value_int = 3>() go = Constant<value = bool {1}>()
        b = Loop<body = step (int64 i, bool on, float[1,32] s) => (bool more, float[1,32] next) {
            more = Identity(on) bent = Tanh(s) next = Add(bent, a)
        }>(count, go, a)""",
    "com.microsoft.QuickGelu": "b = com.microsoft.QuickGelu(a)",
    "Shrink": "b = Shrink<lambd = 0.1, bias = 0.1>(a)",
    "SequenceAt": """
        both = SequenceConstruct(a, x) flat = ReduceSum<keepdims = 0>(x) size = Abs(flat)
        zero = Constant<value_float = 0.0>() never = Less(size, zero) index = Cast<to = 7>(never)
        b = SequenceAt(both, index)""",
}


def between_layers(middle, folder):
    text = f"""(float[1,32] x) => (float[1,32] y) {{
        a = MatMul(x, first) {middle} y = MatMul(b, second) }}"""
    weights = {name: normal(32, 32, seed=len(name)) / 6 for name in ("first", "second")}
    return parsed(text, folder / "m.onnx", **weights)


@pytest.mark.parametrize("op", MIDDLES)
def test_it_stays_in_float_between_int8_layers(op, tmp_path):
    source, x = between_layers(MIDDLES[op], tmp_path), normal(16, 32)
    check_float(source, {"x": x[:1]}, tmp_path, [".onnx"])
    result = quantized(source, x, "onnxruntime", precision="int8")
    runner = open_file(path := result.files["onnxruntime"])
    assert sqnr(open_file(source).run({"x": x})[0], runner.run({"x": x})[0]) > 27
    assert op.split(".")[-1] in {node.op_type for node in onnx.load(path).graph.node}
    assert [placed.op for placed in runner.placement() if placed.kernel == "integer"].count(
        "QGemm"
    ) >= 1
    if op == "If":  # the one of them that TFLite takes
        result = quantized(source, x, "litert")
        lite = open_file(result.files["litert"])
        assert sqnr(open_file(source).run({"x": x})[0], lite.run({"x": x})[0]) > 27
        return
    with pytest.raises(Edge8Error, match=rf"(?s){op} '.*--target onnxruntime"):
        quantized(source, x, "litert")


def test_large_weights_go_to_a_file_beside_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(write, "LARGEST_INLINE_WEIGHTS", 1000)
    source, feed = between_layers("b = Relu(a)", tmp_path), {"x": normal(1, 32)}
    for _ in range(2):  # the second time, over the first
        check_float(source, feed, tmp_path, [".onnx"])
    assert (tmp_path / "float.onnx.data").stat().st_size == 2 * 32 * 32 * 4
    assert (tmp_path / "float.onnx").stat().st_size < 32 * 32 * 4


def test_onnx_runtime_does_not_round_a_layer_that_is_kept_in_float(tmp_path):
    """It would, if it saw a DequantizeLinear before the layer and a QuantizeLinear after."""
    text = """(float[1,32] x) => (float[1,32] y) {
        a = MatMul(x, first) shape = Constant<value_ints = [4, 8]>() [view] rows = Reshape(a, shape)
        [kept] b = MatMul(rows, fine) c = Flatten<axis = 0>(b) y = MatMul(c, first) }"""
    source = parsed(text, tmp_path / "m.onnx", first=normal(32, 32), fine=normal(8, 8))
    result = quantized(
        source, normal(16, 32), "onnxruntime", precision="int8", keep_float=["kept", "view"]
    )
    kernels = [
        p.kernel for p in open_file(result.files["onnxruntime"]).placement() if "Gemm" in p.op
    ]
    assert kernels == ["integer", "float", "integer"]
