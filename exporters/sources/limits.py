"""The checks that a graph must pass before any long work."""

import math
from collections.abc import Iterable, Iterator
from functools import cache

import onnx_ir as ir

from edge8.exporters.errors import Edge8Error
from edge8.exporters.ops.versions import DEQUANTIZE, QUANTIZE, QUANTIZED_OPS

MAX_NODES = 200_000
MAX_TENSOR_VALUES = 2**31

ALREADY_QUANTIZED = (
    "it is already quantised ({}). Give the float model, or one that only rounds: fake "
    "quantisation, or pairs of QuantizeLinear and DequantizeLinear. To measure a quantised file, "
    "use edge8 compare or edge8 profile."
)


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise Edge8Error(
            f"it has {count:,} nodes, and the limit is {MAX_NODES:,}. Export it in parts, or "
            "with shorter unrolled loops."
        )


def check_nodes(model: ir.Model) -> None:
    """Nodes are counted as if functions were inlined, without the cost of inlining them."""

    def count(nodes: Iterable[ir.Node]) -> int:
        return sum(size(node.op_identifier()) for node in nodes)

    @cache
    def size(op: ir.OperatorIdentifier) -> int:
        return count(model.functions[op].all_nodes()) if op in model.functions else 1

    try:
        check_node_count(count(model.graph.all_nodes()))
    except RecursionError:
        raise Edge8Error("its functions call themselves. Export it again.") from None
    for node in all_nodes(model):
        rounds = not node.domain and node.op_type in (QUANTIZE, DEQUANTIZE)
        if (
            QUANTIZED_OPS.fullmatch(node.op_type)
            and not rounds
            and node.op_identifier() not in model.functions
        ):
            raise Edge8Error(ALREADY_QUANTIZED.format(f"it has a {node.op_type} node"))


def check_tensor_size(name: str | None, shape: Iterable[object] | None) -> None:
    count = math.prod(axis for axis in shape or () if isinstance(axis, int))
    if count > MAX_TENSOR_VALUES:
        raise Edge8Error(
            f"its tensor {name!r} has {count:,} values, and the limit is {MAX_TENSOR_VALUES:,}. "
            "Export it with smaller inputs or layers."
        )
