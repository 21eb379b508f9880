"""Samples that follow each other in time, for a model with a state."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from edge8.calibration.data.samples import Samples
from edge8.calibration.data.stored import Spool
from edge8.exporters.boundary import Feed, State, unbatched
from edge8.exporters.progress import track
from edge8.exporters.runtimes.runner import Runner

# Neighbouring frames are alike, so up to this many count as one sample, if that leaves enough.
LONGEST_SCENE, FEWEST_SCENES = 64, 100


def in_streams(samples: Samples, state: State, reference: Runner) -> Samples:
    """The samples, each with the state that the float model has reached there."""
    if not state.pairs:
        return samples
    origins = np.array([*map(samples.origin, samples.rows)])
    # Lone frames in a list are one stream, and so is an array.
    streams = origins if len({*origins}) < len(origins) else 0 * origins
    whole = unbatched({spec.name: spec.shape for spec in reference.inputs})
    outputs, spool, places = [spec.name for spec in reference.outputs], Spool(), {}
    frames = track(
        zip(samples.rows, samples.batches(1), strict=True), "Running the streams", len(samples)
    )
    for index, (row, feed) in enumerate(frames):
        if not index or streams[index] != streams[index - 1]:
            held = dict(state.initial)
        places[row] = spool.append(
            [held[name] if name in whole else held[name][0] for name, _ in state.pairs]
        )
        results = dict(zip(outputs, reference.run(feed | held), strict=True))
        held = {name: results[result] for name, result in state.pairs}

    def read(row: int) -> Feed:
        return samples.read(row) | dict(zip(dict(state.pairs), spool[places[row]], strict=True))

    span = min(math.ceil(len(samples) / FEWEST_SCENES), LONGEST_SCENE)
    scenes = streams * len(samples) + np.arange(len(samples)) // span
    return replace(
        samples, read=read, streams=streams, scenes=scenes, state=state.pairs, batch_size=1
    )


def closed_loop(runner: Runner, samples: Samples) -> Callable[[Feed], list[np.ndarray]]:
    """Runs the samples in turn, on the runner's own state for as long as they follow each other."""
    if not samples.state:
        return runner.run
    names, ages, held = [spec.name for spec in runner.outputs], iter(samples.ages), Feed()

    def run(feed: Feed) -> list[np.ndarray]:
        results = runner.run(feed | held if next(ages) else feed)
        held.update({name: results[names.index(result)] for name, result in samples.state})
        return results

    return run
