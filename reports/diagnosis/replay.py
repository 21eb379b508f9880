"""Runs the float graph with chosen values read, replaced or disturbed."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from edge8.exporters.boundary import Array, Feed
from edge8.exporters.graph.evaluate import Evaluator, as_tensor
from edge8.exporters.graph.nodes import name_of


class Replay(Evaluator):
    @torch.no_grad()
    def read(
        self, feed: Feed, names: Collection[str], replaced: Mapping[str, Array] | None = None
    ) -> dict[str, Array]:
        """Each value as its op computes it, while the ops after it read the replacement."""
        found, wanted = {}, set(names)

        def observe(value: ir.Value, x: Tensor) -> Tensor | None:
            if value.name in wanted:
                found[name_of(value)] = x.numpy()
            given = (replaced or {}).get(name_of(value))
            return None if given is None else as_tensor(given)

        self(feed, observe)
        return found

    @torch.no_grad()
    def disturbed(self, feed: Feed, errors: Mapping[str, Array]) -> list[Array]:
        """The outputs when the errors are added to the values that they name."""

        def observe(value: ir.Value, x: Tensor) -> Tensor | None:
            return x + as_tensor(errors[name_of(value)]) if value.name in errors else None

        return [np.asarray(y) for y in self(feed, observe)]
