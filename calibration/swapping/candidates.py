"""The stand-ins that an activation may have, where it stands."""

from collections.abc import Iterator
from functools import lru_cache

import onnx_ir as ir

from edge8.exporters.graph.nodes import attributes, is_live, op_of, operand, sole_reader
from edge8.exporters.ops.function import Function, function_of, spelling
from edge8.exporters.ops.layers import is_tied, reads_any_scale
from edge8.exporters.ops.table import channel_axis
from edge8.models.stand_ins import StandIn, fit_stand_in

# Each is a table or a clip on some target.
NAMES = ("relu", "relu6", "hardswish", "gelu", "elu", "sigmoid", "tanh")
FUNCTIONS = {name: Function(name, spelling(name, 1.0) or ()) for name in (*NAMES, "gelu_tanh")}


def stand_ins(node: ir.Node) -> Iterator[StandIn]:
    """Its scales and shifts must cost nothing, so each needs a layer to take it."""
    x, y, function = operand(node), node.outputs[0], function_of(node)
    if y.is_graph_output() or function.clips_to:  # no layer follows that could make up for it
        return
    writer = x.producer()
    before = writer is not None and sole_reader(x) is node and takes_scale(writer)
    shifted = all(takes_shift(reader) for reader in y.consumers())
    for name in NAMES:
        if name != function.name:
            yield _fitted(function, name, before, shifted)


def put_function(node: ir.Node, name: str) -> None:
    node.attributes.add(ir.AttrString("function", FUNCTIONS[name].to_json()))


def takes_scale(node: ir.Node) -> bool:
    """Whether its constants can scale and shift its result."""
    free = channel_axis(node) is not None and op_of(node) != "RMSNorm" and not is_tied(node)
    return free and is_live(operand(node))


def takes_shift(node: ir.Node) -> bool:
    """Whether its constants can undo a shift of its input. Padding would not shift along."""
    return reads_any_scale(node) and not any(attributes(node).get("pads", ()))


@lru_cache(maxsize=1024)
def _fitted(function: Function, name: str, before: bool, shifted: bool) -> StandIn:
    return fit_stand_in(function, name, FUNCTIONS[name], before, shifted)
