"""Ops that rearrange, cut, repeat or join tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from operator import eq
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor
from torch.nn import functional as F

from edge8.exporters.graph.nodes import attributes, constant_operand, operand
from edge8.exporters.ops.entry import Axes, Op, Scale, Trait, first_operand, same_axes, view
from edge8.exporters.ops.steps import MOST_PARTS
from edge8.exporters.tflite import unsized
from edge8.exporters.tflite.builder import FLOAT32, Stored, literal, plain
from edge8.exporters.tflite.pieces import (
    by_position,
    crop,
    is_wide,
    join,
    pad_constant,
    stride,
    take,
)
from edge8.exporters.tflite.site import Site, fixed
from edge8.exporters.tflite.windows import Ints, torch_pads


def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sizes = enumerate(shape.tolist())
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in sizes])


def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(x.shape[:axis].numel(), x.shape[axis:].numel())


def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    for axis in sorted((axes.reshape(-1) % (x.ndim + axes.numel())).tolist()):
        x = x.unsqueeze(axis)
    return x


def slice_(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    for i, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis, step = i if axes is None else int(axes[i]), 1 if steps is None else int(steps[i])
        kept = range(x.shape[axis])[start:end:step]
        if step == 1:
            x = x.narrow(axis, kept.start, len(kept))
        else:
            x = x.index_select(axis, torch.tensor(kept, dtype=torch.int64, device=x.device))
    return x


def split(
    x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    return tuple(x.chunk(num_outputs, axis) if sizes is None else x.split(sizes.tolist(), axis))


def pad(
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    if axes is not None:
        raise NotImplementedError
    widths = torch_pads(pads.tolist())
    if mode == "constant":
        return F.pad(x, widths, value=0 if value is None else value.item())
    if any(widths[-4:]) or x.ndim < 3:
        raise NotImplementedError
    return F.pad(x, widths[:-4], {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


def space_to_depth(x: Tensor, *, blocksize: int) -> Tensor:
    blocks: Tensor = F.pixel_unshuffle(x, blocksize).unflatten(1, (-1, blocksize**2))
    return blocks.transpose(1, 2).flatten(1, 2)


def squeeze(x: Tensor, axes: Tensor | None = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(axes.tolist())


def transpose(x: Tensor, perm: Ints = ()) -> Tensor:
    return x.permute([*(perm or reversed(range(x.ndim)))])


def expand(x: Tensor, shape: Tensor) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, shape.tolist()))


def reshaped_axes(node: ir.Node, position: int) -> Axes:
    """An axis survives if those before it, or those after it, hold as many elements as they did."""
    old, new = (
        {axis: size for axis, size in enumerate(value.shape or ()) if size != 1}
        for value in (operand(node), node.outputs[0])
    )

    def sides(sizes: Mapping[int, Any], axis: int) -> list[object]:
        parts = [n for a, n in sizes.items() if a < axis], [n for a, n in sizes.items() if a > axis]
        return [math.prod(p) if all(isinstance(n, int) for n in p) else p for p in parts]

    return {
        a: b
        for a, b in product(old, new)
        if old[a] == new[b]
        and isinstance(old[a], int)
        and any(map(eq, sides(old, a), sides(new, b), strict=False))
    }


def reshape_carries(node: ir.Node) -> Sequence[int]:
    """Only where no axes merge or part, for a group of channels that runs on seldom pays."""
    old, new = ([n for n in v.shape or () if n != 1] for v in (operand(node), node.outputs[0]))
    return [0] if old == new else []


def transposed_axes(node: ir.Node, position: int) -> Axes:
    return {source: result for result, source in enumerate(attributes(node).get("perm", ()))}


def pads_with_zeros(node: ir.Node) -> bool:
    fill = constant_operand(node, 2)
    return len(node.inputs) < 3 or node.inputs[2] is None or (fill is not None and not fill)


def check_fixed(sizes: Sequence[Stored | None]) -> None:
    """The traced shape stands for these operands only if the input's values cannot change it."""
    for given in filter(None, sizes):
        fixed(given, "shape")


def reshape_tflite(at: Site, x: Stored, *sizes: Stored, **_: int) -> Stored:
    check_fixed(sizes)
    return at.out.reshape(x, at.shape)


def transpose_tflite(at: Site, x: Stored, perm: Sequence[int] = ()) -> Stored:
    return x.permuted(perm or plain(x.rank)[::-1])


def slice_tflite(
    at: Site,
    x: Stored,
    starts: Stored,
    ends: Stored,
    axes: Stored | None = None,
    steps: Stored | None = None,
) -> Stored:
    count = starts.shape[0]
    kept = [range(size) for size in x.shape]
    for axis, *bounds in zip(
        range(count) if axes is None else fixed(axes, "axes").tolist(),
        fixed(starts, "start").tolist(),
        fixed(ends, "end").tolist(),
        [1] * count if steps is None else fixed(steps, "step").tolist(),
        strict=True,
    ):
        kept[axis] = kept[axis][slice(*bounds)]
    if all(run.step == 1 for run in kept):
        return crop(at.out, x, [run.start for run in kept], at.shape)
    return stride(at.out, x, kept)


def split_tflite(at: Site, x: Stored, *sizes: Stored, axis: int = 0, **_: int) -> list[Stored]:
    check_fixed(sizes)
    starts, parts = [0] * x.rank, []
    for shape in at.shapes:
        empty = literal(np.zeros(shape, x.dtype)) if 0 in shape else None
        parts.append(empty or crop(at.out, x, starts, shape))
        starts[axis] += shape[axis]
    return parts


def concat_tflite(at: Site, *parts: Stored, axis: int) -> Stored:
    return join(at.out, [at.out.convert(x, at.writes) for x in parts if x.shape[axis]], axis)


def pad_tflite(
    at: Site,
    x: Stored,
    pads: Stored,
    value: Stored | None = None,
    axes: Stored | None = None,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Stored:
    out, widths = at.out, np.zeros((x.rank, 2), int)
    chosen = slice(None) if axes is None else fixed(axes, "axes")
    widths[chosen] = fixed(pads, "padding").reshape(2, -1).T
    cuts, widths = np.maximum(-widths, 0), np.maximum(widths, 0)
    x = crop(out, x, cuts[:, 0].tolist(), (x.shape - cuts.sum(1)).tolist())
    if mode == "constant":
        fill = 0 if value is None else fixed(value, "fill").item()
        return pad_constant(out, x, widths.tolist(), fill)
    if (
        mode == "reflect"
        and (widths.max(1) < x.shape).all()
        and x.dtype == FLOAT32
        and not is_wide(x)
    ):
        options = schema.MirrorPadOptionsT(schema.MirrorPadMode.REFLECT)
        return out.emit(
            "MIRROR_PAD", [x, by_position(x, widths.tolist())], x, options, shape=at.shape
        )
    for axis in np.flatnonzero(widths.any(1)).tolist():
        x = take(out, x, np.pad(np.arange(x.shape[axis]), widths[axis], mode).tolist(), axis)
    return x


def tile_tflite(at: Site, x: Stored, *sizes: Stored) -> Stored:
    """Tile and Expand alike: each axis repeats until it has the result's size."""
    check_fixed(sizes)
    x = at.out.reshape(x, (1,) * (len(at.shape) - x.rank) + x.shape)
    repeats = [after // before for after, before in zip(at.shape, x.shape, strict=True)]
    if np.prod(repeats) > MOST_PARTS**2 or x.dtype == bool:
        return at.out.emit("TILE", [x, by_position(x, repeats)], x, shape=at.shape)
    for axis, count in enumerate(repeats):  # XNNPACK has no TILE
        x = join(at.out, [x] * count, axis)
    return x


def depth_to_space_tflite(at: Site, x: Stored, blocksize: int, mode: str = "DCR") -> Stored:
    (n, _, h, w), c, b = x.shape, at.shape[1], blocksize
    if mode == "DCR":
        blocks = at.out.reshape(x, (n, b, b, c, h, w)).permuted((0, 3, 4, 1, 5, 2))
    else:
        blocks = at.out.reshape(x, (n, c, b, b, h, w)).permuted((0, 1, 4, 2, 5, 3))
    return at.out.restate(at.out.arrange(blocks, (0, 2, 3, 4, 5, 1)), at.shape, (0, 2, 3, 1))


def space_to_depth_tflite(at: Site, x: Stored, blocksize: int) -> Stored:
    (n, c, _, _), (h, w), b = x.shape, at.shape[2:], blocksize
    blocks = at.out.reshape(x, (n, c, h, b, w, b))
    return at.out.restate(at.out.arrange(blocks, (0, 2, 4, 3, 5, 1)), at.shape, (0, 2, 3, 1))


def _reshaping(evaluate: Callable[..., Tensor], **rest: Any) -> Op:
    traits = Trait.MOVES | Trait.RESHAPES
    return view(
        evaluate, reshape_tflite, traits, axes=reshaped_axes, carries=reshape_carries, **rest
    )


_REPEATS = Trait.PICKS | Trait.EXPANDS

OPS = {
    "Concat": Op(
        lambda *xs, axis: torch.cat(xs, axis),
        concat_tflite,
        scale=Scale.SHARED,
        axes=same_axes,
        unsized=unsized.concat,
    ),
    "DepthToSpace": view(depth_to_space, depth_to_space_tflite, axes=same_axes),
    "Expand": view(expand, tile_tflite, _REPEATS | Trait.BROADCASTS, unsized=unsized.expand),
    "Flatten": _reshaping(flatten),
    "Identity": view(
        lambda x: x[...], reshape_tflite, Trait.MOVES, axes=same_axes, unsized=lambda at, x: x
    ),
    "Pad": view(pad, pad_tflite, bounded=pads_with_zeros, axes=same_axes, unsized=unsized.pad),
    "Reshape": _reshaping(reshape, unsized=unsized.reshape),
    "Slice": view(slice_, slice_tflite, Trait.PICKS, axes=same_axes, unsized=unsized.slice_),
    "SpaceToDepth": view(space_to_depth, space_to_depth_tflite, axes=same_axes),
    "Split": view(split, split_tflite, Trait.SEVERAL, axes=same_axes, unsized=unsized.split),
    "Squeeze": _reshaping(squeeze, unsized=unsized.squeeze),
    "Tile": view(lambda x, repeats: x.repeat(repeats.tolist()), tile_tflite, _REPEATS),
    "Transpose": view(
        transpose,
        transpose_tflite,
        Trait.MOVES,
        axes=transposed_axes,
        carries=first_operand,
        unsized=unsized.transpose,
    ),
    "Unsqueeze": _reshaping(unsqueeze, unsized=unsized.unsqueeze),
}
