"""Spells Einsum as matrix products, which have integer kernels."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from edge8.exporters.graph.nodes import attributes, insert, name_of, op_of, rank, replace

# Stand-ins for the axes of an ellipsis.
UNNAMED = "0123456789"

# A tensor, with a letter for each axis.
Term = tuple[ir.Value, str]


def expand_einsums(graph: ir.Graph) -> None:
    """Einsum  =>  ReduceSum, Transpose, Reshape, MatMul

    It reads sizes with Shape, so it holds for dynamic axes; folding then removes the static ones.
    """
    for node in graph:
        if op_of(node) != "Einsum" or (parsed := _parse(node)) is None:
            continue
        (term, *others), wanted = parsed
        writer = _Products(node)
        while others:
            other, *others = others
            term = writer.product(term, other, wanted + "".join(axes for _, axes in others))
        replace(node, "Identity", [writer.arrange(term, wanted)])


def _parse(node: ir.Node) -> tuple[list[Term], str] | None:
    """None for a diagonal, or for an axis of size 1 that is summed against a longer one."""
    given, arrow, wanted = attributes(node)["equation"].replace(" ", "").partition("->")
    terms: list[Term] = []
    sizes: dict[str, set[bool]] = {}
    for value, axes in zip(filter(None, node.inputs), given.split(","), strict=True):
        if (depth := rank(value)) is None:
            return None
        axes = axes.replace("...", UNNAMED[len(UNNAMED) - (depth - len(axes) + 3) :])
        if len(set(axes)) != depth:
            return None
        terms.append((value, axes))
        for letter, size in zip(axes, value.shape or (), strict=True):
            sizes.setdefault(letter, set()).add(size == 1)
    if not arrow:
        wanted = "..." + "".join(sorted(a for a in given if a.isalpha() and given.count(a) == 1))
    wanted = wanted.replace("...", "".join(sorted(filter(str.isdigit, sizes))))
    stretched = any(len(kinds) > 1 and letter not in wanted for letter, kinds in sizes.items())
    return None if stretched else (terms, wanted)


@dataclass
class _Products:
    node: ir.Node
    count: itertools.count[int] = field(default_factory=itertools.count)

    def emit(self, op: str, *inputs: Any, **settings: Any) -> ir.Value:
        name = f"{name_of(self.node)}#{next(self.count)}"
        return insert(self.node, op, inputs, ir.Value(), name, **settings)

    def arrange(self, term: Term, wanted: str) -> ir.Value:
        """Sum over the axes that are not wanted, and order the others."""
        x, axes = term
        if summed := [i for i, letter in enumerate(axes) if letter not in wanted]:
            x = self.emit("ReduceSum", x, np.array(summed), keepdims=0)
        kept = [letter for letter in axes if letter in wanted]
        perm = [kept.index(letter) for letter in wanted]
        return x if perm == sorted(perm) else self.emit("Transpose", x, perm=perm)

    def product(self, a: Term, b: Term, needed: str) -> Term:
        """[batch, rows, inner] @ [batch, inner, columns]; a weight goes on the right."""
        if a[0].const_value is not None:
            a, b = b, a
        batch = "".join(letter for letter in a[1] if letter in b[1] and letter in needed)
        inner = "".join(letter for letter in a[1] if letter in b[1] and letter not in needed)
        rows = "".join(letter for letter in a[1] if letter not in b[1] and letter in needed)
        columns = "".join(letter for letter in b[1] if letter not in a[1] and letter in needed)
        left = self.arrange(a, batch + rows + inner)
        right = self.arrange(b, batch + inner + columns)
        y = self.emit(
            "MatMul",
            self.as_matrices(left, len(batch), len(rows), len(inner)),
            self.as_matrices(right, len(batch), len(inner), len(columns)),
        )
        if len(rows) != 1 or len(columns) != 1:
            sizes = [
                self.emit("Shape", y, end=len(batch)),
                self.emit("Shape", left, start=len(batch), end=len(batch + rows)),
                self.emit("Shape", right, start=len(batch + inner)),
            ]
            y = self.emit("Reshape", y, self.emit("Concat", *sizes, axis=0))
        return y, batch + rows + columns

    def as_matrices(self, x: ir.Value, batch: int, rows: int, columns: int) -> ir.Value:
        """The arguments count axes."""
        if rows == columns == 1:
            return x
        height: Any = np.array([1])
        if rows:
            height = self.emit("ReduceProd", self.emit("Shape", x, start=batch, end=batch + rows))
        sizes = [self.emit("Shape", x, end=batch), height, np.array([-1])]
        return self.emit("Reshape", x, self.emit("Concat", *sizes, axis=0))
