"""Seeds a file's random ops while it is measured, so that two files get the same draws."""

import mmap
from collections.abc import Iterator
from pathlib import Path

import onnx

from edge8.exporters.ops.versions import RANDOM_OPS


def seeded(path: Path) -> bytes | None:
    """The file, with its nth random op seeded n; None if it has none."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if all(content.find(stem) < 0 for stem in {op[:6].encode() for op in RANDOM_OPS}):
            return None
    model = onnx.load(path, "protobuf", load_external_data=False)
    nodes = [*random_nodes(model.graph)]
    for number, node in enumerate(nodes):
        seed(node, number)
    return model.SerializeToString() if nodes else None


def random_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        if node.op_type in RANDOM_OPS:
            yield node
        for attribute in node.attribute:
            yield from random_nodes(attribute.g)


def seed(node: onnx.NodeProto, number: int) -> None:
    if all(attribute.name != "seed" for attribute in node.attribute):
        node.attribute.append(onnx.helper.make_attribute("seed", float(number + 1)))
