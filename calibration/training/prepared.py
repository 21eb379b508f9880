"""A plan with the interface of an ordinary module: tensors in, tensors out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from edge8.calibration.training.network import Network
from edge8.exporters.boundary import Feed, joined
from edge8.exporters.errors import Edge8Error
from edge8.exporters.graph.nodes import fixed_batch, name_of
from edge8.exporters.plan.plan import Plan
from edge8.exporters.plan.rewrites.finish import finish


@dataclass(frozen=True)
class Draft:
    """A plan before its rewrites, with a few batches that it takes. `work` is a sample's."""

    plan: Plan
    feeds: Callable[[], Sequence[Feed]]
    example: Feed
    work: int


@dataclass(frozen=True)
class Provenance:
    """The float model, how its data is read, and what `Draft` says of its samples."""

    model: Any
    settings: Mapping[str, Any]
    example: Feed
    work: int


class Prepared(nn.Module):
    """It takes the model's inputs, and gives its output, or a tuple of them if there are several.

    In training mode it leaves out the rounding to 16 bits, and that within an activation.
    """

    def __init__(self, draft: Draft, source: Any, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.network = Network(draft.plan, draft.feeds())
        self.origin = Provenance(source, settings, draft.example, draft.work)

    def plan(self) -> Plan:
        """The finished plan, with what has been learnt so far."""
        if not all(parameter.isfinite().all() for parameter in self.parameters()):
            raise Edge8Error("the prepared model has NaN parameters. Train it at a lower rate.")
        draft = self.network.plan()
        note = "It is the plan of a prepared model, as that was trained."
        return finish(replace(draft, notes=(*draft.notes, note)), self.origin.example)

    def forward(self, *inputs: Tensor, **named: Tensor) -> Tensor | tuple[Tensor, ...]:
        plan = self.network.start
        names = [*map(name_of, plan.model.graph.inputs)]
        feed: dict[str, Any] = dict(zip(names, inputs, strict=False)) | named
        if len(inputs) + len(named) != len(names) or feed.keys() != {*names}:
            raise Edge8Error(f"the prepared model takes these inputs: {', '.join(names)}.")
        simulate, size = self.network(), fixed_batch(plan.model)
        count = len(torch.atleast_1d(feed[names[0]]))
        if size is None or size == count:
            outputs = simulate(feed)
        else:  # the last batch is filled up by repeating
            places = torch.arange(count + -count % size).remainder(count).split(size)
            runs = [simulate({name: x[rows] for name, x in feed.items()}) for rows in places]
            outputs = [torch.cat(parts)[:count] for parts in zip(*runs, strict=True)]
        whole = joined([*map(name_of, plan.model.graph.outputs)], outputs, plan.parts, torch.cat)
        return whole[0] if len(whole) == 1 else tuple(whole)
