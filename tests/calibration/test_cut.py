import itertools

import numpy as np
import pytest

from edge8.calibration.precision.cut import FALSE, TRUE, Costs


@pytest.mark.parametrize("seed", range(20))
def test_the_cut_matches_exhaustive_search(seed):
    random, costs = np.random.default_rng(seed), Costs()
    ends = [TRUE, FALSE, *(costs.variable() for _ in range(7))]
    terms = [
        (10 ** random.uniform(-3, 2), random.choice(ends, 2), random.choice(ends, 2))
        for _ in range(30)
    ]
    for cost, when, unless in terms:
        costs.pay(cost, costs.any_of(when.tolist()), costs.all_of(unless.tolist()))

    def total(truth):
        return sum(cost for cost, when, unless in terms if truth[when].any() > truth[unless].all())

    every = (np.array([True, False, *bits]) for bits in itertools.product([True, False], repeat=7))
    assert total(costs.solve()) == pytest.approx(min(map(total, every)), rel=1e-5)
