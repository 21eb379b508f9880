"""Exact minimisation of costs of the form "pay this if A is true and B is not", by minimum cut."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse import csgraph

TRUE, FALSE = 0, 1


class Costs:
    def __init__(self) -> None:
        self._count = 2
        self._terms: list[tuple[int, int, float]] = []

    def variable(self) -> int:
        self._count += 1
        return self._count - 1

    def pay(self, cost: float, when: int = TRUE, unless: int = FALSE) -> None:
        if cost > 0 and when not in (unless, FALSE) and unless != TRUE:
            self._terms.append((when, unless, cost))

    def any_of(self, variables: Iterable[int]) -> int:
        """A variable for `when`, which is true if one of these is."""
        found = set(variables) - {FALSE}
        if len(found) <= 1 or TRUE in found:
            return min(found, default=FALSE)
        result = self.variable()
        for variable in sorted(found):
            self.pay(math.inf, when=variable, unless=result)
        return result

    def all_of(self, variables: Iterable[int]) -> int:
        """A variable for `unless`, which is true only if all of these are."""
        found = set(variables) - {TRUE}
        if len(found) <= 1 or FALSE in found:
            return min(found, default=TRUE)
        result = self.variable()
        for variable in sorted(found):
            self.pay(math.inf, when=result, unless=variable)
        return result

    def solve(self) -> NDArray[np.bool_]:
        """The truth of each variable at the least total cost."""
        terms = np.array([*self._terms, (TRUE, FALSE, 0.0)])
        when, unless, costs = *terms[:, :2].T.astype(np.int32), terms[:, 2]
        graph = sparse.csr_array((costs, (when, unless)), shape=(self._count, self._count))
        # SciPy's flows are int32. Nothing above the cost of a known solution can be cut.
        ends = [
            costs[(when == TRUE) & (unless != FALSE)],
            costs[(unless == FALSE) & (when != TRUE)],
        ]
        ceiling = 2 * min(*(end.sum() for end in ends), costs[np.isfinite(costs)].sum()) + 1e-300
        graph.data = np.ceil(np.minimum(graph.data, ceiling) / ceiling * 2**29)
        capacities = graph.astype(np.int32)
        spare = capacities - csgraph.maximum_flow(capacities, TRUE, FALSE).flow
        # Where it makes no difference, a variable is true.
        false = csgraph.breadth_first_order((spare > 0).T, FALSE, return_predecessors=False)
        return ~np.isin(np.arange(self._count), false)
