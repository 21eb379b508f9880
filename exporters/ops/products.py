"""Products of two computed matrices. With constant weights they have become `Linear`."""

import math

import numpy as np
import onnx_ir as ir
import torch
from ai_edge_litert import schema_py_generated as schema

from edge8.exporters.graph.nodes import rank
from edge8.exporters.ops.entry import Axes, Op, Scale, Trait, same_axes
from edge8.exporters.tflite.builder import FLOAT32, Stored, plain
from edge8.exporters.tflite.elementwise import binary
from edge8.exporters.tflite.operators import MOST_AXES
from edge8.exporters.tflite.site import Site


def product_axes(node: ir.Node, position: int) -> Axes:
    """The last axis comes from the second operand alone, and all others from the first."""
    last = (rank(node.outputs[0]) or 0) - 1
    return {a: b for a, b in same_axes(node, position).items() if (b == last) == bool(position)}


def matmul_tflite(at: Site, a: Stored, b: Stored) -> Stored:
    out = at.out
    if a.dtype != FLOAT32:
        raise NotImplementedError("it multiplies matrices of integers")
    shapes = [(1, *a.shape) if a.rank == 1 else a.shape, (*b.shape, 1) if b.rank == 1 else b.shape]
    rank = max(map(len, shapes))
    a, b = (out.reshape(x, (1,) * (rank - len(s)) + s) for x, s in zip((a, b), shapes, strict=True))
    if rank > MOST_AXES["BATCH_MATMUL"] and a.shape[:-2] == b.shape[:-2]:
        a, b = (out.reshape(x, (math.prod(x.shape[:-2]), *x.shape[-2:])) for x in (a, b))
        rank = 3
    # The right operand may stay transposed, which spares attention a pass over its keys.
    swapped = b.data is None and b.order[-1] == rank - 2
    a = out.arrange(a, plain(rank))
    b = out.arrange(b, (*plain(rank - 2), rank - 1, rank - 2) if swapped else plain(rank))
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    options = schema.BatchMatMulOptionsT(adjY=swapped)
    y = out.emit("BATCH_MATMUL", [a, b], a, options, shape=shape, encoding=at.writes)
    return out.reshape(y, at.shape)


def gemm_tflite(
    at: Site,
    a: Stored,
    b: Stored,
    c: Stored | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Stored:
    if (a.rank, b.rank) != (2, 2):
        raise NotImplementedError("its operands are not matrices")
    y = matmul_tflite(at, a.permuted((1, 0)) if transA else a, b.permuted((1, 0)) if transB else b)
    y = y if alpha == 1 else binary(at.out, "MUL", y, alpha)
    return y if c is None else binary(at.out, "ADD", y, binary(at.out, "MUL", c, beta))


OPS = {
    "Gemm": Op(None, gemm_tflite, Trait.PRODUCT),
    "MatMul": Op(torch.matmul, matmul_tflite, Trait.PRODUCT, Scale.PRODUCT, axes=product_axes),
}
