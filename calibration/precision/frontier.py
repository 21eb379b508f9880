"""Decides which nodes run in int8 and which run wide.

A tensor is rounded if a neighbour is narrow, and converted if its neighbours differ. So at a given
price of time in noise, the best assignment is a minimum cut; sweeping the price gives the frontier.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import onnx_ir as ir

from edge8.calibration.equalization.fit import Equalization
from edge8.calibration.precision.cost_model import (
    SIZE_PRICE,
    CostModel,
    Option,
    total,
    weight_count,
)
from edge8.calibration.precision.cut import FALSE, TRUE, Costs
from edge8.calibration.resources import one_thread
from edge8.exporters.errors import Edge8Error
from edge8.exporters.graph.nodes import captured, describe
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.function import past_clip
from edge8.exporters.ops.layers import is_layer
from edge8.exporters.ops.table import data_operands, has, is_assembly, is_view
from edge8.exporters.targets.target import Work

# It is worth 8% of the time to cut the error by 1% of the output's size.
ERROR_PRICE = 8.0
# Prices of time, in noise for the fastest plan's time: from 10 down by thirds of a decade.
PRICES = 10 ** np.arange(1, -7, -1 / 3)
# A limit is found to within this ratio of its price.
FINEST_STEP = 1.06
# This share of a call's own time goes unnoticed. It is spent on up to so many dB beyond the aim.
FREE_SHARE, AMPLE = 0.1, 8.0
# A plan that is slower must leave at most this share of the noise.
WORTH_KEEPING = 0.99
# A float weight takes this share of the float model's bytes for it more than an int8 one.
FLOAT_SURPLUS = 0.75


@dataclass(frozen=True, eq=False)
class Assignment:
    """An option for each node, with the predicted totals. `price` is of time, in noise.

    `cost` is the time, plus what the size of its float weights is worth in time.
    """

    options: Mapping[ir.Node, Option]
    equalizations: tuple[Equalization, ...]
    price: float
    work: Work
    time: float
    cost: float
    noises: Mapping[ir.Value | ir.Node, float]

    @property
    def noise(self) -> float:
        return sum(self.noises.values())

    @property
    def sqnr(self) -> float:
        return -10 * math.log10(self.noise + 1e-20)

    @property
    def objective(self) -> float:
        return math.log(self.cost + 1e-9) + ERROR_PRICE * math.sqrt(self.noise)


class Frontier(Sequence[Assignment]):
    """Assignments from the fastest to the most accurate."""

    @one_thread()
    def __init__(self, chooser: Chooser) -> None:
        self._chooser, self._target = chooser, chooser.target
        self._found = [self._chooser.assign(float(p)) for p in PRICES / self._chooser.least_time]
        spare = self._target.spare_time * self._found[0].cost
        self._look_closer(lambda assignment: assignment.cost > spare)

    def __getitem__(self, index: Any) -> Any:
        return self._points[index]

    def __len__(self) -> int:
        return len(self._points)

    @one_thread()
    def sharpen(self, noise: float) -> None:
        """Add assignments around where the frontier reaches this noise."""
        self._look_closer(lambda assignment: assignment.noise <= noise)

    def _look_closer(self, beyond: Callable[[Assignment], bool]) -> None:
        swept = sorted(self._found, key=lambda assignment: -assignment.price)
        crossings = (pair for pair in pairwise(swept) if beyond(pair[1]) and not beyond(pair[0]))
        ends = list(next(crossings, ()))
        while ends and ends[0].price > FINEST_STEP * ends[1].price:
            self._found.append(
                middle := self._chooser.assign(math.sqrt(ends[0].price * ends[1].price))
            )
            ends[int(beyond(middle))] = middle
        self._points = list[Assignment]()
        for assignment in sorted(self._found, key=lambda assignment: assignment.cost):
            if not self._points or assignment.noise < WORTH_KEEPING * self._points[-1].noise:
                self._points.append(assignment)

    @property
    def cheap(self) -> Assignment:
        """The best of those that take hardly longer than the fastest."""
        most = self._target.spare_time * self[0].cost
        best = min((a for a in self if a.cost <= most), key=lambda a: a.objective)
        # In a tiny model the call itself takes the time, and ample accuracy costs nothing.
        free = [a for a in self if a.cost <= best.cost + FREE_SHARE * self._target.rate("call")]
        return next(
            (a for a in free if a.sqnr >= self._target.aim + AMPLE and a.cost >= best.cost),
            free[-1],
        )

    def reaching(self, sqnr: float) -> Assignment:
        """The fastest that should have this SQNR, or else the one that is best for its time."""
        found = self.within(noise := 10 ** (-sqnr / 10))
        return found if found.noise <= noise else min(self, key=lambda a: a.objective)

    def within(self, noise: float) -> Assignment:
        """The fastest that should have no more noise, or else the most accurate."""
        self.sharpen(noise)
        return next((a for a in self if a.noise <= noise), self._points[-1])

    @property
    def default(self) -> Assignment:
        return max(self.reaching(self._target.aim + 1), self.cheap, key=lambda a: a.cost)


class Chooser:
    def __init__(
        self,
        costs: CostModel,
        keep_wide: Collection[ir.Node] = (),
        only_int8: bool = False,
        narrow_ports: Collection[str] = (),
        keep_narrow: Collection[ir.Node] = (),
    ) -> None:
        statistics, target = costs.found, costs.target
        self.found, self.target, self.graph = statistics, target, statistics.model.graph
        self.all_options, self.only_int8 = costs, only_int8
        self.keep_wide, self.keep_narrow, self.narrow_ports = keep_wide, keep_narrow, narrow_ports
        # Joining float outputs in int8 would save nothing, and give unlike parts one range.
        self.final_copies: set[ir.Node] = set()
        for node in reversed(self.graph) if not narrow_ports else ():
            if is_assembly(node) and self.final_copies.issuperset(node.successors()):
                self.final_copies.add(node)
        self.readers: dict[ir.Value, list[ir.Node]] = {value: [] for value in statistics.sizes}
        for node in self.graph:
            for value in [*(node.inputs[i] for i in data_operands(node)), *captured(node)]:
                if value is not None and value in self.readers:
                    self.readers[value].append(node)
        if missing := [node for node in self.graph if not self.options(node, None)]:
            raise Edge8Error(
                f"{target.name} has no integer form of these nodes:\n"
                + "".join(
                    f"  {': '.join(filter(None, (describe(node), target.objection(node, 8))))}\n"
                    for node in missing
                )
                + "Rewrite them with supported ops (see docs/ops.md), or choose a CPU target."
            )
        times = (min(option.time for option in self.options(node, None)) for node in self.graph)
        self.least_time = sum(times) + 1e-9
        self.conversion_times = {
            value: [target.time(self.all_options.conversion(value, way)) for way in (False, True)]
            for value in self.readers
        }
        weights = sum(map(weight_count, self.graph))
        self.weight_time = FLOAT_SURPLUS * SIZE_PRICE * self.least_time / max(weights, 1)

    def options(self, node: ir.Node, equalization: Equalization | None) -> list[Option]:
        options = self.all_options(node, equalization)
        if node in self.keep_wide:
            options = [option for option in options if not option.stand_in]
            return [o for o in options if o.kernel == self.target.wide_kernel] or options
        if node in self.keep_narrow or (self.only_int8 and node not in self.final_copies):
            narrow = [option for option in options if option.writes_narrow]
            return narrow or [o for o in options if not o.float_weights] or options
        return options

    def cost(self, option: Option) -> float:
        return option.time + option.float_weights * self.weight_time

    def tensor_noise(self, value: ir.Value, equalized: bool) -> float:
        value = value if equalized else past_clip(value)
        return self.found.variant(value, equalized).histogram.best[1]

    def border(self, equalization: Equalization, value: ir.Value) -> Work:
        steps = 2 if equalization.shift.any() else 1
        return {"wide/Mul: broadcast": steps * self.found.sizes[value], "node: wide": steps}

    def border_time(self, equalization: Equalization, value: ir.Value) -> float:
        return self.target.time(self.border(equalization, value))

    def gain(self, equalization: Equalization) -> float:
        """The most that an equalization can save."""
        saved = sum(
            self.tensor_noise(v, False) - self.tensor_noise(v, True) for v in self.own(equalization)
        )
        for node in equalization.group.readers:
            before, after = (self.options(node, b)[0].noise for b in (None, equalization))
            saved += before - after
        return saved

    def own(self, equalization: Equalization) -> list[ir.Value]:
        """The members that are rounded anew, rather than given another member's codes."""
        group = equalization.group
        inner = [v for v in group.axes if v in group.entries or not is_view(v.producer())]
        return [
            v for v in inner if not self.is_adopted(v) or (self.readers[v][0], 0) in group.exits
        ]

    def is_adopted(self, value: ir.Value) -> bool:
        """Whether a narrow reader would lend the value its own encoding, to clip for free."""
        return past_clip(value) is not value

    def assign(self, price: float) -> Assignment:
        def borders_cost(equalization: Equalization) -> float:
            return price * sum(
                self.border_time(equalization, value) for _, value in equalization.group.borders
            )

        hopeful = [b for b in self.found.equalizations if self.gain(b) > borders_cost(b)]
        chosen = self._cut(price, hopeful)

        def pays(equalization: Equalization) -> bool:
            group = equalization.group
            if any(self._is_narrow(chosen, node, value) for node, value in group.borders):
                return False
            noises = [
                sum(self._rounding(chosen, value, b is not None) for value in group.axes)
                + sum(self._rescored(chosen, node, b).noise for node in group.readers)
                for b in (None, equalization)
            ]
            return noises[0] - noises[1] > borders_cost(equalization)

        equalizations = tuple(filter(pays, hopeful))
        inputs = {
            node: equalization
            for equalization in equalizations
            for node in equalization.group.readers
        }
        members = {value for equalization in equalizations for value in equalization.group.axes}
        chosen = {node: self._rescored(chosen, node, inputs.get(node)) for node in chosen}
        noises: dict[ir.Value | ir.Node, float] = {node: o.noise for node, o in chosen.items()}
        noises |= {value: self._rounding(chosen, value, value in members) for value in self.readers}
        works = [option.work for option in chosen.values()]
        works += (self.border(e, value) for e in equalizations for _, value in e.group.borders)
        for value in self.readers:
            narrow = self._is_narrow(chosen, value.producer(), value)
            if any(side != narrow for side in self._sides(chosen, value)):
                works.append(self.all_options.conversion(value, not narrow))
        time = self.target.time(work := total([*works, {"call": 1}]))
        size = self.weight_time * sum(option.float_weights for option in chosen.values())
        return Assignment(chosen, equalizations, price, work, time, time + size, noises)

    def _rescored(
        self, chosen: Mapping[ir.Node, Option], node: ir.Node, b: Equalization | None
    ) -> Option:
        if not is_layer(node):
            return chosen[node]
        return next(o for o in self.options(node, b) if o.kernel == chosen[node].kernel)

    def _is_narrow(
        self, chosen: Mapping[ir.Node, Option], node: ir.Node | None, value: ir.Value
    ) -> bool:
        """Whether the node, which writes or reads the value, has it in int8."""
        if node is None:
            return value.name in self.narrow_ports
        return chosen[node].writes_narrow if value.producer() is node else chosen[node].reads_narrow

    def _leaves_narrow(self, value: ir.Value) -> bool:
        return value.name in self.narrow_ports and value.is_graph_output()

    def _sides(self, chosen: Mapping[ir.Node, Option], value: ir.Value) -> list[bool]:
        """Whether each reader of the value, the caller among them, wants it in int8."""
        sides = [chosen[reader].reads_narrow for reader in self.readers[value]]
        return sides + [True] * self._leaves_narrow(value)

    def _rounding(
        self, chosen: Mapping[ir.Node, Option], value: ir.Value, equalized: bool
    ) -> float:
        written = self._is_narrow(chosen, value.producer(), value)
        read = any(self._sides(chosen, value))
        if self.is_adopted(value):
            rounded = written and not read
        else:
            rounded = read and not written if is_view(value.producer()) else written or read
        return self.tensor_noise(value, equalized) if rounded else 0.0

    def _cut(self, price: float, equalizations: list[Equalization]) -> dict[ir.Node, Option]:
        costs = Costs()
        inputs = {
            node: equalization
            for equalization in equalizations
            for node in equalization.group.readers
        }
        members = {
            value: equalization
            for equalization in equalizations
            for value in equalization.group.axes
        }
        best: dict[ir.Node, dict[tuple[bool, bool], Option]] = {}
        reads: dict[ir.Node, int] = {}
        writes: dict[ir.Node, int] = {}

        def writer(value: ir.Value) -> int:
            node = value.producer()
            return writes[node] if node else TRUE if value.name in self.narrow_ports else FALSE

        def cost(option: Option | None) -> float:
            return option.noise + price * self.cost(option) if option else math.inf

        for node in self.graph:
            ranked = sorted(self.options(node, inputs.get(node)), key=cost, reverse=True)
            best[node] = {(o.reads_narrow, o.writes_narrow): o for o in ranked}
            keys = ((True, True), (True, False), (False, False))
            narrow, mixed, wide = (cost(best[node].get(key)) for key in keys)
            if math.inf in (narrow, wide):
                reads[node] = writes[node] = TRUE if narrow < wide else FALSE
                continue
            reads[node] = writes[node] = costs.variable()
            if mixed < math.inf:
                writes[node] = costs.variable()
                costs.pay(math.inf, when=writes[node], unless=reads[node])
                _pay_either(costs, reads[node], mixed - wide)
            _pay_either(costs, writes[node], narrow - (wide if mixed == math.inf else mixed))
        for value, readers in self.readers.items():
            written, sides = writer(value), [reads[reader] for reader in readers]
            sides += [TRUE] * self._leaves_narrow(value)
            read, equalization = costs.any_of(sides), members.get(value)
            noise = self.tensor_noise(value, equalization is not None)
            if self.is_adopted(value):
                costs.pay(noise, when=written, unless=read)
            elif is_view(value.producer()):
                costs.pay(noise, when=read, unless=written)
            else:
                costs.pay(noise, when=costs.any_of([written, read]))
            widening, narrowing = self.conversion_times[value]
            border = 0.0
            if equalization and any(member is value for _, member in equalization.group.borders):
                border = self.border_time(equalization, value)
            costs.pay(price * (widening + border), when=written, unless=costs.all_of(sides))
            costs.pay(price * (narrowing + border), when=read, unless=written)
        for equalization in equalizations:
            borders = [
                writer(value) if node is value.producer() or node is None else reads[node]
                for node, value in equalization.group.borders
            ]
            costs.pay(self.gain(equalization), when=costs.any_of(borders))
        truth = costs.solve()
        chosen = {n: best[n][bool(truth[reads[n]]), bool(truth[writes[n]])] for n in self.graph}
        return chosen | {node: best[node][False, False] for node in self._idle(chosen, best)}

    def _idle(
        self,
        chosen: Mapping[ir.Node, Option],
        best: Mapping[ir.Node, Collection[tuple[bool, bool]]],
    ) -> set[ir.Node]:
        """The narrow nodes that only move values between wide ones, and so round for nothing."""
        idle = {
            node
            for node, option in chosen.items()
            if option.reads_narrow and (False, False) in best[node] and not self.target.wide_bits
            if is_assembly(node) or (is_view(node) and not has(node, Trait.POOLS))
        }

        def serves(node: ir.Node) -> bool:
            values = [value for value in (*node.inputs, *node.outputs) if value in self.readers]
            others = {*node.predecessors(), *node.successors()} - idle
            narrow = any(chosen[other].reads_narrow for other in others if other in chosen)
            return narrow or any(value and value.name in self.narrow_ports for value in values)

        pending = [*idle]
        while pending:
            if (node := pending.pop()) in idle and serves(node):
                idle.remove(node)
                pending += (*node.predecessors(), *node.successors())
        return idle


def _pay_either(costs: Costs, variable: int, cost: float) -> None:
    """Pay a cost of either sign if the variable is true."""
    costs.pay(cost, when=variable)
    costs.pay(-cost, unless=variable)
