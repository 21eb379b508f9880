"""Measures a language model's bundle against the float model, through its cache."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import special

from edge8.calibration.data.stored import Spool
from edge8.exporters.boundary import Array
from edge8.exporters.errors import Edge8Error
from edge8.exporters.progress import track
from edge8.exporters.runtimes import generators
from edge8.reports.metrics.intervals import Estimate, percent
from edge8.reports.profiling.bundles import Throughput, throughput
from edge8.reports.tasks.metric import by_folds

PREFIX, REPLY_TOKENS = 16, 32
# Tokens this close together are not independent.
RUN = 16


@dataclass(frozen=True)
class Continuation:
    prompt: str
    reference: str
    file: str


@dataclass(frozen=True)
class Generation:
    """`kl` is the mean divergence from the float model's probabilities, in nats."""

    tokens: int
    kl: Estimate
    agreement: Estimate
    perplexity: float
    float_perplexity: float
    speed: Throughput
    continuations: tuple[Continuation, ...]


def measure_generation(
    path: Path, windows: Array, expected: Spool, replies: dict[str, str]
) -> Generation:
    """`expected` has the float model's logits for each window, and `replies` its continuations."""
    generator, rows = generators.open_bundle(path), []
    for index, window in enumerate(track(windows, f"Measuring {path.name}", len(windows))):
        steps = zip(
            expected[index][0][PREFIX:],
            generator.logits(window[:-1], PREFIX),
            window[PREFIX + 1 :],
            strict=False,
        )
        for wanted, found, token in steps:
            p, q = (special.log_softmax(x.astype(np.float32)) for x in (wanted, found))
            rows.append((np.exp(p) @ (p - q), p.argmax() == q.argmax(), p[token], q[token]))
    kl, same, before, after = np.array(rows, float).T
    if not np.isfinite(kl).all():
        raise Edge8Error(f"{path.name} gives logits that are NaN or infinite.")
    del steps
    generator.close()
    runs = np.arange(len(kl)) // RUN
    said = [
        Continuation(ask, own, "".join(generator.reply(ask, REPLY_TOKENS)))
        for ask, own in replies.items()
    ]
    del generator
    return Generation(
        len(kl),
        by_folds(lambda chosen: float(kl[[*chosen]].mean()), runs),
        percent(np.bincount(runs, same), np.bincount(runs)),
        float(np.exp(-after.mean())),
        float(np.exp(-before.mean())),
        throughput(path),
        tuple(said),
    )
