"""Rounds a layer's weights so that their errors cancel on the inputs that it really meets.

With E = W - Ŵ and the input's covariance H = L·Lᵀ, the output's error is ‖E·L‖². Column k of
E·L is L_kk·E_k + Σ_{j>k} E_j·L_jk, so going from the last column to the first, each is rounded
towards W_k + Σ_{j>k} E_j·L_jk / L_kk. This is GPTQ, in the form that needs no inverse.
The bias then takes up the error in the mean.
"""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir
import torch

from edge8.calibration.rounding.moments import Moments
from edge8.exporters.boundary import Array
from edge8.exporters.graph.nodes import parameter
from edge8.exporters.ops.layers import is_depthwise, weight_from_matrix, weight_matrix
from edge8.exporters.plan.choice import Weights
from edge8.exporters.plan.encoding import SMALLEST_SCALE, Encoding
from edge8.exporters.plan.formats import Kernel
from edge8.exporters.sources.quantizers import learnt_scales
from edge8.exporters.targets.target import Target

# Two weights that meet two inputs of 255 must sum to no more than this, to fit 16 bits.
PAIR_LIMIT = 128
# About this share of the noise of nearest rounding is left; it only steers other choices.
TYPICAL_GAIN = 0.6
# The ridge on a covariance: GPTQ's own floor, and what is added for each column over each row.
LEAST_DAMPING, DAMPING = 0.02, 0.7
# Columns are rounded in runs of this many, whose errors then reach the rest in one product.
STRIDE = 64


def weight_noise(largest: Array, sensitivity: Array, variance: Array) -> float:
    """An estimate from each row's largest weight and sensitivity, and each group's variance."""
    by_group = (sensitivity * (largest / 127) ** 2 / 12).reshape(len(variance), -1).sum(1)
    return TYPICAL_GAIN * float(by_group @ variance)


def round_table(table: Array, scales_in_8_bits: bool = False) -> Weights:
    """Each row has a scale, which an integer-only target needs to be a code itself."""
    scales = np.maximum(np.abs(table).max(-1) / 127, SMALLEST_SCALE)
    if scales_in_8_bits:
        step = Encoding.of_constant(scales).scale
        scales = np.ceil(scales / step).clip(1, 255) * step
    scales = scales.astype(np.float32)
    return Weights(np.rint(table / scales[..., None]).astype(np.int8), scales)


def least_scales(node: ir.Node, reads: Encoding | None) -> Array:
    """The bias must fit an int32, with room left for the products."""
    sizes = np.abs(parameter(node, 2).astype(float))
    return np.asarray(
        np.maximum(sizes / (reads.scale * 2**30) if reads else 0 * sizes, SMALLEST_SCALE)
    )


def learnt_weights(node: ir.Node, reads: Encoding | None, bound_pairs: bool) -> Weights | None:
    """The codes and scales that the layer came with, if the kernel can take them."""
    weight, scales = weight_matrix(node), learnt_scales(node)
    if scales is None or len(scales) not in (1, len(weight)):
        return None
    scales = np.broadcast_to(scales, len(weight)).copy()
    exact = weight / scales[:, None]
    codes = nearest_codes(
        torch.from_numpy(exact), partners_of(node) if bound_pairs else None
    ).numpy()
    # No target has the code -128, which torch gives to a row's most negative weight.
    kept = (np.abs(codes - exact) < 0.05) | ((codes == -127) & (np.rint(exact) == -128))
    if kept.all() and (scales >= least_scales(node, reads)).all():
        return Weights(weight_from_matrix(node, codes).astype(np.int8), scales)
    return None


def round_layer(
    node: ir.Node,
    moments: Moments | None,
    equalization: tuple[Array, Array] | None,
    reads: Encoding | None,
    bound_pairs: bool,
) -> tuple[Weights, Array]:
    """The weights and the bias. `moments` are from before `equalization`, which is by column."""
    weight, bias = weight_matrix(node), parameter(node, 2).astype(float)
    least, partners = least_scales(node, reads), partners_of(node) if bound_pairs else None
    scales = np.maximum(_scales(weight, partners), least).astype(np.float32)
    exact = weight / scales[:, None]
    codes = nearest_codes(torch.from_numpy(exact), partners).numpy()
    if moments is not None and moments.count:
        factor, shift = equalization or (np.ones_like(moments.mean), 0 * moments.mean)
        exact, codes = (array.reshape(len(factor), -1, weight.shape[1]) for array in (exact, codes))
        factor = factor.astype(np.float32)
        if moments.held is not None:
            compensated = _compensate(exact, moments, factor, partners)
            if _wins(exact, compensated, codes, moments.held, factor):
                codes = compensated
        mean = ((moments.mean - shift) / factor).astype(np.float32)
        bias = bias + scales * np.einsum("gok,gk->go", exact - codes, mean).ravel()
    codes = weight_from_matrix(node, codes.reshape(weight.shape)).astype(np.int8)
    return Weights(codes, scales), bias.astype(np.float32)


def partners_of(node: ir.Node) -> Array:
    """For each column, the one that x86 kernels add to it: they run along taps, then channels."""
    shape = parameter(node, 1).shape
    sequence = np.arange(math.prod(shape[1:])).reshape(shape[1], -1).T.ravel()
    pairs = sequence[: len(sequence) // 2 * 2].reshape(-1, 2)
    partners = np.arange(len(sequence))
    partners[pairs] = pairs[:, ::-1]
    return partners


def _pairs(partners: Array) -> tuple[Array, Array]:
    first = np.flatnonzero(partners > np.arange(len(partners)))
    return first, partners[first]


def _scales(weight: Array, partners: Array | None) -> Array:
    """With pairs bounded, a finer scale that cuts the few largest sums may cost less."""
    finest = np.abs(weight).max(1) / 127
    if partners is None or len(partners) < 2:
        return np.asarray(finest)
    first, second = _pairs(partners)
    sums = torch.from_numpy(np.abs(weight[:, first] + weight[:, second]))
    top = sums.topk(min(16, len(first))).values.numpy()[:, :, None]
    widest = np.maximum(top[:, 0] / PAIR_LIMIT, finest[:, None])
    trials = finest[:, None] + (widest - finest[:, None]) * np.linspace(0, 1, 9)
    cuts = np.maximum(top - PAIR_LIMIT * trials[:, None], 0)
    errors = weight.shape[1] * trials**2 / 12 + (cuts**2).sum(1)
    return np.take_along_axis(trials, errors.argmin(1)[:, None], 1)[:, 0]


def nearest_codes(
    exact: torch.Tensor, partners: Array | None, limits: tuple[int, int] = (-127, 127)
) -> torch.Tensor:
    """The nearest legal codes to a matrix of weights that are in units of their scale."""
    codes = exact.round().clamp_(*limits)
    if partners is not None:
        first, second = _pairs(partners)
        total = codes[:, first] + codes[:, second]
        excess = total - total.clip(-PAIR_LIMIT, PAIR_LIMIT)
        codes[:, first] -= (excess / 2).trunc()
        codes[:, second] -= excess - (excess / 2).trunc()
    return codes


def _compensate(exact: Array, moments: Moments, factor: Array, partners: Array | None) -> Array:
    columns = np.ascontiguousarray(exact.transpose(2, 0, 1))  # [column, group, row]
    codes = np.zeros_like(columns)

    def nearest(column: int, target: Array) -> Array:
        code: Array = np.rint(target)
        if partners is not None:  # a partner that is yet to come counts as zero
            other = codes[partners[column]]
            code = np.minimum(np.maximum(code, -PAIR_LIMIT - other), PAIR_LIMIT - other)
        codes[column] = code = np.minimum(np.maximum(code, -127), 127)
        return code

    for block, covariance in zip(moments.blocks, moments.covariances, strict=True):
        order, feedback = feedback_of(covariance, factor[:, block], moments.count)
        round_in_turn(columns, order + block.start, feedback, nearest)
    return codes.transpose(1, 2, 0)


def round_in_turn(
    columns: Array, order: Array, feedback: torch.Tensor, nearest: Callable[[int, Array], Array]
) -> None:
    """`nearest(column, target)` notes the column's codes, and gives the values that they have."""
    targets = columns[order]
    errors = np.empty_like(targets)
    for end in range(len(order), 0, -STRIDE):
        start = max(end - STRIDE, 0)
        near = feedback[:, start:end, start:end].numpy()
        for k in range(end - 1, start - 1, -1):
            column, done = order[k], errors[k + 1 : end].transpose(1, 0, 2)
            target = targets[k] + (near[:, None, k + 1 - start :, k - start] @ done)[:, 0]
            errors[k] = columns[column] - nearest(column, target)
        made = torch.from_numpy(errors[start:end]).transpose(0, 1)
        torch.from_numpy(targets[:start]).transpose(0, 1).add_(
            feedback[:, start:end, :start].mT @ made
        )


def feedback_of(
    covariance: torch.Tensor, factor: Array, count: int, least: float = LEAST_DAMPING
) -> tuple[Array, torch.Tensor]:
    """The columns from least to most varied, and L_jk / L_kk in that order."""
    scale = torch.from_numpy(1 / factor)
    covariance = covariance * scale[:, :, None] * scale[:, None]
    variance = covariance.diagonal(dim1=1, dim2=2).clamp(min=0)
    order = variance.sum(0).argsort(stable=True)
    covariance, variance = covariance[:, order][:, :, order], variance[:, order]
    # The fewer rows a column had, the less its correlations are believed.
    damping = least + DAMPING * len(order) / count
    ridge = damping * (variance + 0.1 * variance.mean(1, keepdim=True)) + 1e-30
    lower, failed = torch.linalg.cholesky_ex(covariance + torch.diag_embed(ridge))
    feedback = lower / lower.diagonal(dim1=1, dim2=2)[:, None]
    return order.numpy(), feedback.where(failed[:, None, None] == 0, 0)


def _wins(exact: Array, codes: Array, rival: Array, held: torch.Tensor, factor: Array) -> bool:
    """Whether `codes` beat `rival` on the rows that were held out."""
    inputs = held / torch.from_numpy(factor)[:, :, None]
    rows = slice(None, None, math.ceil(exact.shape[1] / 256))
    ours, theirs = (torch.from_numpy(exact[:, rows] - c[:, rows]) @ inputs for c in (codes, rival))
    return bool(ours.square().sum() < theirs.square().sum())


def bounds_pairs(target: Target | None, node: ir.Node, kernel: Kernel) -> bool:
    """Whether the layer runs on a kernel that can saturate. A depthwise one does not."""
    saturates = bool(target and target.saturating_pairs)
    return saturates and kernel.inputs is not None and not is_depthwise(node)
