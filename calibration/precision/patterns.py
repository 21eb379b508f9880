"""Finds the layers that the user names."""

import difflib
from collections.abc import Iterable
from fnmatch import fnmatchcase

import onnx_ir as ir

from edge8.exporters.errors import Edge8Error
from edge8.exporters.graph.nodes import module_of, source_name


def matching_nodes(graph: ir.Graph, patterns: Iterable[str]) -> set[ir.Node]:
    """A pattern matches a node's name, its module's path, or the path of a module around it."""
    names = {node: _names(node) for node in graph}
    found: set[ir.Node] = set()
    for pattern in patterns:
        matched = {
            node
            for node, own in names.items()
            if any(name == pattern or fnmatchcase(name, pattern) for name in own)
        }
        if not matched:
            known = sorted(set().union(*names.values()))
            near = ", ".join(difflib.get_close_matches(pattern, known, cutoff=0))
            raise Edge8Error(
                f"--keep-float {pattern!r} matches no module or node. The nearest are {near}."
            )
        found |= matched
    return found


def _names(node: ir.Node) -> set[str]:
    path = module_of(node).split(".")
    return {source_name(node), *(".".join(path[: i + 1]) for i in range(len(path)))} - {""}
