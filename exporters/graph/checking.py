"""Holds each step to the one before it, in float and on the user's own samples."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property, reduce

import numpy as np
import onnx_ir as ir
import torch

from edge8.exporters.boundary import Array, Feed
from edge8.exporters.errors import Edge8Error
from edge8.exporters.graph.evaluate import Evaluator

log = logging.getLogger(__name__)

# Float32 arithmetic in another order gives about 120 dB; a real fault gives far less than this.
LEAST_SQNR = 60.0
# A model that magnifies rounding is held to what it makes of inputs that are off by this share.
NUDGE = 1e-5

Run = Callable[[Feed], Sequence[Array]]


def sqnr(expected: Array, found: Array) -> float:
    if np.size(expected) != np.size(found):
        return 0.0
    expected, found = np.asarray(expected, float).ravel(), np.asarray(found, float).ravel()
    differs = (expected != found) & ~(np.isnan(expected) & np.isnan(found))
    noise = np.nan_to_num(np.square(expected[differs] - found[differs]).sum(), nan=1e300)
    signal = np.square(expected[np.isfinite(expected)]).sum()
    return float(10 * (np.log10(signal + 1e-30) - np.log10(noise))) if noise else np.inf


def float_run(model: ir.Model) -> Run:
    evaluate = Evaluator(model)
    return torch.no_grad()(lambda feed: [*map(np.asarray, evaluate(feed))])


class Check:
    """What `run` gives on a few feeds. Call it with another run, to learn whether that agrees."""

    def __init__(self, run: Run, feeds: Sequence[Feed]) -> None:
        self.run, self.feeds, self.expected = run, feeds, [*map(run, feeds)]

    def __call__(self, run: Run) -> bool:
        try:
            return self.fault(self.levels(run)) is None
        except Edge8Error:
            return False

    def levels(self, run: Run) -> Array:
        """Each output's least SQNR."""
        pairs = zip(self.expected, map(run, self.feeds), strict=True)
        return np.asarray(np.min([[*map(sqnr, *pair, strict=True)] for pair in pairs], axis=0))

    def fault(self, levels: Array) -> int | None:
        """The first output that differs by more than rounding explains."""
        wrong = (i for i, db in enumerate(levels) if db < LEAST_SQNR and db < self._nudged[i])
        return next(wrong, None)

    @cached_property
    def _nudged(self) -> Array:
        random = np.random.default_rng(0)

        def nudged(x: Array) -> Array:
            real = x.dtype.kind == "f"
            return np.asarray(x * random.normal(1, NUDGE, x.shape), x.dtype) if real else x

        return self.levels(lambda feed: self.run({name: nudged(x) for name, x in feed.items()}))


def rewrite_checked[T](
    start: T,
    rewrites: Sequence[Callable[[T], T]],
    copy: Callable[[T], T],
    runner: Callable[[T], Run],
    check: Check,
) -> T:
    """Apply the rewrites, which may edit what they are given, but none that changes the result.

    They nearly never do, so they are checked one by one only if they fail together.
    """
    result = reduce(lambda item, rewrite: rewrite(item), rewrites, copy(start))
    if check(runner(result)):
        return result
    for rewrite in rewrites:
        result = rewrite(copy(start))
        if Check(runner(start), check.feeds)(runner(result)):
            start = result
        else:
            log.warning("%s changed the model's result, and was undone.", rewrite.__name__)
    return start
