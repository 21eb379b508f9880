"""A language model's graph: its rotary positions, and the cache that each runner expects."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common

from edge8.exporters.boundary import Array, Feed
from edge8.exporters.graph import tidying
from edge8.exporters.graph.evaluate import Evaluator
from edge8.exporters.graph.nodes import (
    add_constant,
    attributes,
    insert,
    is_live,
    name_of,
    op_of,
    operand,
    parameter,
    replace,
    shape_of,
)
from edge8.exporters.graph.program import Program
from edge8.exporters.graph.shapes import fix_shapes
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.indexing import SMALLEST_TABLE, is_embedding
from edge8.exporters.ops.layers import is_layer
from edge8.exporters.ops.table import has

TOKENS, POSITIONS, LOGITS = "tokens", "input_pos", "logits"
# LiteRT-LM reads a prompt in chunks of these sizes.
CHUNKS = (128, 16)


def feed_of(tokens: Array) -> Feed:
    return {
        TOKENS: np.asarray(tokens, np.int32)[None],
        POSITIONS: np.arange(len(tokens), dtype=np.int32),
    }


def attentions(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if has(node, Trait.ATTENDS)]


def width_of(value: ir.Value) -> int:
    return shape_of(value)[-1]


def _made_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """The last of these ops, if each makes the first operand of the one before."""
    node = None
    for op in ops:
        if value is None or op_of(node := value.producer()) != op or node is None:
            return None
        value = node.inputs[0]
    return node


def _rotation(value: ir.Value) -> tuple[ir.Value, ...] | None:
    """x, cos and sin, where the value is x·cos + Concat(-second half, first half)·sin."""
    add = _made_by(value, "Reshape", "Transpose", "Add")
    same, crossed = (_made_by(term, "Mul") for term in add.inputs) if add else (None, None)
    halves = _made_by(crossed.inputs[0], "Concat") if crossed else None
    first = _made_by(halves.inputs[-1], "Slice") if halves else None
    if same and crossed and first and operand(first) is operand(same):
        return operand(same), operand(same, 1), operand(crossed, 1)
    return None


def absorb_rotations(model: ir.Model, context: int) -> None:
    """rotate(q), rotate(k) -> attention  =>  attention with tables, which runtimes have fused"""
    graph, tables = model.graph, dict[ir.Value, ir.Value]()
    for node in attentions(graph):
        queries, keys = (_rotation(operand(node, position)) for position in (0, 1))
        depth = attributes(node)["depth"]
        if not (queries and keys and queries[1:] == keys[1:] and width_of(queries[1]) == depth):
            continue
        node.resize_inputs(6)
        for position, angles in enumerate(queries[1:], 4):
            if angles not in tables:
                table = _by_position(model, angles, context)[:, : depth // 2]
                tables[angles] = add_constant(node, table)
            node.replace_input_with(position, tables[angles])
        for position, (x, *_) in enumerate((queries, keys)):
            swap = _made_by(operand(node, position), "Reshape", "Transpose")
            assert swap
            swap.replace_input_with(0, x)
    tidying.simplify_views(graph)
    tidying.drop_idle_views(graph)
    for node in graph:  # into heads and out again
        inner, y = _made_by(node.outputs[0], "Reshape", "Reshape"), node.outputs[0]
        before, after = operand(inner).shape if inner else None, y.shape
        if (
            inner
            and before
            and after
            and (len(before), before[-1]) == (len(after), after[-1])
            and not y.is_graph_output()
        ):
            y.replace_all_uses_with(operand(inner))
    common.RemoveUnusedNodesPass()(model)


def split_vocabulary(graph: ir.Graph) -> None:
    """head  =>  Concat(head of the common tokens, head of the rare), and so a table that it shares

    Tokenizers number tokens from common to rare, and each part may then have its own bits.
    """
    head = [node for node in graph if is_layer(node)][-1]
    table, count = operand(head, 1), len(parameter(head, 1)) // 4
    users = table.consumers()
    if count * width_of(table) < SMALLEST_TABLE or not all(
        n is head or is_embedding(n) for n in users
    ):
        return
    parts = [add_constant(head, part) for part in np.split(parameter(head, 1), [count])]
    for node in users:
        (_join_heads if node is head else _join_rows)(node, parts, count)
    del graph.initializers[name_of(table)]


def _join_heads(node: ir.Node, parts: list[ir.Value], count: int) -> None:
    y, pieces = node.outputs[0], []
    for part, bias in zip(parts, np.split(parameter(node, 2), [count]), strict=True):
        pieces.append(insert(node, "Linear", [operand(node), part, bias], y, f"{part.name}#logits"))
        pieces[-1].shape = y.shape and ir.Shape([*y.shape[:-1], len(bias)])
    replace(node, "Concat", pieces, axis=-1)


def _join_rows(node: ir.Node, parts: list[ir.Value], count: int) -> None:
    tokens, y = operand(node, 1), node.outputs[0]
    assert tokens.dtype and tokens.shape
    first, last, zero = (np.array(n, tokens.dtype.numpy()) for n in (count, count - 1, 0))
    column = ir.val("", tokens.dtype, [*tokens.shape, 1])
    flags = ir.val("", ir.DataType.BOOL, column.shape)

    def step(op: str, inputs: list[Any], like: ir.Value, name: str) -> ir.Value:
        return insert(node, op, inputs, like, f"{y.name}#{name}")

    beyond = step("Sub", [tokens, first], tokens, "beyond")
    places = (
        step("Min", [tokens, last], tokens, "early"),
        step("Max", [beyond, zero], tokens, "late"),
    )
    rows = [
        step("Gather", [*pair], y, f"rows{i}")
        for i, pair in enumerate(zip(parts, places, strict=True))
    ]
    early = step(
        "Less", [step("Unsqueeze", [tokens, [-1]], column, "column"), first], flags, "common"
    )
    replace(node, "Where", [early, *rows])


def _by_position(model: ir.Model, value: ir.Value, context: int) -> Array:
    part = model.clone()
    part.graph.outputs[:] = [y for node in part.graph for y in node.outputs if y.name == value.name]
    common.RemoveUnusedNodesPass()(part)
    with torch.no_grad():
        return Evaluator(part)(feed_of(np.zeros(context)))[0].numpy().reshape(context, -1)


def _caches(
    node: ir.Node, names: tuple[str, ...], batch: int | str, length: int | str
) -> Iterator[ir.Value]:
    depth = attributes(node)["depth"]
    for name in names:
        yield ir.val(
            name, ir.DataType.FLOAT, (batch, width_of(operand(node, 1)) // depth, length, depth)
        )


def _replace(node: ir.Node, new: ir.Node, caches: list[ir.Value], results: list[ir.Value]) -> None:
    graph = node.graph
    assert graph is not None
    graph.insert_before(node, new)
    node.outputs[0].replace_all_uses_with(new.outputs[0])
    graph.remove(node, safe=True)
    graph.inputs.extend(caches)
    graph.outputs.extend(results)


def _like(value: ir.Value) -> ir.Value:
    return ir.Value(name=value.name, type=value.type, shape=value.shape)


def for_litert_lm(model: ir.Model, context: int) -> Program:
    """`decode` and each `prefill_N`. A cache's output has its input's name in the file."""
    signatures = {}
    for size in (1, *(size for size in CHUNKS if size <= context or size == min(CHUNKS))):
        copy = fix_shapes(model, feed_of(np.zeros(size)), f"#{size}")
        graph, mask = copy.graph, ir.val("mask", ir.DataType.FLOAT, (1, 1, size, context))
        graph.inputs.append(mask)
        for number, node in enumerate(attentions(graph)):
            names = f"kv_cache_k_{number}", f"kv_cache_v_{number}"
            caches = [*_caches(node, names, 1, context)]
            results = [*_caches(node, tuple(f"{name}#next" for name in names), 1, context)]
            inputs = [*node.inputs, *[None] * (6 - len(node.inputs)), *caches, mask]
            outputs = [_like(node.outputs[0]), *results]
            new = ir.Node(
                node.domain,
                node.op_type,
                inputs,
                node.attributes.values(),
                outputs=outputs,
                name=node.name,
            )
            _replace(node, new, caches, results)
        if size > 1:
            graph.outputs.pop(0)
            common.RemoveUnusedNodesPass()(copy)
        signatures["decode" if size == 1 else f"prefill_{size}"] = copy
    return Program(signatures)


def for_genai(model: ir.Model) -> Program:
    """GroupQueryAttention updates its cache in place. Only the last token gets logits."""
    copy = model.clone()
    graph, whole = copy.graph, ir.val("", ir.DataType.INT32)
    first, (tokens, positions) = graph[0], graph.inputs
    mask = ir.val("attention_mask", ir.DataType.INT32, (1, "total"))
    tokens.name = "input_ids"
    graph.inputs[1:] = [mask, ir.val("position_ids", ir.DataType.INT32, tokens.shape)]
    positions.replace_all_uses_with(
        insert(first, "Squeeze", [graph.inputs[2], [0]], positions, "positions")
    )
    length = insert(first, "ReduceSum", [mask, [1]], whole, "length", keepdims=0)
    lengths = [
        insert(first, "Sub", [length, np.int32(1)], whole, "last"),
        insert(first, "Squeeze", [length], whole, "total_length"),
    ]
    for number, node in enumerate(attentions(graph)):
        own, sides = attributes(node), (f"{number}.key", f"{number}.value")
        caches = [*_caches(node, tuple(f"past_key_values.{side}" for side in sides), 1, "past")]
        results = [*_caches(node, tuple(f"present.{side}" for side in sides), 1, "total")]
        heads, shared = (width_of(operand(node, position)) // own["depth"] for position in (0, 1))
        settings = {
            "num_heads": heads,
            "kv_num_heads": shared,
            "scale": own["scale"],
            "softcap": own["cap"],
            "local_window_size": own["window"] or -1,
            "do_rotary": int(len(node.inputs) > 4),
        }
        inputs, outputs = (
            [*node.inputs[:3], *caches, *lengths, *node.inputs[4:]],
            [_like(node.outputs[0]), *results],
        )
        new = ir.node(
            "GroupQueryAttention",
            inputs,
            settings,
            domain="com.microsoft",
            outputs=outputs,
            name=node.name,
        )
        _replace(node, new, caches, results)
    _keep_last_token(graph)
    common.RemoveUnusedNodesPass()(copy)
    if not graph.inputs[2].uses():
        graph.inputs.pop(2)
    return Program.of(copy)


def _keep_last_token(graph: ir.Graph) -> None:
    """The nodes after the last sum with the residual stream work token by token."""
    tail: set[ir.Node] = set()
    for node in reversed(graph):
        by_token = op_of(node) == "Concat" or (
            op_of(node) != "Reshape" and len(node.predecessors()) == 1
        )
        if (
            by_token
            and tail.issuperset(node.successors())
            and (node.successors() or graph.outputs[0] in node.outputs)
            and not has(node, Trait.SIZES)
        ):
            tail.add(node)
    bounds = np.array([[-1], [2**31], [1]])
    for node in (node for node in graph if node in tail):
        node.outputs[0].shape = ir.Shape([1, 1, width_of(node.outputs[0])])
        for position, x in enumerate(node.inputs):
            if x and is_live(x) and x.producer() not in tail:
                like = ir.val("", x.dtype, (1, 1, width_of(x)))
                node.replace_input_with(
                    position,
                    insert(node, "Slice", [x, *bounds], like, f"{node.name}#last{position}"),
                )
