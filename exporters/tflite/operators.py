"""What TFLite's operators take: their types, their ranks, and the version that each case needs."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


def _each(value: Any, ops: str) -> dict[str, Any]:
    return dict.fromkeys(ops.split(), value)


# From TFLite's op_version.cc. A case is a type of the data, or a rank that it reaches.
VERSIONS: dict[str, Mapping[str | int, int]] = {
    **_each({"int8": 2}, "SUM LOG_SOFTMAX SQUARED_DIFFERENCE GELU GREATER LESS_EQUAL TOPK_V2"),
    **_each({"int8": 2, "int16": 2}, "EXP LOG SQRT REDUCE_PROD FLOOR_MOD"),
    **_each(
        {"int8": 2, "int16": 3},
        "AVERAGE_POOL_2D MAX_POOL_2D BATCH_MATMUL CONCATENATION SOFTMAX LOGISTIC TANH MEAN "
        "MIRROR_PAD REDUCE_MAX REDUCE_MIN RELU RELU6 RSQRT DEQUANTIZE LESS GREATER_EQUAL",
    ),
    **_each({"int8": 2, "int16": 4}, "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR"),
    **_each({"int8": 2, "int16": 4, 5: 3}, "MAXIMUM MINIMUM"),
    **_each({"int8": 2, "int16": 3, 5: 4, "bool": 5}, "PAD PADV2"),
    **_each({"int8": 2, "bool": 3}, "ARG_MAX ARG_MIN"),
    "ABS": {"int8": 2, "int16": 3, "int32": 5},
    "ADD": {"int8": 2, "int16": 3, "int64": 4},
    "CAST": {"uint32": 2, "int8": 3, "uint16": 4, "float16": 5, "float64": 5},
    "CONV_2D": {"int8": 3, "int16": 4},
    "DEPTHWISE_CONV_2D": {"int8": 3, "int16": 5},
    "DIV": {5: 2},
    "EQUAL": {"int8": 2, "int16": 5},
    "FULLY_CONNECTED": {"int8": 4, "int16": 7},
    "GATHER": {"int8": 2, "bool": 3, "int16": 4},
    "GATHER_ND": {"int16": 3, "bool": 5},
    "LEAKY_RELU": {"int16": 2},
    "MUL": {"int8": 3, "int16": 4, "int64": 5},  # 2 would do if the scales' gain is under 1
    "QUANTIZE": {"int16": 2},
    "SIGN": {"int32": 2},
    "SLICE": {"int8": 2, "int16": 4, 5: 5},
    "STRIDED_SLICE": {"int8": 2, "bool": 3, 5: 4},
    "SUB": {"int8": 2, 5: 3, "int64": 4, "int16": 5},
    "TILE": {"int8": 3},
    "TRANSPOSE": {"int8": 2, "bool": 3, 5: 4, "int16": 5, 6: 6, 7: 8},
}

MOST_AXES = _each(5, "PAD PADV2 BATCH_MATMUL SLICE")
MOST_AXES_OTHERWISE = 8

# The plain integers on which an operator computes. It gets any others as int32.
INTEGERS = {
    **_each(("int32",), "ABS ARG_MAX ARG_MIN DIV POW SIGN"),
    **_each(
        ("int32", "int64"),
        "ADD SUB MUL NEG FLOOR_MOD MAXIMUM MINIMUM CUMSUM SUM MEAN REDUCE_MAX REDUCE_MIN "
        "REDUCE_PROD GREATER GREATER_EQUAL LESS LESS_EQUAL",
    ),
    **_each(("int32", "int64", "bool"), "EQUAL NOT_EQUAL"),
}


def version_for(op: str, types: Iterable[str], rank: int) -> int:
    if rank > (most := MOST_AXES.get(op, MOST_AXES_OTHERWISE)):
        raise NotImplementedError(f"it has {rank} axes, and TFLite's {op} takes {most}")
    cases: list[str | int] = [*types, *range(rank + 1)]
    return max(VERSIONS.get(op, {}).get(case, 1) for case in cases)


def working_type(op: str, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which the operator can compute on values of this one."""
    if op not in INTEGERS or dtype.kind == "f" or dtype.name in INTEGERS[op]:
        return dtype
    if dtype == np.uint32 and "int64" in INTEGERS[op]:
        return np.dtype(np.int64)
    if dtype.kind == "u" and dtype.itemsize >= 4:
        raise NotImplementedError(f"TFLite's {op} takes no {dtype.name}")
    return np.dtype(np.int32)
