import hashlib
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from edge8.exporters.errors import Edge8Error
from edge8.exporters.sources import limits
from edge8.exporters.sources.load import open_source

RANDOM = np.random.default_rng(0)
NEWEST = onnx.defs.onnx_opset_version()


def write(folder, graph, opset=21, weights=None, functions="", **saving):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
    model = onnx.parser.parse_model(f"{header} g {graph} {functions}")
    for name, array in (weights or {}).items():
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    for node in model.graph.node:
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'a', 'a.b', 'op']")
        node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value="private/path.py")
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "net.onnx", **saving)
    return folder / "net.onnx"


def linear(folder, kind="float", dtype="f4", **saving):
    weights = {"w": np.linspace(-1, 1, 2048).reshape(4, 512).astype(dtype)}
    graph = f"({kind}[1,4] x) => ({kind}[1,512] y) {{ y = MatMul(x, w) }}"
    return write(folder, graph, weights=weights, **saving), weights["w"].astype("f4")


def external(folder):
    return linear(folder, save_as_external_data=True, location="net.data")


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())


def run_graph(captured, feed):
    proto = ir.to_proto(captured.model)
    onnx.checker.check_model(proto, full_check=True)
    assert (proto.ir_version, captured.model.opset_imports[""]) == (10, 21)
    assert not proto.functions
    return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feed)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (11, "t = Softmax<axis=1>(x) u = ReduceSum<axes=[3]>(t) y = Add(t, u)"),
        (11, "t = Unsqueeze<axes=[0]>(x) u = Squeeze<axes=[0]>(t) y = Dropout<ratio=0.3>(u)"),
        (12, "y = LogSoftmax<axis=2>(x)"),
        (13, "a, b = Split<axis=1>(x) y = Concat<axis=1>(b, a)"),
        (17, "t = ReduceMean<axes=[1]>(x) y = Sub(x, t)"),
        (20, "y = Gelu(x)"),
        (23, "s = Constant<value_floats=[1.,2.,3.,4.]>() y = RMSNormalization(x, s)"),
        (23, "y = Attention<is_causal=1>(x, x, x)"),
        (23, 'y, "", "", s = Attention(x, x, x)'),
        (24, "t = Swish<alpha=2.0>(x) u = Swish(t) y = Attention(u, t, x)"),
        (NEWEST, "t = Cast<to=1>(x) u = Relu(t) y = Swish(u)"),
        (NEWEST, "t = Abs(x) u = Log1p(t) y = Expm1(u)"),
    ],
)
def test_every_opset_arrives_at_21_with_the_same_results(tmp_path, opset, body):
    path = write(tmp_path, f"(float[1,2,3,4] x) => (float[1,2,3,4] y) {{ {body} }}", opset)
    captured, feed = open_source(path).capture([]), {"x": normal(1, 2, 3, 4)}
    original = onnxruntime.InferenceSession if opset <= 21 else ReferenceEvaluator
    [expected] = original(str(path)).run(None, feed)
    np.testing.assert_allclose(run_graph(captured, feed)[0], expected, atol=1e-5)
    np.testing.assert_allclose(captured.run(feed)[0], expected, atol=1e-5)
    nodes = list(captured.model.graph)
    assert len({node.name for node in nodes if node.name}) == len(nodes)
    assert nodes[-1].metadata_props == {"module": "a.b"}


def test_rotary_embedding_becomes_its_body(tmp_path):
    graph = "(float[1,2,3,4] x) => (float[1,2,3,4] y) { y = RotaryEmbedding(x, cos, sin) }"
    path = write(tmp_path, graph, 23, {"cos": normal(1, 3, 2), "sin": normal(1, 3, 2)})
    feed = {"x": normal(1, 2, 3, 4)}
    [expected] = ReferenceEvaluator(str(path)).run(None, feed)
    np.testing.assert_allclose(run_graph(open_source(path).capture([]), feed)[0], expected, 1e-5)


def test_module_paths_from_the_older_exporters_names(tmp_path):
    path, _ = linear(tmp_path)
    model = onnx.load(path)
    del model.graph.node[0].metadata_props[:]
    model.graph.node[0].name = "/layer1/layer1.0/fc/MatMul"
    onnx.save(model, path)
    assert open_source(path).capture([]).model.graph[0].metadata_props == {"module": "layer1.0.fc"}


def test_old_opset_keeps_large_weights(tmp_path):
    weights = {"w": normal(4, 512)}
    path = write(tmp_path, "(float[1,4] x) => (float[1,512] y) { y = MatMul(x, w) }", 11, weights)
    captured, x = open_source(path).capture([]), normal(1, 4)
    assert [spec.name for spec in captured.inputs] == ["x"]
    np.testing.assert_allclose(run_graph(captured, {"x": x})[0], x @ weights["w"], atol=1e-5)


@pytest.mark.parametrize(("kind", "dtype"), [("float16", "f2"), ("double", "f8")])
def test_other_floats_become_float32(tmp_path, kind, dtype):
    path, weights = linear(tmp_path, kind, dtype)
    captured, x = open_source(path).capture([]), normal(3, 4)
    assert {spec.dtype for spec in captured.inputs + captured.outputs} == {np.dtype("f4")}
    np.testing.assert_allclose(run_graph(captured, {"x": x[:1]})[0], x[:1] @ weights, atol=1e-5)
    np.testing.assert_allclose(captured.run({"x": x})[0], x @ weights, atol=1e-5)
    assert captured.float_file(tmp_path / "out").parent == tmp_path / "out"


def test_a_float64_mask_constant_stays_finite(tmp_path):
    graph = "(double[1] x) => (double[1] y) { y = Mul(x, w) }"
    captured = open_source(write(tmp_path, graph, weights={"w": np.array([-1e308])})).capture([])
    assert run_graph(captured, {"x": np.zeros(1, "f4")})[0] == 0


def test_anonymous_axes_get_names_of_their_own(tmp_path):
    path = write(tmp_path, "(float[?,?,n,7] x) => (float[?,?,?,7] y) { y = Relu(x) }")
    model = onnx.load(path)
    model.graph.input[0].type.tensor_type.shape.dim[3].dim_value = -1
    onnx.save(model, path)
    captured = open_source(path).capture([])
    assert captured.inputs[0].shape == ("batch", "x_axis1", "n", "x_axis3")
    assert captured.outputs[0].shape[:3] == ("batch", "x_axis1", "n")


def test_each_capture_is_a_private_copy(tmp_path):
    path, _ = linear(tmp_path)
    source = open_source(path)
    source.capture([]).model.graph[0].op_type = "Changed"
    assert source.capture([]).model.graph[0].op_type == "MatMul"
    assert source.capture([]).float_file(tmp_path / "out") == path
    assert source.digest() == hashlib.sha256(path.read_bytes()).hexdigest()


def test_external_data_is_part_of_the_model(tmp_path):
    path, weights = external(tmp_path)
    source, x = open_source(path), normal(1, 4)
    assert source.files == (path, tmp_path / "net.data")
    np.testing.assert_allclose(run_graph(source.capture([]), {"x": x})[0], x @ weights, atol=1e-5)


def test_missing_or_short_external_data(tmp_path):
    path, _ = external(tmp_path)
    (tmp_path / "net.data").write_bytes(b"\0" * 100)
    with pytest.raises(Edge8Error, match=r"net\.data is truncated"):
        open_source(path)
    (tmp_path / "net.data").unlink()
    with pytest.raises(Edge8Error, match=r"net\.data is missing"):
        open_source(path)


@pytest.mark.parametrize("location", ["../net.data", "..\\net.data", "absolute", "link"])
def test_external_data_cannot_leave_the_folder(tmp_path, location):
    path, _ = external(tmp_path / "model")
    outside = (tmp_path / "model" / "net.data").rename(tmp_path / "net.data")
    if location == "link":
        (tmp_path / "model" / "link").symlink_to(outside)
    relocate(path, str(outside) if location == "absolute" else location)
    with pytest.raises(Edge8Error, match="outside the model's folder"):
        open_source(path)


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_truncated_file(tmp_path, share):
    path, _ = linear(tmp_path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(Edge8Error, match=r"net\.onnx: it is truncated"):
        open_source(path)


@pytest.mark.parametrize(
    ("opset", "body", "message"),
    [
        (21, "q = QuantizeLinear(x, x) y = DequantizeLinear(q, x)", "already quantised"),
        (21, "y = Add(x, ghost)", "nothing in it computes the tensor 'ghost'"),
        (9, "y = Relu(x)", "opset 9"),
        (NEWEST + 1, "y = Relu(x)", "Export it again with opset 21"),
        (26, "a = Constant<value_int=0>() y = CumProd(x, a)", "cannot express.*CumProd"),
        (
            21,
            "s = Constant<value=int64[2]{99999,99999}>() t = ConstantOfShape(s) y = ReduceSum(t)",
            "9,999,800,001 values, and the limit",
        ),
    ],
)
def test_refusals(tmp_path, opset, body, message):
    with pytest.raises(Edge8Error, match=message):
        open_source(write(tmp_path, f"(float[1,1] x) => (float[1,1] y) {{ {body} }}", opset))


def test_functions_are_inlined_and_counted_before_that(tmp_path):
    def nested(depth):
        header = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'
        functions = f"{header} f0 (a) => (b) {{ b = Neg(a) }}" + "".join(
            f"{header} f{i + 1} (a) => (b) {{ t = local.f{i}(a) b = local.f{i}(t) }}"
            for i in range(depth)
        )
        graph = f"(float[1] x) => (float[1] y) {{ y = local.f{depth}(x) }}"
        return write(tmp_path, graph, functions=functions)

    assert [node.op_type for node in open_source(nested(2)).capture([]).model.graph] == ["Neg"] * 4
    with pytest.raises(Edge8Error, match=f"the limit is {limits.MAX_NODES:,}"):
        open_source(nested(40))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_a_huge_tensor_is_refused_under_a_memory_cap_without_torch(tmp_path):
    path, _ = linear(tmp_path)
    model = onnx.load(path)
    model.graph.initializer.add(name="big", data_type=TensorProto.FLOAT, dims=[2**20, 2**20])
    model.graph.node.append(helper.make_node("Relu", ["big"], ["unused"]))
    onnx.save(model, path)
    script = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))\n"
        "sys.modules['torch'] = None\n"
        "from edge8.exporters.sources.load import open_source; open_source(sys.argv[1])"
    )
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert "'big' has 1,099,511,627,776 values, and the limit" in done.stderr


@pytest.mark.parametrize(
    ("name", "message"),
    [("none.onnx", "does not exist"), ("w.pth", "--weights"), ("m.h5", "float .tflite")],
)
def test_what_is_not_a_model(tmp_path, name, message):
    (tmp_path / "w.pth").touch()
    (tmp_path / "m.h5").touch()
    with pytest.raises(Edge8Error, match=message):
        open_source(tmp_path / name)
