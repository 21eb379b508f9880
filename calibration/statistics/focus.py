"""What a task makes of the outputs, so that error which changes nothing costs nothing."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from edge8.exporters.boundary import PartOf, joined


@dataclass(frozen=True)
class Focus:
    """`felt(outputs, exact)` gives the numbers whose errors count, and how much there is to get
    right: boxes, pixels or characters. That stands for the signal of the `outputs` that it reads.

    It takes all the model's outputs, for a batch, and the float model's beside them.
    """

    outputs: Collection[int]
    felt: Callable[[Sequence[Tensor], Sequence[Tensor]], tuple[Tensor, float]]

    def on(
        self, names: Sequence[str], parts: Mapping[str, PartOf], offsets: Mapping[str, float]
    ) -> Focus:
        """For a graph with outputs of these names, which may be split and lack their offsets."""

        def whole(outputs: Sequence[Tensor]) -> list[Tensor]:
            shifted = [
                y + offsets[n] if n in offsets else y for n, y in zip(names, outputs, strict=True)
            ]
            return joined(names, shifted, parts, torch.cat)

        places = joined(
            names, [[i] for i in range(len(names))], parts, lambda ys, _: [i for y in ys for i in y]
        )
        outputs = [place for index in self.outputs for place in places[index]]
        return Focus(outputs, lambda ours, exact: self.felt(whole(ours), whole(exact)))
