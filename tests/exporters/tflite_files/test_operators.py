"""Op versions, held to TFLite's op_version.cc."""

import pytest
from ai_edge_litert import schema_py_generated as schema
from graph_checks import check_float, normal, parsed

from edge8.exporters.tflite.operators import VERSIONS, version_for


@pytest.mark.parametrize(
    ("op", "types", "rank", "version"),
    [
        ("ADD", ["float32"], 4, 1),
        ("ADD", ["int64"], 4, 4),
        ("SUB", ["int16"], 4, 5),
        ("CAST", ["int32", "int8"], 2, 3),
        ("DEQUANTIZE", ["int16"], 4, 3),
        ("SLICE", ["int8"], 5, 5),
        ("TILE", ["int8"], 4, 3),
        ("TRANSPOSE", ["int8"], 5, 4),
        ("TRANSPOSE", ["int16"], 6, 6),
    ],
)
def test_version(op, types, rank, version):
    assert version_for(op, types, rank) == version


def test_the_table_names_real_operators():
    assert set(VERSIONS) <= set(vars(schema.BuiltinOperator))


def test_the_file_states_the_version_that_its_operator_needs(tmp_path):
    text = "(float[2,2,2,2,2] x) => (float[2,2,2,2,2] y) { y = Transpose(x) }"
    check_float(parsed(text, tmp_path / "m.onnx"), {"x": normal(2, 2, 2, 2, 2)}, tmp_path)
    code = schema.Model.GetRootAs((tmp_path / "float.tflite").read_bytes()).OperatorCodes(0)
    assert (code.BuiltinCode(), code.Version()) == (schema.BuiltinOperator.TRANSPOSE, 4)
