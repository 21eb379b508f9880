"""Rounds weights to four or eight bits, with a scale for each row or for each block of one."""

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from edge8.calibration.rounding.moments import Moments
from edge8.calibration.rounding.weights import feedback_of, least_scales, round_in_turn
from edge8.exporters.boundary import Array
from edge8.exporters.graph.nodes import parameter
from edge8.exporters.ops.layers import weight_from_matrix, weight_matrix
from edge8.exporters.plan.choice import Weights
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.plan.formats import Format

# The steps that a block's largest weight may take, as shares of the highest code.
REACHES = (0.95, 1.0, 1.05, 1.1, 1.15, 1.22, 1.3)
# Runtimes hold a block's scale in 16 bits.
SMALLEST_HALF = 2.0**-24
ROWS_AT_ONCE = 4096
# Coarse codes fit the calibration data too closely under a lighter ridge, and then suit no other.
LEAST_DAMPING = 0.12


def code_limits(format: Format) -> tuple[int, int]:
    top = 2 ** (format.bits - 1) - 1
    return -top - bool(format.block), top


def _scales(blocks: Tensor, importance: Tensor, format: Format) -> Tensor:
    """With few codes, it pays to clip the largest weight, or to let it fall between two."""
    low, high = code_limits(format)
    largest = blocks.abs().amax(-1, True)
    trials = [
        (largest / (high * reach)).clamp(min=SMALLEST_HALF).half().float()
        for reach in (REACHES if format.bits < 8 else (1.0,))
    ]
    if len(trials) == 1:
        return trials[0][..., 0]
    errors = [
        (
            (blocks / s).round_().clamp_(low, high).mul_(s).sub_(blocks).square_().mul_(importance)
        ).sum(-1, True)
        for s in trials
    ]
    return torch.cat(trials, -1).gather(-1, torch.cat(errors, -1).argmin(-1, True))[..., 0]


def dequantized(matrix: Weights, rows: slice = slice(None)) -> Array:
    codes = matrix.codes[rows]
    steps = matrix.scales[rows].reshape(len(codes), -1, 1)
    return np.asarray(codes.reshape(*steps.shape[:2], -1) * steps).reshape(codes.shape)


def round_narrow(
    node: ir.Node,
    moments: Moments | None,
    equalization: tuple[Array, Array] | None,
    reads: Encoding | None,
    format: Format,
) -> tuple[Weights, Array]:
    """As `round_layer`, in four bits."""
    weight, bias = weight_matrix(node), parameter(node, 2)
    if moments is None or not moments.count:
        rounded = round_blocks(weight, format)
    else:
        factor, shift = equalization or (np.ones_like(moments.mean), 0 * moments.mean)
        products = None
        if moments.covariances and len(factor) == 1:
            products = (
                torch.block_diag(*(c[0] for c in moments.covariances))
                / torch.tensor(factor.T * factor).float()
            )
        rounded = round_blocks(weight, format, products, moments.count)
        errors = weight - dequantized(rounded)
        by_group = errors.reshape(len(factor), -1, weight.shape[1])
        bias = bias + np.einsum("gok,gk->go", by_group, (moments.mean - shift) / factor).ravel()
    codes, scales = rounded.codes, rounded.scales
    if not format.block:  # the bias must fit its integers
        scales = np.maximum(scales, least_scales(node, reads)).astype(np.float32)
        codes = np.rint(codes * (rounded.scales / scales)[:, None]).astype(np.int8)
    return Weights(weight_from_matrix(node, codes), scales), np.asarray(bias, np.float32)


def round_blocks(
    weight: Array, format: Format, products: Tensor | None = None, count: int = 0
) -> Weights:
    """`products` are the mean products of the input's columns, over `count` rows."""
    width, (low, high) = weight.shape[1], code_limits(format)
    block = format.block or width
    importance = torch.ones(width) if products is None else products.diagonal()
    importance = (importance + 0.1 * importance.mean()).reshape(-1, block)
    turns = (
        None
        if products is None
        else feedback_of(products[None], np.ones((1, width), np.float32), count, LEAST_DAMPING)
    )

    def round_rows(rows: Array) -> tuple[Array, Array]:
        scales = _scales(torch.tensor(rows).unflatten(1, (-1, block)), importance, format).numpy()
        steps, codes = np.ascontiguousarray(scales.T), np.empty(rows.shape[::-1], np.int8)

        def nearest(column: int, target: Array) -> Array:
            step = steps[column // block]
            codes[column] = code = np.minimum(np.maximum(np.rint(target / step), low), high)
            return np.asarray(code * step)

        if turns is None:
            return np.rint(rows / scales.repeat(block, 1)).clip(low, high).astype(np.int8), scales
        round_in_turn(np.ascontiguousarray(rows.T)[:, None], *turns, nearest)
        return np.ascontiguousarray(codes.T), scales

    parts = (round_rows(weight[i : i + ROWS_AT_ONCE]) for i in range(0, len(weight), ROWS_AT_ONCE))
    codes, scales = map(np.concatenate, zip(*parts, strict=True))
    return Weights(codes, scales if format.block else scales[:, 0])
