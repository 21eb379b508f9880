"""Causal attention as one op, so that each runtime can keep its cache in its own way.

Its operands are the queries, keys and values, each as [1, token, head · depth], and the tokens'
positions. With tables of cosines and sines by position, it also rotates the queries and keys.
"""

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from edge8.exporters.ops.entry import Op, Trait
from edge8.exporters.tflite.builder import FLOAT32, Builder, Stored, integers, literal, plain
from edge8.exporters.tflite.elementwise import binary, clamp, unary
from edge8.exporters.tflite.pieces import crop, join, look_up
from edge8.exporters.tflite.site import Site, fixed


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    depth: int,
    scale: float,
    window: int,
    cap: float,
) -> Tensor:
    """A `window` or a `cap` of zero is none."""
    q, k, v = (x.unflatten(-1, (-1, depth)).transpose(1, 2) for x in (q, k, v))
    if cos is not None and sin is not None:
        c, s = cos[positions], sin[positions]
        halves = (x.chunk(2, -1) for x in (q, k))
        q, k = (torch.cat([a * c - b * s, b * c + a * s], -1) for a, b in halves)
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    ages = positions[:, None] - positions
    seen = (ages >= 0) & (ages < (window or len(ages)))
    if cap:
        scores = cap * (q @ k.mT * (scale / cap)).tanh()
        y = scores.masked_fill(~seen, -torch.inf).softmax(-1) @ v
    else:
        y = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, scale=scale)
    return y.transpose(1, 2).flatten(2)


def _product(out: Builder, a: Stored, b: Stored, swapped: bool) -> Stored:
    shape = (*a.shape[:3], b.shape[2 if swapped else 3])
    return out.emit(
        "BATCH_MATMUL", [a, b], a, schema.BatchMatMulOptionsT(adjY=swapped), shape=shape
    )


def attend_cached(
    at: Site,
    q: Stored,
    k: Stored,
    v: Stored,
    positions: Stored,
    cos: Stored | None,
    sin: Stored | None,
    keys: Stored,
    values: Stored,
    mask: Stored,
    depth: int,
    scale: float,
    window: int,
    cap: float,
) -> list[Stored]:
    """The heads that share keys are the rows of one product, so the cache is read as it lies."""
    out, tokens, (_, heads, capacity, _) = at.out, q.shape[1], keys.shape
    q, k, v = (out.reshape(x, (1, tokens, x.shape[2] // depth, depth)) for x in (q, k, v))
    if cos and sin:
        c, s = fixed(cos, "table")[:, None], fixed(sin, "table")[:, None]
        tables = np.concatenate([c, c], -1), np.concatenate([-s, s], -1)
        same, crossed = (
            out.once((positions.index, table.tobytes()), look_up, literal(table), positions, 0)
            for table in tables
        )

        def rotated(x: Stored) -> Stored:
            half = (*x.shape[:3], depth // 2)
            swapped = join(
                out, [crop(out, x, (0, 0, 0, start), half) for start in (depth // 2, 0)], 3
            )
            return binary(
                out, "ADD", binary(out, "MUL", x, same), binary(out, "MUL", swapped, crossed)
            )

        q, k = rotated(q), rotated(k)
    q, k, v = (out.arrange(x.permuted((0, 2, 1, 3)), plain(4)) for x in (q, k, v))
    start = out.once((positions.index, "start"), _start, positions)
    keys, values = (
        out.emit("DYNAMIC_UPDATE_SLICE", [cache, new, start], cache)
        for cache, new in ((keys, k), (values, v))
    )
    group = q.shape[1] // heads
    q = binary(out, "MUL", out.reshape(q, (1, heads, group * tokens, depth)), scale / (cap or 1))
    scores = _product(out, q, keys, swapped=True)
    scores = binary(out, "MUL", unary(out, "TANH", scores), cap) if cap else scores
    if 0 < window < capacity:
        mask = out.once((positions.index, "window", window), _windowed, mask, positions, window)
    scores = binary(out, "ADD", out.reshape(scores, (heads, group, tokens, capacity)), mask)
    weights = unary(out, "SOFTMAX", scores, schema.SoftmaxOptionsT(1.0))
    y = _product(out, out.reshape(weights, (1, heads, group * tokens, capacity)), values, False)
    y = out.reshape(y, (1, heads * group, tokens, depth)).permuted((0, 2, 1, 3))
    return [out.reshape(y, at.shape), keys, values]


def _start(out: Builder, positions: Stored) -> Stored:
    return join(out, [integers([0, 0]), crop(out, positions, [0], [1]), integers([0])], 0)


def _windowed(out: Builder, mask: Stored, positions: Stored, window: int) -> Stored:
    now = out.reshape(out.cast(positions, FLOAT32), (positions.shape[0], 1))
    spare = binary(out, "SUB", literal(np.arange(mask.shape[3]) + window - 1, FLOAT32), now)
    return binary(out, "MINIMUM", mask, binary(out, "MUL", clamp(out, spare, -1, 0), 1e30))


OPS = {"CausalAttention": Op(attend, attend_cached, Trait.ATTENDS)}
