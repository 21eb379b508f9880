"""A plan's graph as people think of it: layers, each an op with the elementwise steps behind it."""

from collections.abc import Collection
from dataclasses import dataclass, field

import onnx_ir as ir

from edge8.exporters.graph.nodes import is_live, module_of, name_of, op_of, source_name
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.table import has, label_of
from edge8.exporters.plan.formats import FLOAT, INT16
from edge8.exporters.plan.plan import Plan

WEIGHTED = Trait.LAYER | Trait.PRODUCT | Trait.RECURRENT
BEGINS_BLOCK = WEIGHTED | Trait.REDUCES | Trait.POOLS | Trait.NORM | Trait.SOFTMAX


@dataclass(eq=False)
class Block:
    """A Conv with its SiLU and the reshape after it is one block. An input is one too."""

    name: str
    kernel: str = ""
    nodes: list[ir.Node] = field(default_factory=list)
    values: list[ir.Value] = field(default_factory=list)

    @property
    def ops(self) -> str:
        return " · ".join(dict.fromkeys(map(label_of, self.nodes))) or "input"


def computes(node: ir.Node) -> bool:
    """Whether the node does more to a float tensor than rearrange or cut it."""
    idle = has(node, Trait.MOVES | Trait.PICKS) or op_of(node) == "Split"
    return is_live(node.outputs[0]) and (not idle or not is_live(node.inputs[0]))


class Blocks:
    """For another tool's file the plan has the float model's graph, and no target."""

    def __init__(self, plan: Plan) -> None:
        self.plan, graph = plan, plan.model.graph
        self.of = {value: Block(name_of(value), values=[value]) for value in graph.inputs}
        self.all = list(self.of.values())
        for node in graph:
            sources = {self.of[value] for value in node.inputs if value in self.of}
            if not sources or has(node, Trait.SIZES):
                continue
            if len(sources) > 1 or has(node, BEGINS_BLOCK):
                self.all.append(Block(module_of(node) or name_of(node)))
                sources = {self.all[-1]}
            block = sources.pop()
            block.kernel = block.kernel or (plan.choice(node).kernel.name if plan.target else "")
            block.nodes.append(node)
            block.values += node.outputs
            self.of |= dict.fromkeys(node.outputs, block)

    def exits(self, known: Collection[str]) -> dict[Block, list[str]]:
        """Per block, the last known values on each way out of it."""
        found: dict[Block, list[str]] = {}
        for block in self.all:
            open_ends: set[ir.Value] = set()  # their results leave without passing a known value
            for value in reversed(block.values):
                readers = [node for node in value.consumers() if not has(node, Trait.SIZES)]
                leaves = value.is_graph_output() or any(
                    node not in block.nodes or open_ends.intersection(node.outputs)
                    for node in readers
                )
                if leaves and value.name in known:
                    found.setdefault(block, []).insert(0, name_of(value))
                elif leaves:
                    open_ends.add(value)
        return found

    def inputs(self, block: Block) -> list[ir.Value]:
        values = (value for node in block.nodes for value in node.inputs)
        return [v for v in values if v and v in self.of and self.of[v] is not block]

    def patterns(self, block: Block) -> list[str]:
        """What to keep in float so that none of the block's tensors is rounded.

        A module path reads best, but takes in submodules: a container gives way to the node.
        """
        readers = (self.of.get(n.outputs[0]) for value in block.values for n in value.consumers())
        nodes = [*block.nodes, *(b.nodes[0] for b in readers if b and b.nodes and b is not block)]
        costly = (node for node in self.plan.model.graph if has(node, WEIGHTED))
        others = {f"{module_of(node)}." for node in costly if node not in nodes}
        names: dict[str, None] = {}
        for node in filter(computes, nodes):
            kernel, path = self.plan.choice(node).kernel, module_of(node)
            if not self.plan.target or (kernel.name not in (FLOAT.name, INT16.name)):
                own = path and not any(other.startswith(f"{path}.") for other in others)
                names[path if own else source_name(node)] = None
        return [name for name in names if not name.startswith(tuple(f"{n}." for n in names))]
