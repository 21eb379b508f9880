"""A program: one or more graphs over one set of weights."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import onnx_ir as ir

from edge8.exporters.runtimes.lite_session import MAIN


@dataclass(frozen=True)
class Program:
    """A constant's name means one tensor, and a node's name one node, in all the `signatures`.

    `state` pairs each input that a run takes from the run before with the output that gives it.
    """

    signatures: Mapping[str, ir.Model]
    state: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, model: ir.Model, state: tuple[tuple[str, str], ...] = ()) -> Self:
        return cls({MAIN: model}, state)

    @property
    def main(self) -> ir.Model:
        return next(iter(self.signatures.values()))

    def nodes(self) -> Iterator[ir.Node]:
        """They may be edited on the way."""
        return chain.from_iterable(model.graph for model in self.signatures.values())

    def map(self, change: Callable[[ir.Model], ir.Model]) -> Self:
        return replace(self, signatures={k: change(model) for k, model in self.signatures.items()})
