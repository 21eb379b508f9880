"""Ops that sum or compare along axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from edge8.exporters.graph.nodes import attributes, constant_operand, operand, shape_of
from edge8.exporters.ops.entry import Axes, Op, Scale, Trait, same_axes
from edge8.exporters.plan.choice import Choice, Steps
from edge8.exporters.plan.forms.rows import RowSteps
from edge8.exporters.tflite.builder import Stored, integers, plain
from edge8.exporters.tflite.elementwise import binary, clamp, magnitude, reduce_axes, unary
from edge8.exporters.tflite.rows import as_rows, row_sum
from edge8.exporters.tflite.site import Lowering, Site, fixed


def reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(
        x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = [] if axes is None else axes.reshape(-1).tolist()
        if not x.is_floating_point() or not x.numel() or (noop_with_empty_axes and not chosen):
            raise NotImplementedError
        return function(x, dim=chosen or list(range(x.ndim)), keepdim=bool(keepdims))

    return reduce


def kept_axes(node: ir.Node, position: int) -> Axes:
    return same_axes(node, position) if attributes(node).get("keepdims", 1) else {}


def _reduction(along: Callable[[Site, Stored, Sequence[int]], Stored]) -> Lowering:
    def lower(
        at: Site,
        x: Stored,
        axes: Stored | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Stored:
        chosen = [] if axes is None else fixed(axes, "axes").ravel().tolist()
        y = along(at, x, chosen or range(0 if noop_with_empty_axes else x.rank))
        return y if keepdims else at.out.reshape(y, at.shape)

    return lower


def _by(op: str) -> Lowering:
    return _reduction(lambda at, x, axes: reduce_axes(at.out, op, x, axes, at.writes))


def _absolute_sum(at: Site, x: Stored, axes: Sequence[int]) -> Stored:
    return reduce_axes(at.out, "SUM", magnitude(at.out, x), axes)


def _squared_sum(at: Site, x: Stored, axes: Sequence[int]) -> Stored:
    return reduce_axes(at.out, "SUM", binary(at.out, "MUL", x, x), axes)


def _length(at: Site, x: Stored, axes: Sequence[int]) -> Stored:
    return unary(at.out, "SQRT", _squared_sum(at, x, axes))


def _log_sum_exp(at: Site, x: Stored, axes: Sequence[int]) -> Stored:
    out = at.out
    peak = clamp(out, reduce_axes(out, "REDUCE_MAX", x, axes), -3e38, 3e38)
    total = reduce_axes(out, "SUM", unary(out, "EXP", binary(out, "SUB", x, peak)), axes)
    return binary(out, "ADD", unary(out, "LOG", total), peak)


def unit_length_tflite(at: Site, x: Stored, axis: int = -1, p: int = 2) -> Stored:
    length = (_absolute_sum if p == 1 else _length)(at, x, [axis])
    return binary(at.out, "DIV", x, binary(at.out, "MAXIMUM", length, 1e-37))


def _arg(op: str, options: type) -> Lowering:
    def lower(
        at: Site, x: Stored, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Stored:
        if select_last_index:
            raise NotImplementedError("TFLite gives the first index of a tie, not the last")
        axis %= x.rank
        rest: dict[str, Any] = {
            "shape": x.shape[:axis] + x.shape[axis + 1 :],
            "order": tuple(other - (other > axis) for other in x.order if other != axis),
        }
        inputs, settings = [x, integers(x.position(axis))], options(schema.TensorType.INT64)
        y = at.out.emit(op, inputs, x, settings, dtype=np.dtype(np.int64), encoding=None, **rest)
        return at.out.reshape(y, at.shape)

    return lower


def _only_axis(node: ir.Node) -> int | None:
    axes = constant_operand(node, 1)
    return None if axes is None or axes.size != 1 else int(axes.item())


def mean_in_integers(at: Site, x: Stored, axes: Stored | None = None, **settings: int) -> Any:
    """Vela leaves an image's mean over its channels on the CPU, but not this convolution."""
    out, axis = at.out, _only_axis(at.node)
    if not at.choice.form or axis is None or (axis := axis % x.rank) != x.order[-1]:
        return _by("MEAN")(at, x, axes, **settings)
    y = row_sum(out, as_rows(out, x), 1 / x.shape[axis], at.writes)
    kept = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return out.reshape(out.restate(y, kept, x.order), at.shape)


def length_by_rows(node: ir.Node, choice: Choice) -> Steps | None:
    """The length of x is its product with its own direction."""
    if not (choice.writes and (reads := choice.read(0))):
        return None
    sizes = [math.prod(shape_of(value)) for value in (operand(node), node.outputs[0])]
    add, width = RowSteps(reads), sizes[0] // sizes[1]
    terms = add.product("x", add.over_rms("x", width, 0.0), reads.high * math.sqrt(width))
    add("RowSum", terms, factor=width**-0.5, into=choice.writes)
    return add.steps


def _length_in_integers(at: Site, x: Stored, axes: Sequence[int]) -> Stored:
    out, summed = at.out, {axis % x.rank for axis in axes}
    x = out.arrange(x, sorted(x.order, key=summed.__contains__))
    sizes, first = x.stored_shape, x.rank - len(summed)
    merged = out.restate(x, (*sizes[:first], math.prod(sizes[first:])), plain(first + 1))
    kept = [1 if axis in summed else size for axis, size in enumerate(x.shape)]
    return out.restate(at.run(at.steps, x=as_rows(out, merged)), kept, x.order)


def _reducing(
    function: Callable[..., Tensor] | None,
    tflite: Lowering,
    traits: Trait = Trait.REDUCES,
    **rest: Any,
) -> Op:
    evaluate = reduction(function) if function else None
    return Op(evaluate, tflite, traits, data=1, axes=kept_axes, **rest)


OPS = {
    "ArgMax": Op(None, _arg("ARG_MAX", schema.ArgMaxOptionsT), Trait.LOCATES),
    "ArgMin": Op(None, _arg("ARG_MIN", schema.ArgMinOptionsT), Trait.LOCATES),
    "LpNormalization": Op(None, unit_length_tflite, Trait.REDUCES),
    "ReduceL1": _reducing(None, _reduction(_absolute_sum)),
    "ReduceL2": _reducing(
        torch.linalg.vector_norm, _reduction(_length), traits=Trait.REDUCES | Trait.STEEP,
        integer_tflite=_reduction(_length_in_integers), forms={"norm by rows": length_by_rows},
    ),
    "ReduceLogSumExp": _reducing(torch.logsumexp, _reduction(_log_sum_exp)),
    "ReduceMax": _reducing(torch.amax, _by("REDUCE_MAX"), scale=Scale.KEPT),
    "ReduceMean": _reducing(
        torch.mean, _by("MEAN"), scale=Scale.SUM, integer_tflite=mean_in_integers,
        forms={"mean by convolution": lambda node, choice: ()},
    ),
    "ReduceMin": _reducing(torch.amin, _by("REDUCE_MIN"), scale=Scale.KEPT),
    "ReduceProd": _reducing(None, _by("REDUCE_PROD")),
    "ReduceSum": _reducing(torch.sum, _by("SUM"), scale=Scale.SUM),
    "ReduceSumSquare": _reducing(None, _reduction(_squared_sum)),
}  # fmt: skip
