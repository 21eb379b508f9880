"""Which inputs and outputs are channel-last: those that a convolution reads or writes."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from edge8.exporters.ops.entry import Trait, same_axes
from edge8.exporters.ops.table import entry, has


def read_by_convolution(value: ir.Value) -> bool:
    return _meets_convolution(value.consumers(), lambda node: node.successors())


def written_by_convolution(value: ir.Value) -> bool:
    return _meets_convolution(filter(None, [value.producer()]), lambda node: node.predecessors())


def _meets_convolution(
    first: Iterable[ir.Node], onward: Callable[[ir.Node], Iterable[ir.Node]]
) -> bool:
    pending, seen = list(first), set()
    while pending:
        if has(node := pending.pop(), Trait.LAYER) and has(node, Trait.WINDOW):
            return True
        if entry(node).axes is same_axes and node not in seen:
            seen.add(node)
            pending += onward(node)
    return False
