"""Sound that a model makes, which is judged by its spectrum: no ear hears the phase."""

import base64
from collections.abc import Sequence
from io import BytesIO

import numpy as np
import torch
from PIL import Image
from scipy.spatial.distance import cdist
from torch import Tensor

from edge8.exporters.boundary import Array, Feed
from edge8.reports.tasks.metric import Metric
from edge8.reports.tasks.task import Evidence, Task

WINDOW, HOP, BANDS = 512, 128, 32
# Nothing this far under a sound's loudest band is heard.
FLOOR_DB = 50.0
# Timing may drift by so many frames, which keeps the alignment's time linear.
DRIFT = 64
PLAYED_SECONDS = 10


def band_levels(sound: Tensor) -> Tensor:
    """The amplitude in each of some bands that widen with pitch, frame by frame."""
    sound = torch.nn.functional.pad(sound.flatten(), (0, WINDOW))
    window = torch.hann_window(WINDOW, device=sound.device)
    power = (
        torch.view_as_real(torch.stft(sound, WINDOW, HOP, window=window, return_complex=True))
        .square()
        .sum(-1)
    )
    pitch = np.log1p(np.arange(len(power)) / 16)
    bands = np.eye(BANDS)[(BANDS * pitch / (pitch[-1] + 1e-9)).astype(int)]
    return (power.T @ power.new_tensor(bands) + 1e-12).sqrt()


def aligned(wanted: Array, got: Array) -> tuple[Array, Array]:
    """Speech may take a frame more or less for a sound. Each wanted frame gets its match."""
    if len(wanted) == len(got):
        return wanted, got
    centres = np.linspace(0, len(got) - 1, len(wanted)).astype(int)
    costs, steps = np.where(np.arange(len(got)) <= DRIFT, 0.0, np.inf), []
    for frame, centre in zip(wanted, centres, strict=True):
        near = np.arange(max(centre - DRIFT, 0), min(centre + DRIFT + 1, len(got)))
        origins = (near - np.arange(3)[:, None]).clip(0)  # it waits, steps or skips
        best = origins[costs[origins].argmin(0), np.arange(len(near))]
        totals = costs[best] + cdist(frame[None], got[near], "sqeuclidean")[0]
        costs[max(near[0] - DRIFT, 0) : near[0]], costs[near] = np.inf, totals
        steps.append((near[0], best))
    path = [int(near[totals.argmin()])]
    for first, best in steps[:0:-1]:
        path.append(int(best[path[-1] - first]))
    return wanted, got[path[::-1]]


def _compare(wanted: Array, got: Array) -> tuple[float, float, float]:
    """The spectrum's energy, that of its error, and the distance in dB."""
    one, other = aligned(*(band_levels(torch.from_numpy(sound)).numpy() for sound in (wanted, got)))
    floor = one.max() * 10 ** (-FLOOR_DB / 20)
    decibels = 20 * np.log10(np.maximum(one, floor) / np.maximum(other, floor))
    return (
        float(np.square(one).sum()),
        float(np.square(one - other).sum()),
        float(np.sqrt(np.square(decibels).mean())),
    )


def _match(records: Sequence[Sequence[float]]) -> float:
    energy, error, _ = np.sum(records, 0)
    return 100 - 100 * float(error / energy)


class Sound(Task):
    """A reading is the waveform."""

    name, decisive = "sound", True

    def __init__(self, evidence: Evidence) -> None:
        shapes = [y.shape for y in evidence.runs[0]]
        waves = [i for i, shape in enumerate(shapes) if max(shape) == np.prod(shape) > 1]
        if not waves:
            raise LookupError("an output that is one channel of sound")
        self.outputs, self.rate = (waves[0],), evidence.sample_rate or 16000
        first = evidence.runs[0][waves[0]].ravel()
        # Unlike a vector of features, sound changes little from one value to the next.
        smooth = np.square(np.diff(first)).sum() < np.square(first - first.mean()).sum()
        self.is_sound = (
            first.size >= 8 * WINDOW
            and abs(first).max() <= 1.5
            and smooth
            and abs(first.mean()) < first.std() / 4
        )
        self.has_phase = not evidence.tokens  # sound that is made from sound keeps its waveform
        self.metrics = (
            Metric("spectrum kept", _compare, _match),
            Metric(
                "spectral distance",
                _compare,
                lambda rows: float(np.mean(rows, 0)[2]),
                " dB",
                sign=-1,
            ),
        )

    def read(self, outputs: Sequence[Array], feed: Feed) -> Array:
        return np.array(outputs[self.outputs[0]], np.float32).ravel()

    def felt(self, outputs: Sequence[Tensor], exact: Sequence[Tensor]) -> tuple[Tensor, float]:
        """A quiet sample counts as much as a loud one."""
        ours, theirs = (y[self.outputs[0]] for y in (outputs, exact))
        levels = band_levels(theirs)
        spectrum = band_levels(ours) / levels.square().mean().sqrt()
        wave = (
            ours.flatten()
            / (theirs.square().mean().sqrt() + 1e-9)
            * (levels.numel() / ours.numel()) ** 0.5
        )
        return torch.cat([spectrum.flatten(), wave][: 1 + self.has_phase]), float(levels.numel())

    def show(self, reading: Array, picture: Image.Image | None) -> tuple[str, str]:
        import soundfile

        played = reading[: PLAYED_SECONDS * self.rate].clip(-1, 1)
        soundfile.write(file := BytesIO(), played, self.rate, format="FLAC")
        address = "data:audio/flac;base64," + base64.b64encode(file.getvalue()).decode()
        return address, f"{len(reading) / self.rate:.2f} s at {self.rate} Hz"
