"""What follows from sizes alone."""

from contextlib import suppress

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from onnxscript.optimizer import fold_constants
from torch import Tensor

from edge8.exporters.boundary import Array, Feed
from edge8.exporters.errors import Edge8Error
from edge8.exporters.graph.branches import take_both_branches
from edge8.exporters.graph.evaluate import Evaluator
from edge8.exporters.graph.layers import spell_out_windows
from edge8.exporters.graph.nodes import (
    captured,
    constant,
    is_float,
    is_live,
    is_used,
    name_of,
    op_of,
    operand,
)
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.table import has

# An example's whole numbers must stay well inside 32 bits, for other inputs give larger ones.
LARGEST_INDEX = 2**27


def fix_shapes(model: ir.Model, example: Feed, suffix: str = "") -> ir.Model:
    """A copy for inputs of the example's shapes. What those decide becomes constant.

    `suffix` tells those constants from the ones of another signature.
    """
    model = model.clone()
    for value, array in _trace(model, example).items():
        if is_used(value):
            name = name_of(value) + suffix * (not value.is_graph_output())
            value.name = f"{value.name}#computed"
            tensor = ir.Tensor(array, name=name)
            fixed = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
            model.graph.register_initializer(fixed)
            value.replace_all_uses_with(fixed, replace_graph_outputs=True)
    common.RemoveUnusedNodesPass()(model)
    decided = {n for n in model.graph if op_of(n) == "If" and constant(n.inputs[0]) is not None}
    if decided:
        fold_constants(model, should_fold=decided.__contains__)
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    if not (decided - set(model.graph) or take_both_branches(model)):
        return model
    common.NameFixPass()(model)
    spell_out_windows(model.graph)
    return fix_shapes(model, example, suffix)


def find_types(model: ir.Model, example: Feed) -> bool:
    """Where inference has lost a tensor's type or rank, a run shows it. False if none is lost."""
    values = (value for node in model.graph for value in node.outputs if is_used(value))
    lost = {value for value in values if value.type is None or value.shape is None}

    def observe(value: ir.Value, x: Tensor) -> None:
        if value in lost:
            value.dtype, value.shape = (
                ir.DataType.from_numpy(x.numpy().dtype),
                ir.Shape([None] * x.ndim),
            )

    if lost:
        with torch.no_grad():
            Evaluator(model)(example, observe)
    return bool(lost)


def _trace(model: ir.Model, example: Feed) -> dict[ir.Value, Array]:
    """Give every value its shape and type. Returns the data of those that only shapes decide."""
    known: dict[ir.Value, Array] = {}
    others = _shapes_of_selections(model, example)

    def observe(value: ir.Value, x: Tensor) -> None:
        node, array = value.producer(), x.numpy()
        lengths = zip(array.shape, *others.get(value, ()), strict=False)
        value.shape = ir.Shape(sizes[0] if len({*sizes}) == 1 else None for sizes in lengths)
        value.dtype = ir.DataType.from_numpy(array.dtype)
        value.meta["large"] = _is_large(array)
        if node and not has(node, Trait.RANDOM):
            sources = [*filter(None, node.inputs), *captured(node)]
            fixed = all(v in known or v.const_value is not None for v in sources)
            sized = all(v.shape is None or v.shape.is_static() for v in (*sources, value))
            if sized and (fixed or has(node, Trait.SIZES) or not array.size):
                known[value] = array

    with torch.no_grad():
        Evaluator(model)(example, observe)
    return known


def _shapes_of_selections(model: ir.Model, example: Feed) -> dict[ir.Value, list[tuple[int, ...]]]:
    """The shapes that values take when every selection has none, two or three members."""
    found: dict[ir.Value, list[tuple[int, ...]]] = {}

    def observe(value: ir.Value, x: Tensor) -> Tensor:
        if has(node := value.producer(), Trait.SELECTS):
            by_column = op_of(node) == "NonZero"
            x = x.new_zeros((len(x), count) if by_column else (count, x.shape[1]))
        found.setdefault(value, []).append(tuple(x.shape))
        return x

    for count in (0, 2, 3) if after_selections(model.graph) else ():  # noqa: B007
        with torch.no_grad(), suppress(Edge8Error):  # a model may count on finding something
            Evaluator(model)(example, observe)
    return found


def after_selections(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that select by value, and all that follow them. They run in float."""
    found: set[ir.Node] = set()
    for node in graph:
        if has(node, Trait.SELECTS) or not found.isdisjoint(node.predecessors()):
            found.add(node)
    return found


def deciding_lengths(graph: ir.Graph) -> set[ir.Node]:
    """The nodes whose values become a length, as durations do in speech."""
    sizes = (
        n.inputs[-1:] if has(n, Trait.EXPANDS) else n.inputs
        for n in graph
        if has(n, Trait.EXPANDS) or op_of(n) == "Range"
    )
    pending, found = [x.producer() for inputs in sizes for x in inputs if x], set()
    while pending:
        if (
            (node := pending.pop())
            and node not in found
            and not has(node, Trait.SIZES | Trait.SELECTS)
        ):
            found.add(node)
            pending += node.predecessors()
    return found


def _is_large(array: Array) -> bool:
    return array.dtype == np.int64 and bool(np.abs(array).max(initial=0) > LARGEST_INDEX)


def needs_64_bits(node: ir.Node) -> bool:
    """For a graph whose shapes are fixed. A constant that only bounds a slice does not count."""
    arrays = map(constant, node.inputs if has(node, Trait.ELEMENTWISE) else ())
    values = filter(None, (*node.inputs, *node.outputs))
    return any(value.meta.get("large") for value in values) or any(
        array is not None and _is_large(array) for array in arrays
    )


def readers_of_sizes(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that read a float which dynamic sizes alone decide, such as a rotary angle.

    Its range grows with the input's length, so no range from calibration would hold it.
    """
    sizes: set[ir.Value] = set()
    found = set()
    for node in graph:
        sources = [v for v in (*node.inputs, *captured(node)) if v and v.const_value is None]
        # Floats that are picked from a constant, or that repeat one, stay within its range.
        picked = has(node, Trait.PICKS) and operand(node) not in sources
        bounded = (picked or op_of(node) == "ConstantOfShape") and is_float(node.outputs[0])
        if has(node, Trait.SIZES) or (sizes.issuperset(sources) and not bounded):
            sizes.update(node.outputs)
        if any(is_live(value) and value in sizes for value in sources):
            found.add(node)
    return found
