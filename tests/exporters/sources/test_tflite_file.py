import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from graph_checks import check_float, normal, sqnr
from layer_zoo import Family
from runtime_files import Tflite, int8_tflite

import edge8
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.sources.load import open_source


def mediapipe_file(path, batch=1):
    """Float16 weights, sparse weights, a fused ReLU and MediaPipe's transposed convolution."""
    file, kernel = Tflite(), normal(8, 3, 3, 3) / 4
    image = file.tensor("image", [batch, 7, 6, 3])
    half = file.tensor("half", kernel.shape, "float16", data=kernel)
    weight = file.op("DEQUANTIZE", [half], file.tensor("weight", kernel.shape))
    bias = file.tensor("bias", [8], data=normal(8))
    features = file.op(
        "CONV_2D",
        [image, weight, bias],
        file.tensor("a", [batch, 4, 3, 8]),
        schema.Conv2DOptionsT(0, 2, 2, 1),
    )

    packed = file.tensor("packed", [8, 1, 1, 8], data=normal(8))
    indices = [schema.Int32VectorT(values) for values in ([*range(9)], [3, 1, 4, 0, 5, 7, 2, 6])]
    kind = schema.SparseIndexVector.Int32Vector
    axes = [schema.DimensionMetadataT(denseSize=size) for size in (8, 1, 1)]
    axes.append(schema.DimensionMetadataT(1, 0, kind, indices[0], kind, indices[1]))
    file.graph.tensors[packed].sparsity = schema.SparsityParametersT([0, 1, 2, 3], None, axes)
    sparse = file.op("DENSIFY", [packed], file.tensor("sparse", [8, 1, 1, 8]))
    mixed = file.op(
        "CONV_2D",
        [features, sparse, bias],
        file.tensor("b", [batch, 4, 3, 8]),
        schema.Conv2DOptionsT(0, 1, 1),
    )
    if batch < 0:
        return file.save(path, [image], [mixed])

    spread = [
        file.tensor("up", [2, 2, 2, 8], data=normal(2, 2, 2, 8)),
        file.tensor("c", [2], data=normal(2)),
    ]
    mask = file.op("CUSTOM", [mixed, *spread], file.tensor("mask", [1, 8, 6, 2]))
    file.model.operatorCodes[-1].customCode = "Convolution2DTransposeBias"
    file.graph.operators[-1].customOptions = np.frombuffer(struct.pack("<3i", 1, 2, 2), "u1")
    return file.save(path, [image], [mask])


@pytest.mark.parametrize("batch", [1, -1])
def test_it_keeps_its_layout_and_is_its_own_reference(batch, tmp_path):
    source, x = mediapipe_file(tmp_path / "net.tflite", batch), normal(60, 7, 6, 3)
    check_float(source, {"image": x[:1]}, tmp_path)
    result = edge8.quantize(source, x, ["litert", "onnxruntime", "ethos-u55"])
    assert result.report.ok and result.report.reference.name == "net.tflite"
    for path in result.files.values():
        runner = open_file(path)
        assert runner.input_slots[0].stored.shape == (1, 7, 6, 3)
        assert sqnr(*(model.run({"image": x})[0] for model in (open_file(source), runner))) > 30


@pytest.mark.parametrize("name", ["images", "signals"])
def test_what_the_writer_writes_is_read_back(name, tmp_path):
    family = Family(name)
    x = normal(*family.shape)
    edge8.export(family, source := tmp_path / "written.tflite", x)
    check_float(source, {"x": x}, tmp_path)


def test_refusals(tmp_path):
    with pytest.raises(edge8.Edge8Error, match="already quantised"):
        open_source(int8_tflite(tmp_path / "int8.tflite"))
    whole = mediapipe_file(tmp_path / "net.tflite").read_bytes()
    (tmp_path / "cut.tflite").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(edge8.Edge8Error, match="truncated"):
        open_source(tmp_path / "cut.tflite")
    (tmp_path / "net.keras").touch()
    with pytest.raises(edge8.Edge8Error, match=r"float \.tflite"):
        open_source(tmp_path / "net.keras")
