"""Decides which nodes run in int8 and which run wide.

A tensor is rounded if a neighbour is narrow, and converted if its neighbours differ. So at a given
price of time in noise, the best assignment is a minimum cut; sweeping the price gives the frontier.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from edge8.calibration.equalization.fit import Equalization
from edge8.calibration.precision.cost_model import SIZE_PRICE, CostModel, Option, weight_count
from edge8.calibration.precision.cut import FALSE, TRUE, Costs
from edge8.calibration.resources import one_thread
from edge8.calibration.statistics.gather import Statistics
from edge8.exporters.errors import Edge8Error
from edge8.exporters.graph.nodes import captured, describe
from edge8.exporters.ops.function import following_function
from edge8.exporters.ops.layers import is_layer
from edge8.exporters.ops.table import data_operands, is_assembly, is_view
from edge8.exporters.targets.target import Target

# It is worth 8% of the time to cut the error by 1% of the output's size.
ERROR_PRICE = 8.0
# Prices of time, in noise for the fastest plan's time: from 10 down by thirds of a decade.
PRICES = 10 ** np.arange(1, -7, -1 / 3)
# So many halvings of one such step find a limit to within 5% of its price.
BISECTIONS = 4
# A plan that is slower must leave at most this share of the noise.
WORTH_KEEPING = 0.99
# A float weight takes this share of the float model's bytes for it more than an int8 one.
FLOAT_SURPLUS = 0.75


@dataclass(frozen=True, eq=False)
class Assignment:
    """An option for each node, with the predicted totals. `price` is of time, in noise."""

    options: Mapping[ir.Node, Option]
    equalizations: tuple[Equalization, ...]
    price: float
    time: float
    noises: Mapping[ir.Value | ir.Node, float]

    @property
    def noise(self) -> float:
        return sum(self.noises.values())

    @property
    def objective(self) -> float:
        return math.log(self.time + 1e-9) + ERROR_PRICE * math.sqrt(self.noise)


def default_of(frontier: Sequence[Assignment], target: Target) -> Assignment:
    """The slower of the first assignment that is good enough, and the best that is nearly free."""

    def best(assignments: Iterable[Assignment]) -> Assignment:
        return min(assignments, key=lambda assignment: assignment.objective)

    good = next((a for a in frontier if a.noise <= target.good_noise), best(frontier))
    cheap = best(a for a in frontier if a.time <= target.spare_time * frontier[0].time)
    return max(good, cheap, key=lambda assignment: assignment.time)


@one_thread()
def find_frontier(
    statistics: Statistics,
    target: Target,
    keep_wide: Collection[ir.Node],
    only_int8: bool,
    integer_inputs: bool,
) -> list[Assignment]:
    """Assignments from the fastest to the most accurate."""
    chooser = _Chooser(statistics, target, keep_wide, only_int8, integer_inputs)
    prices = PRICES / chooser.least_time
    found = [chooser.assign(float(price)) for price in prices]
    spare = target.spare_time * found[0].time
    found += _closer(chooser, found, lambda a: a.noise <= target.good_noise)
    found += _closer(chooser, found[: len(prices)], lambda a: a.time > spare)
    found.sort(key=lambda assignment: assignment.time)
    frontier = found[:1]
    for assignment in found[1:]:
        if assignment.noise < WORTH_KEEPING * frontier[-1].noise:
            frontier.append(assignment)
    return frontier


def _closer(
    chooser: "_Chooser", swept: Sequence[Assignment], beyond: Callable[[Assignment], bool]
) -> list[Assignment]:
    """More assignments around where the sweep crosses a limit, so that the default lies near it."""
    crossings = (pair for pair in pairwise(swept) if beyond(pair[1]) and not beyond(pair[0]))
    ends, found = list(next(crossings, ())), []
    for _ in range(BISECTIONS if ends else 0):
        found.append(middle := chooser.assign(math.sqrt(ends[0].price * ends[1].price)))
        ends[int(beyond(middle))] = middle
    return found


class _Chooser:
    def __init__(
        self,
        statistics: Statistics,
        target: Target,
        keep_wide: Collection[ir.Node],
        only_int8: bool,
        integer_inputs: bool,
    ) -> None:
        self.found, self.target, self.graph = statistics, target, statistics.model.graph
        self.all_options, self.only_int8 = CostModel(statistics, target), only_int8
        self.keep_wide, self.integer_inputs = keep_wide, integer_inputs
        # Joining float outputs in int8 would save nothing, and give unlike parts one range.
        self.final_copies: set[ir.Node] = set()
        for node in reversed(self.graph) if not integer_inputs else ():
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
        weights = sum(map(weight_count, self.graph))
        self.weight_time = FLOAT_SURPLUS * SIZE_PRICE * self.least_time / max(weights, 1)

    def options(self, node: ir.Node, equalization: Equalization | None) -> list[Option]:
        options = self.all_options(node, equalization)
        if node in self.keep_wide:
            return [o for o in options if o.kernel == self.target.wide_kernel] or options
        if self.only_int8 and node not in self.final_copies:
            narrow = [option for option in options if option.writes_narrow]
            return narrow or [o for o in options if not o.float_weights] or options
        return options

    def time(self, option: Option) -> float:
        return option.time + option.float_weights * self.weight_time

    def tensor_noise(self, value: ir.Value, equalized: bool) -> float:
        function = following_function(value)
        if function and function.clips_to and not equalized:
            value = self.readers[value][0].outputs[0]
        return self.found.variant(value, equalized).histogram.best[1]

    def border_time(self, equalization: Equalization, value: ir.Value) -> float:
        steps = 2 if equalization.shift.any() else 1
        return steps * self.found.sizes[value] * self.target.wide["Mul"]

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
        function = following_function(value)
        return bool(function and function.clips_to)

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
        time = sum(map(self.time, chosen.values())) + sum(map(borders_cost, equalizations)) / price
        for value in self.readers:
            narrow = self._is_narrow(chosen, value.producer(), value)
            if any(side != narrow for side in self._sides(chosen, value)):
                time += self.found.sizes[value] * self.target.conversion
        return Assignment(chosen, equalizations, price, time, noises)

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
            return self.integer_inputs
        return chosen[node].writes_narrow if value.producer() is node else chosen[node].reads_narrow

    def _leaves_narrow(self, value: ir.Value) -> bool:
        return self.integer_inputs and value.is_graph_output()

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
        writes: dict[ir.Node | None, int] = {None: TRUE if self.integer_inputs else FALSE}

        def cost(option: Option | None) -> float:
            return option.noise + price * self.time(option) if option else math.inf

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
            written, sides = writes[value.producer()], [reads[reader] for reader in readers]
            sides += [TRUE] * self._leaves_narrow(value)
            read, equalization = costs.any_of(sides), members.get(value)
            noise = self.tensor_noise(value, equalization is not None)
            if self.is_adopted(value):
                costs.pay(noise, when=written, unless=read)
            elif is_view(value.producer()):
                costs.pay(noise, when=read, unless=written)
            else:
                costs.pay(noise, when=costs.any_of([written, read]))
            time = self.found.sizes[value] * self.target.conversion
            if equalization and any(member is value for _, member in equalization.group.borders):
                time += self.border_time(equalization, value)
            costs.pay(price * time, when=written, unless=costs.all_of(sides))
            costs.pay(price * time, when=read, unless=written)
        for equalization in equalizations:
            borders = [
                writes[node] if node is value.producer() or node is None else reads[node]
                for node, value in equalization.group.borders
            ]
            costs.pay(self.gain(equalization), when=costs.any_of(borders))
        truth = costs.solve()
        return {n: best[n][bool(truth[reads[n]]), bool(truth[writes[n]])] for n in self.graph}


def _pay_either(costs: Costs, variable: int, cost: float) -> None:
    """Pay a cost of either sign if the variable is true."""
    costs.pay(cost, when=variable)
    costs.pay(-cost, unless=variable)
