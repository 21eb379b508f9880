"""The float model and a file, side by side on a few samples: what does each layer's error do?"""

import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import numpy as np

from edge8.exporters.boundary import Array, Feed
from edge8.reports.diagnosis.blocks import Block
from edge8.reports.diagnosis.findings import RoundedTensor
from edge8.reports.diagnosis.matching import by_channel, is_ordinary
from edge8.reports.diagnosis.replay import Replay
from edge8.reports.metrics.intervals import decibels
from edge8.reports.metrics.parts import Part, find_parts

FEWEST_SUSPECTS = 4
SUSPECT_SECONDS = 0.5  # of processor time, so that a busy machine finds the same layers


def energy(array: Array) -> float:
    return float(np.vdot(array, array))


class Comparison:
    """`exits` are the values at which layers end, and `matched` all that the file has."""

    def __init__(self, model: Replay, exits: Sequence[str], matched: Sequence[str]) -> None:
        self.model, self.matched, self.parts = model, matched, find_parts(model.model, infer=False)
        self.runs: list[tuple[Feed, list[Array], dict[str, Array]]] = []
        self.values: dict[str, list[Array]] = {}
        self.energies = {name: np.zeros(3) for name in exits}  # signal, added, piled up

    def add(self, feed: Feed, read: Mapping[str, Array]) -> None:
        """`read` has the file's value at each exit."""
        values = self.model.read(feed, self.matched)
        values = {name: value for name, value in values.items() if is_ordinary(value)}
        stored = {
            name: np.asarray(array.reshape(values[name].shape), "f4")
            for name, array in read.items()
            if name in values and array.size == values[name].size and is_ordinary(array)
        }
        if not stored:
            return
        local = self.model.read(feed, list(stored), stored)
        errors = {name: np.asarray(np.nan_to_num(stored[name] - local[name])) for name in stored}
        for name, error in errors.items():
            piled = stored[name] - values[name]
            self.energies[name] += energy(values[name]), energy(error), energy(piled)
        for name, value in values.items():
            self.values.setdefault(name, []).append(value)
        self.runs.append((feed, self.model.disturbed(feed, {}), errors))

    def levels(self, names: Iterable[str]) -> tuple[float, float]:
        """Added and piled-up SQNR."""
        signal, added, piled = np.sum([self.energies[name] for name in names], axis=0)
        return decibels(signal, added), decibels(signal, piled)

    def channel_noise(self, names: Iterable[str]) -> float:
        """Added noise with each channel at its own scale, which an outlier cannot mask."""
        errors, worst = self.runs[0][2], 0.0
        for name in filter(errors.__contains__, names):
            noise, signal = (
                np.einsum("cp,cp->c", rows, rows)
                for rows in map(by_channel, (errors[name], self.values[name][0]))
            )
            worst = max(worst, float(np.mean(noise / (signal + noise).clip(1e-30))))
        return worst

    def damage(self, names: Iterable[str]) -> float:
        """Noise over signal in the worst output or part, from these values' errors alone."""
        chosen = set(names)
        runs = (
            (expected, self.model.disturbed(feed, {n: errors[n] for n in chosen & errors.keys()}))
            for feed, expected, errors in self.runs
        )
        return worst_noise(runs, self.parts)


def worst_noise(
    runs: Iterable[tuple[Sequence[Array], Sequence[Array]]], parts: Sequence[Part]
) -> float:
    """Over the signal, in the worst output or part. Each run has the expected and the found."""
    sums = np.zeros((2, 1))
    for expected, results in runs:
        pairs = list(zip(expected, results, strict=True))
        pairs += [(p.take(expected[p.output]), p.take(results[p.output])) for p in parts]
        sums = sums + np.transpose([signal_and_noise(*pair) for pair in pairs])
    signal, noise = sums
    return float((noise / signal.clip(1e-30))[signal > 0].max(initial=0))


def signal_and_noise(expected: Array, result: Array) -> tuple[float, float]:
    if result.shape != expected.shape:
        return 1.0, 1.0
    if expected.dtype.kind != "f":
        return expected.size, int(np.count_nonzero(expected != result))
    before, after = (np.nan_to_num(a.astype("f8"), posinf=0, neginf=0) for a in (expected, result))
    return energy(before), energy(after - before)


def suspects(
    both: Comparison, exits: Mapping[Block, list[str]], rounded: Mapping[str, RoundedTensor]
) -> list[Block]:
    """Every layer, taking the top of each cheap ranking in turn."""
    shares = {name: tensor.share for name, tensor in rounded.items() if tensor.share}
    clues = [
        {block: sum(shares.get(v.name or "", 0) for v in block.values) for block in exits},
        {block: both.channel_noise(names) for block, names in exits.items()},
        {block: 10 ** (-both.levels(names)[0] / 10) for block, names in exits.items()},
    ]
    rankings = [sorted(c, key=c.__getitem__, reverse=True) for c in clues if any(c.values())]
    return list(dict.fromkeys(chain(*zip(*rankings, strict=True))))


def measure_damage(
    both: Comparison, exits: Mapping[Block, list[str]], rounded: Mapping[str, RoundedTensor]
) -> tuple[dict[Block, float], float]:
    """The damage of single layers for as long as time allows, and of all the others together."""

    def together(blocks: Sequence[Block]) -> float:
        return both.damage(chain(*(exits[block] for block in blocks))) if blocks else 0.0

    damage: dict[Block, float] = {}
    deadline = time.thread_time() + SUSPECT_SECONDS
    for block in suspects(both, exits, rounded):
        if len(damage) >= FEWEST_SUSPECTS and time.thread_time() > deadline:
            break
        damage[block] = together([block])
    group = [block for block in exits if block not in damage]
    rest = weight = together(group)
    # The rankings can miss the worst layer: halve the others while they could still hold it.
    while group and weight > max(damage.values()):
        if len(group) == 1:
            damage[group[0]] = together(group)
            return damage, max(rest - damage[group[0]], 0)
        first, second = group[: len(group) // 2], group[len(group) // 2 :]
        share = together(first)
        group, weight = (first, share) if 2 * share > weight else (second, weight - share)
    return damage, rest
