"""Makes each activation one node, however the source spelt it."""

import math
from collections.abc import Callable
from functools import cache

import onnx_ir as ir

from edge8.exporters.graph.nodes import attributes, constant, is_live, op_of, rank, replace
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.function import Function, recognise
from edge8.exporters.ops.table import has
from edge8.exporters.plan.choice import Step


def collapse_activations(graph: ir.Graph) -> None:
    """Replace elementwise work on one tensor by Activation nodes.

        x -> Div -> Erf -> Add -> Mul(x) -> Mul -> Mul(3)   =>   x -> Activation(gelu) -> Mul(3)

    The longest stretch that the catalogue knows is named. Any other that does not end in an
    affine step becomes one "custom" function.
    """
    known: dict[str, Function] = {}

    def function(start: ir.Value, end: ir.Value) -> Function:
        steps = _steps(start, end)
        key = repr(steps)
        return known.get(key) or known.setdefault(key, recognise(steps))

    origins = _origins(graph)
    for node in reversed(graph):
        end = node.outputs[0]
        if not is_live(end) or not (starts := origins(end)):
            continue
        named = [start for start in starts if function(start, end).name != "custom"]
        if named:
            start = named[-1]
        elif _is_affine(node):
            continue
        else:
            start = starts[-1]
        replace(node, "Activation", [start], function=function(start, end).to_json())


def _origins(graph: ir.Graph) -> Callable[[ir.Value], list[ir.Value]]:
    """For a value: the float tensors of which it alone is a function, nearest first."""
    chains: dict[ir.Value, list[ir.Value]] = {}
    for node in graph:
        if (sources := _sources(node)) is not None:
            first, *others = ([source, *chains.get(source, [])] for source in sources)
            chains[node.outputs[0]] = [v for v in first if all(v in other for other in others)]

    @cache
    def origins(end: ir.Value) -> list[ir.Value]:
        found = [start for start in chains.get(end, []) if is_live(start)]
        # Going past a value that is read elsewhere would do its work twice.
        for count, start in enumerate(found, 1):
            inside = _nodes_between(start, end)
            if start.is_graph_output() or any(r not in inside for r in start.consumers()):
                return found[:count]
        return found

    return origins


def _sources(node: ir.Node) -> list[ir.Value] | None:
    """The tensors that the node reads, if it is elementwise and its constants are numbers."""
    sources = [value for value in node.inputs if value is not None and constant(value) is None]
    if op_of(node) == "Cast":
        from_bool = sources and sources[0].dtype == ir.DataType.BOOL
        return sources if from_bool and is_live(node.outputs[0]) else None
    if not has(node, Trait.ELEMENTWISE) or not sources:
        return None
    arrays = [array for value in node.inputs if (array := constant(value)) is not None]
    depth = rank(sources[0]) or 0
    numbers = all(a.size == 1 and a.ndim <= depth and a.dtype != bool for a in arrays)
    numbers &= all(is_live(value) or value.dtype == ir.DataType.BOOL for value in sources)
    return sources if numbers else None


def _is_affine(node: ir.Node) -> bool:
    live = [is_live(value) for value in node.inputs]
    return has(node, Trait.ARITHMETIC) and sum(live) == 1 and (live[0] or op_of(node) != "Div")


def _nodes_between(start: ir.Value, end: ir.Value) -> list[ir.Node]:
    """The nodes that compute `end` from `start`, in order."""
    found: list[ir.Node] = []

    def visit(value: ir.Value | None) -> None:
        node = None if value is None or value is start else value.producer()
        if node is not None and node not in found:
            for source in node.inputs:
                visit(source)
            found.append(node)

    visit(end)
    return found


def _steps(start: ir.Value, end: ir.Value) -> list[Step]:
    names, steps = {start: "x"}, list[Step]()
    for node in _nodes_between(start, end):
        operands: list[str | float] = []
        for position, value in enumerate((*node.inputs, None, None)):
            if value is not None:
                array = constant(value)
                operands.append(names[value] if array is None else float(array.item()))
            elif op_of(node) == "Clip" and position < 3:
                operands.append(-math.inf if position == 1 else math.inf)
        names[node.outputs[0]] = name = f"t{len(steps)}"
        settings = {"to": 1} if op_of(node) == "Cast" else attributes(node)
        steps.append(Step(name, op_of(node), tuple(operands), settings))
    return steps
