"""Reading and editing nodes of the canonical graph."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from edge8.exporters.boundary import Array, batch_of
from edge8.exporters.ops.versions import OWN_OPS

# Where our own ops live.
DOMAIN = "edge8"


def name_of(item: ir.Value | ir.Node | None) -> str:
    assert item is not None and item.name
    return item.name


def op_of(node: ir.Node | None) -> str:
    """The op's name; another vendor's op has its domain in front, and no node has none."""
    if node is None:
        return ""
    return node.op_type if node.domain in ("", DOMAIN) else f"{node.domain}.{node.op_type}"


def module_of(node: ir.Node) -> str:
    return node.metadata_props.get("module", "")


def source_name(node: ir.Node) -> str:
    """The name that the user's graph has for the node, or for the one that it was made from."""
    return node.metadata_props.get("source", name_of(node))


def mark_source(node: ir.Node) -> None:
    """Nodes that are then inserted before this one answer to its name."""
    node.metadata_props["source"] = source_name(node)


def describe(node: ir.Node) -> str:
    return f"{op_of(node)} {name_of(node)!r}" + (f" in {m!r}" if (m := module_of(node)) else "")


def attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def operand(node: ir.Node, position: int = 0) -> ir.Value:
    value = node.inputs[position]
    assert value is not None
    return value


def constant(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def constant_operand(node: ir.Node, position: int) -> Array | None:
    return constant(node.inputs[position]) if position < len(node.inputs) else None


def parameter(node: ir.Node, position: int) -> Array:
    """An operand that the canonical form guarantees to be constant."""
    array = constant_operand(node, position)
    assert array is not None
    return array


def fixed_batch(model: ir.Model) -> int | None:
    inputs = model.graph.inputs
    return batch_of(
        {name_of(x): [n if isinstance(n, int) else str(n) for n in x.shape or ()] for x in inputs}
    )


def is_float(value: ir.Value | None) -> bool:
    return value is not None and value.type == ir.TensorType(ir.DataType.FLOAT)


def live_values(graph: ir.Graph) -> list[ir.Value]:
    """In the order in which they are computed."""
    return [*filter(is_live, [*graph.inputs, *(v for node in graph for v in node.outputs)])]


def is_live(value: ir.Value | None) -> bool:
    """Whether this is a float tensor that depends on the input."""
    return value is not None and value.const_value is None and is_float(value)


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def shape_of(value: ir.Value) -> tuple[int, ...]:
    """For a graph whose shapes are fixed. A length that the input's values decide is -1."""
    assert value.shape is not None
    return tuple(size if isinstance(size, int) else -1 for size in value.shape)


def sole_reader(value: ir.Value) -> ir.Node | None:
    readers = value.consumers()
    if len(readers) != 1 or value.is_graph_output() or readers[0].graph is not value.graph:
        return None
    return readers[0]


def captured(node: ir.Node) -> list[ir.Value]:
    """The values of the outer graph that the node's subgraphs read."""
    inner = [
        value
        for attribute in node.attributes.values()
        if attribute.type == ir.AttributeType.GRAPH
        for child in attribute.as_graph().all_nodes()
        for value in child.inputs
    ]
    return list(dict.fromkeys(v for v in inner if v is not None and v.graph is node.graph))


def add_constant(node: ir.Node, array: Any) -> ir.Value:
    """A new initialiser in the node's graph; floats become float32."""
    assert node.graph is not None
    array = np.asarray(array)
    array = array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
    names = (f"{node.name}#constant{i}" for i in itertools.count())
    name = next(name for name in names if name not in node.graph.initializers)
    tensor = ir.tensor(array, name=name)
    value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
    node.graph.register_initializer(value)
    return value


def set_constant(node: ir.Node, position: int, array: Any) -> None:
    """Give the node a constant of its own, for the old one may be shared."""
    old = node.inputs[position]
    node.replace_input_with(position, add_constant(node, array))
    if old is not None and old.is_initializer() and not old.uses() and not old.is_graph_output():
        assert node.graph is not None
        del node.graph.initializers[name_of(old)]


def insert(
    anchor: ir.Node, op: str, inputs: Sequence[Any], like: ir.Value, name: str, **settings: Any
) -> ir.Value:
    """Add a node before `anchor`, in its module. The result is typed and shaped as `like`."""
    assert anchor.graph is not None
    node = ir.node(
        op,
        [v if isinstance(v, ir.Value) else add_constant(anchor, v) for v in inputs],
        settings,
        domain=DOMAIN if op in OWN_OPS else "",
        outputs=[ir.Value(name=name, type=like.type, shape=like.shape)],
        name=name,
        metadata_props=dict(anchor.metadata_props),
    )
    anchor.graph.insert_before(anchor, node)
    return node.outputs[0]


def replace(node: ir.Node, op: str, inputs: Sequence[Any], **settings: Any) -> ir.Node:
    """Put another op in the node's place, under the same names."""
    result = insert(node, op, inputs, node.outputs[0], name_of(node.outputs[0]), **settings)
    successor = result.producer()
    assert successor is not None
    successor.name = node.name
    _remove(node, result)
    return successor


def bypass(node: ir.Node, source: ir.Value) -> None:
    """Remove a node whose work `source` now does. The node's result lends it its name."""
    source.name = node.outputs[0].name
    _remove(node, source)


def _remove(node: ir.Node, result: ir.Value) -> None:
    graph = node.graph
    assert graph is not None
    node.outputs[0].replace_all_uses_with(result, replace_graph_outputs=True)
    unused = [node]
    while unused:
        dead = unused.pop()
        if dead.graph is graph and not any(map(is_used, dead.outputs)):
            unused += [p for v in dead.inputs if v is not None and (p := v.producer()) is not None]
            graph.remove(dead, safe=True)
