"""Finds the sets of tensors that can share one scale and shift for each channel.

    Conv -> x -> Relu -> y -> Conv          {x, y}, free: the weights on both sides absorb it
    Conv -> x -> SiLU -> y -> Conv          {x} and {y}, each with a border at the SiLU

A border is where the group meets an op that cannot absorb the scale. It costs a multiplication,
and that op must run wide.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from edge8.exporters.graph.nodes import attributes, is_live, op_of, operand, rank
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.layers import is_layer, is_tied, layer_axis
from edge8.exporters.ops.table import channel_axis, entry, has


@dataclass(eq=False)
class Group:
    axes: dict[ir.Value, int] = field(default_factory=dict)  # each member's channel axis
    writers: list[ir.Node] = field(default_factory=list)
    readers: list[ir.Node] = field(default_factory=list)
    entries: list[ir.Value] = field(default_factory=list)
    exits: list[tuple[ir.Node, int]] = field(default_factory=list)
    shiftable: bool = True

    @property
    def borders(self) -> list[tuple[ir.Node | None, ir.Value]]:
        """Each op that cannot absorb the scale (None for an input), and the member it meets."""
        leaving = [(node, operand(node, position)) for node, position in self.exits]
        return [*((value.producer(), value) for value in self.entries), *leaving]


def find_groups(graph: ir.Graph) -> list[Group]:
    groups: list[Group] = []
    taken: set[ir.Value] = set()
    for node in filter(is_layer, graph):
        for value in (operand(node), node.outputs[0]):
            if value not in taken and is_live(value) and (depth := rank(value)):
                group = Group()
                if _grow(group, value, layer_axis(node) % depth) and taken.isdisjoint(group.axes):
                    groups.append(group)
                taken.update(group.axes)
    # Weights that several layers share must stay equal, to be stored once.
    return [group for group in groups if not any(map(is_tied, group.writers + group.readers))]


def _grow(group: Group, seed: ir.Value, seed_axis: int) -> bool:
    """Flood from one tensor. False if the group cannot be rescaled after all."""
    pending = [(seed, seed_axis)]
    while pending:
        value, axis = pending.pop()
        if value in group.axes:
            if group.axes[value] != axis:
                return False
            continue
        group.axes[value], depth, writer = axis, rank(value), value.producer()
        if value.is_graph_output() or not depth:
            return False
        sources = _sources(writer, axis) if writer else []
        if writer and (own := channel_axis(writer)) is not None and own % depth == axis:
            group.writers.append(writer)
            group.shiftable &= op_of(writer) != "RMSNorm"
        elif sources:
            pending += sources
            group.shiftable &= has(writer, Trait.MOVES) or op_of(writer) == "GlobalAveragePool"
        else:
            group.entries.append(value)
        for reader, position in value.uses():
            if reader.graph is not value.graph:
                return False
            axes = entry(reader).axes(reader, position) if position in _carriers(reader) else {}
            if (
                is_layer(reader)
                and op_of(reader) != "ConvTranspose"
                and layer_axis(reader) % depth == axis
            ):
                group.readers.append(reader)
                group.shiftable &= not any(attributes(reader).get("pads", ()))
            elif axis in axes:
                pending.append((reader.outputs[0], axes[axis]))
            elif op_of(reader) != "Shape":
                group.exits.append((reader, position))
    return True


def _carriers(node: ir.Node) -> Sequence[int]:
    """The operands whose channel scales pass through the node."""
    shaped = all(value and value.shape is not None for value in (node.outputs[0], *node.inputs[:1]))
    return entry(node).carries(node) if shaped and is_live(next(iter(node.inputs), None)) else ()


def _sources(node: ir.Node, axis: int) -> list[tuple[ir.Value, int]]:
    """The operands from which a scale passes to this axis of the result, with their own axes."""
    return [
        (operand(node, position), before)
        for position in _carriers(node)
        for before, after in entry(node).axes(node, position).items()
        if after == axis
    ]
