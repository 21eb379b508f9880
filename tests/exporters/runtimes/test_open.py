import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from onnx import TensorProto, helper
from runtime_files import WEIGHT, Tflite, float_onnx, images, int8_tflite, qdq_onnx, save_onnx

from edge8.exporters.boundary import Metadata, Port
from edge8.exporters.errors import Edge8Error
from edge8.exporters.runtimes.open import open_file

ROUNDING = 0.04


def features(feed):
    return np.einsum("nchw,oc->nohw", feed["image"], WEIGHT[:, :, 0, 0])


@pytest.fixture
def reference(tmp_path):
    return open_file(float_onnx(tmp_path / "float.onnx"))


@pytest.mark.parametrize("batch", [1, 2, 8, -1])
def test_foreign_tflite_takes_the_float_models_interface(tmp_path, reference, batch):
    runner = open_file(int8_tflite(tmp_path / "a.tflite", batch=batch), like=reference)
    assert [(s.name, s.shape[1:], s.dtype) for s in runner.inputs] == [("image", (3, 6, 5), "f4")]
    for count in (5, 1):
        feed = images(count)
        np.testing.assert_allclose(runner.run(feed)[0], np.tanh(features(feed)), atol=ROUNDING)


def test_bound_calls_of_different_shapes_take_turns(tmp_path, reference):
    runner = open_file(int8_tflite(tmp_path / "a.tflite", batch=-1), like=reference)
    small, large = runner.bind(images(1)), runner.bind(images(4))
    assert [len(call()[0]) for call in (small, large, small)] == [1, 4, 1]


def test_a_layout_that_shapes_cannot_tell_is_refused(tmp_path):
    reference = open_file(float_onnx(tmp_path / "float.onnx", size=(3, 3)))
    with pytest.raises(Edge8Error, match="channel-first or channel-last"):
        open_file(int8_tflite(tmp_path / "a.tflite", size=(3, 3)), like=reference)


def test_a_file_of_another_model_is_refused(tmp_path, reference):
    with pytest.raises(Edge8Error, match=r"fits the float model's image"):
        open_file(int8_tflite(tmp_path / "a.tflite", size=(7, 7)), like=reference)


def difference(tmp_path, names):
    """a - b as ONNX, and as TFLite with its inputs in the other order."""
    nodes = [helper.make_node("Sub", ["a", "b"], ["y"])]
    source = save_onnx(tmp_path / "sub.onnx", nodes, {"a": [1, 4], "b": [1, 4]}, {"y": [1, 4]})
    file = Tflite()
    a, b = (file.tensor(name, [1, 4]) for name in names)
    y = file.op("SUB", [a, b], file.tensor("Identity", [1, 4]))
    return open_file(file.save(tmp_path / "sub.tflite", [b, a], [y]), like=open_file(source))


def test_inputs_are_matched_by_name_not_position(tmp_path):
    runner = difference(tmp_path, ["serving_default_a:0", "serving_default_b:0"])
    feed = {"a": np.full((1, 4), 5, "f4"), "b": np.ones((1, 4), "f4")}
    assert [spec.name for spec in runner.inputs] == ["a", "b"]
    assert (runner.run(feed)[0] == 4).all()


def test_inputs_that_nothing_tells_apart_are_refused(tmp_path):
    with pytest.raises(Edge8Error, match="several of its inputs"):
        difference(tmp_path, ["left", "right"])


def test_numbered_inputs_follow_their_numbers(tmp_path):
    runner = difference(tmp_path, ["serving_default_args_0:0", "serving_default_args_1:0"])
    assert (runner.run({"a": np.full((1, 4), 5, "f4"), "b": np.ones((1, 4), "f4")})[0] == 4).all()


def test_metadata_gives_names_and_layout(tmp_path):
    file, order = Tflite(), (0, 2, 3, 1)
    x = file.tensor("x", [1, 3, 3, 3], "uint8", 0.5, 10)
    y = file.op("DEQUANTIZE", [x], file.tensor("y", [1, 3, 3, 3]))
    record = Metadata("litert", (Port("x", order, 0.5, 10),), (Port("y", order),))
    file.model.metadata = [schema.MetadataT("edge8", len(file.model.buffers))]
    file.model.buffers.append(schema.BufferT(np.frombuffer(record.to_json().encode(), "u1")))
    runner = open_file(file.save(tmp_path / "a.tflite", [x], [y]))
    feed = {"x": np.arange(27, dtype="f4").reshape(1, 3, 3, 3)}
    assert runner.metadata == record
    np.testing.assert_array_equal(
        runner.stored_inputs(feed)[0], 2 * feed["x"].transpose(order) + 10
    )
    for array in (*runner.run(feed), *runner.tracer()(feed).values()):
        np.testing.assert_array_equal(array, feed["x"])


def test_foreign_onnx_with_an_integer_boundary_takes_floats(tmp_path):
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "scale", "zero"], ["real"]),
        helper.make_node("Neg", ["real"], ["negative"]),
        helper.make_node("QuantizeLinear", ["negative", "scale", "zero"], ["y"]),
    ]
    port, constants = (TensorProto.UINT8, [1, 3]), {"scale": np.float32(0.5), "zero": np.uint8(9)}
    runner = open_file(save_onnx(tmp_path / "a.onnx", nodes, {"x": port}, {"y": port}, constants))
    assert runner.run({"x": np.float32([[1, -2, 3.5]])})[0].tolist() == [[-1, 2, -3.5]]


@pytest.mark.parametrize("write", [qdq_onnx, int8_tflite])
def test_trace_gives_rounded_tensors_in_the_sources_layout(tmp_path, reference, write):
    path = write(tmp_path / ("a.onnx" if write is qdq_onnx else "a.tflite"))
    feed = images(3)
    traced = open_file(path, like=reference).tracer()(feed)
    np.testing.assert_allclose(traced["features"], features(feed), atol=ROUNDING)
    np.testing.assert_allclose(
        traced["features"] * 50, np.round(traced["features"] * 50), atol=1e-3
    )
    assert "weight" not in traced


def test_external_weights_are_found(tmp_path):
    path = float_onnx(tmp_path / "a.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, size_threshold=0)
    runner, feed = open_file(path), images(2)
    np.testing.assert_allclose(runner.tracer()(feed)["features"], features(feed), atol=1e-5)
    assert "float" in {op.kernel for op in runner.placement()}


def test_onnx_placement_is_that_of_the_optimised_graph(tmp_path):
    kernels = {op.op: op.kernel for op in open_file(qdq_onnx(tmp_path / "a.onnx")).placement()}
    assert (kernels["QLinearConv"], kernels["Tanh"]) == ("integer", "float")
    assert kernels["DequantizeLinear"] == "other"


@pytest.mark.parametrize(
    ("activation", "target", "delegated"),
    [
        ("TANH", None, [True, True]),
        ("HARD_SWISH", None, [True, False]),
        ("TANH", "ethos-u55", [False, False]),
        ("TANH", "tflite-runtime", [False, False]),
    ],
)
def test_litert_placement_is_the_real_delegation(tmp_path, activation, target, delegated):
    runner = open_file(int8_tflite(tmp_path / "a.tflite", activation), target=target)
    assert [(op.op, op.kernel) for op in runner.placement()] == [
        ("CONV_2D", "integer"),
        (activation, "integer"),
    ]
    assert [op.delegated for op in runner.placement()] == delegated
    assert runner.timeable == (target != "ethos-u55")


def test_runtimes_print_nothing(tmp_path, reference, capfd):
    for path in (qdq_onnx(tmp_path / "a.onnx"), int8_tflite(tmp_path / "a.tflite")):
        runner = open_file(path, like=reference)
        runner.run(images(1)), runner.tracer()(images(1)), runner.placement()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.onnx", None, "no such file"),
        ("a.pt", b"x", "only .onnx and .tflite"),
        ("a.onnx", b"not a model", "not an ONNX file"),
        ("a.tflite", b"not a model", "not a TFLite file"),
        ("a.tflite", b"", "not a TFLite file"),
        ("a.tflite", b"\x40\0\0\0TFL3", "cannot load it"),
    ],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(Edge8Error, match=f"{name}: .*{message}"):
        open_file(tmp_path / name)


def test_bad_data_is_named(reference):
    with pytest.raises(Edge8Error, match="not its input 'image'"):
        reference.run({"x": np.zeros(1)})
    with pytest.raises(Edge8Error, match=r"the data has \[1, 3, 4, 4\]"):
        reference.run(images(1, (4, 4)))
